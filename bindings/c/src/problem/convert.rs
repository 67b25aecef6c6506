//! From the C struct to [`Problem`]. This refuses what only C can say; `fmha` checks the rest.

use fmha::{BiasType, Cache, Problem, Sage, ScoreStrides, Splits};

use crate::choices::{self, flag, head_values};
use crate::growable::Growable;
use crate::status::{Failure, Result};
use crate::{
    FMHA_CACHE_CSR, FMHA_CACHE_DENSE, FMHA_CACHE_PACKED, FMHA_CACHE_PAGED, FMHA_CACHE_SLOTS,
    fmha_problem,
};

/// Calls a setter if there is a value.
trait SetIfSome: Sized {
    fn set<T>(self, value: Option<T>, setter: impl FnOnce(Self, T) -> Self) -> Self {
        if let Some(value) = value { setter(self, value) } else { self }
    }
}

impl SetIfSome for Problem {}

impl fmha_problem {
    /// # Safety
    /// `problem` is null, or readable for as many bytes as its `size` says.
    pub(crate) unsafe fn parse(problem: *const Self) -> Result<Problem> {
        // SAFETY: the caller's promise.
        let this = unsafe { Self::read("problem", problem) }?;
        let problem = this.shapes()?;
        let problem = this.add_strides(problem)?;
        let problem = this.add_visibility(problem)?;
        let problem = this.add_modes(problem)?;
        Ok(this.add_scores(problem)?.with_splits(this.splits()?))
    }

    fn shapes(&self) -> Result<Problem> {
        let packed_queries = self.packed_queries.get("packed_queries")?;
        let q_len = if packed_queries.is_some() { non_zero(self.q_len) } else { Some(self.q_len) };
        let values_in_keys = flag("values_in_keys", self.values_in_keys)?.then_some(());
        Ok(Problem::new(
            choices::dtype("dtype", self.dtype)?,
            self.heads,
            self.head_dim,
            self.cache()?,
        )
        .with_batch(self.batch)
        .set(q_len, Problem::with_q_len)
        .set(packed_queries, Problem::with_packed_queries)
        .set(non_zero(self.kv_heads), Problem::with_kv_heads)
        .set(non_zero(self.value_dim), Problem::with_value_dim)
        .set(values_in_keys, |problem, ()| problem.with_values_in_keys())
        .set(self.compressed()?, Problem::with_compressed)
        .set(self.max_kv_len.get("max_kv_len")?, Problem::with_max_kv_len))
    }

    fn cache(&self) -> Result<Cache> {
        let (cache, kind) = match self.cache {
            FMHA_CACHE_DENSE => (Cache::dense(self.max_len), "dense"),
            FMHA_CACHE_PAGED => {
                (Cache::paged(self.pages, self.page_size, self.table_width), "paged")
            }
            FMHA_CACHE_CSR => (Cache::csr(self.pages, self.page_size, self.table_width), "CSR"),
            FMHA_CACHE_PACKED => (Cache::packed(self.packed_keys), "packed"),
            FMHA_CACHE_SLOTS => (Cache::slots(self.pages, self.page_size), "slot"),
            other => return Err(choices::unknown("cache", other, "FMHA_CACHE_")),
        };
        let has_table = matches!(self.cache, FMHA_CACHE_PAGED | FMHA_CACHE_CSR);
        let has_pages = has_table || self.cache == FMHA_CACHE_SLOTS;
        for (name, count, is_used) in [
            ("max_len", self.max_len, self.cache == FMHA_CACHE_DENSE),
            ("pages", self.pages, has_pages),
            ("page_size", self.page_size, has_pages),
            ("table_width", self.table_width, has_table),
            ("packed_keys", self.packed_keys, self.cache == FMHA_CACHE_PACKED),
        ] {
            if count != 0 && !is_used {
                return Err(Failure::invalid(name, count, format_args!("0 with a {kind} cache")));
            }
        }
        Ok(cache)
    }

    fn add_strides(&self, problem: Problem) -> Result<Problem> {
        let transposed = self.v_transposed_strides.get("v_transposed_strides")?;
        let page_table_stride = self.page_table_stride.get("page_table_stride")?;
        Ok(problem
            .with_layout(choices::layout(self.layout)?)
            .with_v_transposed(flag("v_transposed", self.v_transposed)?)
            .set(self.q_strides.get("q_strides")?, Problem::with_q_strides)
            .set(self.k_strides.get("k_strides")?, Problem::with_k_strides)
            .set(self.v_strides.get("v_strides")?, Problem::with_v_strides)
            .set(self.out_strides.get("out_strides")?, Problem::with_out_strides)
            .set(self.q_pe_strides.get("q_pe_strides")?, Problem::with_q_pe_strides)
            .set(self.k_pe_strides.get("k_pe_strides")?, Problem::with_k_pe_strides)
            .set(transposed, Problem::with_v_transposed_strides)
            .set(page_table_stride, Problem::with_page_table_stride))
    }

    fn add_visibility(&self, problem: Problem) -> Result<Problem> {
        let left = self.window_left.get("window_left")?;
        let right = self.window_right.get("window_right")?;
        Ok(problem
            .with_causal(flag("causal", self.causal)?)
            .with_align(choices::align(self.align)?)
            .with_window(left, right)
            .with_prefix(self.prefix)
            .with_tail_mask(self.tail_mask)
            .with_ranges(self.ranges)
            .set(non_zero(self.chunk), Problem::with_chunk)
            .set(self.indices.get("indices")?, Problem::with_indices)
            .set(choices::list_lens("index_lens", self.index_lens)?, Problem::with_index_lens)
            .set(self.mask_strides.get("mask_strides")?, Problem::with_mask))
    }

    fn add_scores(&self, problem: Problem) -> Result<Problem> {
        let device_scale = flag("device_scale", self.device_scale)?;
        let problem = if device_scale { problem.with_device_scale() } else { problem };
        Ok(problem
            .set(self.scale.get("scale")?, Problem::with_scale)
            .set(non_zero(self.softcap), Problem::with_softcap)
            .set(self.bias()?, |problem, (element, strides)| problem.with_bias(element, strides))
            .set(head_values("sinks", self.sinks)?, Problem::with_sinks)
            .set(choices::bias("sink_type", self.sink_type)?, Problem::with_sink_type)
            .set(head_values("alibi_slopes", self.alibi_slopes)?, Problem::with_alibi_slopes))
    }

    fn bias(&self) -> Result<Option<(BiasType, ScoreStrides)>> {
        match (choices::bias("bias", self.bias)?, self.bias_strides.get("bias_strides")?) {
            (Some(_), None) => Err(Failure::invalid("bias_strides", "absent", "given with a bias")),
            (None, Some(_)) => {
                Err(Failure::invalid("bias_strides", "given", "absent with no bias"))
            }
            (element, strides) => Ok(element.zip(strides)),
        }
    }

    fn add_modes(&self, problem: Problem) -> Result<Problem> {
        let cache_dtype =
            non_zero(self.cache_dtype).map(|given| choices::dtype("cache_dtype", given));
        Ok(problem
            .with_row_format(choices::row_format(self.row_format)?)
            .set(cache_dtype.transpose()?, Problem::with_cache_dtype)
            .set(choices::scale("q_scale", self.q_scale)?, Problem::with_q_scale)
            .set(choices::scale("k_scale", self.k_scale)?, Problem::with_k_scale)
            .set(choices::scale("v_scale", self.v_scale)?, Problem::with_v_scale)
            .set(self.sage()?, Problem::with_sage)
            .set(self.skip_softmax.get("skip_softmax")?, Problem::with_skip_softmax))
    }

    fn sage(&self) -> Result<Option<Sage>> {
        let is_used = flag("sage", self.sage)?;
        let block = |name, given: u32, default| match given {
            0 => Ok(default),
            _ if is_used => Ok(given as usize),
            _ => Err(Failure::invalid(name, given, "0 without sage")),
        };
        let [q, k, v] = Sage::new().blocks();
        let sage = Sage::new().with_blocks(
            block("sage_q_block", self.sage_q_block, q)?,
            block("sage_k_block", self.sage_k_block, k)?,
            block("sage_v_block", self.sage_v_block, v)?,
        );
        Ok(is_used.then_some(sage))
    }

    fn splits(&self) -> Result<Splits> {
        match (flag("batch_invariant", self.batch_invariant)?, self.splits) {
            (false, 0) => Ok(Splits::Balanced),
            (false, parts) => Ok(Splits::Fixed(parts)),
            (true, 0) => Ok(Splits::BatchInvariant),
            (true, parts) => Err(Failure::invalid("splits", parts, "0 with batch_invariant")),
        }
    }
}

fn non_zero<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}
