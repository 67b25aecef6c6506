//! A sequence's queries and keys, as the schedulers hold them.

use core::array;
use core::hint::select_unpredictable;

use super::spans::SpanReader;
use crate::arch::warp;
use crate::attention::pack_gqa::{self, Span};
use crate::kernel::{Kernel, Params};
use crate::kv::paging::SequenceKeys;

/// One sequence's tokens.
#[derive(Clone, Copy)]
pub(super) struct SeqLens {
    /// Its queries: none if this launch does not serve it.
    pub queries: Span,
    keys: Span,
}

/// What reads the spans of the launch's queries, and of its keys.
pub(super) fn readers(params: &Params) -> [SpanReader; 2] {
    // SAFETY: both are among the parameters, and an empty batch launches nothing.
    unsafe {
        [
            SpanReader::of_queries(&params.queries, params.batch),
            SpanReader::of_keys(&params.keys, params.batch),
        ]
    }
}

impl SeqLens {
    /// Those of `sequence`. Past the batch, those of its last.
    pub fn load(params: &Params, sequence: u32) -> Self {
        Self::load_many::<1>(params, sequence, 1)[0]
    }

    /// The same, once the previous kernel has ended. Reading them again is then quick.
    pub fn load_settled(params: &Params, sequence: u32) -> Self {
        Self::read::<1>(params, sequence, 1, true)[0]
    }

    /// Those of `N` sequences from `first` on, `step` apart.
    pub fn load_many<const N: usize>(params: &Params, first: u32, step: u32) -> [Self; N] {
        Self::read(params, first, step, false)
    }

    fn read<const N: usize>(params: &Params, first: u32, step: u32, has_ended: bool) -> [Self; N] {
        let [queries, keys] = readers(params).map(|it| it.load::<N>(first, step, has_ended));
        let [least, most] = params.served_queries;
        array::from_fn(|index| {
            let Span { start, count } = queries[index];
            let is_served = params.queries.offsets == 0 || (least <= count) & (count <= most);
            Self {
                queries: Span { start, count: if is_served { count } else { 0 } },
                keys: keys[index],
            }
        })
    }

    /// Zero if `other` is the same.
    pub fn difference(self, other: Self) -> u32 {
        let of = |a: Span, b: Span| (a.start ^ b.start) | (a.count ^ b.count);
        of(self.queries, other.queries) | of(self.keys, other.keys)
    }

    /// These, or `other` if `chosen`. Picking from an array would put that in local memory.
    pub fn or_if(self, chosen: bool, other: Self) -> Self {
        let pick = |own: Span, other: Span| Span {
            start: select_unpredictable(chosen, other.start, own.start),
            count: select_unpredictable(chosen, other.count, own.count),
        };
        Self { queries: pick(self.queries, other.queries), keys: pick(self.keys, other.keys) }
    }

    /// Those that another lane holds.
    pub fn of_lane(self, params: &Params, lane: u32) -> Self {
        let shuffle =
            |value, is_same: bool| if is_same { value } else { warp::from_lane(value, lane) };
        let (Self { queries, keys }, is_even) = (self, params.queries.offsets == 0);
        Self {
            queries: Span {
                start: shuffle(queries.start, is_even),
                count: shuffle(queries.count, is_even),
            },
            keys: Span {
                start: shuffle(keys.start, params.keys.offsets == 0),
                count: shuffle(keys.count, false),
            },
        }
    }

    /// How many keys it has.
    pub fn key_count(self) -> u32 {
        self.keys.count
    }

    /// The sequence's keys, and which of them its queries see.
    pub fn keys<K: Kernel>(self, params: &Params) -> SequenceKeys {
        // SAFETY: the span has been clamped.
        unsafe { SequenceKeys::new::<K>(params, self.queries.count, self.keys) }
    }

    /// Row blocks for each KV head.
    pub fn row_blocks<K: Kernel>(self, params: &Params) -> u32 {
        if params.queries.offsets == 0 {
            return params.row_blocks;
        }
        if pack_gqa::is_by_token::<K>(params) {
            return self.queries.count * params.token_blocks.get();
        }
        let (whole, rest) = params.block_rows.div_rem(self.queries.count * params.group.get());
        whole + rest.min(1)
    }
}
