//! Copies slots or pages within a cache, for accepted drafts and for copy-on-write.
//!
//! A thread has the same item of every copy in a run. So the run needs no barrier to take place in order.

use core::array;
use core::hint::select_unpredictable;

use fmha_abi::{AUXILIARY_THREADS, CopyParams};

use super::slots;
use crate::arch::{cta, global, math, pdl};
use crate::tile::VECTOR_BYTES;

/// Copies that a thread has in flight.
const IN_FLIGHT: usize = 4;

/// These bits are NaN in every type.
const NAN: [u32; 4] = [u32::MAX; 4];

/// The kernel.
pub unsafe fn run(params: &CopyParams) {
    let (rest, item) = params.items.div_rem(cta::index() * AUXILIARY_THREADS + cta::thread());
    let (rest, head) = params.heads.div_rem(rest);
    let (rest, own_row) = params.rows.div_rem(rest);
    let (run, layer) = params.layers.div_rem(rest);
    pdl::launch_dependents();
    pdl::wait();
    if run >= params.runs {
        return;
    }
    let (mut cache, mut start) = (params.tensors[0], 0);
    for (&next, &end) in params.tensors[1..].iter().zip(&params.ends) {
        if item >= end {
            (cache, start) = (next, end);
        }
    }
    let is_word = item >= params.ends[1];
    let byte = (item - start) * if is_word { 4 } else { VECTOR_BYTES };
    let own = u64::from(layer) * params.layer_stride + u64::from(byte);
    let address = |slot| {
        slots::locate(&params.cache, slot)
            .map_or(0, |[page, row]| cache.at(page, row + own_row, head) + own)
    };

    let mut first = run * params.run_len;
    let end = (first + params.run_len).min(params.count);
    while first < end {
        math::keep_rolled();
        // Past the end, the last copy is made again.
        let pairs: [_; IN_FLIGHT] = array::from_fn(|nth| {
            let index = 2 * u64::from((first + nth as u32).min(end - 1));
            // SAFETY: each copy has a pair.
            [0, 1].map(|side| address(unsafe { slots::load(&params.pairs, index + side) }))
        });
        // SAFETY: an address that is not zero lies in the cache.
        let mut vectors = pairs.map(|[from, _]| unsafe {
            match is_word {
                true => [global::load_if::<32>(from != 0, from); 4],
                false => global::load_u32x4_if::<false>(from != 0, from),
            }
        });
        for (nth, [from, to]) in pairs.into_iter().enumerate() {
            // An earlier copy may have replaced what was loaded.
            for earlier in 0..nth {
                let is_replaced = pairs[earlier][1] == from;
                vectors[nth] = select_unpredictable(is_replaced, vectors[earlier], vectors[nth]);
            }
            vectors[nth] = select_unpredictable(from == 0, NAN, vectors[nth]);
            // SAFETY: likewise.
            unsafe {
                global::store_u32x4_if((to != 0) & !is_word, to, vectors[nth]);
                global::store_f32_if((to != 0) & is_word, to, f32::from_bits(vectors[nth][0]));
            }
        }
        first += IN_FLIGHT as u32;
    }
}
