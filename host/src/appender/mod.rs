//! Writes new keys and values into a cache, on the device.

mod tensors;

use std::ffi::c_void;

use fmha_abi::Job;
use fmha_driver::Kernel;

pub use tensors::{Append, AppendPointers};

use crate::element::Kind;
use crate::problem::{
    Checked, INDEX_BITS, Operand, Role, Shape, below, check_row_strides, check_rows_are_disjoint,
    span,
};
use crate::{DType, Device, Error, Problem, Result, StreamRef, Strides, View, dispatch};

/// Writes a step's new keys and values into the cache of a [`Problem`], each token to a slot that is
/// read on the device. Made by [`Device::appender`].
///
/// | cache | slot |
/// |---|---|
/// | paged | `page * page_size + offset` |
/// | dense | `sequence * max_len + position` |
/// | packed | the token's index |
///
/// A slot outside the cache, such as -1, is skipped. If tokens share a slot, it gets a mixture of
/// them. A run is one launch and needs no workspace, so a CUDA graph can capture it.
///
/// New rows have Q's type. For an e4m3 cache under bf16 or f16 queries, each element is divided by
/// its [scale](Append::k_scale), held within ±448 and rounded to the nearest e4m3, ties to even.
/// Otherwise rows are copied. A problem with int8 queries has no appender.
///
/// If the problem's values are in its keys, there is only K to write: see [`Append::without_v`]. A
/// compressed pool is written by the appender of a problem that has that pool as its main cache.
///
/// ```no_run
/// use fmha::{Append, Cache, DType, Problem, bf16};
///
/// # let device = fmha::Device::cuda(0)?;
/// # let stream = device.stream()?;
/// let problem = Problem::new(DType::Bf16, 32, 128, Cache::paged(8, 16, 4)).with_kv_heads(8);
/// let sizes = problem.sizes()?;
/// let (mut k, mut v) = (device.zeros::<bf16>(sizes.k)?, device.zeros::<bf16>(sizes.v)?);
/// let (new_k, new_v) = (device.zeros::<bf16>(2 * 8 * 128)?, device.zeros::<bf16>(2 * 8 * 128)?);
///
/// // One token goes to slot 2 of page 5. The other is padding.
/// let slots = device.upload(&[5 * 16 + 2, -1])?;
/// let appender = device.appender(&problem)?;
/// appender.run(&stream, Append::new(2, &new_k, &new_v, &slots, &mut k, &mut v))?;
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Debug)]
pub struct Appender {
    device: Device,
    kernel: Kernel,
    problem: Checked,
    /// What a run asks of K and of V.
    caches: [Operand; 2],
    cache_strides: [Strides; 2],
    /// And of the factors on them.
    scales: [Operand; 2],
}

/// What a run asks of `new_k` or of `new_v`, and its strides.
type NewRows = (Operand, Strides);

impl Appender {
    pub(crate) fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let problem = Checked::new(problem)?;
        if problem.dtype == DType::Int8 {
            return Err(Error::invalid(
                "dtype",
                problem.dtype,
                "bf16, f16 or e4m3 for an appender",
            ));
        }
        let Some(v_strides) = problem.strides.v_rows() else {
            return Err(Error::invalid("v_transposed", true, "false for an appender"));
        };
        let (outer, tokens) = problem.cache.extents(problem.shape.batch);
        if problem.sizes.k > 0 {
            let extents = [outer, tokens, problem.shape.kv_heads];
            check_rows_are_disjoint(
                "k_strides",
                problem.strides.k,
                extents,
                problem.shape.head_dim,
            )?;
            check_rows_are_disjoint("v_strides", v_strides, extents, problem.shape.value_dim)?;
        }
        let operands = problem.operands();
        let scales = [Role::KScale, Role::VScale].map(|role| match problem.dtype {
            DType::E4m3 => {
                Operand::refused(operands[role].name, Kind::F32, "when new rows are e4m3")
            }
            _ => operands[role],
        });
        Ok(Self {
            device: device.clone(),
            kernel: device.load(Job::Append)?,
            caches: [operands[Role::K], operands[Role::V]],
            cache_strides: [problem.strides.k, v_strides],
            scales,
            problem,
        })
    }

    /// Queues the writes on `stream`, after checking each tensor's type, size and device.
    pub fn run<'a>(&self, stream: impl Into<StreamRef<'a>>, append: Append<'_>) -> Result<()> {
        let (stream, device) = (stream.into(), &self.device);
        device.check_owns("stream", stream.origin)?;
        let Append { tokens, new, new_strides, slots, caches, scales } = append;
        let rows = self.new_rows(tokens, new_strides)?;
        // An absent tensor has the address zero, which the launch judges.
        let address = |view: Option<View<'_>>, operand| {
            view.map_or(Ok(0), |view| view.checked_address(device, operand))
        };
        let pointers = AppendPointers {
            tokens,
            new_k: address(new[0], &rows[0].0)?,
            new_v: address(new[1], &rows[1].0)?,
            new_k_strides: new_strides[0],
            new_v_strides: new_strides[1],
            slots: slots.checked_address(device, &slots_operand(tokens))?,
            k: address(caches[0], &self.caches[0])?,
            v: address(caches[1], &self.caches[1])?,
            k_scale: address(scales[0], &self.scales[0])?,
            v_scale: address(scales[1], &self.scales[1])?,
        };
        let views = new.into_iter().chain(caches).chain(scales).flatten().chain([slots]);
        // SAFETY: the stream and all tensors belong to this context, each is large enough, and the
        // caches are borrowed exclusively. Freeing a buffer waits for the work that uses it.
        stream.launch_using(views, || unsafe { self.launch(stream.handle, &pointers, &rows) })
    }

    /// [`Appender::run`] for a `CUstream` and device addresses. K and V may share one pool.
    ///
    /// # Safety
    /// - `stream` is a live stream of the device's context.
    /// - Each address is memory of that context, as large as its shape and strides imply, and stays
    ///   allocated until the work is done.
    /// - The rows of the caches overlap neither each other nor any input.
    pub unsafe fn run_raw(&self, stream: *mut c_void, pointers: &AppendPointers) -> Result<()> {
        let &AppendPointers { tokens, new_k_strides, new_v_strides, .. } = pointers;
        let rows = self.new_rows(tokens, [new_k_strides, new_v_strides])?;
        // SAFETY: the caller's promises.
        unsafe { self.launch(fmha_driver::Stream(stream.expose_provenance()), pointers, &rows) }
    }

    /// # Safety
    /// As for [`Appender::run_raw`], and the new rows were worked out for these pointers.
    unsafe fn launch(
        &self,
        stream: fmha_driver::Stream,
        pointers: &AppendPointers,
        [new_k, new_v]: &[NewRows; 2],
    ) -> Result<()> {
        new_k.0.check_address(pointers.new_k)?;
        new_v.0.check_address(pointers.new_v)?;
        slots_operand(pointers.tokens).check_address(pointers.slots)?;
        self.caches[0].check_address(pointers.k)?;
        self.caches[1].check_address(pointers.v)?;
        self.scales[0].check_address(pointers.k_scale)?;
        self.scales[1].check_address(pointers.v_scale)?;
        if pointers.tokens == 0 || self.problem.sizes.k == 0 {
            return Ok(());
        }
        let strides = [[new_k.1, self.cache_strides[0]], [new_v.1, self.cache_strides[1]]];
        // SAFETY: the caller's promises. The kernel is the appender, and the counts are in range.
        unsafe {
            dispatch::append(&self.device, self.kernel, stream, &self.problem, pointers, strides)
        }
    }

    fn new_rows(&self, tokens: usize, strides: [Option<Strides>; 2]) -> Result<[NewRows; 2]> {
        let Checked { dtype, shape: Shape { kv_heads, head_dim, value_dim, .. }, .. } =
            self.problem;
        below("tokens * kv_heads", tokens.saturating_mul(kv_heads), INDEX_BITS)?;
        let rows = |name, strides_name, strides: Option<Strides>, dim| -> Result<_> {
            let given = strides.unwrap_or(Strides::new(0, kv_heads * dim, dim));
            let strides = Strides::new(0, given.token, given.head);
            check_row_strides(strides_name, strides, dtype)?;
            let axes = [(tokens, strides.token), (kv_heads, strides.head)];
            Ok((Operand::rows(name, dtype.kind(), span(name, dtype.kind(), &axes, dim)?), strides))
        };
        let new_k = rows("new_k", "new_k_strides", strides[0], head_dim)?;
        let new_v = if !self.problem.values_in_keys() {
            rows("new_v", "new_v_strides", strides[1], value_dim)?
        } else if strides[1].is_none() {
            (Operand::in_keys("new_v", dtype.kind()), new_k.1)
        } else {
            return Err(Error::invalid("new_v_strides", "set", "unset when values are in keys"));
        };
        Ok([new_k, new_v])
    }
}

fn slots_operand(tokens: usize) -> Operand {
    Operand::required("slots", Kind::I32, tokens)
}
