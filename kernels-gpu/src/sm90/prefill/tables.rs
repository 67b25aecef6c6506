//! Reads the bias and the mask ahead of their use.
//!
//! The bias is as large as K or V. Each quad copies its own two rows into shared memory, a tile
//! ahead, so it needs no barrier beyond the warp. The mask's few words wait in registers.

use core::hint::cold_path;

use fmha_abi::{Params, Scores};

use crate::attention::element::Element;
use crate::attention::fragment::{self, Fragment, QUAD, STEP_COLUMNS};
use crate::attention::rows::OwnRows;
use crate::attention::tables::{Tables, WORD_KEYS, load_mask_word};
use crate::ptx::{global, math, shared, warp};
use crate::schedule::Piece;
use crate::variant::Variant;

const CHUNK_BYTES: u32 = 16;
const SWIZZLE_BYTES: u32 = 128;

/// The tables of one piece.
pub struct Ahead<'a> {
    own: OwnRows<'a>,
    bias_rows: [u64; 2],
    /// Each lane of a quad has one word of the tile, for each row.
    mask_words: [u32; 2],
    /// The first key of the tile after the one expected, or one past all keys.
    next_key: u32,
}

impl<'a> Ahead<'a> {
    /// Starts on the first tile.
    #[inline(always)]
    pub fn new<V: Variant>(p: &'a Params, piece: &Piece) -> Self {
        let own = piece.own_rows(p, V::TILING);
        let tables = Self {
            own,
            bias_rows: [
                own.get(0).table_address(&p.bias.tensor),
                own.get(1).table_address(&p.bias.tensor),
            ],
            mask_words: [0; 2],
            next_key: piece.first_key(V::TILING, 0),
        };
        if V::SCORES == Scores::Full && p.bias.tensor.address != 0 {
            tables.stage_bias();
        }
        tables
    }

    /// Gets ready for tile `index`.
    #[inline(always)]
    pub fn expect<V: Variant>(&mut self, piece: &Piece, index: u32) {
        const { assert!(matches!(V::SCORES, Scores::Plain) || V::TILING.keys <= QUAD * WORD_KEYS) };
        let is_last = index + 1 == piece.tile_count();
        self.next_key = if is_last { u32::MAX } else { piece.first_key(V::TILING, index + 1) };
        if V::SCORES == Scores::Full && self.own.p.mask.address != 0 {
            for half in 0..2 {
                let word = fragment::place() as usize;
                self.mask_words[half] =
                    load_mask_word(self.own, half, piece.first_key(V::TILING, index), word);
            }
        }
    }

    /// Where a row is staged. It starts [`swizzled`], which spreads rows over the banks.
    #[inline(always)]
    fn staged_row<const BYTES: u32>(&self, half: usize) -> u32 {
        let OwnRows { p, tiling, .. } = self.own;
        let row = fragment::row(tiling, half);
        shared::base()
            + p.rings.bias
            + row * tiling.bias_row_bytes(BYTES)
            + row * 8 * BYTES % SWIZZLE_BYTES
    }

    /// Copies the tile at `next_key`, with zeros past the sequence's keys.
    #[inline(always)]
    fn stage_bias(&self) {
        match self.own.p.bias.element_bytes {
            4 => self.stage_values::<4>(),
            _ => self.stage_values::<2>(),
        }
    }

    #[inline(always)]
    fn stage_values<const BYTES: u32>(&self) {
        let OwnRows { p, tiling, keys, .. } = self.own;
        let (row_bytes, skipped) = (tiling.keys * BYTES, u64::from(self.next_key * BYTES));
        let live_bytes = keys.saturating_sub(self.next_key).min(tiling.keys) * BYTES;
        let rows = [0, 1].map(
            #[inline(always)]
            |half| (self.staged_row::<BYTES>(half), self.bias_rows[half] + skipped),
        );
        // SAFETY: the quad has read what was staged, and a row has a value for each key.
        unsafe {
            if (p.bias.aligned != 0) & (live_bytes == row_bytes) {
                copy_chunks(rows[0], row_bytes, |_| CHUNK_BYTES);
                copy_chunks(rows[1], row_bytes, |_| CHUNK_BYTES);
            } else if (p.bias.aligned != 0) & live_bytes.is_multiple_of(CHUNK_BYTES) {
                cold_path();
                // A copy of part of a chunk would read all of it, perhaps past the tensor.
                let live = |offset| if offset < live_bytes { CHUNK_BYTES } else { 0 };
                copy_chunks(rows[0], row_bytes, live);
                copy_chunks(rows[1], row_bytes, live);
            } else {
                cold_path();
                copy_values::<BYTES>(rows[0], row_bytes, live_bytes);
                copy_values::<BYTES>(rows[1], row_bytes, live_bytes);
            }
        }
    }

    /// Adds a staged row, whose neighbouring values `load` reads in pairs.
    #[inline(always)]
    fn add_staged<const BYTES: u32, const STEPS: usize>(
        &self,
        tile: &mut Fragment<STEPS>,
        half: usize,
        load: impl Fn(u32) -> [f32; 2],
    ) {
        let own =
            self.staged_row::<BYTES>(half) + fragment::first_column(fragment::place()) * BYTES;
        for step in 0..STEPS {
            let pair = |column| load(swizzled(own, (step as u32 * STEP_COLUMNS + column) * BYTES));
            let ([a, b], [c, d]) = (pair(0), pair(8));
            tile.add_bias(half, step, [a, b, c, d]);
        }
    }
}

impl Tables for Ahead<'_> {
    #[inline(always)]
    fn add_bias<E: Element, const STEPS: usize>(&mut self, tile: &mut Fragment<STEPS>, _: u32) {
        shared::await_copies();
        // A branch for each row keeps ptxas from running out of registers with all loads at once.
        for half in 0..2 {
            warp::sync();
            if math::opaque(self.own.p.bias.element_bytes) == 4 {
                // SAFETY: the copies have landed.
                self.add_staged::<4, _>(tile, half, |from| unsafe { shared::load_f32x2(from) });
            } else {
                // SAFETY: likewise.
                let load = |from| E::unpack(unsafe { shared::load(from) });
                self.add_staged::<2, _>(tile, half, load);
            }
        }
        warp::sync();
        if self.next_key != u32::MAX {
            self.stage_bias();
        }
    }

    #[inline(always)]
    fn mask_word(&self, half: usize, _: u32, index: usize) -> u32 {
        warp::from_lane(self.mask_words[half], warp::lane() / QUAD * QUAD + index as u32)
    }
}

/// The address `offset` bytes on from `start`, in a staged row.
#[inline(always)]
fn swizzled(start: u32, offset: u32) -> u32 {
    (start ^ (offset % SWIZZLE_BYTES)) + offset / SWIZZLE_BYTES * SWIZZLE_BYTES
}

/// Starts this lane's part of copying a row of `bytes`. The chunk at `offset` has `live(offset)` of
/// them, and then zeros.
///
/// # Safety
/// The staged row is this quad's to write, and `from` is aligned to 16.
#[inline(always)]
unsafe fn copy_chunks((to, from): (u32, u64), bytes: u32, live: impl Fn(u32) -> u32) {
    let own = fragment::place() * CHUNK_BYTES;
    let (to, from) = (to ^ own, from + u64::from(own));
    for offset in (0..bytes).step_by((QUAD * CHUNK_BYTES) as usize) {
        // SAFETY: the caller's promise.
        unsafe {
            shared::copy_async(swizzled(to, offset), from + u64::from(offset), live(own + offset))
        };
    }
}

/// [`copy_chunks`] for a row that starts or ends inside a chunk. It waits for them, and is slow.
///
/// # Safety
/// The staged row is this quad's to write.
#[inline(always)]
unsafe fn copy_values<const BYTES: u32>((to, from): (u32, u64), bytes: u32, live: u32) {
    const IN_FLIGHT: u32 = 8;
    let mut first = 0;
    while first < math::opaque(bytes) {
        math::keep_rolled();
        let own = first + fragment::place() * 4;
        let (from, room) = (from + u64::from(own), live.saturating_sub(own));
        let mut words = [0; IN_FLIGHT as usize];
        for (offset, word) in (0..).step_by(QUAD as usize * 4).zip(&mut words) {
            let address = from + u64::from(offset);
            // SAFETY: the caller's promise.
            *word = unsafe {
                match BYTES {
                    4 => global::load_if::<32>(offset < room, address),
                    _ => {
                        global::load_if::<16>(offset < room, address)
                            | (global::load_if::<16>(offset + 2 < room, address + 2) << 16)
                    }
                }
            };
        }
        for (offset, &word) in (0..).step_by(QUAD as usize * 4).zip(&words) {
            // SAFETY: likewise.
            unsafe { shared::store(swizzled(to, own + offset), word) };
        }
        first += IN_FLIGHT * QUAD * 4;
    }
}
