//! Packs a mask of one byte for each key into one of a bit.

use fmha_abi::{PackMaskParams, SMALL_THREADS};

use crate::ptx::{block, global, warp};

/// The kernel. A warp makes 32 words at a time, each from one vote.
#[inline(always)]
pub fn run(p: &PackMaskParams) {
    const LANES: u64 = warp::LANES as u64;
    let (lane, row_words) = (u64::from(warp::lane()), p.keys.div_ceil(LANES).max(1));
    let threads = u64::from(block::count()) * u64::from(SMALL_THREADS);
    let mut first =
        u64::from(block::index()) * u64::from(SMALL_THREADS) + u64::from(warp::index()) * LANES;
    block::await_earlier_kernels();
    block::let_next_kernel_start();
    while first < p.rows * row_words {
        let (mut row, mut key) = (first / row_words, first % row_words * LANES + lane);
        let mut bools = [0; LANES as usize];
        for bool in &mut bools {
            let inside = (row < p.rows) & (key < p.keys);
            // SAFETY: inside the mask.
            *bool = unsafe { global::load_if::<8>(inside, p.bools + row * p.keys + key) };
            let ends_row = key + LANES >= row_words * LANES;
            (row, key) = if ends_row { (row + 1, lane) } else { (row, key + LANES) };
        }
        let mut own_word = 0;
        for (index, &bool) in (0..).zip(&bools) {
            let word = warp::ballot(bool != 0);
            own_word = if index == lane { word } else { own_word };
        }
        if first + lane < p.rows * row_words {
            // SAFETY: inside the packed mask.
            unsafe { global::store_u32(p.words + (first + lane) * 4, own_word) };
        }
        first += threads;
    }
}
