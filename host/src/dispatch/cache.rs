//! Launches of the kernels that write to a cache.
//!
//! # Safety
//! For both: `kernel` is the one that it is named for, the stream is live, and each address is memory of its
//! context, as large as the sizes imply.

use bytemuck::{Zeroable, bytes_of};
use fmha_abi::{
    AppendParams, CacheFormat, CopyParams, Divisor, Integers, Lengths, NewRows, PIECE_COLUMNS,
    Paging, Scale, Slots, Tensor, UNBOUNDED,
};
use fmha_driver::{Kernel, Stream};

use super::auxiliary::{auxiliary_launch, run};
use super::layout::{blocks, keys_at, lengths, main_paging, scale, side, tensor};
use crate::cache::{Wanted, Writable};
use crate::problem::{self, Checked, DeepSeek, PE_DIM};
use crate::{AppendPointers, CopyPointers, DType, Device, Error, Pointers, Result, Rope, Strides};

const VECTOR_BYTES: usize = 16;
const LANES: usize = 32;

/// As in FlashMLA, whose bytes an append gives.
const DEEPSEEK_LEAST_SCALE: f32 = 1e-4;

fn integers(address: u64, is_i64: bool) -> Integers {
    Integers { address, bytes: if is_i64 { 8 } else { 4 } }
}

fn slots(pages: usize, page_size: usize) -> Slots {
    let pages = if page_size == 0 { 0 } else { pages as u32 };
    Slots { pages, page_size: Divisor::new(page_size.max(1) as u32) }
}

fn at(address: u64, strides: Strides, element_bytes: usize) -> Tensor {
    Tensor { address, ..tensor(strides, element_bytes) }
}

/// The scales of a block-scaled cache at `rows`, which lie there too unless they have a tensor of their `own`.
fn scales_at(problem: &Checked, rows: u64, own: u64) -> Tensor {
    let side = side(problem, problem.cache, problem.strides.k);
    Tensor { address: side.address + if own != 0 { own } else { rows }, ..side }
}

/// The kernels count their threads, or their warps, in 31 bits.
fn countable(what: &'static str, count: u128) -> Result<u64> {
    if count < 1 << 31 {
        Ok(count as u64)
    } else {
        Err(Error::unsupported(what, count, "fewer than 2^31"))
    }
}

/// The size of rows that have `dim` columns of the problem's type, and the lanes that they take.
fn new_rows(problem: &Checked, heads: usize, dim: usize) -> NewRows {
    let vectors = dim * problem.dtype.bytes() / VECTOR_BYTES;
    let lanes = vectors.div_ceil(2).next_power_of_two().min(LANES);
    NewRows {
        heads: heads as u32,
        vectors: vectors as u32,
        lanes_log2: lanes.ilog2(),
        warps: (heads * lanes).div_ceil(LANES) as u32,
        ..NewRows::zeroed()
    }
}

pub(crate) unsafe fn append(
    device: &Device,
    kernel: Kernel,
    stream: Stream,
    cache: &Writable,
    rope: Option<Rope>,
    wanted: &Wanted<'_>,
    pointers: &AppendPointers,
) -> Result<()> {
    let (problem, shape) = (&cache.problem, cache.problem.shape);
    let (bytes, cache_bytes) = (problem.dtype.bytes(), problem.format.element_bytes());
    let first_turning = |first_column: usize| {
        let column = rope.and_then(|rope| rope.first_column.checked_sub(first_column));
        column.map_or(u32::MAX, |column| column as u32 / PIECE_COLUMNS)
    };
    let (q_strides, q_dim) = cache.appended_q();
    let to = at(pointers.q, q_strides, bytes);
    let q = NewRows {
        from: if pointers.new_q == 0 {
            to
        } else {
            at(pointers.new_q, wanted.new_strides[0], bytes)
        },
        to,
        first_turning: first_turning(shape.head_dim - q_dim),
        ..new_rows(problem, if pointers.q == 0 { 0 } else { shape.heads }, q_dim)
    };

    let format =
        if cache_bytes == bytes { CacheFormat::Half } else { problem.format.code() } as u32;
    let of_cache = |index: usize, [from, to, factors, token_scales]: [u64; 4], dim| NewRows {
        from: at(from, wanted.new_strides[1 + index], bytes),
        to: at(to, cache.strides[index], cache_bytes),
        scale: Scale {
            address: factors,
            ..scale(problem.format.scales()[index], shape.kv_heads, shape.kv_heads)
        },
        side: scales_at(problem, to, token_scales),
        format,
        first_turning: if index == 0 { first_turning(0) } else { u32::MAX },
        ..new_rows(problem, if from == 0 { 0 } else { shape.kv_heads }, dim)
    };
    let of_k = [pointers.new_k, pointers.k, pointers.k_scale, pointers.k_token_scales];
    let first_dim = shape.head_dim - if wanted.is_k_in_parts { PE_DIM } else { 0 };
    let k = of_cache(0, of_k, first_dim);
    let v = if wanted.is_k_in_parts {
        let past =
            |rows: Tensor, bytes: usize| Tensor { address: rows.address + bytes as u64, ..rows };
        let (to, format) = match (problem.format, problem.strides.k_pe) {
            (problem::CacheFormat::DeepSeek(rows), _) => {
                (past(k.to, rows.pe_offset()), CacheFormat::Half as u32)
            }
            (_, Some(strides)) => (at(pointers.k_pe, strides, bytes), format),
            (_, None) => (past(k.to, first_dim * cache_bytes), format),
        };
        let from = match pointers.new_k_pe {
            0 => past(k.from, first_dim * bytes),
            address => at(address, wanted.new_strides[3], bytes),
        };
        NewRows {
            from,
            to,
            format,
            first_turning: first_turning(first_dim),
            ..of_cache(0, of_k, PE_DIM)
        }
    } else {
        of_cache(
            1,
            [pointers.new_v, pointers.v, pointers.v_scale, pointers.v_token_scales],
            shape.value_dim,
        )
    };
    let is_deepseek = matches!(problem.format, problem::CacheFormat::DeepSeek(_));
    let warps = u128::from(q.warps) + u128::from(k.warps) + u128::from(v.warps);
    let all_warps = countable("an append's count of warps", warps * pointers.tokens as u128)?;
    let (pages, page_size) = problem.cache.extents(shape.batch);
    let q_len = if shape.packed_queries.is_some() { 1 << 31 } else { problem.q_len.max(1) as u32 };
    let mut params = AppendParams {
        tokens: pointers.tokens as u32,
        warps: Divisor::new(warps as u32),
        q_len: Divisor::new(q_len),
        slots: integers(pointers.slots, pointers.slots_are_i64),
        positions: integers(pointers.positions, pointers.positions_are_i64),
        sequences: integers(pointers.sequences, false),
        cache: slots(pages, page_size),
        blocks: blocks(problem.format),
        has_power_scales: is_deepseek.into(),
        least_scale: if is_deepseek { DEEPSEEK_LEAST_SCALE } else { f32::MIN_POSITIVE },
        from_f16: (problem.dtype == DType::F16).into(),
        rope: rope.map_or(Zeroable::zeroed(), |rope| rope_params(rope, pointers)),
        q,
        k,
        v,
        ..AppendParams::zeroed()
    };
    if let Some(step) = &wanted.step {
        let &AppendPointers {
            kv_lens,
            last_page_lens,
            cu_seqlens_k,
            page_offsets,
            left_padding,
            ..
        } = pointers;
        let of_keys = Pointers {
            kv_lens,
            last_page_lens,
            cu_seqlens_k,
            page_offsets,
            left_padding,
            ..Pointers::default()
        };
        let (offsets, tokens) = (pointers.cu_seqlens_q, params.tokens);
        params.batch = step.shape.batch as u32;
        params.queries = Lengths { offsets, tokens, max: UNBOUNDED, ..Lengths::zeroed() };
        params.keys = keys_at(lengths(step)[1], &of_keys);
        params.paging = Paging { table: pointers.page_table, ..main_paging(step) };
    }
    // SAFETY: the caller's promises.
    unsafe {
        run(
            device,
            kernel,
            auxiliary_launch(all_warps * LANES as u64),
            stream,
            &[bytes_of(&params)],
        )
    }
}

fn rope_params(rope: Rope, pointers: &AppendPointers) -> fmha_abi::Rope {
    fmha_abi::Rope {
        cos: pointers.cos,
        sin: pointers.sin,
        stride: rope.table_stride as u64 * if rope.has_f32_tables { 4 } else { 2 },
        positions: rope.positions as u32,
        pieces: rope.dim as u32 / PIECE_COLUMNS,
        is_interleaved: rope.is_interleaved.into(),
        is_f32: rope.has_f32_tables.into(),
    }
}

pub(crate) unsafe fn copy(
    device: &Device,
    kernel: Kernel,
    stream: Stream,
    cache: &Writable,
    [layers, layer_stride]: [usize; 2],
    pointers: &CopyPointers,
) -> Result<()> {
    let (problem, shape) = (&cache.problem, cache.problem.shape);
    let (bytes, (pages, page_size)) =
        (problem.format.element_bytes(), problem.cache.extents(shape.batch));
    let (second, second_dim) = match problem.strides.k_pe {
        Some(strides) => (at(pointers.k_pe, strides, bytes), PE_DIM),
        None => (
            at(pointers.v, cache.strides[1], bytes),
            if problem.values_in_keys() { 0 } else { shape.value_dim },
        ),
    };
    let [k_vectors, v_vectors] =
        [problem.widths[1], second_dim].map(|dim| dim * bytes / VECTOR_BYTES);
    let [k_words, v_words] = match problem.format {
        problem::CacheFormat::DeepSeek(rows) if rows.has_footer => [DeepSeek::FOOTER_BYTES / 4, 0],
        _ => [pointers.k_token_scales, pointers.v_token_scales]
            .map(|address| usize::from(address != 0)),
    };
    let ends = [k_vectors, k_vectors + v_vectors, k_vectors + v_vectors + k_words];
    let (rows, page_size) = if pointers.are_pages { (page_size, 1) } else { (1, page_size) };
    let run_len = pointers.run_len.map_or(pointers.count, |len| len.min(pointers.count));
    let extents =
        [pointers.count.div_ceil(run_len), layers, rows, shape.kv_heads, ends[2] + v_words];
    let threads =
        extents.iter().fold(1, |threads: u128, &extent| threads.saturating_mul(extent as u128));
    let threads = countable("a copy's count of threads", threads)?;
    let [runs, layers, rows, heads, items] = extents.map(|extent| Divisor::new(extent as u32));
    let params = CopyParams {
        pairs: integers(pointers.pairs, pointers.pairs_are_i64),
        count: pointers.count as u32,
        run_len: run_len as u32,
        runs: runs.get(),
        layers,
        layer_stride: (layer_stride * bytes) as u64,
        cache: slots(pages, page_size),
        rows,
        heads,
        items,
        ends: ends.map(|end| end as u32),
        tensors: [
            at(pointers.k, cache.strides[0], bytes),
            second,
            scales_at(problem, pointers.k, pointers.k_token_scales),
            scales_at(problem, pointers.v, pointers.v_token_scales),
        ],
    };
    // SAFETY: the caller's promises.
    unsafe { run(device, kernel, auxiliary_launch(threads), stream, &[bytes_of(&params)]) }
}
