//! Which sequences claim a run of packed queries. Offsets that go back can give a token to several.

use core::ops::Range;

use fmha_abi::Params;

use super::extent::Span;
use crate::ptx::shared::Word;
use crate::ptx::{global, math, warp};

/// The offsets of packed queries. The whole warp makes each call together.
#[derive(Clone, Copy)]
pub struct QueryOffsets<'a> {
    p: &'a Params,
    order: Word,
}

// What is known of their order.
const UNKNOWN: u32 = 0;
const ASCENDING: u32 = 1;
const MIXED: u32 = 2;

impl<'a> QueryOffsets<'a> {
    /// It reads nothing yet, and keeps what it finds in `order`.
    #[inline(always)]
    pub fn new(p: &'a Params, order: Word) -> Self {
        order.set(UNKNOWN);
        Self { p, order }
    }

    /// All the tokens that a sequence claims within the tensor, however many the launch serves.
    #[inline(always)]
    pub fn tokens_of(&self, sequence: u32) -> Range<u32> {
        let Span { start, count } = Span::between(&self.p.queries, sequence, sequence + 1);
        start..start + count
    }

    /// Whether more sequences claim any of `tokens` than the `owners` that ascending offsets would give them.
    #[inline(always)]
    pub fn is_shared(&self, tokens: Range<u32>, owners: u32) -> bool {
        if self.order.get() == UNKNOWN {
            self.order.set(self.find_order());
        }
        let (is_mixed, mut claims, mut first) = (self.order.get() == MIXED, 0, 0);
        while is_mixed & (first < self.p.batch) {
            math::keep_rolled();
            let own = first + warp::lane();
            let other = self.tokens_of(own.min(self.p.batch - 1));
            let overlaps = other.start.max(tokens.start) < other.end.min(tokens.end);
            claims += warp::count((own < self.p.batch) & overlaps);
            first += warp::LANES;
        }
        claims > owners
    }

    #[inline(always)]
    fn find_order(&self) -> u32 {
        const IN_FLIGHT: u32 = 4;
        let (p, mut goes_back, mut first) = (self.p, false, 0);
        while first < p.batch {
            math::keep_rolled();
            for index in 0..IN_FLIGHT {
                let sequence = (first + index * warp::LANES + warp::lane()).min(p.batch - 1);
                let entry = p.queries.offsets + u64::from(sequence) * 4;
                // SAFETY: there is one more offset than there are sequences.
                let [start, end] =
                    [entry, entry + 4].map(|at| unsafe { global::load_u32_cached(at) });
                goes_back |= (end as i32) < start as i32;
            }
            first += IN_FLIGHT * warp::LANES;
        }
        if warp::any(goes_back) { MIXED } else { ASCENDING }
    }
}
