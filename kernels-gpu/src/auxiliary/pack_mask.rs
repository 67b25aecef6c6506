//! Packs a mask of one byte for each key into one of a bit.

use fmha_abi::{AUXILIARY_THREADS, PackMaskParams};

use crate::arch::{cta, global, pdl, warp};

/// The kernel. A warp makes 32 words at a time, each from one vote.
pub unsafe fn run(params: &PackMaskParams) {
    const LANES: u64 = warp::LANES as u64;
    let (lane, row_words) = (u64::from(warp::lane()), params.keys.div_ceil(LANES).max(1));
    let threads = u64::from(cta::count()) * u64::from(AUXILIARY_THREADS);
    let mut first =
        u64::from(cta::index()) * u64::from(AUXILIARY_THREADS) + u64::from(warp::index()) * LANES;
    pdl::wait();
    pdl::launch_dependents();
    while first < params.rows * row_words {
        let (mut row, mut key) = (first / row_words, first % row_words * LANES + lane);
        let mut bools = [0; LANES as usize];
        for bool in &mut bools {
            let inside = (row < params.rows) & (key < params.keys);
            // SAFETY: inside the mask.
            *bool = unsafe { global::load_if::<8>(inside, params.bools + row * params.keys + key) };
            let ends_row = key + LANES >= row_words * LANES;
            (row, key) = if ends_row { (row + 1, lane) } else { (row, key + LANES) };
        }
        let mut own_word = 0;
        for (index, &bool) in (0..).zip(&bools) {
            let word = warp::ballot(bool != 0);
            own_word = if index == lane { word } else { own_word };
        }
        if first + lane < params.rows * row_words {
            // SAFETY: inside the packed mask.
            unsafe { global::store_u32(params.words + (first + lane) * 4, own_word) };
        }
        first += threads;
    }
}
