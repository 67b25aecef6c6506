//! A kernel that only reads memory: the time that no attention kernel can be expected to beat.

use fmha_abi::READ_THREADS;

use crate::ptx::{block, global};

/// Reads `bytes`, rounded down to a multiple of 16.
///
/// # Safety
/// The range is live device memory, aligned to 16.
#[inline(always)]
pub unsafe fn run(address: u64, bytes: u64) {
    const IN_FLIGHT: u64 = 4;
    let stride = u64::from(block::count() * READ_THREADS) * 16;
    let mut offset = u64::from(block::index() * READ_THREADS + block::thread()) * 16;
    let mut checksum = 0;
    block::await_earlier_kernels();
    block::let_next_kernel_start();
    while offset + 16 <= bytes {
        let mut words = [[0; 4]; IN_FLIGHT as usize];
        for words in &mut words {
            if offset + 16 <= bytes {
                // SAFETY: inside the range.
                *words = unsafe { global::load_once(address + offset) };
            }
            offset += stride;
        }
        checksum = words.as_flattened().iter().fold(checksum, |sum, word| sum ^ word);
    }
    // ptxas would drop loads that nothing depends on.
    if checksum == 0x9e37_79b9 {
        block::let_next_kernel_start();
    }
}
