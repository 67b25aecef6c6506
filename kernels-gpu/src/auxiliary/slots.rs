//! The slots and positions that a caller gives as integers. None is trusted.

use fmha_abi::{Integers, Slots};

use crate::arch::global;

/// Entry `index`. One of 64 bits keeps its sign, and becomes the nearest i32.
///
/// # Safety
/// There is such an entry.
pub unsafe fn load(integers: &Integers, index: u64) -> i32 {
    let (address, is_wide) = (integers.address + index * integers.bytes, integers.bytes == 8);
    // SAFETY: the caller's promise.
    let [low, high] = unsafe {
        [global::load_if::<32>(true, address), global::load_if::<32>(is_wide, address + 4)]
    };
    let [low, high] = [low as i32, high as i32];
    if !is_wide || high == low >> 31 { low } else { i32::MAX ^ high >> 31 }
}

/// The page of a `slot` and its row there, if the cache has it. None has the largest i32.
pub fn locate(cache: &Slots, slot: i32) -> Option<[u32; 2]> {
    let (page, row) = cache.page_size.div_rem(slot as u32);
    ((0..i32::MAX).contains(&slot) & (page < cache.pages)).then_some([page, row])
}
