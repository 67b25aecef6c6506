//! Devices, and the memory and streams that belong to them.

mod buffer;
#[cfg(feature = "emulator")]
mod emulator;
mod kernel_cache;
mod kernel_info;
mod stream;
mod support;
mod view;
mod workspace;

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use fmha_abi::{ChipSpec, Job};
use fmha_driver::{Cuda, Driver, Kernel};

pub use buffer::Buffer;
#[cfg(feature = "emulator")]
pub use emulator::EmulatorOptions;
pub(crate) use kernel_cache::KernelCache;
pub use kernel_info::{KernelInfo, LoadedKernel};
pub use stream::{Graph, Stream, StreamRef};
pub use view::{View, ViewMut};
pub use workspace::Workspace;

use crate::dispatch::{Dispatch, Target};
use crate::error::cuda_version;
use crate::problem::Checked;
use crate::{
    Appender, Chip, Copier, DType, Error, MaskPacker, Merger, Plan, Problem, Result, kernels,
};

/// A CUDA context on one GPU, or an emulated GPU.
///
/// Clones are cheap and share their loaded kernels. Every call works from any thread, and leaves
/// that thread's current context as it found it.
#[derive(Clone)]
pub struct Device {
    shared: Arc<Shared>,
    pdl: bool,
    /// The chip whose kernels were asked for in place of the GPU's own.
    chosen: Option<Chip>,
    sm_budget: u32,
}

struct Shared {
    backend: Backend,
    info: DeviceInfo,
    kernels: KernelCache,
    /// Last, so that the context outlives the backend's modules.
    #[cfg(feature = "cudarc")]
    context_owner: std::sync::OnceLock<Arc<cudarc::driver::CudaContext>>,
}

enum Backend {
    Cuda(Cuda),
    /// The emulator, or a caller's.
    Other(Arc<dyn Driver>),
}

/// Equal for two [`Device`]s exactly when each can use the other's memory and streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ContextId(pub(crate) usize);

/// Where a buffer or stream comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Origin {
    Context(ContextId),
    /// Another CUDA binding allocated this address, so only the driver knows its context.
    #[cfg(feature = "cust")]
    ForeignMemory(u64),
    /// Likewise for a stream.
    #[cfg(feature = "cust")]
    ForeignStream(fmha_driver::Stream),
}

/// What a [`Device`] is.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// Major and minor compute capability.
    pub capability: (u32, u32),
    /// Whether this crate has kernels for that capability.
    pub supported: bool,
    /// The streaming multiprocessors that the context may use. A green context has only some.
    pub sm_count: u32,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// The size of device memory.
    pub memory_bytes: usize,
    /// Its peak bandwidth in bytes a second, by its clock and bus width. `None` when emulated.
    pub memory_bandwidth: Option<u64>,
    /// The major and minor CUDA version that the driver serves. `None` when emulated.
    pub cuda_version: Option<(u32, u32)>,
}

impl Device {
    /// Opens a GPU on its primary context: the one that the CUDA runtime, PyTorch and most other
    /// libraries use.
    ///
    /// Any GPU opens. On one that has no kernels, planning gives [`Error::UnsupportedGpu`], and on
    /// one whose kernels need a newer driver, [`Error::OldDriver`].
    pub fn cuda(ordinal: usize) -> Result<Self> {
        Self::open(Backend::Cuda(Cuda::primary(ordinal)?))
    }

    /// How many GPUs the driver sees.
    pub fn cuda_count() -> Result<usize> {
        Ok(Cuda::device_count()?)
    }

    /// Uses a `CUcontext` that the caller made.
    ///
    /// # Safety
    /// `context` is a live context, and stays so until this device, its clones and everything made
    /// from them have been dropped.
    pub unsafe fn from_context(context: *mut c_void) -> Result<Self> {
        if context.is_null() {
            return Err(Error::invalid("context", "null", "a live CUcontext"));
        }
        // SAFETY: the caller's promise, and all that uses the context holds a clone of this device.
        Self::open(Backend::Cuda(unsafe { Cuda::from_context(context) }?))
    }

    /// Makes every call through `driver`, which may trace or alter them. It implements the trait of
    /// `fmha-driver`, whose version must be exactly this crate's.
    ///
    /// # Safety
    /// Each of the driver's calls does what the trait says of it. Above all, an allocation is as large
    /// as was asked, and stays valid until it is freed.
    pub unsafe fn from_driver(driver: Arc<dyn Driver>) -> Result<Self> {
        Self::open(Backend::Other(driver))
    }

    /// The same device, with programmatic dependent launch (PDL) on or off for all that is planned on it.
    ///
    /// With PDL a kernel sets itself up while the one before it ends, and the two kernels of a mixed step
    /// run side by side. It is on unless the environment has `FMHA_PDL=0`.
    #[must_use]
    pub fn with_pdl(&self, pdl: bool) -> Self {
        Self { pdl, ..self.clone() }
    }

    /// Whether launches use [PDL](Self::with_pdl). Only the kernels of Hopper and of sm100 have it.
    pub fn pdl(&self) -> bool {
        self.pdl && self.chip().is_ok_and(|chip| ChipSpec::of(chip).has_hopper_instructions())
    }

    /// The same device, which plans with the kernels of `chip` and within that chip's shared memory.
    ///
    /// The kernels of Ampere, Ada and RTX Blackwell run on every later GPU. `FMHA_KERNELS=sm89` in the
    /// environment does the same for each device that is opened.
    pub fn with_kernels(&self, chip: Chip) -> Result<Self> {
        let chosen = Some(support::choose("kernels", chip.name(), self.info())?);
        Ok(Self { chosen, ..self.clone() })
    }

    /// The same device, whose plans divide their work as if it had only `sms` multiprocessors.
    ///
    /// That suits a stream of a green context, and leaves room for the kernels of communication on another stream.
    /// CUDA still chooses which multiprocessors those are.
    pub fn with_sm_budget(&self, sms: u32) -> Result<Self> {
        match self.info().sm_count {
            most if (1..=most).contains(&sms) => Ok(Self { sm_budget: sms, ..self.clone() }),
            most => Err(Error::invalid("sm_budget", sms, format_args!("from 1 to {most}"))),
        }
    }

    /// The multiprocessors that its plans count on: all of the context's, unless it has a
    /// [budget](Self::with_sm_budget).
    pub fn sm_budget(&self) -> u32 {
        self.sm_budget
    }

    /// The chip whose kernels it plans with, or why it has none.
    pub fn chip(&self) -> Result<Chip> {
        support::chip(self.info(), self.chosen)
    }

    /// Describes the device.
    pub fn info(&self) -> &DeviceInfo {
        &self.shared.info
    }

    /// Checks a problem, picks its kernels and loads them.
    ///
    /// The first plan to use a kernel waits while the driver compiles it, which can take a second.
    /// Plan before capturing a graph, not during it.
    pub fn plan(&self, problem: &Problem) -> Result<Plan> {
        let checked = Checked::new(problem)?;
        let load = |dispatch: &Dispatch| {
            dispatch.load(|kernel| self.kernels().load(self.driver(), kernel))
        };
        let mut dispatch = self.choose(&checked)?;
        let mut kernels = load(&dispatch)?;
        // The driver tells how large a cluster may be only of a kernel that is loaded.
        if dispatch.largest_cluster() > kernels.max_cluster() {
            let target = Target { max_cluster: kernels.max_cluster(), ..self.target()? };
            dispatch = Dispatch::choose(target, &checked)?;
            kernels = load(&dispatch)?;
        }
        Ok(Plan::new(self.clone(), problem.clone(), checked, dispatch, kernels))
    }

    /// Says why [`Device::plan`] would refuse a problem, without loading or launching anything.
    pub fn supports(&self, problem: &Problem) -> Result<()> {
        self.kernel_names(problem).map(drop)
    }

    /// The [`Plan::kernel_names`] that a plan for a problem would have. Nothing is loaded.
    pub fn kernel_names(&self, problem: &Problem) -> Result<Vec<&'static str>> {
        Ok(self.choose(&Checked::new(problem)?)?.kernel_names())
    }

    /// Loads the kernel that merges outputs of this type with rows of `value_dim` elements. Like
    /// planning, this comes before any capture.
    pub fn merger(&self, dtype: DType, value_dim: usize) -> Result<Merger> {
        Merger::new(self, dtype, value_dim)
    }

    /// Loads the kernel that writes into the cache of `problem`. Like planning, this comes before any
    /// capture.
    pub fn appender(&self, problem: &Problem) -> Result<Appender> {
        Appender::new(self, problem)
    }

    /// Loads the kernel that copies within the cache of `problem`. Like planning, this comes before any
    /// capture.
    pub fn copier(&self, problem: &Problem) -> Result<Copier> {
        Copier::new(self, problem)
    }

    /// Loads the kernel that packs masks. Like planning, this comes before any capture.
    pub fn mask_packer(&self) -> Result<MaskPacker> {
        MaskPacker::new(self)
    }

    /// Creates a stream that does not wait for the default stream.
    pub fn stream(&self) -> Result<Stream> {
        Stream::new(self)
    }

    /// Allocates a copy of `data`.
    pub fn upload<T: Pod>(&self, data: &[T]) -> Result<Buffer<T>> {
        let mut buffer = Buffer::uninitialised(self, data.len())?;
        buffer.write(data)?;
        Ok(buffer)
    }

    /// Allocates `len` elements with every bit zero.
    pub fn zeros<T: Pod>(&self, len: usize) -> Result<Buffer<T>> {
        let mut buffer = Buffer::uninitialised(self, len)?;
        buffer.fill(.., T::zeroed())?;
        Ok(buffer)
    }

    /// Allocates a workspace for any plans whose [`Plan::workspace_bytes`] is at most `bytes`.
    pub fn workspace(&self, bytes: usize) -> Result<Workspace> {
        Workspace::new(self, bytes)
    }

    /// A device with the settings of the environment.
    fn open(backend: Backend) -> Result<Self> {
        let pdl = match std::env::var_os("FMHA_PDL") {
            Some(value) if value == "0" => false,
            Some(value) if value != "1" && !value.is_empty() => {
                return Err(Error::invalid("FMHA_PDL", value.display(), "0 or 1"));
            }
            _ => true,
        };
        let info = backend.driver().info();
        let info = DeviceInfo {
            name: info.name.clone(),
            capability: info.capability,
            supported: Chip::of(info.capability).is_some(),
            sm_count: info.sm_count,
            l2_bytes: info.l2_bytes,
            memory_bytes: info.memory_bytes,
            memory_bandwidth: info.memory_bandwidth,
            cuda_version: info.driver_version.map(cuda_version),
        };
        let name = std::env::var_os("FMHA_KERNELS").filter(|name| !name.is_empty());
        let chosen = name
            .map(|name| support::choose("FMHA_KERNELS", &name.to_string_lossy(), &info))
            .transpose()?;
        let shared = Arc::new(Shared {
            backend,
            info,
            kernels: KernelCache::default(),
            #[cfg(feature = "cudarc")]
            context_owner: std::sync::OnceLock::new(),
        });
        Ok(Self { sm_budget: shared.info.sm_count, shared, pdl, chosen })
    }

    /// Keeps `context` alive for as long as this device or anything made from it.
    #[cfg(feature = "cudarc")]
    pub(crate) fn keep_alive(&self, context: &Arc<cudarc::driver::CudaContext>) {
        self.shared.context_owner.get_or_init(|| Arc::clone(context));
    }

    pub(crate) fn driver(&self) -> &dyn Driver {
        self.shared.backend.driver()
    }

    pub(crate) fn kernels(&self) -> &KernelCache {
        &self.shared.kernels
    }

    /// Loads the kernel for a job that has only one.
    pub(crate) fn load(&self, job: Job) -> Result<Kernel> {
        let missing = || Error::unsupported("kernel", format_args!("{job:?}"), "only other jobs");
        let kernel = kernels::find(self.chip()?, job).ok_or_else(missing)?;
        self.kernels().load(self.driver(), kernel)
    }

    pub(crate) fn origin(&self) -> Origin {
        Origin::Context(self.context_id())
    }

    /// Refuses a buffer or stream from another context.
    pub(crate) fn check_owns(&self, argument: &'static str, origin: Origin) -> Result<()> {
        let owned = match origin {
            Origin::Context(context) => context == self.context_id(),
            #[cfg(feature = "cust")]
            Origin::ForeignMemory(address) => {
                matches!(&self.shared.backend, Backend::Cuda(cuda) if cuda.owns_memory(address)?)
            }
            #[cfg(feature = "cust")]
            Origin::ForeignStream(stream) => match &self.shared.backend {
                // SAFETY: this origin comes from a `StreamRef`, which borrows the stream.
                Backend::Cuda(cuda) => unsafe { cuda.owns_stream(stream) }?,
                Backend::Other(_) => false,
            },
        };
        if owned { Ok(()) } else { Err(Error::WrongDevice { argument }) }
    }

    fn context_id(&self) -> ContextId {
        ContextId(match &self.shared.backend {
            Backend::Cuda(cuda) => cuda.context().addr(),
            Backend::Other(driver) => Arc::as_ptr(driver).addr(),
        })
    }

    fn choose(&self, problem: &Checked) -> Result<Dispatch> {
        Dispatch::choose(self.target()?, problem)
    }

    fn target(&self) -> Result<Target<'_>> {
        Ok(Target {
            sms: self.sm_budget,
            ..Target::new(self.driver().info(), self.chip()?, self.pdl())
        })
    }
}

impl Backend {
    fn driver(&self) -> &dyn Driver {
        match self {
            Self::Cuda(cuda) => cuda,
            Self::Other(driver) => driver.as_ref(),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Device").field(&self.info().name).finish()
    }
}
