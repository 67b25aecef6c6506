//! Writes a step's new keys and values into their slots of the cache, quantised if it is e4m3.

use fmha_abi::{AppendParams, SMALL_THREADS};

use crate::attention::element::{Bf16, Element, F16};
use crate::ptx::{block, e4m3, global, narrow, warp};

/// The kernel. Each warp has one head of one token, and each lane 16 bytes of its K and of its V at a time.
#[inline(always)]
pub fn run(p: &AppendParams) {
    let row = block::index() * (SMALL_THREADS / warp::LANES) + warp::index();
    let (token, head) = p.heads.div_rem(row);
    block::let_next_kernel_start();
    block::await_earlier_kernels();
    if token >= p.tokens {
        return;
    }
    // SAFETY: every token has a slot. Its value is not trusted.
    let slot = unsafe { global::load_u32(p.slots + u64::from(token) * 4) };
    let scales = p.copies.map(|copy| {
        let address = copy.scale + u64::from(head) * copy.scale_stride;
        // SAFETY: if there are scales, every head has one.
        if copy.scale == 0 { 1.0 } else { f32::from_bits(unsafe { global::load_u32(address) }) }
    });
    let (page, place) = p.page_size.div_rem(slot);
    let in_cache = (slot as i32 >= 0) & (page < p.pages);
    let mut first = 0;
    while first < p.copies[0].row_bytes.max(p.copies[1].row_bytes) {
        let (offset, mut chunks) = (first + u64::from(warp::lane()) * 16, [[0; 4]; 2]);
        for (copy, chunk) in p.copies.iter().zip(&mut chunks) {
            if offset < copy.row_bytes {
                // SAFETY: the row has these bytes.
                *chunk = unsafe { global::load_once(copy.from.at(0, token, head) + offset) };
            }
        }
        for (index, copy) in p.copies.iter().enumerate() {
            let (row, chunk) = (copy.to.at(page, place, head), chunks[index]);
            let chosen = in_cache & (offset < copy.row_bytes);
            if p.quantises == 0 {
                // SAFETY: so has the slot's row.
                unsafe { global::store_u32x4_if(chosen, row + offset, chunk) };
            } else if chosen {
                let bytes = quantise(p, chunk, scales[index]);
                // SAFETY: the slot's row has a byte for every two of them.
                unsafe { narrow::store_bytes_if(true, row + offset / 2, bytes) };
            }
        }
        first += u64::from(warp::LANES) * 16;
    }
}

/// It divides, as a product with the reciprocal would round some ties the other way.
#[inline(always)]
fn quantise(p: &AppendParams, chunk: [u32; 4], scale: f32) -> [u32; 2] {
    let [a, b, c, d] =
        if p.from_f16 != 0 { chunk.map(F16::unpack) } else { chunk.map(Bf16::unpack) };
    let word = |[a, b]: [f32; 2], [c, d]: [f32; 2]| {
        e4m3::pack([a / scale, b / scale, c / scale, d / scale])
    };
    [word(a, b), word(c, d)]
}
