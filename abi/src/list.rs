//! The list of kernels.

use crate::KernelSpec;

/// Hands the list of kernels to the macro `$then`, one `[name parts]: chip, job, details;` for each.
///
/// The details of attention are its element, the sizes for [`Tiling::new`](crate::Tiling::new), and
/// flags, which are methods of [`Variant`](crate::Variant). The sizes are `[dim, rows]` for decode,
/// `[dim, value dim, rows, keys]` for prefill and `[dim]` for wide heads.
#[macro_export]
macro_rules! with_kernels {
    ($then:ident) => {
        $crate::expand_kernels! {
            $then,
            for each element {
                "decode_sm90" "_d64_r16": Sm90, Decode, [64, 16], [];
                "decode_sm90" "_d128_r16": Sm90, Decode, [128, 16], [];
                "decode_sm90" "_d192_r16": Sm90, Decode, [192, 16], [];
                "decode_sm90" "_d256_r16": Sm90, Decode, [256, 16], [];
                "decode_sm90" "_d64_r64": Sm90, Decode, [64, 64], [];
                "decode_sm90" "_d128_r64": Sm90, Decode, [128, 64], [];
                "decode_sm90" "_d192_r64": Sm90, Decode, [192, 64], [];
                "decode_sm90" "_d256_r64": Sm90, Decode, [256, 64], [];
                "decode_sm90" "_d64_r16_vt": Sm90, Decode, [64, 16], [transposed];
                "decode_sm90" "_d128_r16_vt": Sm90, Decode, [128, 16], [transposed];
                "decode_sm90" "_d192_r16_vt": Sm90, Decode, [192, 16], [transposed];
                "decode_sm90" "_d256_r16_vt": Sm90, Decode, [256, 16], [transposed];
                "decode_sm90" "_d64_r64_vt": Sm90, Decode, [64, 64], [transposed];
                "decode_sm90" "_d128_r64_vt": Sm90, Decode, [128, 64], [transposed];
                "decode_sm90" "_d192_r64_vt": Sm90, Decode, [192, 64], [transposed];
                "decode_sm90" "_d256_r64_vt": Sm90, Decode, [256, 64], [transposed];
                "decode_sm90" "_d128_r16_sparse": Sm90, Decode, [128, 16], [sparse];
                "decode_sm90" "_d256_r16_sparse": Sm90, Decode, [256, 16], [sparse];
                "decode_sm90" "_d64_r16_e4m3": Sm90, Decode, [64, 16], [e4m3_cache];
                "decode_sm90" "_d128_r16_e4m3": Sm90, Decode, [128, 16], [e4m3_cache];
                "decode_sm90" "_d256_r16_e4m3": Sm90, Decode, [256, 16], [e4m3_cache];
                "decode_sm90" "_d512_r16_e4m3": Sm90, Decode, [512, 16], [e4m3_cache];
                "decode_sm90" "_d576_r16_e4m3": Sm90, Decode, [576, 16], [e4m3_cache];
                "prefill_sm90" "_d64": Sm90, Prefill, [64, 64, 192, 128], [plain];
                "prefill_sm90" "_d128": Sm90, Prefill, [128, 128, 128, 128], [plain];
                "prefill_sm90" "_d192v128": Sm90, Prefill, [192, 128, 128, 128], [plain];
                "prefill_sm90" "_d192": Sm90, Prefill, [192, 192, 128, 112], [plain];
                "prefill_sm90" "_d256": Sm90, Prefill, [256, 256, 128, 80], [plain];
                "prefill_sm90" "_d64_full": Sm90, Prefill, [64, 64, 128, 128], [];
                "prefill_sm90" "_d128_full": Sm90, Prefill, [128, 128, 128, 96], [];
                "prefill_sm90" "_d192_full": Sm90, Prefill, [192, 192, 128, 64], [];
                "prefill_sm90" "_d256_full": Sm90, Prefill, [256, 256, 128, 64], [];
                "prefill_sm90" "_d64_skip": Sm90, Prefill, [64, 64, 192, 128], [plain skips];
                "prefill_sm90" "_d128_skip": Sm90, Prefill, [128, 128, 128, 128], [plain skips];
                "prefill_sm90" "_d256_skip": Sm90, Prefill, [256, 256, 128, 80], [plain skips];
                "prefill_sm90" "_d128_general": Sm90, Prefill, [128, 128, 128, 96], [general];
                "prefill_sm90" "_d256_general": Sm90, Prefill, [256, 256, 128, 64], [general];
                "prefill_sm90" "_d128_sage": Sm90, EightBit, [128, 128, 192, 128], [plain sage];
                "prefill_sm90" "_d256_sage": Sm90, EightBit, [256, 256, 128, 128], [plain sage];
                "prefill_sm90" "_d128_sage_full": Sm90, EightBit, [128, 128, 128, 64], [sage];
                "prefill_sm90" "_d256_sage_full": Sm90, EightBit, [256, 256, 128, 64], [sage];
                "wide_sm90" "_d512": Sm90, Wide, [512], [];
                "wide_sm90" "_d576": Sm90, Wide, [576], [];
                "wide_sm90" "_d512_vt": Sm90, Wide, [512], [transposed];
                "join_sm90" "": Sm90, Join;
                "merge_sm90" "": Sm90, Merge;
                "quantise_sm90" "_d64": Sm90, Quantise, 64;
                "quantise_sm90" "_d128": Sm90, Quantise, 128;
                "quantise_sm90" "_d256": Sm90, Quantise, 256;

                "decode_sm100" "_d64_r16": Sm100, Decode, [64, 16], [];
                "decode_sm100" "_d128_r16": Sm100, Decode, [128, 16], [];
                "decode_sm100" "_d64_r64": Sm100, Decode, [64, 64], [];
                "decode_sm100" "_d128_r64": Sm100, Decode, [128, 64], [];
                "decode_sm100" "_d192_r64": Sm100, Decode, [192, 64], [];
                "decode_sm100" "_d256_r64": Sm100, Decode, [256, 64], [];
                "decode_sm100" "_d64_r16_vt": Sm100, Decode, [64, 16], [transposed];
                "decode_sm100" "_d128_r16_vt": Sm100, Decode, [128, 16], [transposed];
                "decode_sm100" "_d64_r64_vt": Sm100, Decode, [64, 64], [transposed];
                "decode_sm100" "_d128_r64_vt": Sm100, Decode, [128, 64], [transposed];
                "decode_sm100" "_d192_r64_vt": Sm100, Decode, [192, 64], [transposed];
                "decode_sm100" "_d256_r64_vt": Sm100, Decode, [256, 64], [transposed];
                "decode_sm100" "_d128_r64_sparse": Sm100, Decode, [128, 64], [sparse];
                "decode_sm100" "_d256_r64_sparse": Sm100, Decode, [256, 64], [sparse];
                "prefill_sm100" "_d64": Sm100, Prefill, [64, 64, 256, 128], [plain];
                "prefill_sm100" "_d128": Sm100, Prefill, [128, 128, 256, 128], [plain];
                "prefill_sm100" "_d192v128": Sm100, Prefill, [192, 128, 256, 64], [plain];
                "prefill_sm100" "_d256": Sm100, Prefill, [256, 256, 128, 64], [plain];
                "prefill_sm100" "_d64_full": Sm100, Prefill, [64, 64, 256, 64], [widens];
                "prefill_sm100" "_d128_full": Sm100, Prefill, [128, 128, 256, 64], [widens];
                "prefill_sm100" "_d256_full": Sm100, Prefill, [256, 256, 128, 64], [widens];
                "wide_sm100" "_d512": Sm100, Wide, [512], [];
                "wide_sm100" "_d576": Sm100, Wide, [576], [];
                "wide_sm100" "_d512_vt": Sm100, Wide, [512], [transposed];
                "join_sm100" "": Sm100, Join;
                "merge_sm100" "": Sm100, Merge;
            }
            once {
                "prefill_sm90_e4m3_d128": Sm90, EightBit, Bf16, [128, 128, 192, 128], [plain];
                "prefill_sm90_e4m3_d256": Sm90, EightBit, Bf16, [256, 256, 128, 128], [plain];
                "append_sm90": Sm90, Append;
                "pack_mask_sm90": Sm90, PackMask;
                "bound_mask_sm90": Sm90, BoundMask;
                "read_sm90": Sm90, Read;
                "append_sm100": Sm100, Append;
                "pack_mask_sm100": Sm100, PackMask;
                "bound_mask_sm100": Sm100, BoundMask;
                "read_sm100": Sm100, Read;
            }
        }
    };
}

/// Gives each line that needs one its element, in the details and between the halves of its name.
#[doc(hidden)]
#[macro_export]
macro_rules! expand_kernels {
    (
        $then:ident,
        for each element { $($stem:tt $rest:tt: $chip:ident, $job:ident $(, $details:tt)*;)* }
        once { $($name:tt: $($spec:tt),*;)* }
    ) => {
        $then! {
            $([$stem "_bf16" $rest]: $chip, $job, Bf16 $(, $details)*;)*
            $([$stem "_f16" $rest]: $chip, $job, F16 $(, $details)*;)*
            $([$name]: $($spec),*;)*
        }
    };
}

/// The [`KernelSpec`] of one line of [`with_kernels`].
#[macro_export]
macro_rules! kernel_spec {
    ([$($name:tt)*]: $chip:ident, $($job:tt),*) => {
        $crate::KernelSpec::new(
            concat!($($name),*),
            $crate::Chip::$chip,
            $crate::kernel_spec!($chip $($job),*),
        )
    };
    ($chip:ident $family:ident, $element:ident, $sizes:tt, [$($flag:ident)*]) => {
        $crate::Job::Attend(
            $crate::Variant::new(
                $crate::Element::$element,
                $crate::Tiling::new($crate::Chip::$chip, $crate::Family::$family, &$sizes),
            )
            $(.$flag())*
        )
    };
    ($chip:ident $job:ident, $element:ident $(, $dim:literal)?) => {
        $crate::Job::$job($crate::Element::$element $(, $dim)?)
    };
    ($chip:ident $job:ident) => {
        $crate::Job::$job
    };
}

macro_rules! specs {
    ($($name:tt: $($spec:tt),*;)*) => {
        &[$(kernel_spec!($name: $($spec),*),)*]
    };
}

/// Every kernel that ships.
pub const KERNELS: &[KernelSpec] = with_kernels!(specs);
