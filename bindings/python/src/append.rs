//! Writes new keys and values into a cache.

use fmha::{AppendPointers, Cache, Problem, Rope, RowFormat, Scale, Strides};
use pyo3::prelude::*;

use crate::error::{Error, Result};
use crate::formats::{self, CACHE_AXES, LATENT_DIM, PE_DIM};
use crate::gpu::Gpu;
use crate::memory::{Memory, pointer};
use crate::scales::{read_factors, read_token_scales};
use crate::tensor::{Kind, Tensor};

/// Values that are part of the keys are copied with them, so any width that every type allows will do.
const ANY_VALUE_DIM: usize = 16;

type Object<'py> = Option<Bound<'py, PyAny>>;

/// Read from the fields of `fmha._launch.Write`, which says what each means. Errors use these names.
#[derive(FromPyObject)]
pub(crate) struct Write<'py> {
    k: Bound<'py, PyAny>,
    v: Object<'py>,
    new_k: Bound<'py, PyAny>,
    new_v: Object<'py>,
    slots: Object<'py>,
    k_scale: Object<'py>,
    v_scale: Object<'py>,
    k_token_scales: Object<'py>,
    v_token_scales: Object<'py>,
    k_pe: Object<'py>,
    new_k_pe: Object<'py>,
    kv_lens: Object<'py>,
    page_table: Object<'py>,
    left_padding: Object<'py>,
    cu_seqlens_q: Object<'py>,
    q: Object<'py>,
    new_q: Object<'py>,
    cos: Object<'py>,
    sin: Object<'py>,
    positions: Object<'py>,
    interleaved: bool,
    first_column: usize,
}

/// An append, as it is put together.
struct Builder<'a, 'py> {
    gpu: &'a Gpu,
    given: &'a Write<'py>,
    memory: Memory<'a>,
    pointers: AppendPointers,
    written: Vec<Tensor<'py>>,
}

/// Queues a `fmha._launch.Write` on `stream`.
#[pyfunction]
pub(crate) fn append(gpu: &Gpu, stream: usize, write: Write<'_>) -> Result<()> {
    let mut it = Builder {
        gpu,
        given: &write,
        memory: Memory::new(gpu),
        pointers: AppendPointers::default(),
        written: Vec::new(),
    };
    let k = Tensor::read(gpu, "k", &write.k, Kind::CACHES, &CACHE_AXES.map(|axis| (axis, None)))?;
    let kinds = match k.kind {
        Kind::U8 => &[Kind::Bf16],
        Kind::E4m3 => Kind::FLOAT_ROWS,
        _ => std::slice::from_ref(&k.kind),
    };
    let new_k = Tensor::read(
        gpu,
        "new_k",
        &write.new_k,
        kinds,
        &[("tokens", None), ("heads", Some(k.shape[2])), ("dim", None)],
    )?;
    let new_q = Tensor::read_optional(
        gpu,
        "new_q",
        &write.new_q,
        &[new_k.kind],
        &[("tokens", Some(new_k.shape[1])), ("heads", None), ("dim", None)],
    )?;

    let problem = it.places(&k, &new_k, new_q.as_ref())?;
    let problem = it.rows(problem, &k, &new_k)?;
    let problem = it.scales(problem, &k)?;
    let problem = it.queries(problem, new_q)?;
    let appender = gpu.device.appender(&problem)?;
    let appender = match it.rope(new_k.kind)? {
        Some(rope) => appender.with_rope(rope)?,
        None => appender,
    };
    it.pointers.k = it.write(Some(k))?;
    // SAFETY: the stream and the tensors are PyTorch's, on the appender's device, and the extents
    // and strides are the tensors' own. PyTorch reuses memory in stream order.
    unsafe { appender.run_raw(pointer(stream), &it.pointers) }?;
    it.memory.publish(&it.written)
}

impl<'py> Builder<'_, 'py> {
    /// The address of a tensor that the append writes.
    fn write(&mut self, tensor: Option<Tensor<'py>>) -> Result<u64> {
        let address = self.memory.address(&tensor)?;
        self.written.extend(tensor);
        Ok(address)
    }

    /// That of an integer for each token, and whether those have 64 bits.
    fn per_token(&mut self, name: &'static str, object: &Object<'py>) -> Result<(u64, bool)> {
        let axes = [("tokens", Some(self.pointers.tokens))];
        let tensor = Tensor::read_optional(self.gpu, name, object, &[Kind::I32, Kind::I64], &axes)?;
        let tensor = tensor.map(Tensor::without_gaps).transpose()?;
        Ok((self.memory.address(&tensor)?, tensor.is_some_and(|it| it.kind == Kind::I64)))
    }

    /// Begins the problem, with where the tokens go.
    fn places(
        &mut self,
        k: &Tensor<'_>,
        new_k: &Tensor<'_>,
        new_q: Option<&Tensor<'_>>,
    ) -> Result<Problem> {
        let (gpu, given, [pages, page_size, kv_heads, _], tokens) =
            (self.gpu, self.given, k.shape, new_k.shape[1]);
        self.pointers.tokens = tokens;
        (self.pointers.slots, self.pointers.slots_are_i64) =
            self.per_token("slots", &given.slots)?;
        let dim = new_k.shape[3] + given.new_k_pe.as_ref().map_or(0, |_| PE_DIM);
        let over = |cache| {
            Problem::new(new_k.dtype(), new_q.map_or(kv_heads, |q| q.shape[2]), dim, cache)
                .with_kv_heads(kv_heads)
        };
        let batch = ("batch", given.page_table.is_none().then_some(pages));
        let Some(kv_lens) = Tensor::read_integers(gpu, "kv_lens", &given.kv_lens, &[batch])? else {
            // A pool's slots are numbered as those of a dense cache with a sequence for each page.
            return Ok(over(Cache::dense(page_size)).with_batch(pages));
        };

        let batch = kv_lens.shape[3];
        let table = Tensor::read_optional(
            gpu,
            "page_table",
            &given.page_table,
            &[Kind::I32],
            &[("batch", Some(batch)), ("pages", None)],
        )?;
        let padding = Tensor::read_integers(
            gpu,
            "left_padding",
            &given.left_padding,
            &[("batch", Some(batch))],
        )?;
        let offsets = Tensor::read_integers(
            gpu,
            "cu_seqlens_q",
            &given.cu_seqlens_q,
            &[("batch + 1", Some(batch + 1))],
        )?;
        self.pointers.kv_lens = self.memory.address(&kv_lens)?;
        self.pointers.page_table = self.memory.address(&table)?;
        self.pointers.left_padding = self.memory.address(&padding)?;
        self.pointers.cu_seqlens_q = self.memory.address(&offsets)?;
        let problem = match &table {
            Some(table) => {
                table.check_contiguous_rows()?;
                over(Cache::paged(pages, page_size, table.shape[3]))
                    .with_page_table_stride(table.strides[2])
            }
            None => over(Cache::dense(page_size)),
        };
        let (problem, each) =
            (problem.with_batch(batch).with_left_padding(padding.is_some()), tokens / batch.max(1));
        Ok(match offsets {
            Some(_) => problem.with_packed_queries(tokens),
            None => problem.with_q_len(each).with_appended_keys(each),
        })
    }

    /// Adds the new rows, and the rest of the cache.
    fn rows(&mut self, problem: Problem, k: &Tensor<'_>, new_k: &Tensor<'_>) -> Result<Problem> {
        let (gpu, given) = (self.gpu, self.given);
        let like = |name, object, other: &Tensor<'_>, width| {
            Tensor::read_optional(
                gpu,
                name,
                object,
                &[other.kind],
                &other.axes_but_for(CACHE_AXES, width),
            )
        };
        if given.new_v.is_some() != given.v.is_some() {
            return Err(Error::wrong_value("new_v must be given exactly when v_cache is"));
        }
        let (v, k_pe) =
            (like("v", &given.v, k, None)?, like("k_pe", &given.k_pe, k, Some(PE_DIM))?);
        let new_v = like("new_v", &given.new_v, new_k, v.as_ref().map(|v| v.shape[3]))?;
        let new_k_pe = like("new_k_pe", &given.new_k_pe, new_k, Some(PE_DIM))?;
        let problem = formats::declare(problem, k, k_pe.as_ref())?;
        let is_latent = problem.row_format() != RowFormat::Plain || k_pe.is_some();
        let problem = match &v {
            Some(v) => problem.with_value_dim(v.shape[3]).with_v_strides(v.row_strides()?),
            None if is_latent => problem.with_value_dim(LATENT_DIM).with_values_in_keys(),
            None => problem.with_value_dim(ANY_VALUE_DIM.min(k.shape[3])).with_values_in_keys(),
        };
        self.pointers.new_k_strides = Some(new_k.row_strides()?);
        self.pointers.new_v_strides = new_v.as_ref().map(Tensor::row_strides).transpose()?;
        self.pointers.new_k_pe_strides = new_k_pe.as_ref().map(Tensor::row_strides).transpose()?;
        self.pointers.new_k = self.memory.address(new_k)?;
        self.pointers.new_v = self.memory.address(&new_v)?;
        self.pointers.new_k_pe = self.memory.address(&new_k_pe)?;
        [self.pointers.v, self.pointers.k_pe] = [self.write(v)?, self.write(k_pe)?];
        Ok(problem)
    }

    fn scales(&mut self, mut problem: Problem, k: &Tensor<'_>) -> Result<Problem> {
        let (given, mut addresses) = (self.given, [[0; 2]; 2]);
        let sides = [
            ("k_scale", &given.k_scale, &given.k_token_scales),
            ("v_scale", &given.v_scale, &given.v_token_scales),
        ];
        for (side, (name, factors, token_scales)) in sides.into_iter().enumerate() {
            let declare = [Problem::with_k_scale, Problem::with_v_scale][side];
            if let Some(object) = token_scales {
                addresses[1][side] = self.write(Some(read_token_scales(
                    self.gpu,
                    side,
                    object,
                    k,
                    factors.is_some(),
                )?))?;
                problem = declare(problem, Scale::PerTokenAndHead);
            } else if let Some(object) = factors {
                let (tensor, shape) = read_factors(self.gpu, name, object, &problem)?;
                (addresses[0][side], problem) =
                    (self.memory.address(&tensor)?, declare(problem, shape));
            }
        }
        let to = &mut self.pointers;
        [[to.k_scale, to.v_scale], [to.k_token_scales, to.v_token_scales]] = addresses;
        Ok(problem)
    }

    /// Adds the queries that it turns: whole, or their last columns.
    fn queries(&mut self, problem: Problem, new_q: Option<Tensor<'py>>) -> Result<Problem> {
        let Some(new_q) = new_q else { return Ok(problem) };
        let is_apart = self.given.first_column > 0 && new_q.shape[3] == PE_DIM;
        let (wanted, width) = (if is_apart { PE_DIM } else { problem.head_dim() }, new_q.shape[3]);
        if width != wanted {
            return Err(Error::wrong_value(format_args!(
                "new_q has {width} on its dim axis, but must have {wanted}"
            )));
        }
        let q = Tensor::read_optional(
            self.gpu,
            "q",
            &self.given.q,
            &[new_q.kind],
            &new_q.axes_but_for(CACHE_AXES, Some(wanted)),
        )?;
        let q = q.ok_or_else(|| Error::wrong_value("q is None, but must be given with new_q"))?;
        let by_sequence =
            |rows: Strides| Strides::new(problem.q_len() * rows.token, rows.token, rows.head);
        let strides = by_sequence(q.row_strides()?);
        self.pointers.new_q_strides = Some(by_sequence(new_q.row_strides()?));
        [self.pointers.new_q, self.pointers.q] =
            [self.memory.address(&new_q)?, self.write(Some(q))?];
        Ok(if is_apart {
            problem.with_q_pe_strides(strides)
        } else {
            problem.with_q_strides(strides)
        })
    }

    /// The rotation of rows of this `kind`, if there is one.
    fn rope(&mut self, kind: Kind) -> Result<Option<Rope>> {
        let (gpu, given) = (self.gpu, self.given);
        let (Some(cos), Some(sin)) = (&given.cos, &given.sin) else {
            return match given.cos.is_some() || given.sin.is_some() {
                true => Err(Error::wrong_value("cos and rotary_sin must be given together")),
                false => Ok(None),
            };
        };
        let cos = Tensor::read(
            gpu,
            "cos",
            cos,
            &[kind, Kind::F32],
            &[("positions", None), ("pairs", None)],
        )?;
        let [.., positions, pairs] = cos.shape;
        let sin = Tensor::read(
            gpu,
            "sin",
            sin,
            &[cos.kind],
            &[("positions", Some(positions)), ("pairs", Some(pairs))],
        )?;
        cos.check_contiguous_rows()?;
        if sin.strides != cos.strides {
            return Err(Error::wrong_value("sin must have the strides of rotary_cos"));
        }
        [self.pointers.cos, self.pointers.sin] =
            [self.memory.address(&cos)?, self.memory.address(&sin)?];
        (self.pointers.positions, self.pointers.positions_are_i64) =
            self.per_token("positions", &given.positions)?;
        let rope =
            if given.interleaved { Rope::interleaved } else { Rope::halves }(2 * pairs, positions);
        let rope = rope.with_first_column(given.first_column).with_table_stride(cos.strides[2]);
        Ok(Some(if cos.kind == Kind::F32 { rope.with_f32_tables() } else { rope }))
    }
}
