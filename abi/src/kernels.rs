//! The list of kernels.

use crate::Tiling;

/// A family of GPUs that runs the same PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// Hopper.
    Sm90,
}

/// The type of Q, K, V and the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
}

/// What sets one decode kernel apart from the others. Every other option is a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DecodeVariant {
    /// The type of Q, K, V and the output.
    pub element: Element,
    /// The sizes of its tiles.
    pub tiling: Tiling,
    /// Whether V is stored with keys along its rows.
    pub v_transposed: bool,
}

/// A kernel and its launch bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KernelSpec {
    /// The name of its entry and of its PTX file.
    pub name: &'static str,
    /// Where it runs.
    pub chip: Chip,
    /// Threads in a block.
    pub threads: u32,
    /// Blocks that must fit on an SM.
    pub blocks_per_sm: u32,
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
    /// What it decodes, unless it is [`READ`].
    pub decode: Option<DecodeVariant>,
}

impl KernelSpec {
    /// A line of the list of decode kernels.
    pub const fn decode(name: &'static str, chip: Chip, element: Element, dim: u32, rows: u32, v_transposed: bool) -> Self {
        let tiling = Tiling::of(dim, rows);
        Self {
            name,
            chip,
            threads: Tiling::THREADS,
            blocks_per_sm: tiling.blocks_per_sm,
            shared_bytes: tiling.shared_bytes(),
            decode: Some(DecodeVariant { element, tiling, v_transposed }),
        }
    }
}

/// Hands the decode kernels to the macro `$then`, as `name: chip, element, dim, rows, v_transposed;`.
#[macro_export]
macro_rules! with_decode_kernels {
    ($then:ident) => {
        $then! {
            decode_sm90_bf16_d64_r16: Sm90, Bf16, 64, 16, false;
            decode_sm90_bf16_d128_r16: Sm90, Bf16, 128, 16, false;
            decode_sm90_bf16_d192_r16: Sm90, Bf16, 192, 16, false;
            decode_sm90_bf16_d256_r16: Sm90, Bf16, 256, 16, false;
            decode_sm90_bf16_d64_r64: Sm90, Bf16, 64, 64, false;
            decode_sm90_bf16_d128_r64: Sm90, Bf16, 128, 64, false;
            decode_sm90_bf16_d192_r64: Sm90, Bf16, 192, 64, false;
            decode_sm90_bf16_d256_r64: Sm90, Bf16, 256, 64, false;
            decode_sm90_bf16_d64_r16_vt: Sm90, Bf16, 64, 16, true;
            decode_sm90_bf16_d128_r16_vt: Sm90, Bf16, 128, 16, true;
            decode_sm90_bf16_d192_r16_vt: Sm90, Bf16, 192, 16, true;
            decode_sm90_bf16_d256_r16_vt: Sm90, Bf16, 256, 16, true;
            decode_sm90_bf16_d64_r64_vt: Sm90, Bf16, 64, 64, true;
            decode_sm90_bf16_d128_r64_vt: Sm90, Bf16, 128, 64, true;
            decode_sm90_bf16_d192_r64_vt: Sm90, Bf16, 192, 64, true;
            decode_sm90_bf16_d256_r64_vt: Sm90, Bf16, 256, 64, true;
            decode_sm90_f16_d64_r16: Sm90, F16, 64, 16, false;
            decode_sm90_f16_d128_r16: Sm90, F16, 128, 16, false;
            decode_sm90_f16_d192_r16: Sm90, F16, 192, 16, false;
            decode_sm90_f16_d256_r16: Sm90, F16, 256, 16, false;
            decode_sm90_f16_d64_r64: Sm90, F16, 64, 64, false;
            decode_sm90_f16_d128_r64: Sm90, F16, 128, 64, false;
            decode_sm90_f16_d192_r64: Sm90, F16, 192, 64, false;
            decode_sm90_f16_d256_r64: Sm90, F16, 256, 64, false;
            decode_sm90_f16_d64_r16_vt: Sm90, F16, 64, 16, true;
            decode_sm90_f16_d128_r16_vt: Sm90, F16, 128, 16, true;
            decode_sm90_f16_d192_r16_vt: Sm90, F16, 192, 16, true;
            decode_sm90_f16_d256_r16_vt: Sm90, F16, 256, 16, true;
            decode_sm90_f16_d64_r64_vt: Sm90, F16, 64, 64, true;
            decode_sm90_f16_d128_r64_vt: Sm90, F16, 128, 64, true;
            decode_sm90_f16_d192_r64_vt: Sm90, F16, 192, 64, true;
            decode_sm90_f16_d256_r64_vt: Sm90, F16, 256, 64, true;
        }
    };
}

/// The benchmarks' yardstick: it reads memory and does nothing else.
pub const READ: KernelSpec = KernelSpec {
    name: "read_sm90",
    chip: Chip::Sm90,
    threads: 1024,
    blocks_per_sm: 2,
    shared_bytes: 0,
    decode: None,
};

macro_rules! specs {
    ($($name:ident: $chip:ident, $element:ident, $dim:literal, $rows:literal, $v_transposed:literal;)*) => {
        &[
            $(KernelSpec::decode(stringify!($name), Chip::$chip, Element::$element, $dim, $rows, $v_transposed),)*
            READ,
        ]
    };
}

/// Every kernel that ships.
pub const KERNELS: &[KernelSpec] = with_decode_kernels!(specs);
