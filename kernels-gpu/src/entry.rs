//! The entry points, one for each line of the kernel list.

use fmha_abi::{DecodeParams, Tiling};

use crate::attention::element::{Bf16, F16};
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::producer::TensorMaps;
use crate::ptx::tma::{TensorMapParam, tensor_map};

macro_rules! entry {
    (Sm90, $($rest:tt)*) => {
        #[cfg(feature = "sm90")]
        entry!(@ sm90, $($rest)*);
    };
    (@ $chip:ident, $name:ident, $element:ident, $dim:literal, $v_transposed:literal) => {
        /// # Safety
        /// The launch follows the kernel's `KernelSpec`, and the parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(_: TensorMapParam, _: TensorMapParam, p: DecodeParams) {
            const DIM_STEPS: usize = ($dim / STEP_COLUMNS) as usize;
            const KEY_STEPS: usize = (Tiling::of($dim).keys / STEP_COLUMNS) as usize;
            let maps = TensorMaps { k: tensor_map!($name, 0), v: tensor_map!($name, 1) };
            crate::$chip::decode::run::<$element, DIM_STEPS, KEY_STEPS, $v_transposed>(&p, maps);
        }
    };
}

macro_rules! entries {
    ($($name:ident: $chip:ident, $element:ident, $dim:literal, $v_transposed:literal;)*) => {
        $(entry!($chip, $name, $element, $dim, $v_transposed);)*
    };
}

fmha_abi::with_decode_kernels!(entries);
