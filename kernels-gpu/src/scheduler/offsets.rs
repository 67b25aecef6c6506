//! Which sequences claim a run of packed queries. Offsets that go back can give a token to several.

use core::ops::Range;

use super::lengths::clamp;
use crate::arch::shared::WarpVariable;
use crate::arch::{global, math, warp};
use crate::kernel::Params;

/// The offsets of packed queries. The whole warp makes each call together.
#[derive(Clone, Copy)]
pub(super) struct QueryOffsets<'a> {
    pub params: &'a Params,
    pub order: WarpVariable,
}

// What is known of their order.
const UNKNOWN: u32 = 0;
const ASCENDING: u32 = 1;
const MIXED: u32 = 2;

impl<'a> QueryOffsets<'a> {
    /// It reads nothing yet, and keeps what it finds in `order`.
    pub fn new(params: &'a Params, order: WarpVariable) -> Self {
        order.set(UNKNOWN);
        Self { params, order }
    }

    /// All the tokens of the tensor that `sequences` claim, however many the launch serves.
    pub fn tokens_of(&self, sequences: Range<u32>) -> Range<u32> {
        let tokens = self.params.queries.tokens;
        let [start, end] =
            [sequences.start, sequences.end].map(|index| clamp(self.get(index), tokens));
        start..end.max(start)
    }

    /// Whether more sequences claim any of `tokens` than the `owners` that ascending offsets would give them.
    pub fn is_shared(&self, tokens: Range<u32>, owners: u32) -> bool {
        if self.order.get() == UNKNOWN {
            self.order.set(self.find_order());
        }
        let (is_mixed, batch) = (self.order.get() == MIXED, self.params.batch);
        let (mut claims, mut first) = (0, 0);
        while is_mixed & (first < batch) {
            math::keep_rolled();
            let own = first + warp::lane();
            let other = self.tokens_of(own..own + 1);
            claims += warp::count(other.start.max(tokens.start) < other.end.min(tokens.end));
            first += warp::LANES;
        }
        claims > owners
    }

    /// Entry `index`, or the last.
    fn get(&self, index: u32) -> u32 {
        let address = self.params.queries.offsets + u64::from(index.min(self.params.batch)) * 4;
        // SAFETY: the validator asks only about packed queries, which have one more offset than sequences.
        unsafe { global::load_u32_cached(address) }
    }

    fn find_order(&self) -> u32 {
        const IN_FLIGHT: u32 = 4;
        let (mut goes_back, mut first) = (false, 0);
        while first < self.params.batch {
            math::keep_rolled();
            for index in 0..IN_FLIGHT {
                let sequence = first + index * warp::LANES + warp::lane();
                let (start, end) = (self.get(sequence), self.get(sequence + 1));
                goes_back |= (end as i32) < start as i32;
            }
            first += IN_FLIGHT * warp::LANES;
        }
        if warp::any(goes_back) { MIXED } else { ASCENDING }
    }
}
