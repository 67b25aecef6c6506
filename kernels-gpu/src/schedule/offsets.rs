//! Which sequences claim a run of packed queries. Offsets that go back can give a token to several.

use core::ops::Range;

use fmha_abi::Params;

use super::extent::Span;
use crate::ptx::{global, math, warp};

/// The offsets of packed queries. The whole warp makes each call together.
pub struct QueryOffsets<'a> {
    p: &'a Params,
    order: Order,
}

#[derive(Clone, Copy, PartialEq)]
#[repr(u32)]
enum Order {
    Unknown,
    Ascending,
    Mixed,
}

impl<'a> QueryOffsets<'a> {
    /// It reads nothing yet.
    #[inline(always)]
    pub fn new(p: &'a Params) -> Self {
        Self { p, order: Order::Unknown }
    }

    /// All the tokens that a sequence claims within the tensor, however many the launch serves.
    #[inline(always)]
    pub fn tokens_of(&self, sequence: u32) -> Range<u32> {
        let Span { start, count } = Span::between(&self.p.queries, sequence, sequence + 1);
        start..start + count
    }

    /// Whether more sequences claim any of `tokens` than the `owners` that ascending offsets would give them.
    #[inline(always)]
    pub fn is_shared(&mut self, tokens: Range<u32>, owners: u32) -> bool {
        if self.order == Order::Unknown {
            self.order = self.find_order();
        }
        let (mut claims, mut first) = (0, 0);
        while (self.order == Order::Mixed) & (first < self.p.batch) {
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
    fn find_order(&self) -> Order {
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
        if warp::any(goes_back) { Order::Mixed } else { Order::Ascending }
    }
}
