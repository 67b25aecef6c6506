//! Finds the keys between which each row of a mask has its bits, so that prefill can skip the rest.

use fmha_abi::{AUXILIARY_THREADS, BoundMaskParams};

use crate::arch::{cta, global, pdl, warp};
use crate::attention::mask::WORD_KEYS;

/// The kernel. Each warp has one row.
pub unsafe fn run(params: &BoundMaskParams) {
    const IN_FLIGHT: u32 = 4;
    let number = cta::index() * (AUXILIARY_THREADS / warp::LANES) + warp::index();
    let (outer, query) = params.queries.div_rem(number);
    let (sequence, head) = params.heads.div_rem(outer);
    pdl::launch_dependents();
    pdl::wait();
    if sequence >= params.batch {
        return;
    }
    let row = params.mask.at(sequence, query, head);
    let (mut start, mut end, mut first) = (u32::MAX, 0, 0);
    while first < params.words {
        let words: [(u32, u32); IN_FLIGHT as usize] = core::array::from_fn(|round| {
            let word = first + round as u32 * warp::LANES + warp::lane();
            // SAFETY: inside the row.
            (word, unsafe { global::load_if::<32>(word < params.words, row + u64::from(word) * 4) })
        });
        for (word, bits) in words {
            start = start.min(if bits != 0 { word * WORD_KEYS } else { u32::MAX });
            end = end.max(if bits != 0 { (word + 1) * WORD_KEYS } else { 0 });
        }
        first += IN_FLIGHT * warp::LANES;
    }
    let bounds = [warp::min(start), warp::max(end)];
    if warp::elect() {
        // SAFETY: there is an entry for each row.
        unsafe {
            global::store_f32x2(params.bounds.at(sequence, query, head), bounds.map(f32::from_bits))
        };
    }
}
