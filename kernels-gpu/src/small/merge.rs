//! Merges finished results of the same queries over different keys.

use fmha_abi::{MergeParams, Part, SMALL_THREADS};

use crate::attention::element::Element;
use crate::attention::softmax::Mass;
use crate::ptx::math::fma;
use crate::ptx::{block, global};

/// The kernel. Each thread has eight columns of a row.
#[inline(always)]
pub fn run<E: Element>(p: &MergeParams) {
    let chunk = u64::from(block::index()) * u64::from(SMALL_THREADS) + u64::from(block::thread());
    let row = chunk / p.chunks.max(1);
    block::let_next_kernel_start();
    block::await_earlier_kernels();
    if row >= u64::from(p.rows) {
        return;
    }
    let (mut mass, mut sums) = (Mass::NONE, [0.0; 8]);
    for &Part { out, lse } in p.parts.iter().take(p.count as usize) {
        // SAFETY: every part has this row.
        let (lse, pairs) = unsafe {
            (f32::from_bits(global::load_u32(lse + row * 4)), global::load_once(out + chunk * 16))
        };
        // A part that saw nothing may hold anything.
        if lse != f32::NEG_INFINITY {
            let (factor, weight) = (mass.raise(lse), mass.relative(lse));
            mass.sum += weight;
            for (sum, &value) in sums.iter_mut().zip(pairs.map(E::unpack).as_flattened()) {
                *sum = fma(value, weight, *sum * factor);
            }
        }
    }
    let factor = mass.inverse();
    let pairs = [0, 2, 4, 6].map(|index| E::pack(sums[index] * factor, sums[index + 1] * factor));
    // SAFETY: so has the result.
    unsafe {
        global::store_u32x4_if(true, p.whole.out + chunk * 16, pairs);
        if p.whole.lse != 0 && chunk == row * p.chunks {
            global::store_u32(p.whole.lse + row * 4, mass.lse().to_bits());
        }
    }
}
