//! The entry points, one for each line of the kernel list.

use fmha_abi::{AppendParams, Job, MergeParams, PackMaskParams, Params, kernel_spec};

use crate::attention::element::{Bf16, F16};
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::load::TensorMaps;
use crate::ptx::tma::{TensorMapParam, tensor_map};
use crate::variant::Variant;

/// Whether `name` contains the filter of `build-ptx`. Other attention kernels are left empty.
const fn is_wanted(name: &str) -> bool {
    let Some(filter) = option_env!("FMHA_KERNEL_FILTER") else { return true };
    let (name, filter) = (name.as_bytes(), filter.as_bytes());
    let (mut start, mut matched) = (0, 0);
    while matched < filter.len() && start + matched < name.len() {
        let agrees = name[start + matched] == filter[matched];
        (start, matched) = if agrees { (start, matched + 1) } else { (start + 1, 0) };
    }
    matched == filter.len()
}

/// The body of an attention kernel. An array's length cannot come from a trait's constant, so the
/// steps of each tile go beside the variant.
macro_rules! attention {
    ($v:ty, $p:expr, $maps:expr, Sm90, Prefill, $($rest:tt),*) => {
        crate::sm90::prefill::run::<$v, { value_steps::<$v>() }, { key_steps::<$v>() }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, Sm100, Decode, $($rest:tt),*) => {
        crate::sm100::decode::run::<$v, { value_steps::<$v>() }, { key_steps::<$v>() }>($p, $maps)
    };
    ($v:ty, $p:expr, $maps:expr, Sm90, Decode, $dim:tt, 16, $vt:tt) => {
        attention!($v, $p, $maps, narrow)
    };
    ($v:ty, $p:expr, $maps:expr, Sm90, Decode, $dim:tt, 64, $vt:tt) => {
        attention!($v, $p, $maps, wide)
    };
    ($v:ty, $p:expr, $maps:expr, $consumer:ident) => {
        crate::sm90::decode::run::<$v, _>(
            $p,
            $maps,
            #[inline(always)]
            |piece, queries, cache| {
                use crate::sm90::$consumer::attend;
                attend::<$v, { value_steps::<$v>() }, { key_steps::<$v>() }>(
                    $p, piece, queries, cache,
                )
            },
        )
    };
}

const fn steps(columns: u32) -> usize {
    (columns / STEP_COLUMNS) as usize
}

const fn value_steps<V: Variant>() -> usize {
    steps(V::TILING.value_dim)
}

const fn key_steps<V: Variant>() -> usize {
    steps(V::TILING.keys / V::TILING.parts())
}

macro_rules! entry {
    ($name:ident: Sm90, $($job:tt),*) => {
        #[cfg(feature = "sm90")]
        entry!($name on Sm90: $($job),*);
    };
    ($name:ident: Sm100, $($job:tt),*) => {
        #[cfg(feature = "sm100")]
        entry!($name on Sm100: $($job),*);
    };
    ($name:ident on $chip:ident: Join, $element:ident) => {
        /// # Safety
        /// It follows a decode kernel that had these parameters and tiles `dim` wide.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(p: Params, dim: u32) {
            crate::merge::join::run::<$element>(&p, dim);
        }
    };
    ($name:ident on $chip:ident: Merge, $element:ident) => {
        /// # Safety
        /// The parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(p: MergeParams) {
            crate::small::merge::run::<$element>(&p);
        }
    };
    ($name:ident on $chip:ident: Append) => {
        /// # Safety
        /// The parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(p: AppendParams) {
            crate::small::append::run(&p);
        }
    };
    ($name:ident on $chip:ident: PackMask) => {
        /// # Safety
        /// The parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(p: PackMaskParams) {
            crate::small::pack_mask::run(&p);
        }
    };
    ($name:ident on $chip:ident: BoundMask) => {
        /// # Safety
        /// The parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(p: fmha_abi::BoundMaskParams) {
            crate::small::bound_mask::run(&p);
        }
    };
    ($name:ident on $chip:ident: Read) => {
        /// # Safety
        /// The range is live device memory, aligned to 16.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(address: u64, bytes: u64) {
            // SAFETY: the caller's promise.
            unsafe { crate::small::read::run(address, bytes) }
        }
    };
    ($name:ident on $chip:ident: $phase:ident, $element:ident, $($details:tt),*) => {
        /// # Safety
        /// The launch follows the kernel's `KernelSpec`, and the parameters describe live memory.
        #[unsafe(no_mangle)]
        unsafe extern "ptx-kernel" fn $name(_: TensorMapParam, _: TensorMapParam, p: Params) {
            struct This;
            impl Variant for This {
                type Element = $element;
                const SPEC: fmha_abi::Variant = match kernel_spec!($chip $phase, $element, $($details),*) {
                    Job::$phase(variant) => variant,
                    _ => unreachable!(),
                };
            }
            if const { is_wanted(stringify!($name)) } {
                let maps = TensorMaps { k: tensor_map!($name, 0), v: tensor_map!($name, 1) };
                attention!(This, &p, maps, $chip, $phase, $($details),*);
            }
        }
    };
}

macro_rules! entries {
    ($($name:ident: $($spec:tt),*;)*) => {
        $(entry!($name: $($spec),*);)*
    };
}

fmha_abi::with_kernels!(entries);
