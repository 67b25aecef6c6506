//! Hopper's tensor cores: asynchronous products of 64 rows by 16 columns, by a whole warpgroup.

#![allow(unsafe_op_in_unsafe_fn, reason = "each body is one instruction")]

use core::arch::asm;

use fmha_abi::Element;

use crate::ptx::descriptor::Descriptor;

const DESCRIPTOR_VERSION: u64 = 0;

unsafe extern "unadjusted" {
    /// Orders earlier register accesses before the products that follow.
    #[link_name = "llvm.nvvm.wgmma.fence.sync.aligned"]
    pub safe fn fence();
    /// Closes a group of products.
    #[link_name = "llvm.nvvm.wgmma.commit_group.sync.aligned"]
    pub safe fn commit();
    #[link_name = "llvm.nvvm.wgmma.wait_group.sync.aligned"]
    safe fn wait_group(pending: u64);
}

/// Waits for every committed group but the `LATEST`.
#[inline(always)]
pub fn wait<const LATEST: u64>() {
    wait_group(LATEST);
}

/// Keeps LLVM from moving accesses to these registers across a [`fence`] or [`wait`].
#[inline(always)]
pub fn pin(registers: &mut [f32]) {
    for register in registers {
        // SAFETY: assembles to nothing.
        unsafe { asm!("/* {} */", inout(reg32) * register) };
    }
}

/// [`pin`], for packed operands.
#[inline(always)]
pub fn pin_packed(registers: &mut [u32]) {
    for register in registers {
        // SAFETY: assembles to nothing.
        unsafe { asm!("/* {} */", inout(reg32) * register) };
    }
}

/// The type of both operands. A product is always 32 bytes deep.
#[derive(Clone, Copy)]
pub enum Operands {
    /// 16-bit floats.
    Half(Element),
    /// e4m3. The sums keep only about 14 bits.
    E4m3,
    /// int8. The sums are the bits of an i32.
    Int8,
}

/// An f32 accumulator, with eight registers for each 16 columns.
///
/// # Safety
/// For all products: the whole warpgroup calls them after a [`fence`], and leaves accumulator and
/// operands alone until a [`commit`] and a [`wait`].
pub trait Accumulator {
    /// Starts `self = a * b^T`, added to `self` if `KEEP` is 1.
    unsafe fn multiply_shared<const KEEP: u32>(
        &mut self,
        of: Operands,
        a: Descriptor,
        b: Descriptor,
    );

    /// Likewise for e4m3, with `a` in registers.
    unsafe fn multiply_e4m3_registers<const KEEP: u32>(&mut self, a: [u32; 4], b: Descriptor);

    /// Starts `self += a * b` if `PLAIN_B` is 1, and `self += a * b^T` if it is 0.
    unsafe fn multiply_registers<const PLAIN_B: u32>(
        &mut self,
        of: Element,
        a: [u32; 4],
        b: Descriptor,
    );
}

macro_rules! product {
    ($of:ident, $($rest:tt)*) => {
        match $of {
            Element::Bf16 => product!(@ "k16.f32.bf16.bf16", $($rest)*),
            Element::F16 => product!(@ "k16.f32.f16.f16", $($rest)*),
        }
    };
    (@ $form:literal, $d:ident, $n:literal, [$($step:literal)*], $tail:literal, $($operands:tt)*) => {
        asm!(
            concat!(
                "wgmma.mma_async.sync.aligned.m64n", $n, $form,
                " {{{}, {}, {}, {}, {}, {}, {}, {}", $(crate::ptx::eight_more!($step),)* "}}, ", $tail,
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
            #[inline(always)]
            unsafe fn multiply_shared<const KEEP: u32>(&mut self, of: Operands, a: Descriptor, b: Descriptor) {
                let (a, b) = (a.bits(DESCRIPTOR_VERSION), b.bits(DESCRIPTOR_VERSION));
                match of {
                    Operands::Half(of) => product!(of, self, $n, $later_steps, "{}, {}, {}, 1, 1, 0, 0;",
                        in(reg64) a, in(reg64) b, const KEEP),
                    Operands::E4m3 => product!(@ "k32.f32.e4m3.e4m3", self, $n, $later_steps, "{}, {}, {}, 1, 1;",
                        in(reg64) a, in(reg64) b, const KEEP),
                    Operands::Int8 => product!(@ "k32.s32.s8.s8", self, $n, $later_steps, "{}, {}, {};",
                        in(reg64) a, in(reg64) b, const KEEP),
                }
            }

            #[inline(always)]
            unsafe fn multiply_e4m3_registers<const KEEP: u32>(&mut self, a: [u32; 4], b: Descriptor) {
                product!(@ "k32.f32.e4m3.e4m3", self, $n, $later_steps, "{{{}, {}, {}, {}}}, {}, {}, 1, 1;",
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b.bits(DESCRIPTOR_VERSION), const KEEP)
            }

            #[inline(always)]
            unsafe fn multiply_registers<const PLAIN_B: u32>(&mut self, of: Element, a: [u32; 4], b: Descriptor) {
                product!(of, self, $n, $later_steps, "{{{}, {}, {}, {}}}, {}, 1, 1, 1, {};",
                    in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3], in(reg64) b.bits(DESCRIPTOR_VERSION), const PLAIN_B)
            }
        }
    };
}

accumulator!(64, [1 2 3]);
accumulator!(80, [1 2 3 4]);
accumulator!(96, [1 2 3 4 5]);
accumulator!(112, [1 2 3 4 5 6]);
accumulator!(128, [1 2 3 4 5 6 7]);
accumulator!(192, [1 2 3 4 5 6 7 8 9 10 11]);
accumulator!(256, [1 2 3 4 5 6 7 8 9 10 11 12 13 14 15]);
