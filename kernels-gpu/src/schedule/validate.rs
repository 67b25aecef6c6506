//! Finds device input that cannot be honoured, so that its sequence gets NaN and no plausible number.
//!
//! The rest of a kernel only clamps what it reads, which keeps every access in bounds. The scheduler
//! warp checks a piece after it has sent it out, while the other warps are at work, and the consumers
//! hear of the result before their epilogue. A piece of a split sequence checks only its own keys,
//! since NaN survives the combining.

use core::array;
use core::ops::Range;

use fmha_abi::{Params, Scale, Scores, Storage};

use super::extent::Span;
use super::offsets::QueryOffsets;
use super::piece::Piece;
use crate::attention::output::{self, Filler};
use crate::attention::sparse::{self, NO_KEY, Part};
use crate::attention::{sage, scales};
use crate::ptx::shared::Word;
use crate::ptx::{block, global, math, warp};
use crate::variant::Variant;

/// Loads that each lane has in flight.
const IN_FLIGHT: usize = 4;
const STRIDE: usize = IN_FLIGHT * warp::LANES as usize;

/// The checks of one block. The whole warp makes each call together. Its state lies in shared memory,
/// since the scheduler has no register to spare.
#[derive(Clone, Copy)]
pub struct Validator<'a> {
    p: &'a Params,
    offsets: QueryOffsets<'a>,
    /// The last sequence that was found good as a whole. Prefill has many pieces of each.
    known_good: Word,
    verdict: Word,
}

impl<'a> Validator<'a> {
    /// Before the first piece.
    #[inline(always)]
    pub fn new(p: &'a Params, [order, known_good, verdict]: [Word; 3]) -> Self {
        known_good.set(u32::MAX);
        verdict.set(1);
        Self { p, offsets: QueryOffsets::new(p, order), known_good, verdict }
    }

    /// Whether the last piece that was checked is valid.
    #[inline(always)]
    pub fn verdict(self) -> bool {
        self.verdict.get() != 0
    }

    /// Checks that all that a piece's result depends on is in range.
    #[inline(always)]
    pub fn check<V: Variant>(self, piece: &Piece) {
        let (p, sequence) = (self.p, piece.rows.sequence);
        let mut is_good = has_good_scales::<V>(p, piece);
        if sequence != self.known_good.get() {
            let slots = piece.slots_to_check(V::TILING);
            is_good &= piece.sequence.keys.is_as_given(&p.keys, sequence);
            is_good &= has_good_pages::<V>(p, piece, slots);
            is_good = !warp::any(!is_good) & self.has_good_queries(piece);
            if is_good & (slots == [0, u32::MAX]) & !sparse::is_by_token(p, V::TILING) {
                self.known_good.set(sequence);
            }
        }
        self.verdict.set(u32::from(!warp::any(!is_good)));
    }

    /// Also writes the rows past the most that the launch serves, which belong to no piece.
    #[inline(always)]
    fn has_good_queries(self, piece: &Piece) -> bool {
        let (p, rows) = (self.p, piece.rows);
        if p.queries.offsets == 0 {
            return true;
        }
        let tokens = self.offsets.tokens_of(rows.sequence);
        if rows.are_first() {
            output::fill(p, tokens.start + rows.queries.count..tokens.end, Filler::Nan);
        }
        rows.queries.is_as_given(&p.queries, rows.sequence) & !self.offsets.is_shared(tokens, 1)
    }

    /// Zeroes this block's share of the packed rows that belong to no sequence, if that is asked for.
    #[inline(always)]
    pub fn zero_padding(self) {
        let p = self.p;
        if p.zeroes_padding == 0 {
            return;
        }
        // Between the first offset and the last, some sequence has each token.
        let inner = Span::between(&p.queries, 0, p.batch);
        let mut nth = math::opaque(block::index());
        while nth < p.queries.tokens - inner.count {
            math::keep_rolled();
            let token = if nth < inner.start { nth } else { nth + inner.count };
            if !self.offsets.is_shared(token..token + 1, 0) {
                output::fill(p, token..token + 1, Filler::Zero);
            }
            nth += block::count();
        }
    }
}

/// Whether this lane's share of the pages that hold visible keys among `slots` is in the pool. With a
/// list, those are the keys of the piece's own query.
#[inline(always)]
fn has_good_pages<V: Variant>(p: &Params, piece: &Piece, slots: [u32; 2]) -> bool {
    let mut is_good = true;
    for index in 0..math::opaque(2) {
        math::keep_rolled();
        let Range { start, end } = piece.sequence.visible.range_within(index, slots);
        let part = Part::of(p, V::TILING, start);
        let paging = match part.is_compressed {
            true => p.compressed.paging,
            false if V::SPEC.sage => p.source_paging,
            false => p.paging,
        };
        if (paging.table == 0) | (start >= end) {
            continue;
        }
        let entry_of = |key| paging.page_size.div_rem(key).0;
        let table = paging.table + u64::from(piece.rows.sequence) * paging.table_stride;
        // A list is walked place by place, and other keys page by page.
        let (mut first, last) = match part.is_listed() {
            true => (start, end - 1),
            false => (entry_of(start - part.origin), entry_of(end - 1 - part.origin)),
        };
        while first <= last {
            math::keep_rolled();
            let entries: [u32; IN_FLIGHT] = match part.is_listed() {
                true => part
                    .picks(piece.own_rows(p, V::TILING), first)
                    .map(|key| if key == NO_KEY { NO_KEY } else { entry_of(key) }),
                false => array::from_fn(|index| {
                    let entry = first + index as u32 * warp::LANES + warp::lane();
                    if entry <= last { entry } else { NO_KEY }
                }),
            };
            for entry in entries {
                let exists = entry != NO_KEY;
                // SAFETY: lengths are clamped to what a row of the table can hold.
                let page = unsafe { global::load_if::<32>(exists, table + u64::from(entry) * 4) };
                is_good &= !exists | (page < paging.pages);
            }
            first += STRIDE as u32;
        }
    }
    is_good
}

/// Whether this lane's share of the scales that a piece uses is finite, and positive if it is a tensor's.
#[inline(always)]
fn has_good_scales<V: Variant>(p: &Params, piece: &Piece) -> bool {
    let mut is_good = true;
    if V::SCORES == Scores::Full && p.device_scale != 0 {
        // SAFETY: the host checked that it is one f32.
        is_good = f32::from_bits(unsafe { global::load_u32_cached(p.device_scale) }).is_finite();
    }
    if V::SPEC.sage {
        return is_good & has_good_block_scales::<V>(p, piece);
    }
    if V::TILING.storage != Storage::Words {
        for scale in [&p.q_scale, &p.k_scale, &p.v_scale] {
            is_good &= is_positive_and_finite(scales::of_head(scale, piece.rows));
        }
    }
    is_good
}

#[inline(always)]
fn has_good_block_scales<V: Variant>(p: &Params, piece: &Piece) -> bool {
    let (rows, mut is_good) = (piece.rows, true);
    let (tiles, tile_keys) = (piece.sequence.tiles, V::TILING.keys);
    let read =
        [piece.first_key(V::TILING, 0), (tiles.position(tiles.count.max(1) - 1) + 1) * tile_keys];
    for index in 0..math::opaque(4) {
        math::keep_rolled();
        let scale: Scale = if index < 2 { p.k_scale } else { p.v_scale };
        let keys = piece.sequence.visible.range_within(index % 2, read);
        let block_keys = math::shift_left(1, scale.block_log2);
        let mut first = keys.start & !(block_keys - 1);
        while first < keys.end && !keys.is_empty() {
            math::keep_rolled();
            let key = first + warp::lane() * block_keys;
            let at = [rows.sequence, key, rows.kv_head];
            is_good &= is_positive_and_finite(scales::of_token(&scale, key < keys.end, at));
            first += warp::LANES * block_keys;
        }
    }
    for group in 0..math::opaque(V::TILING.rows / warp::LANES) {
        math::keep_rolled();
        let row = rows.get(p, group * warp::LANES + warp::lane());
        is_good &= is_positive_and_finite(sage::query_scale(p, row));
        is_good &= sage::score_offset(p, row).is_finite();
    }
    is_good
}

#[inline(always)]
fn is_positive_and_finite(scale: f32) -> bool {
    (scale > 0.0) & (scale <= f32::MAX)
}
