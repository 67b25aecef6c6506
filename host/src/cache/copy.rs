//! Copies slots or pages within a cache, on the device.

use std::ffi::c_void;

use fmha_abi::Job;
use fmha_driver::Kernel;

use super::{CacheMut, Writable, cache_setters, integer_kind, is_i64};
use crate::problem::{Checked, INDEX_BITS, Operand, POSITION_BITS, below, check_row_strides, span};
use crate::{Device, Error, Problem, Result, StreamRef, Strides, View, ViewMut, dispatch};

/// Copies keys and values within the cache of a [`Problem`]: the slots of accepted drafts, or pages that are about to
/// be written while they are shared. Made by [`Device::copier`].
///
/// Each copy is a pair of a source and a destination, which are read on the device, and the copies are made in
/// order. A pair whose destination is outside the cache, such as -1, is skipped. If only its source is, the
/// destination becomes NaN. A run is one launch and needs no workspace, so a CUDA graph can capture it.
///
/// ```no_run
/// use fmha::{Cache, Copies, DType, Problem, bf16};
///
/// # let device = fmha::Device::cuda(0)?;
/// # let stream = device.stream()?;
/// let problem = Problem::new(DType::Bf16, 32, 128, Cache::paged(8, 16, 4)).with_kv_heads(8);
/// let sizes = problem.sizes()?;
/// let (mut k, mut v) = (device.zeros::<bf16>(sizes.k)?, device.zeros::<bf16>(sizes.v)?);
///
/// // Of the drafts in slots 20 to 24, the first, the third and the fourth were accepted.
/// let pairs = device.upload(&[22, 21, 23, 22])?;
/// device.copier(&problem)?.run(&stream, Copies::of_slots(2, &pairs).k(&mut k).v(&mut v))?;
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Debug)]
pub struct Copier {
    device: Device,
    kernel: Kernel,
    cache: Writable,
    /// How many there are, and the elements from one to the next.
    layers: [usize; 2],
}

/// The tensors of one [`Copier::run`].
#[derive(Debug)]
#[must_use]
pub struct Copies<'a> {
    outline: CopyPointers,
    pairs: View<'a>,
    cache: CacheMut<'a>,
}

/// The `CUdeviceptr` of each tensor, for [`Copier::run_raw`]. [`Copies`] describes them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CopyPointers {
    /// How many copies there are.
    pub count: usize,
    /// Their pairs.
    pub pairs: u64,
    /// Whether those are i64. Otherwise they have 32 bits.
    pub pairs_are_i64: bool,
    /// Whether they name pages. Otherwise they name slots.
    pub are_pages: bool,
    /// The length of a [run](Copies::in_runs_of), if there are several.
    pub run_len: Option<usize>,
    /// The keys of the cache.
    pub k: u64,
    /// The values of the cache. Zero if they are part of the keys.
    pub v: u64,
    /// The last 64 columns of the keys, if they are apart.
    pub k_pe: u64,
    /// The scales of each token in K, if the problem has such.
    pub k_token_scales: u64,
    /// Likewise in V.
    pub v_token_scales: u64,
}

impl<'a> Copies<'a> {
    /// `pairs` is i32, u32 or i64 `[count, 2]`. Its slots are numbered as for an [`Appender`](crate::Appender).
    pub fn of_slots(count: usize, pairs: impl Into<View<'a>>) -> Self {
        let pairs = pairs.into();
        let outline =
            CopyPointers { count, pairs_are_i64: is_i64(Some(pairs)), ..CopyPointers::default() };
        Self { outline, pairs, cache: CacheMut::default() }
    }

    /// The same with pairs of pages. In a dense cache, a page is a sequence.
    pub fn of_pages(count: usize, pairs: impl Into<View<'a>>) -> Self {
        let mut copies = Self::of_slots(count, pairs);
        copies.outline.are_pages = true;
        copies
    }

    /// Lets each run of `len` copies, such as those of one sequence, go on beside the others, which is quicker. No
    /// run may then read or write a destination of another.
    pub fn in_runs_of(mut self, len: usize) -> Self {
        self.outline.run_len = Some(len);
        self
    }

    cache_setters!();
}

impl CopyPointers {
    /// Copies of slots, with pairs of 32 bits.
    pub fn new(count: usize, pairs: u64, k: u64, v: u64) -> Self {
        Self { count, pairs, k, v, ..Self::default() }
    }

    fn operand(&self) -> Result<Operand> {
        below("count", self.count, POSITION_BITS)?;
        if self.run_len == Some(0) {
            return Err(Error::invalid("run_len", 0, "at least 1"));
        }
        Ok(Operand::required("pairs", integer_kind(self.pairs_are_i64), 2 * self.count))
    }
}

impl Copier {
    pub(crate) fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let cache = Writable::new(Checked::new(problem)?, "a copier")?;
        Ok(Self {
            device: device.clone(),
            kernel: device.load(Job::CopySlots)?,
            cache,
            layers: [1, 0],
        })
    }

    /// Has each run make its copies in so many `layers` of one buffer, which lie `stride` elements apart in K and
    /// in V. No two layers share a row. A cache with `k_pe` apart, or with scales for each token, has one layer.
    pub fn with_layers(self, layers: usize, stride: usize) -> Result<Self> {
        let dtype = self.cache.problem.format.k_dtype();
        if layers == 0 {
            return Err(Error::invalid("layers", 0, "at least 1"));
        }
        below("layers", layers, INDEX_BITS)?;
        check_row_strides("layer_stride", Strides::new(stride, 0, 0), dtype)?;
        span("layers", dtype.kind(), &[(layers, stride)], 1)?;
        self.cache.check_layers_are_apart(layers, stride)?;
        Ok(Self { layers: [layers, stride], ..self })
    }

    /// Queues the copies on `stream`, after checking each tensor's type, size and device.
    pub fn run<'a>(&self, stream: impl Into<StreamRef<'a>>, copies: Copies<'_>) -> Result<()> {
        let (stream, Copies { outline, pairs, cache }) = (stream.into(), copies);
        self.device.check_owns("stream", stream.origin)?;
        let [k, v, k_pe, k_token_scales, v_token_scales] =
            self.cache.addresses(&self.device, cache, (self.layers[0] - 1) * self.layers[1])?;
        let pointers = CopyPointers {
            pairs: pairs.checked_address(&self.device, &outline.operand()?)?,
            k,
            v,
            k_pe,
            k_token_scales,
            v_token_scales,
            ..outline
        };
        // SAFETY: the stream and all tensors belong to this context, each is large enough, and the cache is
        // borrowed exclusively. Freeing a buffer waits for the work that uses it.
        stream.launch_using(cache.views().chain([pairs]), || unsafe {
            self.run_raw(stream.as_raw(), &pointers)
        })
    }

    /// [`Copier::run`] for a `CUstream` and device addresses. K and V may share one pool.
    ///
    /// # Safety
    /// - `stream` is a live stream of the device's context.
    /// - Each address is memory of that context, as large as its type, shape, strides and layers imply, and
    ///   stays allocated until the work is done.
    /// - The rows of K and V overlap neither each other nor the pairs.
    pub unsafe fn run_raw(&self, stream: *mut c_void, pointers: &CopyPointers) -> Result<()> {
        pointers.operand()?.check_address(pointers.pairs)?;
        let &CopyPointers { k, v, k_pe, k_token_scales, v_token_scales, .. } = pointers;
        self.cache.check_addresses([k, v, k_pe, k_token_scales, v_token_scales])?;
        if pointers.count == 0 || self.cache.problem.sizes.k == 0 {
            return Ok(());
        }
        let stream = fmha_driver::Stream(stream.expose_provenance());
        // SAFETY: the caller's promises. The kernel is the copier, and the counts are in range.
        unsafe {
            dispatch::copy(&self.device, self.kernel, stream, &self.cache, self.layers, pointers)
        }
    }
}
