//! Hopper's tensor cores: asynchronous MMAs of 64 rows by 16 columns, by a whole warpgroup.

use core::arch::asm;

use fmha_abi::Element;

use super::descriptor::Descriptor;

const DESCRIPTOR_VERSION: u64 = 0;

unsafe extern "unadjusted" {
    /// Orders earlier register accesses before the MMAs that follow.
    #[link_name = "llvm.nvvm.wgmma.fence.sync.aligned"]
    pub safe fn fence();
    /// Closes a group of MMAs.
    #[link_name = "llvm.nvvm.wgmma.commit_group.sync.aligned"]
    pub safe fn commit();
    #[link_name = "llvm.nvvm.wgmma.wait_group.sync.aligned"]
    safe fn wait_group(pending: u64);
}

/// Waits for every committed group but the `LATEST`.
pub fn wait<const LATEST: u64>() {
    wait_group(LATEST);
}

/// Keeps LLVM from moving accesses to these registers across a [`fence`] or [`wait`].
pub fn pin(registers: &mut [f32]) {
    for register in registers {
        // SAFETY: assembles to nothing.
        unsafe { asm!("/* {} */", inout(reg32) * register) };
    }
}

/// [`pin`], for packed operands.
pub fn pin_packed(registers: &mut [u32]) {
    for register in registers {
        // SAFETY: assembles to nothing.
        unsafe { asm!("/* {} */", inout(reg32) * register) };
    }
}

/// The type of both operands. An MMA is always 32 bytes deep.
#[derive(Clone, Copy)]
pub enum Operands {
    /// 16-bit floats.
    Half(Element),
    /// e4m3. The results keep only about 14 bits.
    E4m3,
    /// int8. The results are the bits of an i32.
    Int8,
}

/// An f32 accumulator, with eight registers for each 16 columns. `ss` takes both operands from shared
/// memory, and `rs` the left one from registers.
///
/// # Safety
/// For all MMAs: the whole warpgroup calls them after a [`fence`], and leaves accumulator and
/// operands alone until a [`commit`] and a [`wait`].
pub trait Accumulator {
    /// Starts `self = a * b^T`, added to `self` if `KEEP` is 1.
    unsafe fn mma_ss<const KEEP: u32>(&mut self, of: Operands, a: Descriptor, b: Descriptor);

    /// [`Self::mma_rs`] with `a` in shared memory.
    unsafe fn add_ss<const PLAIN_B: u32>(&mut self, of: Element, a: Descriptor, b: Descriptor);

    /// [`Self::mma_ss`] for e4m3, with `a` in registers.
    unsafe fn mma_rs_e4m3<const KEEP: u32>(&mut self, a: [u32; 4], b: Descriptor);

    /// Starts `self += a * b` if `PLAIN_B` is 1, and `self += a * b^T` if it is 0.
    unsafe fn mma_rs<const PLAIN_B: u32>(&mut self, of: Element, a: [u32; 4], b: Descriptor);
}

macro_rules! mma {
    ($of:ident, $($rest:tt)*) => {
        match $of {
            Element::Bf16 => mma!(@ "k16.f32.bf16.bf16", $($rest)*),
            Element::F16 => mma!(@ "k16.f32.f16.f16", $($rest)*),
        }
    };
    (@ $form:literal, $d:ident, $n:literal, [$($step:literal)*], $tail:literal, $($operands:tt)*) => {
        asm!(
            concat!(
                "wgmma.mma_async.sync.aligned.m64n", $n, $form,
                " {{{}, {}, {}, {}, {}, {}, {}, {}", $(super::eight_more!($step),)* "}}, ", $tail,
            ),
            inout(reg32) $d[0][0], inout(reg32) $d[0][1], inout(reg32) $d[0][2], inout(reg32) $d[0][3],
            inout(reg32) $d[0][4], inout(reg32) $d[0][5], inout(reg32) $d[0][6], inout(reg32) $d[0][7],
            $(
                inout(reg32) $d[$step][0], inout(reg32) $d[$step][1], inout(reg32) $d[$step][2],
                inout(reg32) $d[$step][3], inout(reg32) $d[$step][4], inout(reg32) $d[$step][5],
                inout(reg32) $d[$step][6], inout(reg32) $d[$step][7],
            )*
            $($operands)*
        )
    };
}

macro_rules! accumulator {
    ($n:literal, $later_steps:tt) => {
        impl Accumulator for [[f32; 8]; $n / 16] {
            unsafe fn mma_ss<const KEEP: u32>(&mut self, of: Operands, a: Descriptor, b: Descriptor) {
                let (a, b) = (a.bits(DESCRIPTOR_VERSION), b.bits(DESCRIPTOR_VERSION));
                match of {
                    Operands::Half(of) => mma!(of, self, $n, $later_steps, "{}, {}, {}, 1, 1, 0, 0;",
                        in(reg64) a, in(reg64) b, const KEEP),
                    Operands::E4m3 => mma!(@ "k32.f32.e4m3.e4m3", self, $n, $later_steps, "{}, {}, {}, 1, 1;",
                        in(reg64) a, in(reg64) b, const KEEP),
                    Operands::Int8 => mma!(@ "k32.s32.s8.s8", self, $n, $later_steps, "{}, {}, {};",
                        in(reg64) a, in(reg64) b, const KEEP),
                }
            }
            unsafe fn add_ss<const PLAIN_B: u32>(&mut self, of: Element, a: Descriptor, b: Descriptor) {
                mma!(of, self, $n, $later_steps, "{}, {}, 1, 1, 1, 0, {};",
                    in(reg64) a.bits(DESCRIPTOR_VERSION), in(reg64) b.bits(DESCRIPTOR_VERSION), const PLAIN_B)
            }
            unsafe fn mma_rs_e4m3<const KEEP: u32>(&mut self, a: [u32; 4], b: Descriptor) {
                mma!(@ "k32.f32.e4m3.e4m3", self, $n, $later_steps, "{{{}, {}, {}, {}}}, {}, {}, 1, 1;",
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b.bits(DESCRIPTOR_VERSION), const KEEP)
            }
            unsafe fn mma_rs<const PLAIN_B: u32>(&mut self, of: Element, a: [u32; 4], b: Descriptor) {
                mma!(of, self, $n, $later_steps, "{{{}, {}, {}, {}}}, {}, 1, 1, 1, {};",
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b.bits(DESCRIPTOR_VERSION), const PLAIN_B)
            }
        }
    };
}

accumulator!(32, [1]);
accumulator!(48, [1 2]);
accumulator!(64, [1 2 3]);
accumulator!(80, [1 2 3 4]);
accumulator!(96, [1 2 3 4 5]);
accumulator!(112, [1 2 3 4 5 6]);
accumulator!(128, [1 2 3 4 5 6 7]);
accumulator!(192, [1 2 3 4 5 6 7 8 9 10 11]);
accumulator!(256, [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15]);
