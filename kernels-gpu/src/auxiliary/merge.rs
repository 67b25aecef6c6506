//! Merges finished results of the same queries over different keys.

use fmha_abi::{AUXILIARY_THREADS, MergeParams, Part};

use crate::arch::element::Element;
use crate::arch::math::fma;
use crate::arch::{cta, global, pdl};
use crate::attention::softmax::RowStats;

/// The kernel. Each thread has eight columns of a row.
pub unsafe fn run<E: Element>(params: &MergeParams) {
    let vector = u64::from(cta::index()) * u64::from(AUXILIARY_THREADS) + u64::from(cta::thread());
    let row = vector / params.vectors.max(1);
    pdl::launch_dependents();
    pdl::wait();
    if row >= u64::from(params.rows) {
        return;
    }
    let (token, head) = params.heads.div_rem(row as u32);
    let (outer, token) = params.tokens.div_rem(token);
    let in_lse = u64::from((outer * params.heads.get() + head) * params.tokens.get() + token) * 4;
    let (mut stats, mut sums) = (RowStats::EMPTY, [0.0; 8]);
    for &Part { out, lse } in params.parts.iter().take(params.count as usize) {
        // SAFETY: every part has this row.
        let (lse, pairs) = unsafe {
            (f32::from_bits(global::load_u32(lse + in_lse)), global::load_once(out + vector * 16))
        };
        // A part that saw nothing may hold anything.
        if lse != f32::NEG_INFINITY {
            let (factor, weight) = (stats.raise(lse), stats.relative(lse));
            stats.sum += weight;
            for (sum, &value) in sums.iter_mut().zip(pairs.map(E::unpack).as_flattened()) {
                *sum = fma(value, weight, *sum * factor);
            }
        }
    }
    let factor = stats.inverse();
    let pairs = [0, 2, 4, 6].map(|index| E::pack(sums[index] * factor, sums[index + 1] * factor));
    // SAFETY: so has the result.
    unsafe {
        global::store_u32x4_if(true, params.whole.out + vector * 16, pairs);
        if params.whole.lse != 0 && vector == row * params.vectors {
            global::store_u32(params.whole.lse + in_lse, stats.lse().to_bits());
        }
    }
}
