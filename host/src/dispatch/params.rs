//! From a problem to the kernel's parameters. Validation has made every count fit in a `u32`.

use bytemuck::Zeroable;
use fmha_abi::{
    CacheFormat, Config, DECODE_TOKENS, Divisor, Lengths, Params, PerHead, Ranges, Scores,
    TailMask, Tensor, UNBOUNDED,
};

use super::access::Access;
use super::layout::{
    self, bias, keys_at, lengths, main_paging, mask, paging, per_token, rules, scale, side, tensor,
};
use super::route::{Route, Scheduler};
use super::sparse;
use crate::problem::Checked;
use crate::{Error, HeadValues, Pointers, Result};

/// How rows are cut into blocks. In a packed batch the counts are bounds.
#[derive(Clone, Copy, Debug)]
pub(super) struct RowBlocks {
    /// Rows in a block.
    pub(super) rows: u32,
    /// Blocks for one sequence and KV head.
    pub(super) per_head: u32,
    pub(super) in_batch: u32,
    /// Blocks for one token and KV head, if none holds two tokens.
    pub(super) per_token: Option<u32>,
}

impl RowBlocks {
    /// Blocks of so many `rows`; or with lists, of as even a part of one token as the kernel can hold.
    pub(super) fn new(problem: &Checked, route: Route, rows: u32) -> Result<Self> {
        if problem.is_empty() {
            return Ok(Self { rows: 1, per_head: 1, in_batch: 1, per_token: None });
        }
        let group = problem.shape.group_size() as u32;
        let per_token = problem.has_lists().then(|| group.div_ceil(route.config.rows));
        let (rows, per_head) = match per_token {
            Some(blocks) => (group.div_ceil(blocks), blocks * route.served[1]),
            None => (rows, route.rows(problem).div_ceil(rows)),
        };
        let mut in_batch =
            problem.shape.batch as u128 * problem.shape.kv_heads as u128 * u128::from(per_head);
        if let Some(tokens) =
            problem.shape.packed_queries.filter(|_| route.scheduler == Scheduler::Persistent)
        {
            // Every block has a row.
            in_batch = in_batch.min((tokens * problem.shape.heads) as u128);
        }
        if in_batch >= 1 << 31 {
            return Err(Error::unsupported(
                "the batch's count of row blocks",
                in_batch,
                "fewer than 2^31",
            ));
        }
        Ok(Self { rows, per_head, in_batch: in_batch as u32, per_token })
    }
}

/// The most tiles behind the prefix that a row block sees, if a window or a chunk bounds them.
fn window_tiles(problem: &Checked, config: Config) -> u32 {
    let tokens =
        (config.rows as usize / problem.shape.group_size() + 2).max(DECODE_TOKENS as usize);
    let chunk = problem.rules.chunk.unwrap_or(usize::MAX);
    let reach = |edge: Option<usize>| edge.unwrap_or(usize::MAX).min(chunk);
    let keys = tokens
        .saturating_add(reach(problem.rules.window_left))
        .saturating_add(reach(problem.rules.right_edge().filter(|_| problem.rules.ranges == 0)));
    match problem.indices {
        None => (keys / config.keys as usize + 2).min(UNBOUNDED as usize) as u32,
        Some(_) => UNBOUNDED,
    }
}

/// The kernels count Sage's scales in 32 bits.
pub(super) fn check_scale_counts(problem: &Checked) -> Result<()> {
    let sizes = &problem.sizes;
    match sizes.q_scale.max(sizes.k_scale).max(sizes.v_scale) as u64 {
        count if count >= 1 << 32 => {
            Err(Error::unsupported("the count of Sage's scales", count, "fewer than 2^32"))
        }
        _ => Ok(()),
    }
}

/// What stays the same from run to run, and is the same for decode and prefill.
pub(super) fn without_addresses(
    problem: &Checked,
    route: Route,
    blocks: RowBlocks,
    Access { caches: [k, v, pool], q_box_heads, .. }: &Access,
) -> Params {
    let per_head = |values, bytes: usize| {
        let per_sequence = values == Some(HeadValues::PerSequenceAndHead);
        PerHead {
            address: 0,
            stride: if per_sequence { (bytes * problem.shape.heads) as u64 } else { 0 },
        }
    };
    let sink_bytes = problem.sink_type.kind(problem.out_dtype).bytes();
    let side = side(problem, problem.cache, problem.strides.k);
    let [queries, keys] = lengths(problem);
    let [q_scales, k_scales, v_scales] = problem.scales();
    let v_scales = if problem.values_in_keys() { k_scales } else { v_scales };
    let is_last = route.serves_the_longest(problem);
    let (config, kv_heads) = (route.config, problem.shape.kv_heads);
    let (cap_series, score_scale) =
        (problem.cap_series().filter(|_| config.scores == Scores::Capped))
            .unwrap_or((Zeroable::zeroed(), problem.scale));
    Params {
        q: tensor(problem.strides.q, problem.dtype.bytes()),
        q_row_bytes: (problem.widths[0] * problem.dtype.bytes()) as u32,
        q_box_heads: *q_box_heads,
        value_dim: problem.shape.value_dim as u32,
        q_format: match problem.strides.q_pe {
            Some(_) => CacheFormat::TwoParts,
            None if problem.dtype.is_8_bit() => CacheFormat::E4m3,
            None => CacheFormat::Half,
        } as u32,
        q_side: problem
            .strides
            .q_pe
            .map_or(Tensor::zeroed(), |it| tensor(it, problem.dtype.bytes())),
        k_side: side,
        v_side: side,
        blocks: layout::blocks(problem.format),
        cache_format: problem.format.code() as u32,
        q_scale: scale(q_scales, problem.shape.heads, kv_heads),
        k_scale: scale(k_scales, kv_heads, kv_heads),
        v_scale: scale(v_scales, kv_heads, kv_heads),
        skip_factor: problem.skip_factor().unwrap_or(0.0),
        k: k.params,
        v: v.params,
        out: tensor(problem.strides.out, problem.out_dtype.bytes()),
        lse: tensor(problem.strides.lse, size_of::<f32>()),
        sinks: per_head(problem.sinks, sink_bytes),
        sink_bytes: sink_bytes as u32,
        slopes: per_head(problem.scores.alibi_slopes, size_of::<f32>()),
        bias: bias(problem),
        mask: mask(problem),
        tail_mask: TailMask {
            tensor: per_token(problem, problem.scores.tail_words()),
            keys: problem.scores.tail_mask as u32,
            words: problem.scores.tail_words() as u32,
        },
        ranges: Ranges { count: problem.rules.ranges as u32, ..Ranges::zeroed() },
        queries,
        keys,
        paging: main_paging(problem),
        source_paging: main_paging(problem),
        zeroes_padding: (problem.shape.zeroed_padding && is_last).into(),
        transposes_v: (config.transposes_v && problem.strides.v_rows().is_none()).into(),
        values_in_keys: problem.values_in_keys().into(),
        token_blocks: blocks.per_token.map_or(Divisor::zeroed(), Divisor::new),
        compressed_columns: sparse::tiles(problem, config, problem.limits.keys)[0] * config.keys,
        list: sparse::list(problem, problem.cache, problem.indices, problem.index_lens),
        compressed: sparse::compressed(problem, pool.params),
        batch: problem.shape.batch as u32,
        served_queries: [route.served[0], route.most_queries(problem)],
        kv_heads: problem.shape.kv_heads as u32,
        group: Divisor::new(problem.shape.group_size() as u32),
        block_rows: Divisor::new(blocks.rows),
        row_blocks: blocks.per_head,
        rules: rules(problem),
        window_tiles: window_tiles(problem, config),
        scale: score_scale,
        softcap: problem.scores.softcap.unwrap_or(0.0),
        cap_series,
        tensor_keys: tensor_keys(problem),
        has_score_mods: (!problem.scores.are_plain()).into(),
        ..Params::zeroed()
    }
}

fn tensor_keys(problem: &Checked) -> u32 {
    if problem.cache.page_size().is_some() { u32::MAX } else { problem.cache.extents(0).1 as u32 }
}

/// Keeps the kernels within the tensors of a smaller `step`. The schedulers divide whatever work they find.
pub(super) fn in_step(mut params: Params, step: &Checked) -> Params {
    let [queries, keys] = lengths(step);
    params.batch = step.shape.batch as u32;
    params.queries.tokens = queries.tokens;
    params.keys = Lengths { max: keys.max.min(params.keys.max), ..keys };
    params.paging = main_paging(step);
    params.tensor_keys = tensor_keys(step);
    params.lse = tensor(step.strides.lse, size_of::<f32>());
    if let Some(pool) = step.compressed {
        params.compressed.paging = paging(pool.cache, step.shape.batch, None);
    }
    params
}

/// Places in the workspace come as offsets.
pub(super) fn with_addresses(mut params: Params, pointers: &Pointers) -> Params {
    params.q.address = pointers.q;
    params.k.tensor.address = pointers.k;
    params.v.tensor.address = if params.values_in_keys != 0 { pointers.k } else { pointers.v };
    params.q_scale.address = pointers.q_scale;
    params.q_side.address = pointers.q_pe;
    let v_scale = if params.values_in_keys != 0 { pointers.k_scale } else { pointers.v_scale };
    if params.cache_format != CacheFormat::BlockScaled as u32 {
        [params.k_scale.address, params.v_scale.address] = [pointers.k_scale, v_scale];
        params.k_side.address = pointers.k_pe;
    } else if pointers.k_scale != 0 {
        [params.k_side.address, params.v_side.address] = [pointers.k_scale, v_scale];
    } else {
        params.k_side.address += pointers.k;
        params.v_side.address += pointers.k;
        params.compressed.side.address += pointers.compressed_k;
    }
    params.score_offsets = pointers.score_offsets;
    params.skip_counts = pointers.skip_counts;
    params.out.address = pointers.out;
    params.lse.address = pointers.lse;
    params.sinks.address = pointers.sinks;
    params.slopes.address = pointers.alibi_slopes;
    params.row_max = pointers.row_max;
    params.row_sum = pointers.row_sum;
    params.has_statistics = (pointers.lse | pointers.row_max | pointers.row_sum != 0).into();
    params.bias.tensor.address = pointers.bias;
    params.mask.address = pointers.mask;
    params.tail_mask.tensor.address = pointers.tail_mask;
    params.ranges.address = pointers.ranges;
    params.device_scale = pointers.scale;
    params.queries.offsets = pointers.cu_seqlens_q;
    params.keys = keys_at(params.keys, pointers);
    params.paging.table = pointers.page_table;
    params.list.tensor.address = pointers.indices;
    params.list.lens.address = pointers.index_lens;
    params.compressed.list.lens.address = pointers.compressed_index_lens;
    params.compressed.cache.tensor.address = pointers.compressed_k;
    params.compressed.paging.table = pointers.compressed_page_table;
    params.compressed.list.tensor.address = pointers.compressed_indices;
    params.header = match pointers.workspace_header {
        0 => pointers.workspace,
        header => header,
    };
    params.partials += pointers.workspace;
    if params.split_table != 0 {
        params.split_table += pointers.workspace;
    }

    let Tensor { address, outer, row, head } = params.bias.tensor;
    params.bias.aligned = (address | outer | row | head).is_multiple_of(16).into();
    if pointers.row_max != 0 || pointers.row_sum != 0 {
        // They are defined by the true maximum.
        params.lazy_max = 0;
    }
    params
}
