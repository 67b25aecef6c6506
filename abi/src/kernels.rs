//! The list of kernels.

use crate::Tiling;

/// A family of GPUs that runs the same PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// Hopper.
    Sm90,
    /// Blackwell, in data centres.
    Sm100,
}

impl Chip {
    /// The compute capabilities in the family.
    pub const fn capabilities(self) -> &'static [(u32, u32)] {
        match self {
            Self::Sm90 => &[(9, 0)],
            Self::Sm100 => &[(10, 0), (10, 3)],
        }
    }

    /// The oldest PTX version that has all that its kernels use.
    pub const fn ptx_version(self) -> (u32, u32) {
        match self {
            Self::Sm90 => (8, 1),
            Self::Sm100 => (8, 8),
        }
    }

    /// The first CUDA version, and the first driver, that load that PTX.
    pub const fn first_driver(self) -> ((u32, u32), u32) {
        match self {
            Self::Sm90 => ((12, 1), 530),
            Self::Sm100 => ((12, 9), 575),
        }
    }

    /// Whether its kernels have been run on such a GPU, and not only assembled and emulated.
    pub const fn has_run_on_hardware(self) -> bool {
        matches!(self, Self::Sm90)
    }
}

/// The type of Q, K, V and the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
}

/// What sets one attention kernel apart from the others. Every other option is a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Variant {
    /// The type of Q, K, V and the output.
    pub element: Element,
    /// The sizes of its tiles.
    pub tiling: Tiling,
    /// Whether V is stored with keys along its rows.
    pub v_transposed: bool,
    /// Which scores it computes.
    pub scores: Scores,
}

/// Which scores a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scores {
    /// Only `scale * q.k`, with a positive scale, up to about a million. That spares two of the
    /// softmax's instructions for each score.
    Plain,
    /// Any that fit in f32, with every option.
    Full,
}

/// What a kernel does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Attention for few rows, with each sequence's keys shared out among the blocks.
    Decode(Variant),
    /// Attention for many rows.
    Prefill(Variant),
    /// Joins the partial results that a decode kernel left.
    Join(Element),
    /// Merges finished results over different keys.
    Merge(Element),
    /// Writes new keys and values into the cache.
    Append,
    /// Packs a mask of bytes into bits.
    PackMask,
    /// Finds the first and the last key of each row of a mask.
    BoundMask,
    /// Only reads memory.
    Read,
}

/// Threads in a block of the kernels that join, merge, append and work on masks.
pub const SMALL_THREADS: u32 = 128;

/// Threads in a block of a read kernel.
pub const READ_THREADS: u32 = 1024;

/// Blocks of a read kernel that fill an SM.
pub const READ_BLOCKS_PER_SM: u32 = 2;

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
    /// The least dynamic shared memory per block.
    pub shared_bytes: u32,
    /// What it does.
    pub job: Job,
}

impl KernelSpec {
    /// The launch bounds that follow from a job.
    pub const fn new(name: &'static str, chip: Chip, job: Job) -> Self {
        let (threads, blocks_per_sm, shared_bytes) = match job {
            Job::Decode(Variant { tiling, .. }) => {
                let slots = [1, tiling.min_stages(), 0];
                (tiling.threads(), tiling.blocks_per_sm, tiling.shared_bytes(slots))
            }
            Job::Prefill(Variant { tiling, .. }) => {
                (tiling.threads(), 1, tiling.shared_bytes([tiling.groups(), 2, 2]))
            }
            Job::Join(_) | Job::Merge(_) | Job::Append | Job::PackMask | Job::BoundMask => {
                (SMALL_THREADS, 1, 0)
            }
            Job::Read => (READ_THREADS, READ_BLOCKS_PER_SM, 0),
        };
        Self { name, chip, threads, blocks_per_sm, shared_bytes, job }
    }
}

/// Hands the list of kernels to the macro `$then`, one `name: chip, job, details;` for each. The
/// details of a decode kernel are its element, dim, rows and whether V is transposed. Those of
/// a prefill kernel are its element, scores and `[dim, value dim, rows, keys]`.
#[macro_export]
macro_rules! with_kernels {
    ($then:ident) => {
        $then! {
            decode_sm90_bf16_d64_r16: Sm90, Decode, Bf16, 64, 16, false;
            decode_sm90_bf16_d128_r16: Sm90, Decode, Bf16, 128, 16, false;
            decode_sm90_bf16_d192_r16: Sm90, Decode, Bf16, 192, 16, false;
            decode_sm90_bf16_d256_r16: Sm90, Decode, Bf16, 256, 16, false;
            decode_sm90_bf16_d64_r64: Sm90, Decode, Bf16, 64, 64, false;
            decode_sm90_bf16_d128_r64: Sm90, Decode, Bf16, 128, 64, false;
            decode_sm90_bf16_d192_r64: Sm90, Decode, Bf16, 192, 64, false;
            decode_sm90_bf16_d256_r64: Sm90, Decode, Bf16, 256, 64, false;
            decode_sm90_bf16_d64_r16_vt: Sm90, Decode, Bf16, 64, 16, true;
            decode_sm90_bf16_d128_r16_vt: Sm90, Decode, Bf16, 128, 16, true;
            decode_sm90_bf16_d192_r16_vt: Sm90, Decode, Bf16, 192, 16, true;
            decode_sm90_bf16_d256_r16_vt: Sm90, Decode, Bf16, 256, 16, true;
            decode_sm90_bf16_d64_r64_vt: Sm90, Decode, Bf16, 64, 64, true;
            decode_sm90_bf16_d128_r64_vt: Sm90, Decode, Bf16, 128, 64, true;
            decode_sm90_bf16_d192_r64_vt: Sm90, Decode, Bf16, 192, 64, true;
            decode_sm90_bf16_d256_r64_vt: Sm90, Decode, Bf16, 256, 64, true;
            decode_sm90_f16_d64_r16: Sm90, Decode, F16, 64, 16, false;
            decode_sm90_f16_d128_r16: Sm90, Decode, F16, 128, 16, false;
            decode_sm90_f16_d192_r16: Sm90, Decode, F16, 192, 16, false;
            decode_sm90_f16_d256_r16: Sm90, Decode, F16, 256, 16, false;
            decode_sm90_f16_d64_r64: Sm90, Decode, F16, 64, 64, false;
            decode_sm90_f16_d128_r64: Sm90, Decode, F16, 128, 64, false;
            decode_sm90_f16_d192_r64: Sm90, Decode, F16, 192, 64, false;
            decode_sm90_f16_d256_r64: Sm90, Decode, F16, 256, 64, false;
            decode_sm90_f16_d64_r16_vt: Sm90, Decode, F16, 64, 16, true;
            decode_sm90_f16_d128_r16_vt: Sm90, Decode, F16, 128, 16, true;
            decode_sm90_f16_d192_r16_vt: Sm90, Decode, F16, 192, 16, true;
            decode_sm90_f16_d256_r16_vt: Sm90, Decode, F16, 256, 16, true;
            decode_sm90_f16_d64_r64_vt: Sm90, Decode, F16, 64, 64, true;
            decode_sm90_f16_d128_r64_vt: Sm90, Decode, F16, 128, 64, true;
            decode_sm90_f16_d192_r64_vt: Sm90, Decode, F16, 192, 64, true;
            decode_sm90_f16_d256_r64_vt: Sm90, Decode, F16, 256, 64, true;
            prefill_sm90_bf16_d64: Sm90, Prefill, Bf16, Plain, [64, 64, 192, 128];
            prefill_sm90_bf16_d128: Sm90, Prefill, Bf16, Plain, [128, 128, 128, 128];
            prefill_sm90_bf16_d192v128: Sm90, Prefill, Bf16, Plain, [192, 128, 128, 128];
            prefill_sm90_bf16_d192: Sm90, Prefill, Bf16, Plain, [192, 192, 128, 112];
            prefill_sm90_bf16_d256: Sm90, Prefill, Bf16, Plain, [256, 256, 128, 80];
            prefill_sm90_bf16_d64_full: Sm90, Prefill, Bf16, Full, [64, 64, 128, 128];
            prefill_sm90_bf16_d128_full: Sm90, Prefill, Bf16, Full, [128, 128, 128, 96];
            prefill_sm90_bf16_d192_full: Sm90, Prefill, Bf16, Full, [192, 192, 128, 64];
            prefill_sm90_bf16_d256_full: Sm90, Prefill, Bf16, Full, [256, 256, 128, 64];
            prefill_sm90_f16_d64: Sm90, Prefill, F16, Plain, [64, 64, 192, 128];
            prefill_sm90_f16_d128: Sm90, Prefill, F16, Plain, [128, 128, 128, 128];
            prefill_sm90_f16_d192v128: Sm90, Prefill, F16, Plain, [192, 128, 128, 128];
            prefill_sm90_f16_d192: Sm90, Prefill, F16, Plain, [192, 192, 128, 112];
            prefill_sm90_f16_d256: Sm90, Prefill, F16, Plain, [256, 256, 128, 80];
            prefill_sm90_f16_d64_full: Sm90, Prefill, F16, Full, [64, 64, 128, 128];
            prefill_sm90_f16_d128_full: Sm90, Prefill, F16, Full, [128, 128, 128, 96];
            prefill_sm90_f16_d192_full: Sm90, Prefill, F16, Full, [192, 192, 128, 64];
            prefill_sm90_f16_d256_full: Sm90, Prefill, F16, Full, [256, 256, 128, 64];
            join_sm90_bf16: Sm90, Join, Bf16;
            join_sm90_f16: Sm90, Join, F16;
            merge_sm90_bf16: Sm90, Merge, Bf16;
            merge_sm90_f16: Sm90, Merge, F16;
            append_sm90: Sm90, Append;
            pack_mask_sm90: Sm90, PackMask;
            bound_mask_sm90: Sm90, BoundMask;
            read_sm90: Sm90, Read;

            decode_sm100_bf16_d64_r16: Sm100, Decode, Bf16, 64, 16, false;
            decode_sm100_bf16_d128_r16: Sm100, Decode, Bf16, 128, 16, false;
            decode_sm100_bf16_d64_r64: Sm100, Decode, Bf16, 64, 64, false;
            decode_sm100_bf16_d128_r64: Sm100, Decode, Bf16, 128, 64, false;
            decode_sm100_bf16_d192_r64: Sm100, Decode, Bf16, 192, 64, false;
            decode_sm100_bf16_d256_r64: Sm100, Decode, Bf16, 256, 64, false;
            decode_sm100_bf16_d64_r16_vt: Sm100, Decode, Bf16, 64, 16, true;
            decode_sm100_bf16_d128_r16_vt: Sm100, Decode, Bf16, 128, 16, true;
            decode_sm100_bf16_d64_r64_vt: Sm100, Decode, Bf16, 64, 64, true;
            decode_sm100_bf16_d128_r64_vt: Sm100, Decode, Bf16, 128, 64, true;
            decode_sm100_bf16_d192_r64_vt: Sm100, Decode, Bf16, 192, 64, true;
            decode_sm100_bf16_d256_r64_vt: Sm100, Decode, Bf16, 256, 64, true;
            decode_sm100_f16_d64_r16: Sm100, Decode, F16, 64, 16, false;
            decode_sm100_f16_d128_r16: Sm100, Decode, F16, 128, 16, false;
            decode_sm100_f16_d64_r64: Sm100, Decode, F16, 64, 64, false;
            decode_sm100_f16_d128_r64: Sm100, Decode, F16, 128, 64, false;
            decode_sm100_f16_d192_r64: Sm100, Decode, F16, 192, 64, false;
            decode_sm100_f16_d256_r64: Sm100, Decode, F16, 256, 64, false;
            decode_sm100_f16_d64_r16_vt: Sm100, Decode, F16, 64, 16, true;
            decode_sm100_f16_d128_r16_vt: Sm100, Decode, F16, 128, 16, true;
            decode_sm100_f16_d64_r64_vt: Sm100, Decode, F16, 64, 64, true;
            decode_sm100_f16_d128_r64_vt: Sm100, Decode, F16, 128, 64, true;
            decode_sm100_f16_d192_r64_vt: Sm100, Decode, F16, 192, 64, true;
            decode_sm100_f16_d256_r64_vt: Sm100, Decode, F16, 256, 64, true;
            join_sm100_bf16: Sm100, Join, Bf16;
            join_sm100_f16: Sm100, Join, F16;
            merge_sm100_bf16: Sm100, Merge, Bf16;
            merge_sm100_f16: Sm100, Merge, F16;
            append_sm100: Sm100, Append;
            pack_mask_sm100: Sm100, PackMask;
            read_sm100: Sm100, Read;
        }
    };
}

/// The [`KernelSpec`] of one line of [`with_kernels`].
#[macro_export]
macro_rules! kernel_spec {
    ($name:ident: $chip:ident, $($job:tt),*) => {
        $crate::KernelSpec::new(stringify!($name), $crate::Chip::$chip, $crate::kernel_spec!($chip $($job),*))
    };
    ($chip:ident Decode, $element:ident, $dim:literal, $rows:literal, $v_transposed:literal) => {
        $crate::Job::Decode($crate::Variant {
            element: $crate::Element::$element,
            tiling: $crate::Tiling::decode($crate::Chip::$chip, $dim, $rows),
            v_transposed: $v_transposed,
            scores: $crate::Scores::Full,
        })
    };
    ($chip:ident Prefill, $element:ident, $scores:ident, $sizes:tt) => {
        $crate::Job::Prefill($crate::Variant {
            element: $crate::Element::$element,
            tiling: $crate::Tiling::prefill($crate::Chip::$chip, $sizes),
            v_transposed: false,
            scores: $crate::Scores::$scores,
        })
    };
    ($chip:ident $job:ident, $element:ident) => {
        $crate::Job::$job($crate::Element::$element)
    };
    ($chip:ident $job:ident) => {
        $crate::Job::$job
    };
}

macro_rules! specs {
    ($($name:ident: $($spec:tt),*;)*) => {
        &[$(kernel_spec!($name: $($spec),*),)*]
    };
}

/// Every kernel that ships.
pub const KERNELS: &[KernelSpec] = with_kernels!(specs);
