//! Writes a step's new keys and values into their slots of the cache, in its format.

use fmha_abi::{AUXILIARY_THREADS, AppendParams};

use crate::arch::element::{Bf16, Element, F16};
use crate::arch::{cta, global, pdl, warp};
use crate::kv::format::{CacheFormat, with_format};

/// The kernel. Each warp has one head of one token, and each lane 16 bytes of its K and of its V at a time.
pub unsafe fn run(params: &AppendParams) {
    let row = cta::index() * (AUXILIARY_THREADS / warp::LANES) + warp::index();
    let (token, head) = params.heads.div_rem(row);
    pdl::launch_dependents();
    pdl::wait();
    if token >= params.tokens {
        return;
    }
    // SAFETY: every token has a slot. Its value is not trusted.
    let slot = unsafe { global::load_u32(params.slots + u64::from(token) * 4) };
    let scales = params.copies.map(|copy| {
        let address = copy.scale + u64::from(head) * copy.scale_stride;
        // SAFETY: if there are scales, every head has one.
        if copy.scale == 0 { 1.0 } else { f32::from_bits(unsafe { global::load_u32(address) }) }
    });
    let (page, place) = params.page_size.div_rem(slot);
    let in_cache = (slot as i32 >= 0) & (page < params.pages);
    let unpack = |pairs: [u32; 4]| {
        if params.from_f16 != 0 { pairs.map(F16::unpack) } else { pairs.map(Bf16::unpack) }
    };
    let mut first = 0;
    while first < params.copies[0].row_bytes.max(params.copies[1].row_bytes) {
        let (offset, mut vectors) = (first + u64::from(warp::lane()) * 16, [[0; 4]; 2]);
        for (copy, vector) in params.copies.iter().zip(&mut vectors) {
            if offset < copy.row_bytes {
                // SAFETY: the row has these bytes.
                *vector = unsafe { global::load_once(copy.from.at(0, token, head) + offset) };
            }
        }
        for (index, copy) in params.copies.iter().enumerate() {
            let (row, vector) = (copy.to.at(page, place, head), vectors[index]);
            let chosen = in_cache & (offset < copy.row_bytes);
            // SAFETY: the slot's row has those columns too.
            with_format!(params.format, F => unsafe { F::store(chosen, row, offset, vector, unpack, scales[index]) });
        }
        first += u64::from(warp::LANES) * 16;
    }
}
