//! The entry points, one for each line of the kernel list.

use fmha_abi::{DecodeParams, Tiling};

use crate::attention::element::{Bf16, F16};
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::producer::TensorMaps;
use crate::ptx::tma::{TensorMapParam, tensor_map};
use crate::variant::Variant;

macro_rules! entry {
    (Sm90, 16, $($rest:tt)*) => {
        #[cfg(feature = "sm90")]
        entry!(sm90::decode::narrow, 16, $($rest)*);
    };
    (Sm90, 64, $($rest:tt)*) => {
        #[cfg(feature = "sm90")]
        entry!(sm90::decode::wide, 64, $($rest)*);
    };
    ($($kernel:ident)::+, $rows:tt, $name:ident, $element:ident, $dim:literal, $v_transposed:literal) => {
        /// # Safety
        /// The launch follows the kernel's `KernelSpec`, and the parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(_: TensorMapParam, _: TensorMapParam, p: DecodeParams) {
            struct This;
            impl Variant for This {
                type Element = $element;
                const TILING: Tiling = Tiling::of($dim, $rows);
                const V_TRANSPOSED: bool = $v_transposed;
            }
            // An array's length cannot come from a trait's constant, so these go beside it.
            const DIM_STEPS: usize = ($dim / STEP_COLUMNS) as usize;
            const KEY_STEPS: usize = (This::TILING.keys / This::TILING.parts() / STEP_COLUMNS) as usize;
            let maps = TensorMaps { k: tensor_map!($name, 0), v: tensor_map!($name, 1) };
            crate::$($kernel)::+::<This, DIM_STEPS, KEY_STEPS>(&p, maps);
        }
    };
}

macro_rules! entries {
    ($($name:ident: $chip:ident, $element:ident, $dim:literal, $rows:tt, $v_transposed:literal;)*) => {
        $(entry!($chip, $rows, $name, $element, $dim, $v_transposed);)*
    };
}

fmha_abi::with_decode_kernels!(entries);
