//! Fused attention for LLM inference, with every GPU kernel written in Rust.
//!
//! The kernels ship inside this crate as PTX. It builds on stable Rust with no CUDA toolkit, and
//! at run time needs only an NVIDIA driver: version 550 or later, and 575 for a B200 or B300. It
//! serves every GPU from Ampere on. The kernels for those two are emulated and assembled, but have
//! not run on hardware.
//!
//! Describe a [`Problem`], turn it into a [`Plan`] on a [`Device`] once, and run the plan for each
//! layer and step. A plan knows only upper bounds: sequence lengths and page tables are read on the
//! device, so one plan, or one captured [`Graph`], serves while they change.
//!
//! ```no_run
//! use fmha::{Cache, DType, Device, Problem, Tensors, bf16};
//!
//! # fn main() -> fmha::Result<()> {
//! let device = Device::cuda(0)?;
//!
//! // One new token for each of two sequences, over a pool of eight 16-token pages.
//! let problem = Problem::new(DType::Bf16, 32, 128, Cache::paged(8, 16, 4))
//!     .with_batch(2)
//!     .with_kv_heads(8);
//! let plan = device.plan(&problem)?;
//! let mut workspace = device.workspace(plan.workspace_bytes())?;
//!
//! let sizes = problem.sizes()?;
//! let q = device.zeros::<bf16>(sizes.q)?;
//! let k = device.zeros::<bf16>(sizes.k)?;
//! let v = device.zeros::<bf16>(sizes.v)?;
//! let kv_lens = device.upload(&[50, 17])?;
//! let page_table = device.upload(&[3, 0, 6, 1, 5, 2, -1, -1])?;
//! let mut out = device.zeros::<bf16>(sizes.out)?;
//!
//! let stream = device.stream()?;
//! let tensors = Tensors::new(&q, &k, &v, &mut out).kv_lens(&kv_lens).page_table(&page_table);
//! plan.run(&stream, tensors, &mut workspace)?;
//! let result = out.to_vec()?;
//! # Ok(())
//! # }
//! ```
//!
//! # Two levels
//!
//! [`Plan::run`] is safe: it checks the element type, size and device of every buffer.
//! [`Plan::run_raw`] takes device addresses and a `CUstream`, so it fits any CUDA binding; pair it
//! with [`Device::from_context`]. Neither allocates, copies, synchronises or loads: a run only
//! launches kernels.
//!
//! # Beyond one token
//!
//! | for | see |
//! |---|---|
//! | prefill, or draft tokens | [`Problem::with_q_len`] |
//! | prompts, chunks and single tokens in one call | [`Problem::with_packed_queries`], [`Cache::packed`] |
//! | an additive bias, or ALiBi | [`Problem::with_bias`], [`alibi_slopes`] |
//! | a server's index arrays, from its sequences' pages | [`Step`], [`Cache::csr`] |
//! | a tree of drafts, and keeping those that were accepted | [`Problem::with_tail_mask`], [`Copier`] |
//! | images whose tokens see each other | [`Problem::with_ranges`] |
//! | any other mask | [`Problem::with_mask`], [`MaskPacker`] |
//! | MLA, whose values are part of its keys | [`Problem::with_values_in_keys`] |
//! | a list of keys for each query | [`Problem::with_indices`] |
//! | DeepSeek-V4's compressed entries beside a window | [`Compressed`] |
//! | DeepSeek's FP8 rows, MLA's parts apart, and lists of slots | [`RowFormat`], [`Problem::with_k_pe_apart`], [`Cache::slots`] |
//! | an FP8 cache, or FP8 queries too | [`Problem::with_cache_dtype`], [`Scale`] |
//! | SageAttention: 8-bit MMAs with a scale for each block | [`Sage`] |
//! | leaving out tiles of negligible weight | [`Problem::with_skip_softmax`] |
//! | RoPE, and writing new keys and values into the cache | [`Appender`], [`Rope`] |
//! | a shared prefix, or keys sharded across GPUs | [`Merger`] |
//!
//! [`mod@reference`] computes the same problem in f64 on the host.
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `emulator` | `Device::emulator`, which runs the same kernels on the CPU, slowly |
//! | `cudarc` | `Device::from_cudarc`, and the slices, views and streams of `cudarc` as arguments of any safe `run` |
//! | `cust` | the buffers and streams of the `cust` crate as arguments of any safe `run` |

mod alibi;
mod cache;
#[cfg(feature = "cudarc")]
mod cudarc_adapter;
#[cfg(feature = "cust")]
mod cust_adapter;
mod device;
mod dispatch;
mod element;
mod error;
mod fallible;
mod kernels;
mod mask_packer;
mod merger;
mod plan;
mod problem;
pub mod reference;
mod step;

pub use alibi::alibi_slopes;
pub use cache::{Append, AppendPointers, Appender, Copier, Copies, CopyPointers, Rope};
#[cfg(feature = "emulator")]
pub use device::EmulatorOptions;
pub use device::{
    Buffer, Device, DeviceInfo, Graph, KernelInfo, LoadedKernel, Stream, StreamRef, View, ViewMut,
    Workspace,
};
pub use element::{DType, Element};
pub use error::{Error, Result};
pub use fmha_abi::Chip;
pub use half::{bf16, f16};
pub use mask_packer::MaskPacker;
pub use merger::Merger;
pub use plan::{Plan, Pointers, Tensors};
pub use problem::{
    Align, BiasType, Cache, Compressed, HeadValues, Layout, ListLens, Problem, RowFormat, Sage,
    Scale, ScoreStrides, Sizes, Splits, StepSize, Strides, TransposedStrides,
};
pub use step::{Step, StepIndex, StepLimits};
