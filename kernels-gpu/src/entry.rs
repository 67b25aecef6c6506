//! The entry points, one for each line of the kernel list.

use fmha_abi::{Chip, DecodeParams, Tiling};

use crate::attention::element::{Bf16, F16};
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::producer::TensorMaps;
use crate::ptx::tma::{TensorMapParam, tensor_map};
use crate::variant::Variant;

macro_rules! kernel {
    (sm100, $rows:tt, $variant:ty, $dim_steps:ident, $key_steps:ident, $p:expr, $maps:expr) => {
        crate::sm100::decode::run::<$variant, $dim_steps, $key_steps>($p, $maps)
    };
    (sm90, 16, $($rest:tt)*) => { kernel!(sm90::narrow, $($rest)*) };
    (sm90, 64, $($rest:tt)*) => { kernel!(sm90::wide, $($rest)*) };
    (sm90::$consumer:ident, $variant:ty, $dim_steps:ident, $key_steps:ident, $p:expr, $maps:expr) => {
        crate::sm90::decode::run::<$variant, _>($p, $maps, #[inline(always)] |piece, queries, cache| {
            crate::sm90::$consumer::attend::<$variant, $dim_steps, $key_steps>($p, piece, queries, cache)
        })
    };
}

macro_rules! entry {
    ($name:ident: Sm90, $($job:tt),*) => {
        #[cfg(feature = "sm90")]
        entry!($name in sm90 Sm90: $($job),*);
    };
    ($name:ident: Sm100, $($job:tt),*) => {
        #[cfg(feature = "sm100")]
        entry!($name in sm100 Sm100: $($job),*);
    };
    ($name:ident in $module:ident $chip:ident: Join, $element:ident) => {
        /// # Safety
        /// It follows a decode kernel that had these parameters and tiles `dim` wide.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(p: DecodeParams, dim: u32) {
            crate::merge::join::run::<$element>(&p, dim);
        }
    };
    ($name:ident in $module:ident $chip:ident: Read) => {
        /// # Safety
        /// The range is live device memory, aligned to 16.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(address: u64, bytes: u64) {
            // SAFETY: the caller's promise.
            unsafe { crate::read::run(address, bytes) }
        }
    };
    ($name:ident in $module:ident $chip:ident: Decode, $element:ident, $dim:literal, $rows:tt, $v_transposed:literal) => {
        /// # Safety
        /// The launch follows the kernel's `KernelSpec`, and the parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(_: TensorMapParam, _: TensorMapParam, p: DecodeParams) {
            struct This;
            impl Variant for This {
                type Element = $element;
                const TILING: Tiling = Tiling::of(Chip::$chip, $dim, $rows);
                const V_TRANSPOSED: bool = $v_transposed;
            }
            // An array's length cannot come from a trait's constant, so these go beside it.
            const DIM_STEPS: usize = ($dim / STEP_COLUMNS) as usize;
            const KEY_STEPS: usize = (This::TILING.keys / This::TILING.parts() / STEP_COLUMNS) as usize;
            let maps = TensorMaps { k: tensor_map!($name, 0), v: tensor_map!($name, 1) };
            kernel!($module, $rows, This, DIM_STEPS, KEY_STEPS, &p, maps);
        }
    };
}

macro_rules! entries {
    ($($name:ident: $($spec:tt),*;)*) => {
        $(entry!($name: $($spec),*);)*
    };
}

fmha_abi::with_kernels!(entries);
