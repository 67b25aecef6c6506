//! Which sequences claim a run of packed queries. Offsets that go back can give a token to several.

use core::ops::Range;

use super::lengths::readers;
use super::spans::clamp;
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
const MIXED: u32 = 1;
const ASCENDING: u32 = 2;
/// They ascend, and no length of queries or keys in the batch needs clamping.
const ALL_GOOD: u32 = 3;

impl<'a> QueryOffsets<'a> {
    /// Comes first. It reads nothing yet, and later keeps what it finds in `order`.
    pub fn start(self) {
        self.order.set(UNKNOWN);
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
        let (is_mixed, batch) = (self.order() == MIXED, self.params.batch);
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

    /// Whether the queries and the keys of every sequence can be served as they are given.
    pub fn are_all_good(&self) -> bool {
        self.order() == ALL_GOOD
    }

    fn order(&self) -> u32 {
        if self.order.get() == UNKNOWN {
            self.order.set(self.find_order());
        }
        self.order.get()
    }

    /// Entry `index`, or the last.
    fn get(&self, index: u32) -> u32 {
        let address = self.params.queries.offsets + u64::from(index.min(self.params.batch)) * 4;
        // SAFETY: the validator asks only about packed queries, which have one more offset than sequences.
        unsafe { global::load_u32_cached(address) }
    }

    fn find_order(&self) -> u32 {
        let (params, mut sequence) = (self.params, warp::lane());
        let (mut goes_back, mut is_good) = (false, true);
        while sequence - warp::lane() < params.batch {
            math::keep_rolled();
            let own = sequence.min(params.batch - 1);
            goes_back |= (self.get(own + 1) as i32) < self.get(own) as i32;
            let [queries, keys] = readers(params);
            is_good &= queries.load_checked(own).1 & keys.load_checked(own).1;
            sequence += warp::LANES;
        }
        match (warp::any(goes_back), warp::any(!is_good)) {
            (true, _) => MIXED,
            (false, true) => ASCENDING,
            (false, false) => ALL_GOOD,
        }
    }
}
