//! One block's tensor memory: 128 lanes of 32-bit words, allocated by the column.

use std::ops::Range;

use super::Result;

pub const TENSOR_LANES: usize = 128;
const COLUMNS: usize = 512;
const MIN_ALLOCATION: usize = 32;

#[derive(Clone, Copy)]
pub struct TensorPlace {
    pub lane: usize,
    pub column: usize,
}

impl From<u32> for TensorPlace {
    fn from(address: u32) -> Self {
        Self { lane: (address >> 16) as usize, column: (address & 0xffff) as usize }
    }
}

#[derive(Default)]
pub struct TensorMemory {
    allocations: Vec<Allocation>,
    last_size: Option<usize>,
    permit_relinquished: bool,
}

pub struct Allocation {
    columns: Range<usize>,
    /// Lane after lane.
    words: Vec<u32>,
}

impl Allocation {
    /// A lane, from `column` to the end of the allocation.
    #[inline(always)]
    pub fn lane(&mut self, lane: usize, column: usize) -> &mut [u32] {
        let width = self.columns.len();
        &mut self.words[lane * width..][column - self.columns.start..width]
    }
}

impl TensorMemory {
    /// Gives the first column. It may be any that fits, as another block may share the SM, and `choose`
    /// picks one of so many.
    pub fn allocate(&mut self, size: usize, choose: impl FnOnce(usize) -> usize) -> Result<usize> {
        if !(size.is_power_of_two() && (MIN_ALLOCATION..=COLUMNS).contains(&size)) {
            return Err(format!(
                "{size} columns is not a power of two from {MIN_ALLOCATION} to {COLUMNS}"
            ));
        }
        if self.permit_relinquished {
            return Err("tensor memory is allocated after the permit was relinquished".into());
        }
        if let Some(last) = self.last_size.replace(size).filter(|&last| last < size) {
            return Err(format!("an allocation of {size} columns may not follow one of {last}"));
        }
        // Sizes never grow, so an earlier allocation covers a slot wholly or not at all.
        let is_free = |first: &usize| self.allocations.iter().all(|it| !it.columns.contains(first));
        let free: Vec<_> = (0..COLUMNS).step_by(size).filter(is_free).collect();
        let Some(&first) = free.get(choose(free.len())) else {
            return Err(format!("deadlock: the block itself leaves no {size} columns free"));
        };
        // All ones are NaN in every floating-point format.
        let words = vec![!0; TENSOR_LANES * size];
        self.allocations.push(Allocation { columns: first..first + size, words });
        Ok(first)
    }

    pub fn relinquish_permit(&mut self) {
        self.permit_relinquished = true;
    }

    pub fn free(&mut self, columns: &Range<usize>) -> Result<()> {
        let found = self.allocations.iter().position(|it| it.columns == *columns);
        let index = found.ok_or_else(|| format!("columns {columns:?} are not an allocation"))?;
        self.allocations.swap_remove(index);
        Ok(())
    }

    pub fn require_all_freed(&self) -> Result<()> {
        match self.allocations.first() {
            Some(left) => Err(format!("tensor memory not freed: {} columns", left.columns.len())),
            None => Ok(()),
        }
    }

    /// The one allocation that has all of `columns`.
    pub fn holding(&mut self, columns: &Range<usize>) -> Result<&mut Allocation> {
        let holds = |it: &&mut Allocation| {
            it.columns.start <= columns.start && columns.end <= it.columns.end
        };
        (self.allocations.iter_mut().find(holds))
            .ok_or_else(|| format!("outside an allocation: columns {columns:?} of tensor memory"))
    }
}
