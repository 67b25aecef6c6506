//! The entry points, one for each line of the kernel list.

use fmha_abi::{
    AppendParams, BoundMaskParams, Job, MergeParams, PackMaskParams, Params, kernel_spec,
};

use crate::attention::element::{Bf16, F16};
use crate::merge::join;
use crate::pipeline::load::TensorMaps;
use crate::ptx::tma::{TensorMapParam as Map, tensor_map};
use crate::variant::Variant;
use crate::{chip, small};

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
            unsafe extern "ptx-kernel" fn entry $parameters {
                if const { is_wanted(concat!($($name,)* ",")) } {
                    $body
                }
            }
        };
    };
}

macro_rules! entry {
    ($name:tt on $chip:ident: Join, $element:ident) => {
        export!($name, (p: Params, dim: u32, quartets: u32), join::run::<$element>(&p, dim, quartets));
    };
    ($name:tt on $chip:ident: Merge, $element:ident) => {
        export!($name, (p: MergeParams), small::merge::run::<$element>(&p));
    };
    ([$($name:tt)*] on $chip:ident: Quantise, $element:ident, $dim:literal) => {
        export!([$($name)*], (p: fmha_abi::QuantiseParams), {
            small::quantise::run::<$element, { $dim / fmha_abi::PANEL_COLUMNS as usize }>(&p);
        });
    };
    ($name:tt on $chip:ident: Append) => {
        export!($name, (p: AppendParams), small::append::run(&p));
    };
    ($name:tt on $chip:ident: PackMask) => {
        export!($name, (p: PackMaskParams), small::pack_mask::run(&p));
    };
    ($name:tt on $chip:ident: BoundMask) => {
        export!($name, (p: BoundMaskParams), small::bound_mask::run(&p));
    };
    ($name:tt on $chip:ident: Read) => {
        // SAFETY: the range is live memory.
        export!($name, (address: u64, bytes: u64), unsafe { small::read::run(address, bytes) });
    };
    ([$($name:tt)*] on $chip:ident: $family:ident, $element:ident, $sizes:tt, $flags:tt) => {
        export!([$($name)*], (_: Map, _: Map, _: Map, _: Map, p: Params), {
            struct This;
            impl Variant for This {
                type Element = $element;
                const SPEC: fmha_abi::Variant = match kernel_spec!($chip $family, $element, $sizes, $flags) {
                    Job::Attend(variant) => variant,
                    _ => unreachable!(),
                };
            }
            let maps = TensorMaps {
                k: tensor_map!([$($name)*], 0),
                v: tensor_map!([$($name)*], 1),
                compressed: tensor_map!([$($name)*], 2),
                q: tensor_map!([$($name)*], 3),
            };
            chip::attention!(This, &p, maps, $family, $sizes);
        });
    };
}

macro_rules! entries {
    ($($name:tt: $chip:ident, $($job:tt),*;)*) => {
        $(chip::if_own! { $chip, entry!($name on $chip: $($job),*); })*
    };
}

fmha_abi::with_kernels!(entries);
