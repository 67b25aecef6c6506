//! Reads where a sequence's queries and keys are. Nothing that is read here is trusted.

use core::array;
use core::hint::select_unpredictable;

use fmha_abi::{Lengths, Params, Tiling};

use crate::attention::sparse;
use crate::ptx::{global, warp};

/// A run of tokens.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Span {
    /// The first, in a packed tensor. Zero in any other.
    pub start: u32,
    /// How many there are.
    pub count: u32,
}

/// One sequence's tokens.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Extent {
    /// Its queries: none if this launch does not serve it.
    pub queries: Span,
    /// Its keys.
    pub keys: Span,
}

impl Span {
    /// Those of `N` sequences from `first` on, `step` apart, within the tensor and the launch's limit.
    /// All loads are made before any is used.
    #[inline(always)]
    pub fn load<const N: usize>(lengths: &Lengths, first: u32, step: u32, batch: u32) -> [Self; N] {
        let entries = |table: u64| -> [u32; N] {
            array::from_fn(|index| {
                let sequence = (first + index as u32 * step).min(batch - 1);
                // SAFETY: there is a count for each sequence, and one more offset than that.
                unsafe { global::load_u32(table + u64::from(sequence) * 4) }
            })
        };
        if lengths.offsets != 0 {
            let (starts, ends) = (entries(lengths.offsets), entries(lengths.offsets + 4));
            return array::from_fn(|index| {
                let (start, end) =
                    (clamp(starts[index], lengths.tokens), clamp(ends[index], lengths.tokens));
                Self { start, count: end.saturating_sub(start).min(lengths.max) }
            });
        }
        if lengths.counts == 0 {
            return [Self { start: 0, count: lengths.tokens }; N];
        }
        entries(lengths.counts).map(|count| Self { start: 0, count: clamp(count, lengths.max) })
    }

    /// The packed tokens from where sequence `first` starts to where sequence `end` does.
    #[inline(always)]
    pub fn between(lengths: &Lengths, first: u32, end: u32) -> Self {
        let [start, end] =
            [first, end].map(|index| clamp(entry(lengths.offsets, index), lengths.tokens));
        Self { start, count: end.saturating_sub(start) }
    }

    /// Whether this span of `sequence` is what the caller gave, with nothing clamped.
    #[inline(always)]
    pub fn is_as_given(self, lengths: &Lengths, sequence: u32) -> bool {
        if lengths.offsets != 0 {
            let [start, end] = [sequence, sequence + 1].map(|index| entry(lengths.offsets, index));
            return (start == self.start) & (end == self.start + self.count);
        }
        lengths.counts == 0 || entry(lengths.counts, sequence) == self.count
    }
}

/// A count or an offset, once the previous kernel has ended.
#[inline(always)]
fn entry(table: u64, index: u32) -> u32 {
    // SAFETY: there is a count for each sequence, and one more offset than that.
    unsafe { global::load_u32_cached(table + u64::from(index) * 4) }
}

#[inline(always)]
fn clamp(entry: u32, limit: u32) -> u32 {
    ((entry as i32).max(0) as u32).min(limit)
}

impl Extent {
    /// That of `sequence`. Past the batch, that of its last.
    #[inline(always)]
    pub fn load(p: &Params, sequence: u32) -> Self {
        Self::load_many::<1>(p, sequence, 1)[0]
    }

    /// Those of `N` sequences from `first` on, `step` apart.
    #[inline(always)]
    pub fn load_many<const N: usize>(p: &Params, first: u32, step: u32) -> [Self; N] {
        let queries = Span::load::<N>(&Lengths { counts: 0, ..p.queries }, first, step, p.batch);
        let keys = Span::load::<N>(&p.keys, first, step, p.batch);
        array::from_fn(|index| {
            let Span { start, count } = queries[index];
            let served = p.queries.offsets == 0 || (p.served[0] <= count) & (count <= p.served[1]);
            Self {
                queries: Span { start, count: if served { count } else { 0 } },
                keys: keys[index],
            }
        })
    }

    /// This one, or `other` if `chosen`. Picking from an array would put that in local memory.
    #[inline(always)]
    pub fn or_if(self, chosen: bool, other: Self) -> Self {
        let pick = |own: Span, other: Span| Span {
            start: select_unpredictable(chosen, other.start, own.start),
            count: select_unpredictable(chosen, other.count, own.count),
        };
        Self { queries: pick(self.queries, other.queries), keys: pick(self.keys, other.keys) }
    }

    /// The one that another lane holds.
    #[inline(always)]
    pub fn of_lane(self, p: &Params, lane: u32) -> Self {
        let shuffle =
            |value, is_same: bool| if is_same { value } else { warp::from_lane(value, lane) };
        let (Self { queries, keys }, is_even) = (self, p.queries.offsets == 0);
        Self {
            queries: Span {
                start: shuffle(queries.start, is_even),
                count: shuffle(queries.count, is_even),
            },
            keys: Span {
                start: shuffle(keys.start, p.keys.offsets == 0),
                count: shuffle(keys.count, false),
            },
        }
    }

    /// Blocks of rows for each KV head.
    #[inline(always)]
    pub fn row_blocks(self, p: &Params, tiling: Tiling) -> u32 {
        if p.queries.offsets == 0 {
            return p.row_blocks;
        }
        if sparse::is_by_token(p, tiling) {
            return self.queries.count * p.token_blocks.get();
        }
        let (whole, rest) = p.block_rows.div_rem(self.queries.count * p.group.get());
        whole + rest.min(1)
    }
}
