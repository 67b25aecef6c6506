//! The entry points, one for each line of the chip's list of kernels.

use fmha_abi::{Config, Job};

use crate::arch::element::{Bf16, F16};
#[cfg(feature = "tma")]
use crate::arch::tma::{TensorMapParam as Map, tensor_map};
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::tile::STEP;

/// The function that each family of attention kernels runs.
#[rustfmt::skip]
mod family {
    #[cfg(any(feature = "sm80", feature = "sm89"))]
    pub use crate::mma_sync::decode::run as AmpereDecode;
    #[cfg(feature = "sm80")]
    pub use crate::mma_sync::prefill::run as AmperePrefill;
    #[cfg(feature = "tma")]
    pub use crate::mma_sync::{decode::run as MmaSyncDecode, mla::run as MmaSyncMla};
    #[cfg(feature = "tcgen05")]
    pub use crate::tcgen05::{decode::run as Tcgen05Decode, decode::run_mla as Tcgen05Mla, pair::run as Tcgen05MlaPair, prefill::run as Tcgen05Prefill, prefill::run_widening as Tcgen05Widening};
    #[cfg(feature = "wgmma")]
    pub use crate::wgmma::{decode::run as WgmmaDecode, fp8::run as WgmmaFp8, mla::run as WgmmaMla, mla::run_seesaw as WgmmaSeesaw, prefill::run as WgmmaPrefill, widening::run as WgmmaWidening};
}

/// Whether `name`, which ends in a comma, is among those that `build-ptx` asks for. Other kernels are left empty.
const fn is_wanted(name: &str) -> bool {
    let Some(wanted) = option_env!("FMHA_KERNELS_TO_BUILD") else { return true };
    let (name, wanted) = (name.as_bytes(), wanted.as_bytes());
    let (mut start, mut matched) = (0, 0);
    while matched < name.len() && start + matched < wanted.len() {
        let agrees = wanted[start + matched] == name[matched];
        (start, matched) = if agrees { (start, matched + 1) } else { (start + 1, 0) };
    }
    matched == name.len()
}

/// An entry point with these parameters and this body.
macro_rules! export {
    ([$($name:tt)*], $parameters:tt, $body:expr) => {
        const _: () = {
            /// # Safety
            /// The launch follows the kernel's `KernelSpec`, and the parameters describe live memory.
            #[unsafe(export_name = concat!($($name),*))]
            #[allow(unsafe_op_in_unsafe_fn, reason = "each body has this same contract")]
            unsafe extern "ptx-kernel" fn entry $parameters {
                if const { is_wanted(concat!($($name,)* ",")) } {
                    $body
                }
            }
        };
    };
}

macro_rules! entry {
    ($name:tt $element:ident Combine {}) => {
        export!($name, (params: fmha_abi::Params, dim: u32, vectors: u32, ways_log2: u32), {
            crate::combine::kernel::run::<$element>(&Params::new(params), dim, vectors, ways_log2)
        });
    };
    ($name:tt $element:ident CombineQueue {}) => {
        export!($name, (params: fmha_abi::Params, dim: u32), {
            crate::combine::queue::run::<$element>(&Params::new(params), dim)
        });
    };
    ($name:tt $element:ident Merge {}) => {
        export!($name, (params: fmha_abi::MergeParams), {
            crate::auxiliary::merge::run::<$element>(&params)
        });
    };
    ($name:tt $element:ident Quantise { dim: $dim:literal }) => {
        export!($name, (params: fmha_abi::QuantiseParams), {
            crate::auxiliary::quantise::run::<$element, { $dim / 64 }>(&params)
        });
    };
    ($name:tt $element:ident Append {}) => {
        export!($name, (params: fmha_abi::AppendParams), {
            crate::auxiliary::append::run(&params)
        });
    };
    ($name:tt $element:ident CopySlots {}) => {
        export!($name, (params: fmha_abi::CopyParams), {
            crate::auxiliary::copy::run(&params)
        });
    };
    ($name:tt $element:ident PackMask {}) => {
        export!($name, (params: fmha_abi::PackMaskParams), {
            crate::auxiliary::pack_mask::run(&params)
        });
    };
    ($name:tt $element:ident ListTiles {}) => {
        export!($name, (params: fmha_abi::ListTilesParams), {
            crate::auxiliary::list_tiles::run(&params)
        });
    };
    ($name:tt $element:ident $family:ident $fields:tt) => {
        #[cfg(feature = "tma")]
        export!($name, (_: Map, _: Map, _: Map, _: Map, params: fmha_abi::Params), {
            let maps = TensorMaps {
                k: tensor_map!($name, 0),
                v: tensor_map!($name, 1),
                compressed: tensor_map!($name, 2),
                q: tensor_map!($name, 3),
            };
            attend!($element $family $fields, params, maps)
        });
        #[cfg(not(feature = "tma"))]
        export!($name, (params: fmha_abi::Params), {
            attend!($element $family $fields, params, TensorMaps::NONE)
        });
    };
}

/// The body of an attention kernel.
macro_rules! attend {
    ($element:ident $family:ident $fields:tt, $params:ident, $maps:expr) => {{
        const CONFIG: Config = match fmha_abi::job!($element, $family $fields) {
            Job::Attend(config) => config,
            _ => unreachable!(),
        };
        #[derive(Clone, Copy)]
        struct This;
        impl Kernel for This {
            type Element = $element;
            const CONFIG: Config = CONFIG;
        }
        // Generic code cannot size an array by its `CONFIG`, so it is told the steps in a warp's Q, S and O.
        family::$family::<
            This,
            { (CONFIG.head_dim / STEP) as usize },
            { (CONFIG.keys / CONFIG.key_splits() / STEP) as usize },
            { (CONFIG.value_dim / CONFIG.column_splits() / STEP) as usize },
        >(&Params::new($params), $maps)
    }};
}

macro_rules! entries {
    ($chip:ident, $($name:tt: $element:ident, $family:ident $fields:tt;)*) => {
        $(entry!($name $element $family $fields);)*
    };
}

#[cfg(feature = "sm80")]
fmha_abi::sm80_kernels!(entries);
#[cfg(feature = "sm89")]
fmha_abi::sm89_kernels!(entries);
#[cfg(feature = "sm90")]
fmha_abi::sm90_kernels!(entries);
#[cfg(feature = "sm100")]
fmha_abi::sm100_kernels!(entries);
