//! Finds device input that cannot be honoured, so that its sequence gets NaN and no plausible number.
//!
//! The rest of a kernel only clamps what it reads, which keeps every access in bounds. The scheduler
//! warp checks a work tile after it has sent it out, while the other warps are at work, and the consumers
//! hear of the result before their epilogue. A split checks only its own keys, since NaN survives combining.

use core::array;
use core::ops::Range;

use fmha_abi::Scores;

use super::lengths::readers;
use super::offsets::QueryOffsets;
use super::work_tile::WorkTile;
use crate::arch::shared::WarpVariable;
use crate::arch::{cta, global, math, warp};
use crate::attention::epilogue::{self, Filler};
use crate::attention::mask::NO_KEY;
use crate::attention::pack_gqa::{self, RowBlock};
use crate::kernel::{Kernel, Params};
use crate::kv::paging::entry_address;
use crate::kv::sage;
use crate::kv::scale::{self, Operand};
use crate::kv::top_k::{Pool, own_len};

/// Loads that each lane has in flight.
const IN_FLIGHT: usize = 4;

/// The checks of one CTA. The whole warp makes each call together. Its state lies in shared memory,
/// since the scheduler has no register to spare.
#[derive(Clone, Copy)]
pub struct Validator<'a> {
    params: &'a Params,
    offsets: QueryOffsets<'a>,
    /// The last sequence that was found valid as a whole. Prefill has many work tiles of each.
    known_valid: WarpVariable,
    verdict: WarpVariable,
}

impl<'a> Validator<'a> {
    /// With its state in these variables.
    pub fn new(params: &'a Params, [order, known_valid, verdict]: [WarpVariable; 3]) -> Self {
        Self { params, offsets: QueryOffsets { params, order }, known_valid, verdict }
    }

    /// Comes before the first work tile.
    pub fn start(self) -> Self {
        self.known_valid.set(u32::MAX);
        self.verdict.set(1);
        self.offsets.start();
        self
    }

    /// The same, reading another form of the parameters.
    pub fn with(self, params: &Params) -> Validator<'_> {
        let Self { offsets, known_valid, verdict, .. } = self;
        Validator {
            params,
            offsets: QueryOffsets { params, order: offsets.order },
            known_valid,
            verdict,
        }
    }

    /// Whether the last work tile that was checked is valid.
    pub fn verdict(self) -> bool {
        self.verdict.get() != 0
    }

    /// Checks that all that a work tile's result depends on is in range. Each part reads the `work` anew,
    /// and so keeps few registers.
    pub fn check<K: Kernel>(self, work: impl Fn() -> WorkTile) {
        let params = self.params;
        let mut is_valid = has_valid_scales::<K>(params, &work());
        if K::CONFIG.sparse {
            let row = work().rows.get(params, 0);
            for list in [&params.list, &params.compressed.list] {
                is_valid &= own_len(list, row) <= list.len;
            }
        }
        let has_pages = (params.paging.table != 0)
            | (K::CONFIG.sparse & (params.compressed.paging.table != 0))
            | (K::CONFIG.sage & (params.source_paging.table != 0));
        let has_good_lengths = match params.queries.offsets {
            0 => params.keys.offsets | params.keys.counts == 0,
            _ => self.offsets.are_all_good(),
        };
        if (has_pages | !has_good_lengths) && work().rows.sequence() != self.known_valid.get() {
            if !has_good_lengths {
                is_valid &= params.queries.offsets == 0 || self.has_valid_queries(|| work().rows);
                is_valid &= readers(params)[1].load_checked(work().rows.sequence()).1;
            }
            let work = work();
            let columns = columns_to_check::<K>(params, &work);
            is_valid = !warp::any(!(is_valid & has_valid_pages::<K>(params, &work, columns)));
            if is_valid & (columns == [0, u32::MAX]) & !pack_gqa::is_by_token::<K>(params) {
                self.known_valid.set(work.rows.sequence());
            }
        }
        self.verdict.set(u32::from(!warp::any(!is_valid)));
    }

    /// Whether a row block's sequence has its packed queries as they were given, and to itself.
    fn has_valid_queries(self, rows: impl Fn() -> RowBlock) -> bool {
        let own_tokens =
            |rows: RowBlock| self.offsets.tokens_of(rows.sequence()..rows.sequence() + 1);
        if rows().is_first() {
            // The rows past the most that the launch serves belong to no work tile.
            let rows = rows();
            let Range { start, end } = own_tokens(rows);
            // SAFETY: the tokens are clamped to the tensor.
            unsafe { epilogue::fill(self.params, start + rows.queries().count..end, Filler::Nan) };
        }
        let is_shared = self.offsets.is_shared(own_tokens(rows()), 1);
        readers(self.params)[0].load_checked(rows().sequence()).1 & !is_shared
    }

    /// Zeroes this CTA's part of the packed rows that belong to no sequence, if that is asked for.
    pub fn zero_padding(self) {
        let params = self.params;
        if params.zeroes_padding == 0 {
            return;
        }
        // Between the first offset and the last, some sequence has each token.
        let inner = self.offsets.tokens_of(0..params.batch);
        let (count, mut nth) = (inner.end - inner.start, math::opaque(cta::index()));
        while nth < params.queries.tokens - count {
            math::keep_rolled();
            let token = if nth < inner.start { nth } else { nth + count };
            if !self.offsets.is_shared(token..token + 1, 0) {
                // SAFETY: the token is below their number.
                unsafe { epilogue::fill(params, token..token + 1, Filler::Zero) };
            }
            nth += cta::count();
        }
    }
}

/// The columns from this work tile's first to the next split's. The splits of a row block cover all so.
fn columns_to_check<K: Kernel>(params: &Params, work: &WorkTile) -> [u32; 2] {
    let (is_first, is_last) = (work.tiles[0] == 0, work.tiles[1] >= work.keys.tiles.count);
    [
        if is_first { 0 } else { work.first_key::<K>(params, 0) },
        if is_last { u32::MAX } else { work.first_key::<K>(params, work.kv_tiles()) },
    ]
}

/// Whether this lane's part of the pages that hold visible keys among `columns` is in the pool. With a
/// list, those are the keys of the work tile's own query.
fn has_valid_pages<K: Kernel>(params: &Params, work: &WorkTile, columns: [u32; 2]) -> bool {
    let mut is_valid = true;
    for index in 0..math::opaque(2) {
        math::keep_rolled();
        let Range { start, end } = work.keys.visible().range_within(index, columns);
        let pool = Pool::of::<K>(params, start);
        let paging = match pool.is_compressed {
            true => params.compressed.paging,
            false if K::CONFIG.sage => params.source_paging,
            false => params.paging,
        };
        if (paging.table == 0) | (start >= end) {
            continue;
        }
        let first_place = pool.place(&work.keys, 0);
        let entry_of = |key| paging.page_size.div_rem(first_place + key).0;
        // A list is walked place by place, and other keys page by page.
        let (mut first, last) = match pool.is_listed() {
            true => (start, end - 1),
            false => (entry_of(start - pool.origin), entry_of(end - 1 - pool.origin)),
        };
        while first <= last {
            math::keep_rolled();
            let entries: [u32; IN_FLIGHT] = match pool.is_listed() {
                true => pool
                    .read_list(work.thread_rows::<K>(params), first)
                    .map(|key| if key == NO_KEY { NO_KEY } else { entry_of(key) }),
                false => array::from_fn(|index| {
                    let entry = first + index as u32 * warp::LANES + warp::lane();
                    if entry <= last { entry } else { NO_KEY }
                }),
            };
            for entry in entries {
                let (exists, address) =
                    (entry != NO_KEY, entry_address(&paging, work.rows.sequence(), entry));
                // SAFETY: lengths are clamped to what a row of the table can hold.
                is_valid &=
                    !exists | (unsafe { global::load_if::<32>(exists, address) } < paging.pages);
            }
            first += IN_FLIGHT as u32 * warp::LANES;
        }
    }
    is_valid
}

/// Whether this lane's part of the scales that a work tile uses is finite, and positive if it is a tensor's.
fn has_valid_scales<K: Kernel>(params: &Params, work: &WorkTile) -> bool {
    let mut is_valid = true;
    if K::CONFIG.scores == Scores::Full && params.device_scale != 0 {
        // SAFETY: the host checked that it is one f32.
        is_valid =
            f32::from_bits(unsafe { global::load_u32_cached(params.device_scale) }).is_finite();
    }
    if K::CONFIG.sage {
        is_valid &= has_valid_sage_scales::<K>(params, work);
    } else if scale::has_scales::<K>() {
        for operand in [Operand::Q, Operand::K, Operand::V] {
            is_valid &= is_positive_and_finite(operand.scale::<K>(params, work.rows));
        }
    }
    is_valid
}

fn has_valid_sage_scales<K: Kernel>(params: &Params, work: &WorkTile) -> bool {
    let (last, mut is_valid) = (work.kv_tiles() - 1, true);
    let read = [work.first_key::<K>(params, 0), work.first_key::<K>(params, last) + K::CONFIG.keys];
    for index in 0..math::opaque(4) {
        math::keep_rolled();
        let scale = if index < 2 { params.k_scale } else { params.v_scale };
        let keys = work.keys.visible().range_within(index % 2, read);
        let block_keys = math::shift_left(1, scale.block_log2);
        let mut first = keys.start & !(block_keys - 1);
        while first < keys.end && !keys.is_empty() {
            math::keep_rolled();
            let key = first + warp::lane() * block_keys;
            let place = [work.rows.sequence(), key, work.rows.kv_head()];
            // SAFETY: the key is visible.
            is_valid &=
                is_positive_and_finite(unsafe { sage::load_scale(&scale, key < keys.end, place) });
            first += warp::LANES * block_keys;
        }
    }
    for batch in 0..math::opaque(K::CONFIG.rows / warp::LANES) {
        math::keep_rolled();
        let row = work.rows.get(params, batch * warp::LANES + warp::lane());
        is_valid &= is_positive_and_finite(sage::query_scale(params, row));
        is_valid &= sage::score_offset(params, row).is_finite();
    }
    is_valid
}

fn is_positive_and_finite(scale: f32) -> bool {
    (scale > 0.0) & (scale <= f32::MAX)
}
