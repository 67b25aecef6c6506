//! MMAs by a single warp, on operands in its registers, and the loads that feed them.
//!
//! They are `asm!`, so callers keep them in a straight line with a `warp::sync`.

use core::arch::asm;

use fmha_abi::Element;

/// Loads four 8 x 8 matrices, whose rows the lanes name in order; or their transposes.
///
/// # Safety
/// Each lane's `address` is 16 aligned bytes of shared memory that no one is writing.
pub unsafe fn ldmatrix(address: u32, transposed: bool) -> [u32; 4] {
    let (a, b, c, d);
    macro_rules! load {
        ($form:literal) => {
            asm!(
                concat!("ldmatrix.sync.aligned.m8n8.x4", $form, ".shared.b16 {{{}, {}, {}, {}}}, [{}];"),
                out(reg32) a, out(reg32) b, out(reg32) c, out(reg32) d, in(reg32) address,
            )
        };
    }
    if transposed {
        load!(".trans")
    } else {
        load!("")
    }
    [a, b, c, d]
}

/// The reverse of [`ldmatrix`], without a transposition.
///
/// # Safety
/// Each lane's `address` is 16 aligned bytes of shared memory that no one else is using.
pub unsafe fn stmatrix(address: u32, [a, b, c, d]: [u32; 4]) {
    asm!(
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [{}], {{{}, {}, {}, {}}};",
        in(reg32) address, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}

/// `d += a * b`, all 16 x 16. `b` is its left eight columns, top then bottom, and then its right.
pub fn mma(of: Element, d: &mut [f32; 8], a: [u32; 4], b: [u32; 4]) {
    macro_rules! multiply {
        ($type:literal, $side:ident) => {
            asm!(
                concat!(
                    "mma.sync.aligned.m16n8k16.row.col.f32.", $type, ".", $type, ".f32 ",
                    "{{{0}, {1}, {2}, {3}}}, {{{4}, {5}, {6}, {7}}}, {{{8}, {9}}}, {{{0}, {1}, {2}, {3}}};",
                ),
                inout(reg32) d[4 * $side], inout(reg32) d[4 * $side + 1],
                inout(reg32) d[4 * $side + 2], inout(reg32) d[4 * $side + 3],
                in(reg32) a[0], in(reg32) a[1], in(reg32) a[2], in(reg32) a[3],
                in(reg32) b[2 * $side], in(reg32) b[2 * $side + 1],
            )
        };
    }
    for side in 0..2 {
        // SAFETY: touches only its operands.
        unsafe {
            match of {
                Element::Bf16 => multiply!("bf16", side),
                Element::F16 => multiply!("f16", side),
            }
        }
    }
}
