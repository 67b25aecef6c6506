//! Reads the bias and the mask a tile ahead of their use.
//!
//! The bias is as large as K or V. Each quad copies its own two rows into shared memory, so it needs no
//! barrier beyond the warp. The mask's few words wait in registers.

use core::cell::Cell;
use core::hint::{cold_path, select_unpredictable};

use fmha_abi::{PANEL_BYTES, Scores};

use crate::arch::element::Element;
use crate::arch::{global, math, shared, warp};
use crate::attention::bias::{BiasAndMask, load_mask_word};
use crate::attention::mask::WORD_KEYS;
use crate::attention::pack_gqa::{ThreadLayout, ThreadRows};
use crate::kernel::{Kernel, Params};
use crate::producer::storage::SharedStorage;
use crate::scheduler::WorkTile;
use crate::tile::{self, Fragment, QUAD, STEP, VECTOR_BYTES};

/// The bias and the mask of one work tile.
pub(super) struct Prefetched<'a, K> {
    rows: ThreadRows<'a, K>,
    bias_rows: [u64; 2],
    /// Each lane of a quad has one word of the tile, for each row.
    mask_words: [u32; 2],
    /// The first key of the tile after the one expected, or one past all keys.
    next_key: u32,
}

impl<'a, K: Kernel> Prefetched<'a, K> {
    const HAS_ANY: bool = matches!(K::CONFIG.scores, Scores::Full);

    /// Starts on the first tile.
    pub fn new(params: &'a Params, work: &WorkTile) -> Self {
        let rows = work.thread_rows::<K>(params);
        let bias_row = |r| rows.get(r).unpacked_address(&params.bias.tensor);
        let bias_rows = [bias_row(0), bias_row(1)];
        let inputs =
            Self { rows, bias_rows, mask_words: [0; 2], next_key: work.first_key::<K>(params, 0) };
        if Self::HAS_ANY && params.bias.tensor.address != 0 {
            inputs.stage_bias();
        }
        inputs
    }

    /// Gets ready for tile `n`, the next in turn, and gives its first key. Where that comes from a list, it
    /// too has been read ahead.
    pub fn expect(&mut self, work: &WorkTile, n: u32) -> u32 {
        const { assert!(!Self::HAS_ANY || K::CONFIG.keys <= QUAD * WORD_KEYS) };
        let (params, first_key) = (self.rows.params(), self.next_key);
        if !Self::HAS_ANY {
            return work.first_key::<K>(params, n);
        }
        self.next_key =
            if n + 1 == work.kv_tiles() { u32::MAX } else { work.first_key::<K>(params, n + 1) };
        if params.mask.address != 0 {
            for r in 0..2 {
                self.mask_words[r] =
                    load_mask_word(self.rows, r, first_key, tile::quad_lane() as usize);
            }
        }
        first_key
    }

    /// Where a row is staged. It starts [`swizzled`], which spreads rows over the banks.
    fn staged_row<const BYTES: u32>(&self, r: usize) -> u32 {
        let (start, row) =
            (SharedStorage::<K>::new(self.rows.params()).scratch(), ThreadLayout::<K>::row(r));
        start + row * K::CONFIG.bias_row_bytes(BYTES) + row * 8 * BYTES % PANEL_BYTES
    }

    /// Copies the tile at `next_key`, with zeros past the sequence's keys.
    fn stage_bias(&self) {
        match self.rows.params().bias.element_bytes {
            4 => self.stage_values::<4>(),
            _ => self.stage_values::<2>(),
        }
    }

    fn stage_values<const BYTES: u32>(&self) {
        let is_aligned = self.rows.params().bias.aligned != 0;
        let (row_bytes, skipped) = (K::CONFIG.keys * BYTES, u64::from(self.next_key * BYTES));
        let live_bytes = self.rows.keys().saturating_sub(self.next_key).min(K::CONFIG.keys) * BYTES;
        let rows = [0, 1].map(|r| (self.staged_row::<BYTES>(r), self.bias_rows[r] + skipped));
        // SAFETY: the quad has read what was staged, and a row has a value for each key.
        unsafe {
            if is_aligned & (live_bytes == row_bytes) {
                copy_vectors(rows[0], row_bytes, |_| VECTOR_BYTES);
                copy_vectors(rows[1], row_bytes, |_| VECTOR_BYTES);
            } else if is_aligned & live_bytes.is_multiple_of(VECTOR_BYTES) {
                cold_path();
                // A copy of part of a vector would read all of it, perhaps past the tensor.
                let live = |offset| if offset < live_bytes { VECTOR_BYTES } else { 0 };
                copy_vectors(rows[0], row_bytes, live);
                copy_vectors(rows[1], row_bytes, live);
            } else {
                cold_path();
                copy_values::<BYTES>(rows[0], row_bytes, live_bytes);
                copy_values::<BYTES>(rows[1], row_bytes, live_bytes);
            }
        }
    }

    /// Adds a staged row, whose neighbouring values `load` reads in pairs.
    fn add_staged<const BYTES: u32, const N: usize>(
        &self,
        s: &mut Fragment<N>,
        r: usize,
        load: impl Fn(u32) -> [f32; 2],
    ) {
        let own = self.staged_row::<BYTES>(r) + tile::first_column() * BYTES;
        for step in 0..N {
            let pair = |column| load(swizzled(own, (step as u32 * STEP + column) * BYTES));
            let (bias, scores) = ([pair(0), pair(8)], s.get(r, step));
            s.set(
                r,
                step,
                core::array::from_fn(|index| math::add(scores[index], bias[index / 2][index % 2])),
            );
        }
    }
}

impl<K: Kernel> BiasAndMask for Prefetched<'_, K> {
    fn add_bias<const N: usize>(&mut self, s: &mut Fragment<N>) {
        // A bias of -inf hides even a score that is NaN or +inf. Testing each would take a tenth of the time.
        let (is_unusual, mut spoilt) = (may_not_be_finite(s), [0; 2]);
        if is_unusual {
            cold_path();
            for r in 0..2 {
                let bits = Cell::new(0);
                s.update(r, |score, offset| {
                    let is_usable = score < f32::INFINITY;
                    bits.set(
                        bits.get() | u32::from(!is_usable) << tile::own_columns_before(offset),
                    );
                    select_unpredictable(is_usable, score, 0.0)
                });
                spoilt[r] = math::opaque(bits.get());
            }
        }
        shared::wait_copies();
        // A branch for each row keeps ptxas from running out of registers with all loads at once.
        for r in 0..2 {
            warp::sync();
            if math::opaque(self.rows.params().bias.element_bytes) == 4 {
                // SAFETY: the copies have landed.
                self.add_staged::<4, _>(s, r, |from| unsafe { shared::load_f32x2(from) });
            } else {
                self.add_staged::<2, _>(s, r, |from| {
                    // SAFETY: likewise.
                    K::Element::unpack(unsafe { shared::load(from) })
                });
            }
        }
        warp::sync();
        if is_unusual {
            cold_path();
            for r in 0..2 {
                s.update(r, |score, offset| {
                    let was_spoilt = spoilt[r] & 1 << tile::own_columns_before(offset) != 0;
                    select_unpredictable(was_spoilt & (score != f32::NEG_INFINITY), f32::NAN, score)
                });
            }
        }
        if self.next_key != u32::MAX {
            self.stage_bias();
        }
    }

    fn mask_word(&self, r: usize, index: usize) -> u32 {
        warp::from_lane(self.mask_words[r], warp::lane() / QUAD * QUAD + index as u32)
    }
}

/// False only if all the warp's scores are finite. One multiply-add looks at two.
fn may_not_be_finite<const N: usize>(s: &Fragment<N>) -> bool {
    let mut sums = [0.0; 4];
    for values in &s.0 {
        for (pair, sum) in sums.iter_mut().enumerate() {
            *sum = math::fma(values[2 * pair], values[2 * pair + 1], *sum);
        }
    }
    warp::any(!((sums[0] + sums[1]) + (sums[2] + sums[3])).is_finite())
}

/// The address `offset` bytes on from `start`, in a staged row.
fn swizzled(start: u32, offset: u32) -> u32 {
    (start ^ (offset % PANEL_BYTES)) + offset / PANEL_BYTES * PANEL_BYTES
}

/// Starts this lane's part of copying a row of `bytes`. The vector at `offset` has `live(offset)` of
/// them, and then zeros.
///
/// # Safety
/// The staged row is this quad's to write, and `from` is aligned to 16.
unsafe fn copy_vectors((to, from): (u32, u64), bytes: u32, live: impl Fn(u32) -> u32) {
    let own = tile::quad_lane() * VECTOR_BYTES;
    let (to, from) = (to ^ own, from + u64::from(own));
    for offset in (0..bytes).step_by((QUAD * VECTOR_BYTES) as usize) {
        // SAFETY: the caller's promise.
        unsafe {
            shared::copy_async(swizzled(to, offset), from + u64::from(offset), live(own + offset))
        };
    }
}

/// [`copy_vectors`] for a row that starts or ends inside a vector. It waits for them, and is slow.
///
/// # Safety
/// The staged row is this quad's to write.
unsafe fn copy_values<const BYTES: u32>((to, from): (u32, u64), bytes: u32, live: u32) {
    const IN_FLIGHT: u32 = 8;
    let mut first = 0;
    while first < math::opaque(bytes) {
        math::keep_rolled();
        let own = first + tile::quad_lane() * 4;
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
