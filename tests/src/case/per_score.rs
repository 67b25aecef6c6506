//! The two tensors that have an entry for each score: the bias and the mask.

use fastrand::Rng;
use fmha::{BiasType, DType, ScoreStrides};

use super::patterns::normal;

/// Rows on multiples of this many bytes can be read in vectors.
const VECTOR_BYTES: usize = 16;

#[derive(Clone, Copy, Debug)]
pub struct Bias {
    pub kind: BiasType,
    pub pattern: BiasPattern,
    pub layout: ScoreLayout,
}

#[derive(Clone, Copy, Debug)]
pub struct Mask {
    pub pattern: MaskPattern,
    pub layout: ScoreLayout,
}

/// Where the rows of a `[batch, head, query, key]` tensor lie.
#[derive(Clone, Copy, Debug)]
pub struct ScoreLayout {
    /// Which of batch, head and query have a stride of zero.
    pub broadcast: [bool; 3],
    /// Unused elements before the first row and after each, or `None` for rows aligned to 16 bytes.
    pub skew: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BiasPattern {
    Normal,
    /// Minus infinity for a third of the keys.
    Holes,
    /// Each row is minus infinity up to some key. For a third of the rows, that is every key.
    Hidden,
    /// The same with the type's most negative finite value, which hides nothing. Frameworks pad so.
    Lowest,
}

#[derive(Clone, Copy, Debug)]
pub enum MaskPattern {
    /// One key in this many is visible.
    OneIn(u32),
    /// Each row sees half of the keys from some key on. A third of the rows see none.
    Hidden,
    /// One row in this many sees half of the keys, and the others none.
    OneRowIn(u32),
    /// The queries are the last keys, and form a tree. Each sees itself, its ancestors and the keys
    /// before the tree.
    DraftTree,
    /// Blocks of this many queries and keys on the diagonal. Every second one is empty.
    Documents(usize),
    /// Blocks likewise, of which each block of queries sees every third.
    Blocks(usize),
}

impl ScoreLayout {
    pub const WHOLE: Self = Self { broadcast: [false; 3], skew: None };
    /// One matrix for all heads of a sequence.
    pub const ANY_HEAD: Self = Self { broadcast: [false, true, false], skew: None };

    /// For rows of `row` elements, each `bytes` long.
    pub fn strides(self, extents: [usize; 3], row: usize, bytes: usize) -> ScoreStrides {
        let mut strides = [0; 3];
        let mut inner = match self.skew {
            Some(gap) => row + gap,
            None => row.next_multiple_of(VECTOR_BYTES / bytes),
        };
        for axis in (0..3).rev().filter(|&axis| !self.broadcast[axis]) {
            strides[axis] = inner;
            inner *= extents[axis];
        }
        ScoreStrides::new(strides[0], strides[1], strides[2])
    }

    pub fn lead(self) -> usize {
        self.skew.unwrap_or(0)
    }
}

impl Bias {
    /// Aligned, with nothing broadcast.
    pub fn new(kind: BiasType, pattern: BiasPattern) -> Self {
        Self { kind, pattern, layout: ScoreLayout::WHOLE }
    }

    pub fn bytes(self) -> usize {
        if self.kind == BiasType::F32 { size_of::<f32>() } else { size_of::<u16>() }
    }

    /// The entries of one row, from key 0 on. What it hides is scaled to `keys` keys.
    pub fn row(self, dtype: DType, keys: usize, mut rng: Rng) -> impl Iterator<Item = f32> {
        let lowest = match (self.kind, dtype) {
            (BiasType::F32, _) => f32::MIN,
            (_, DType::F16) => fmha::f16::MIN.to_f32(),
            _ => fmha::bf16::MIN.to_f32(),
        };
        let start = first_shown(keys, &mut rng);
        (0..).map(move |key| match self.pattern {
            BiasPattern::Holes if rng.u8(..3) == 0 => f32::NEG_INFINITY,
            BiasPattern::Hidden if key < start => f32::NEG_INFINITY,
            BiasPattern::Lowest if key < start => lowest,
            _ => 2.0 * normal(&mut rng),
        })
    }
}

impl Mask {
    /// Aligned, with nothing broadcast.
    pub fn new(pattern: MaskPattern) -> Self {
        Self { pattern, layout: ScoreLayout::WHOLE }
    }

    /// The bits of one row, from key 0 on, for a query that is followed by `later` others in a
    /// sequence of `keys` keys.
    pub fn row(
        self,
        [query, later]: [usize; 2],
        keys: usize,
        mut rng: Rng,
    ) -> impl Iterator<Item = bool> {
        let start = match self.pattern {
            MaskPattern::OneRowIn(count) if rng.u32(..count) == 0 => 0,
            MaskPattern::OneRowIn(_) => usize::MAX,
            _ => first_shown(keys, &mut rng),
        };
        (0..).map(move |key: usize| match self.pattern {
            MaskPattern::OneIn(count) => rng.u32(..count) == 0,
            MaskPattern::Hidden | MaskPattern::OneRowIn(_) => key >= start && rng.bool(),
            MaskPattern::Documents(size) => key / size == query / size && query / size % 2 == 0,
            MaskPattern::Blocks(size) => key / size % 3 == query / size % 3,
            MaskPattern::DraftTree => {
                let draft = (key + query + 1 + later).checked_sub(keys);
                draft.is_none_or(|draft| descends_from(query, draft))
            }
        })
    }
}

fn first_shown(keys: usize, rng: &mut Rng) -> usize {
    if rng.u8(..3) == 0 { usize::MAX } else { rng.usize(..=keys) }
}

/// In a binary tree whose nodes are numbered level by level.
fn descends_from(mut node: usize, ancestor: usize) -> bool {
    while node > ancestor {
        node = (node - 1) / 2;
    }
    node == ancestor
}
