//! Shared memory, addressed by `u32`, and copies into it that need no tensor map.

use core::arch::{asm, global_asm};

global_asm!(".extern .shared .align 1024 .b8 dyn_smem[];");

/// The start of the CTA's shared memory.
pub fn base() -> u32 {
    let address;
    // SAFETY: only takes an address.
    unsafe { asm!("mov.u32 {}, dyn_smem;", out(reg32) address, options(pure, nomem)) };
    address
}

/// Loads a word.
///
/// # Safety
/// `address` is aligned, and no one is writing there.
pub unsafe fn load(address: u32) -> u32 {
    let value;
    asm!("ld.shared.b32 {}, [{}];", out(reg32) value, in(reg32) address);
    value
}

/// Stores a word.
///
/// # Safety
/// `address` is aligned, and no one else is using those bytes.
pub unsafe fn store(address: u32, value: u32) {
    asm!("st.shared.b32 [{}], {};", in(reg32) address, in(reg32) value);
}

/// A variable that one warp keeps in shared memory, to spare a register. Its lanes all use it together.
#[derive(Clone, Copy)]
pub struct WarpVariable(u32);

impl WarpVariable {
    /// # Safety
    /// `address` is four aligned bytes that only this warp uses.
    pub unsafe fn at(address: u32) -> Self {
        Self(address)
    }

    /// What was last set.
    pub fn get(self) -> u32 {
        // SAFETY: the variable is this warp's.
        let value = unsafe { load(self.0) };
        super::warp::sync();
        value
    }

    /// All lanes give the same `value`.
    pub fn set(self, value: u32) {
        // SAFETY: the variable is this warp's.
        unsafe { store(self.0, value) };
        super::warp::sync();
    }

    /// Likewise.
    pub fn add(self, amount: u32) {
        self.set(self.get() + amount);
    }
}

/// Starts filling 16 bytes: the first `bytes` from global memory, and the rest with zeros.
///
/// # Safety
/// As for [`store`]; and `from` is aligned to 16, with 16 live bytes unless `bytes` is zero.
pub unsafe fn copy_async(to: u32, from: u64, bytes: u32) {
    asm!("cp.async.cg.shared.global [{}], [{}], 16, {};", in(reg32) to, in(reg64) from, in(reg32) bytes);
}

/// If `chosen`, the same for four bytes, which are aligned to that.
///
/// # Safety
/// Likewise, if it is chosen.
pub unsafe fn copy_word_async_if(chosen: bool, to: u32, from: u64, bytes: u32) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p cp.async.ca.shared.global [{}], [{}], 4, {}; }}",
        in(reg32) u32::from(chosen), in(reg32) to, in(reg64) from, in(reg32) bytes,
    );
}

/// If `chosen`, [`copy_async`] for all 16 bytes if `is_live`, and else for none. There is no branch.
///
/// # Safety
/// Likewise, if it is chosen.
#[cfg(feature = "sm80")]
pub unsafe fn copy_async_if(chosen: bool, is_live: bool, to: u32, from: u64) {
    asm!(
        "{{ .reg .pred p, q; setp.ne.b32 p, {}, 0; setp.eq.b32 q, {}, 0; @p cp.async.cg.shared.global [{}], [{}], 16, q; }}",
        in(reg32) u32::from(chosen), in(reg32) u32::from(is_live), in(reg32) to, in(reg64) from,
    );
}

/// Waits for this thread's [`copy_async`] calls.
pub fn wait_copies() {
    // SAFETY: only waits.
    unsafe { asm!("cp.async.wait_all;") }
}

/// Orders the ordinary accesses that this thread has made or seen before those of TMA and the tensor
/// cores.
pub fn fence_async_proxy() {
    if super::IS_HOPPER_OR_LATER {
        // SAFETY: only orders.
        unsafe { asm!("fence.proxy.async.shared::cta;") }
    }
}

/// Loads two floats.
///
/// # Safety
/// `address` is aligned to 8, and no one is writing there.
pub unsafe fn load_f32x2(address: u32) -> [f32; 2] {
    let (a, b);
    asm!("ld.shared.v2.f32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg32) address);
    [a, b]
}

/// Stores two floats.
///
/// # Safety
/// `address` is aligned to 8, and no one else is using those bytes.
pub unsafe fn store_f32x2(address: u32, [a, b]: [f32; 2]) {
    asm!("st.shared.v2.f32 [{}], {{{}, {}}};", in(reg32) address, in(reg32) a, in(reg32) b);
}

/// Loads four floats.
///
/// # Safety
/// `address` is aligned to 16, and no one is writing there.
pub unsafe fn load_f32x4(address: u32) -> [f32; 4] {
    let (a, b, c, d);
    asm!(
        "ld.shared.v4.f32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address,
    );
    [a, b, c, d]
}

/// Stores four floats.
///
/// # Safety
/// `address` is aligned to 16, and no one else is using those bytes.
pub unsafe fn store_f32x4(address: u32, [a, b, c, d]: [f32; 4]) {
    asm!(
        "st.shared.v4.f32 [{}], {{{}, {}, {}, {}}};",
        in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// Loads four words.
///
/// # Safety
/// As for [`load_f32x4`].
pub unsafe fn load_u32x4(address: u32) -> [u32; 4] {
    load_f32x4(address).map(f32::to_bits)
}

/// Stores four words.
///
/// # Safety
/// As for [`store_f32x4`].
pub unsafe fn store_u32x4(address: u32, words: [u32; 4]) {
    store_f32x4(address, words.map(f32::from_bits));
}
