//! Where the rows of a tensor lie in its buffer.

/// The placement of each tensor. `None` is the layout's own, with no gaps.
#[derive(Clone, Copy, Debug, Default)]
pub struct Placements {
    pub q: Option<Placement>,
    pub k: Option<Placement>,
    pub v: Option<Placement>,
    pub out: Option<Placement>,
}

/// Axes are numbered 0 (sequence or page), 1 (token) and 2 (head). Distances count in units of the
/// tensor's alignment.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    /// The axes, from the outermost in.
    pub order: [usize; 3],
    /// The unused space after each step along an axis.
    pub gaps: [usize; 3],
    /// The unused space before the first row.
    pub lead: usize,
    /// An axis with a stride of zero.
    pub broadcast: Option<usize>,
}

impl Placement {
    /// Tokens outside heads, with nothing between them.
    pub const CONTIGUOUS: Self = Self { order: [0, 1, 2], gaps: [0; 3], lead: 0, broadcast: None };

    /// The stride of each axis, in elements.
    pub fn strides(self, extents: [usize; 3], row: usize, alignment: usize) -> [usize; 3] {
        let mut strides = [0; 3];
        let mut inner = row;
        for axis in self.order.into_iter().rev().filter(|&axis| Some(axis) != self.broadcast) {
            strides[axis] = inner + self.gaps[axis] * alignment;
            inner = strides[axis] * extents[axis];
        }
        strides
    }

    /// The elements before the first row.
    pub fn lead(placement: Option<Self>, alignment: usize) -> usize {
        placement.map_or(0, |placement| placement.lead * alignment)
    }
}
