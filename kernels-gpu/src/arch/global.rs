//! Loads, stores and atomics on global memory.
//!
//! No load takes the read-only path (`ld.global.nc`): ptxas may lift such a load above the wait for
//! the kernel that writes it.
//!
//! # Safety
//! For every function here, `address` is live device memory, aligned to the size of the access,
//! unless it is not `chosen`.

use core::arch::asm;

/// Loads a word, and has L2 fetch its neighbours: tables are read front to back. It bypasses L1,
/// which could keep what was read before the previous kernel ended.
pub unsafe fn load_u32(address: u64) -> u32 {
    let value;
    asm!("ld.relaxed.gpu.global.L2::256B.b32 {}, [{}];", out(reg32) value, in(reg64) address);
    value
}

/// [`load_u32`] through L1, for what is read often, and only once the previous kernel has ended.
pub unsafe fn load_u32_cached(address: u64) -> u32 {
    let value;
    asm!("ld.global.L2::256B.b32 {}, [{}];", out(reg32) value, in(reg64) address);
    value
}

/// Loads `BITS` bits, 8, 16 or 32, through L1 if `chosen`, and else gives zero. There is no branch.
pub unsafe fn load_if<const BITS: u32>(chosen: bool, address: u64) -> u32 {
    let mut value = 0;
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p ld.global.u{} {}, [{}]; }}",
        in(reg32) u32::from(chosen), const BITS, inout(reg32) value, in(reg64) address,
    );
    value
}

/// Loads 16 bytes that will not be needed again.
pub unsafe fn load_once(address: u64) -> [u32; 4] {
    let (a, b, c, d);
    asm!(
        "ld.global.cs.v4.b32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
    );
    [a, b, c, d]
}

/// Likewise 8 bytes.
pub unsafe fn load_pair_once(address: u64) -> [u32; 2] {
    let (a, b);
    asm!("ld.global.cs.v2.b32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg64) address);
    [a, b]
}

/// Loads two floats from L2, where other CTAs' stores land.
pub unsafe fn load_f32x2(address: u64) -> [f32; 2] {
    let (a, b);
    asm!("ld.global.cg.v2.f32 {{{}, {}}}, [{}];", out(reg32) a, out(reg32) b, in(reg64) address);
    [a, b]
}

/// Loads four floats from L2, where other CTAs' stores land.
pub unsafe fn load_f32x4(address: u64) -> [f32; 4] {
    let (a, b, c, d);
    asm!(
        "ld.global.cg.v4.f32 {{{}, {}, {}, {}}}, [{}];",
        out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg64) address,
    );
    [a, b, c, d]
}

/// Stores a word.
pub unsafe fn store_u32(address: u64, value: u32) {
    asm!("st.global.b32 [{}], {};", in(reg64) address, in(reg32) value);
}

/// Stores the lowest byte of a word.
pub unsafe fn store_u8(address: u64, value: u32) {
    asm!("st.global.u8 [{}], {};", in(reg64) address, in(reg32) value);
}

/// Stores 16 bytes, in the threads where `chosen` holds. A predicate keeps the warp together.
pub unsafe fn store_u32x4_if(chosen: bool, address: u64, [a, b, c, d]: [u32; 4]) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.v4.b32 [{}], {{{}, {}, {}, {}}}; }}",
        in(reg32) u32::from(chosen), in(reg64) address,
        in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// Stores four floats.
pub unsafe fn store_f32x4(address: u64, [a, b, c, d]: [f32; 4]) {
    asm!(
        "st.global.v4.f32 [{}], {{{}, {}, {}, {}}};",
        in(reg64) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// Adds one to a counter, or returns it to zero from `last`, and gives its old value. Publishes
/// what this thread has seen, and shows it what earlier callers had.
pub unsafe fn count_up_to(address: u64, last: u32) -> u32 {
    let old;
    asm!(
        "atom.acq_rel.gpu.global.inc.u32 {}, [{}], {};",
        out(reg32) old, in(reg64) address, in(reg32) last,
    );
    old
}

/// Adds to a counter of 64 bits, and gives its old value. It orders nothing.
pub unsafe fn fetch_add(address: u64, amount: u64) -> u64 {
    let old;
    asm!("atom.relaxed.gpu.global.add.u64 {}, [{}], {};", out(reg64) old, in(reg64) address, in(reg64) amount);
    old
}

/// Adds to a counter. It orders nothing.
pub unsafe fn add(address: u64, amount: u32) {
    asm!("red.relaxed.gpu.global.add.u32 [{}], {};", in(reg64) address, in(reg32) amount);
}

/// Asks L2 to fetch the line at `address`.
pub unsafe fn prefetch(address: u64) {
    asm!("prefetch.global.L2 [{}];", in(reg64) address);
}

/// The same if `chosen`.
#[cfg(feature = "tma")]
pub unsafe fn prefetch_if(chosen: bool, address: u64) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p prefetch.global.L2 [{}]; }}",
        in(reg32) u32::from(chosen), in(reg64) address,
    );
}

/// The same as far as L1, if `chosen`.
pub unsafe fn prefetch_to_l1_if(chosen: bool, address: u64) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p prefetch.global.L1 [{}]; }}",
        in(reg32) u32::from(chosen), in(reg64) address,
    );
}

macro_rules! load_u32x4_if {
    ($cache:literal, $chosen:ident, $address:ident) => {{
        let [mut a, mut b, mut c, mut d] = [0; 4];
        asm!(
            "{{ .reg .pred p; setp.ne.b32 p, {}, 0;",
            concat!("@p ld.global", $cache, ".v4.b32 {{{}, {}, {}, {}}}, [{}]; }}"),
            in(reg32) u32::from($chosen),
            inout(reg32) a, inout(reg32) b, inout(reg32) c, inout(reg32) d, in(reg64) $address,
        );
        [a, b, c, d]
    }};
}

/// Loads 16 bytes if `chosen`, and else gives zeros. L2 tries to keep them if they are needed `AGAIN`.
pub unsafe fn load_u32x4_if<const AGAIN: bool>(chosen: bool, address: u64) -> [u32; 4] {
    if AGAIN {
        load_u32x4_if!(".cg", chosen, address)
    } else {
        load_u32x4_if!(".cs", chosen, address)
    }
}

/// The same through L1, for bytes that share their sectors with other loads.
#[cfg(feature = "tma")]
pub unsafe fn load_u32x4_cached_if(chosen: bool, address: u64) -> [u32; 4] {
    load_u32x4_if!("", chosen, address)
}

/// Stores eight bytes if `chosen`.
pub unsafe fn store_u32x2_if(chosen: bool, address: u64, [a, b]: [u32; 2]) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.v2.b32 [{}], {{{}, {}}}; }}",
        in(reg32) u32::from(chosen), in(reg64) address, in(reg32) a, in(reg32) b,
    );
}

/// Stores a float if `chosen`.
pub unsafe fn store_f32_if(chosen: bool, address: u64, value: f32) {
    asm!(
        "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p st.global.f32 [{}], {}; }}",
        in(reg32) u32::from(chosen), in(reg64) address, in(reg32) value,
    );
}
