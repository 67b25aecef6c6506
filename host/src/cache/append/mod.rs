//! Writes new keys and values into a cache, on the device.

mod operands;
mod tensors;

use std::ffi::c_void;

use fmha_abi::Job;
use fmha_driver::Kernel;

pub(crate) use self::operands::Wanted;
use self::tensors::Input;
pub use self::tensors::{Append, AppendPointers};
use super::{Writable, address, is_i64};
use crate::element::Kind;
use crate::problem::{Checked, Role, Shape};
use crate::{Cache, Device, Error, Problem, Result, Rope, StepSize, StreamRef, Strides, dispatch};

/// All that comes between a step's QKV projection and attention, in one launch. It can apply [`Rope`] to Q and K,
/// and writes the new keys and values into the cache of a [`Problem`]. Made by [`Device::appender`].
///
/// A run needs no workspace, so a CUDA graph can capture it. It says where its tokens go in one of three ways:
///
/// | it gives | a token goes to |
/// |---|---|
/// | [`slots`](Append::slots) | its slot |
/// | the lengths, offsets and page table that attention gets | its place among its sequence's last keys |
/// | those, [`sequences`](Append::sequences) and [`positions`](Append::positions) | that position of that sequence |
///
/// | cache | slot |
/// |---|---|
/// | paged, or of slots | `page * page_size + offset` |
/// | dense | `sequence * max_len + position` |
/// | packed | the token's index |
///
/// A token with a negative slot, of no sequence, or of a sequence with no keys is padding, and is not written.
/// If tokens share a slot, it gets a mixture of them. A token whose slot, length or page cannot be honoured is not
/// written either, and its row of [`q`](Append::q) becomes NaN. A position that the tables lack makes its
/// query and key NaN.
///
/// New rows have Q's type. For an e4m3 cache under bf16 or f16 queries, each element is divided by
/// its [scale](Append::k_scale), held within ±448 and rounded to the nearest e4m3, ties to even.
/// Otherwise rows are copied. A problem with int8 queries has no appender.
///
/// [Scales for each token](crate::Scale::PerTokenAndHead), and those in [DeepSeek's rows](crate::RowFormat), are
/// found here: each is the largest magnitude that it covers, over 448. DeepSeek's is at least 0.0001, and is rounded
/// up to a power of two. Where the keys come or go in two parts, RoPE must lie in the last.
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
    problem: Problem,
    cache: Writable,
    /// With the type and size of its tables.
    rope: Option<(Rope, (Kind, usize))>,
}

impl Appender {
    pub(crate) fn new(device: &Device, problem: &Problem) -> Result<Self> {
        let cache = Writable::new(Checked::new(problem)?, "an appender")?;
        let (kernel, problem) = (device.load(Job::Append)?, problem.clone());
        Ok(Self { device: device.clone(), kernel, problem, cache, rope: None })
    }

    /// Has runs rotate the new keys, and the queries if they give those. Every run then gives
    /// [`cos`](Append::cos) and [`sin`](Append::sin).
    pub fn with_rope(self, rope: Rope) -> Result<Self> {
        Ok(Self { rope: Some((rope, rope.table(&self.cache.problem)?)), ..self })
    }

    /// Queues the writes on `stream`, after checking each tensor's type, size and device.
    pub fn run<'a>(&self, stream: impl Into<StreamRef<'a>>, append: Append<'_>) -> Result<()> {
        let (stream, device) = (stream.into(), &self.device);
        device.check_owns("stream", stream.origin)?;
        let append = if append.is_stacked { self.unstacked(append)? } else { append };
        let mut pointers = self.outline(&append);
        let wanted = Wanted::new(self, &pointers)?;
        for input in Input::ALL {
            if let Some(view) = append.inputs[input as usize] {
                *pointers.address_mut(input) =
                    view.checked_address(device, &wanted.input(input)?)?;
            }
        }
        pointers.q = address(append.q, device, &wanted.q()?)?;
        [pointers.k, pointers.v, pointers.k_pe, pointers.k_token_scales, pointers.v_token_scales] =
            self.cache.addresses(device, append.cache, 0)?;
        let views = append.inputs.into_iter().flatten().chain(append.q).chain(append.cache.views());
        // SAFETY: the stream and all tensors belong to this context, each is large enough, and those that are
        // written are borrowed exclusively. Freeing a buffer waits for the work that uses it.
        stream.launch_using(views, || unsafe { self.launch(stream.handle, &wanted, &pointers) })
    }

    /// [`Appender::run`] for a `CUstream` and device addresses. K and V may share one pool.
    ///
    /// # Safety
    /// - `stream` is a live stream of the device's context.
    /// - Each address is memory of that context, as large as its type, shape and strides imply, and stays
    ///   allocated until the work is done.
    /// - The rows of the caches and of `q` overlap neither each other nor any input.
    pub unsafe fn run_raw(&self, stream: *mut c_void, pointers: &AppendPointers) -> Result<()> {
        let stream = fmha_driver::Stream(stream.expose_provenance());
        // SAFETY: the caller's promises.
        unsafe { self.launch(stream, &Wanted::new(self, pointers)?, pointers) }
    }

    /// # Safety
    /// As for [`Appender::run_raw`], and what is `wanted` was worked out for these pointers.
    unsafe fn launch(
        &self,
        stream: fmha_driver::Stream,
        wanted: &Wanted<'_>,
        pointers: &AppendPointers,
    ) -> Result<()> {
        let mut addresses = *pointers;
        for input in Input::ALL {
            wanted.input(input)?.check_address(*addresses.address_mut(input))?;
        }
        wanted.q()?.check_address(pointers.q)?;
        let &AppendPointers { k, v, k_pe, k_token_scales, v_token_scales, .. } = pointers;
        self.cache.check_addresses([k, v, k_pe, k_token_scales, v_token_scales])?;
        if pointers.tokens == 0 {
            return Ok(());
        }
        let rope = self.rope.map(|(rope, _)| rope);
        // SAFETY: the caller's promises. The kernel is the appender, and the counts are in range.
        unsafe {
            dispatch::append(&self.device, self.kernel, stream, &self.cache, rope, wanted, pointers)
        }
    }

    /// All that pointers say of an append, but with 1 for the address of any tensor that is given.
    fn outline(&self, append: &Append<'_>) -> AppendPointers {
        let (problem, view) = (&self.cache.problem, |input| append.inputs[input as usize]);
        let len = |role: Role| {
            let input = Input::ALL.into_iter().find(|input| input.role() == Some(role))?;
            Some(view(input)?.len)
        };
        let [new_q_strides, new_k_strides, new_v_strides, new_k_pe_strides] = append.new_strides;
        let entries = match problem.cache {
            Cache::Csr { entries, .. } => len(Role::PageTable).filter(|&len| len < entries),
            _ => None,
        };
        let mut pointers = AppendPointers {
            tokens: append.tokens,
            q: append.q.is_some().into(),
            new_q_strides,
            new_k_strides,
            new_v_strides,
            new_k_pe_strides,
            slots_are_i64: is_i64(view(Input::Slots)),
            positions_are_i64: is_i64(view(Input::Positions)),
            step: StepSize {
                batch: StepSize::batch_of_lengths(problem, len),
                table_width: append.table_width.or(entries),
                ..StepSize::default()
            },
            ..AppendPointers::default()
        };
        for input in Input::ALL {
            *pointers.address_mut(input) = view(input).is_some().into();
        }
        pointers
    }

    /// Finds the new keys and values of a stacked tensor.
    fn unstacked<'a>(&self, append: Append<'a>) -> Result<Append<'a>> {
        let problem = &self.cache.problem;
        let (Shape { heads, kv_heads, head_dim, value_dim, .. }, q) =
            (problem.shape, problem.strides.q);
        if problem.strides.q_pe.is_some() || append.inputs[Input::NewKPe as usize].is_some() {
            return Err(Error::invalid(
                "qkv",
                "given",
                "absent when Q or the new keys are in two parts",
            ));
        }
        let value_dim = if problem.values_in_keys() { 0 } else { value_dim };
        let [k_start, v_start] = [heads, heads + kv_heads].map(|rows| rows * head_dim);
        let width = v_start + kv_heads * value_dim;
        // A sequence with one query need not have a stride between its tokens.
        let is_packed = problem.shape.packed_queries.is_some();
        let token = if !is_packed && problem.q_len == 1 { q.outer } else { q.token };
        if q.head != head_dim || token < width || !(is_packed || q.outer == problem.q_len * token) {
            let allowed = format_args!(
                "{head_dim} between heads, and at least {width} between all tokens, for qkv"
            );
            return Err(Error::invalid("q_strides", format_args!("{q:?}"), allowed));
        }
        let Some(qkv) = append.q else { return Ok(append) };
        let append =
            append.new_k(qkv.offset(k_start)).new_k_strides(Strides::new(0, token, head_dim));
        Ok(match value_dim {
            0 => append,
            _ => append.new_v(qkv.offset(v_start)).new_v_strides(Strides::new(0, token, value_dim)),
        })
    }
}
