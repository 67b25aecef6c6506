//! Problems that break a limit, or come close to one.

use anyhow::{Context, Result, ensure};
use fmha::{
    BiasType, Cache, Compressed, DType, Device, HeadValues, Problem, Sage, ScoreStrides, Sizes,
    Splits, Strides, TransposedStrides,
};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;

use super::{blamed, expect_refused};
use crate::case::Statistics;
use crate::harness::Harness;
use crate::run::Run;
use crate::sample::{HostTensor, Sample};

/// Problems with tensors up to this many elements are run as well as planned.
const MAX_ELEMENTS_TO_RUN: usize = 1 << 16;
const MAX_WORKSPACE_TO_RUN: usize = 64 << 20;

pub fn bad_problems_are_refused_by_name(harness: &Harness) -> Result<()> {
    let with_cache = |cache| Problem::new(DType::Bf16, 8, 64, cache).with_batch(2);
    let good = || with_cache(Cache::dense(100));
    let unaligned = Strides::new(1 << 20, 1028, 64);
    let problems = [
        ("heads", Problem::new(DType::Bf16, 0, 64, Cache::dense(100))),
        ("head_dim", Problem::new(DType::Bf16, 8, 60, Cache::dense(100))),
        ("head_dim", Problem::new(DType::Bf16, 8, 584, Cache::dense(100)).with_value_dim(512)),
        ("value_dim", good().with_value_dim(520)),
        ("kv_heads", good().with_kv_heads(3)),
        ("kv_heads", good().with_kv_heads(0)),
        ("batch", good().with_batch(usize::MAX)),
        ("max_len", with_cache(Cache::dense(1 << 30))),
        ("page_size", with_cache(Cache::paged(4, 0, 2))),
        ("v_transposed", with_cache(Cache::paged(4, 16, 2)).with_v_transposed(true)),
        ("q_strides", good().with_q_strides(unaligned)),
        ("k_strides", good().with_k_strides(unaligned)),
        ("v_strides", good().with_v_strides(unaligned)),
        ("out_strides", good().with_out_strides(Strides::new(512, 512, 8))),
        ("scale", good().with_scale(f32::NAN)),
        ("softcap", good().with_softcap(-1.0)),
        ("scale", good().with_scale(1.0).with_device_scale()),
        ("tokens", with_cache(Cache::packed(1 << 31))),
        ("v_transposed", with_cache(Cache::packed(100)).with_v_transposed(true)),
        ("page_table_stride", with_cache(Cache::packed(100)).with_page_table_stride(4)),
        ("max_kv_len", good().with_max_kv_len(101)),
        ("max_kv_len", with_cache(Cache::packed(1 << 30))),
        ("packed_queries * heads", good().with_q_len(4).with_packed_queries(1 << 28)),
        ("out_strides", good().with_packed_queries(9).with_out_strides(Strides::new(0, 64, 64))),
        ("bias_strides", good().with_bias(BiasType::F32, ScoreStrides::new(1 << 38, 0, 0))),
        ("mask_strides", good().with_mask(ScoreStrides::new(0, 0, usize::MAX))),
        ("chunk", good().with_chunk(0)),
        ("splits", good().with_splits(Splits::Fixed(0))),
    ];
    expect_each_refused(harness.device(), &good(), problems)
}

/// Wide heads, V in K, lists and the pool.
pub fn bad_sparse_problems_are_refused_by_name(harness: &Harness) -> Result<()> {
    let apart = || Problem::new(DType::Bf16, 8, 512, Cache::dense(100));
    let widest = || Problem::new(DType::Bf16, 8, 576, Cache::dense(100)).with_value_dim(512);
    let pool = Compressed::new(Cache::dense(25), 4);
    let with_pool = |pool| widest().with_values_in_keys().with_compressed(pool);
    let (good, per_score) = (|| with_pool(pool), ScoreStrides::new(0, 0, 0));
    let problems = [
        ("head_dim", widest().with_v_transposed(true)),
        (
            "value_dim",
            Problem::new(DType::Bf16, 8, 64, Cache::dense(9))
                .with_value_dim(72)
                .with_values_in_keys(),
        ),
        ("v_strides", apart().with_values_in_keys().with_v_strides(apart().k_strides())),
        ("v_transposed", apart().with_values_in_keys().with_v_transposed(true)),
        ("v_transposed", apart().with_indices(4).with_v_transposed(true)),
        ("indices", apart().with_indices(1 << 30)),
        ("values_in_keys", apart().with_compressed(pool)),
        ("bias", good().with_bias(BiasType::F32, per_score)),
        ("mask", good().with_mask(per_score)),
        ("alibi_slopes", good().with_alibi_slopes(HeadValues::PerHead)),
        ("prefix", good().with_prefix(1)),
        ("compress_ratio", with_pool(Compressed::new(Cache::dense(25), 0))),
        ("compress_ratio", with_pool(Compressed::new(Cache::dense(25), (1 << 30) + 1))),
        ("compressed_cache", with_pool(Compressed::new(Cache::packed(25), 4))),
        ("compressed_page_size", with_pool(Compressed::new(Cache::paged(4, 0, 2), 4))),
        ("compressed_indices", with_pool(pool.with_indices(1 << 30))),
        ("compressed_strides", with_pool(pool.with_strides(Strides::new(0, 580, 0)))),
    ];
    expect_each_refused(harness.device(), &good(), problems)
}

pub(super) fn expect_each_refused(
    device: &Device,
    good: &Problem,
    problems: impl IntoIterator<Item = (&'static str, Problem)>,
) -> Result<()> {
    device.supports(good)?;
    for (argument, problem) in problems {
        expect_refused(device.supports(&problem), argument)?;
        expect_refused(device.plan(&problem), argument)?;
    }
    Ok(())
}

fn pooled(problem: Problem, pool: Compressed) -> Problem {
    problem.with_values_in_keys().with_compressed(pool)
}

/// A sound problem with a few of its numbers at the edges of their types.
fn extreme_problem() -> impl Strategy<Value = Problem> {
    let setters: Vec<fn(Problem, usize) -> Problem> = vec![
        Problem::with_batch,
        Problem::with_q_len,
        Problem::with_packed_queries,
        |problem, n| problem.with_packed_queries(n).with_q_len(40),
        Problem::with_max_kv_len,
        Problem::with_kv_heads,
        Problem::with_value_dim,
        Problem::with_chunk,
        Problem::with_prefix,
        Problem::with_page_table_stride,
        Problem::with_indices,
        |problem, _| problem.with_value_dim(512),
        |problem, n| pooled(problem, Compressed::new(Cache::dense(n), 4)),
        |problem, n| pooled(problem, Compressed::new(Cache::dense(9), n)),
        |problem, n| pooled(problem, Compressed::new(Cache::paged(2, n, 3), 2)),
        |problem, n| pooled(problem, Compressed::new(Cache::paged(n, 4, 3), 2).with_indices(n)),
        |problem, n| problem.with_window(Some(n), Some(n)),
        |problem, n| problem.with_splits(Splits::Fixed(n)),
        |problem, _| problem.with_splits(Splits::BatchInvariant),
        |problem, n| problem.with_scale(f32::from_bits(n as u32)),
        |problem, n| problem.with_softcap(f32::from_bits(n as u32)),
        |problem, n| problem.with_bias(BiasType::F32, ScoreStrides::new(n, 0, n)),
        |problem, n| problem.with_mask(ScoreStrides::new(n, n, 1)),
        |problem, _| problem.with_device_scale(),
        |problem, _| problem.with_cache_dtype(DType::E4m3),
        |problem, _| problem.with_sage(Sage::new()),
        |problem, n| problem.with_sage(Sage::new().with_blocks(n, n, n)),
        |problem, n| problem.with_skip_softmax(f32::from_bits(n as u32)),
        |problem, n| problem.with_q_strides(Strides::new(n, n, n)),
        |problem, n| problem.with_k_strides(Strides::new(n, 0, n)),
        |problem, n| problem.with_v_strides(Strides::new(0, n, 0)),
        |problem, n| problem.with_out_strides(Strides::new(n, 4096, 256)),
        |problem, n| problem.with_v_transposed_strides(TransposedStrides::new(n, 0, n)),
    ];
    let extreme = || {
        let power = select(&[0, 3, 8, 16, 29, 30, 31, 32, 38, 39, 63][..]);
        let near_power = (power, 0..3usize).prop_map(|(power, step)| (1 << power) - 1 + step);
        prop_oneof![8 => near_power, 1 => Just(usize::MAX)]
    };
    let mostly = |sound: usize| prop_oneof![4 => Just(sound), 1 => extreme()];
    let cache = prop_oneof![
        mostly(40).prop_map(Cache::dense),
        mostly(40).prop_map(Cache::packed),
        [mostly(4), mostly(16), mostly(3)]
            .prop_map(|[n, size, width]| Cache::paged(n, size, width)),
    ];
    (mostly(2), mostly(16), cache, vec((select(setters), extreme()), 0..3)).prop_map(
        |(heads, head_dim, cache, changes)| {
            let problem = Problem::new(DType::F16, heads, head_dim, cache);
            changes.into_iter().fold(problem, |problem, (set, value)| set(problem, value))
        },
    )
}

pub fn extreme_problems_are_refused_or_run(harness: &Harness) -> Result<()> {
    let device = harness.device();
    // Planning is cheap, so each case holds many problems.
    harness.for_all(vec(extreme_problem(), 1..40), |problems| {
        problems.iter().try_for_each(|problem| {
            let (supported, planned) = (device.supports(problem), device.plan(problem).map(drop));
            ensure!(supported == planned, "supports gave {supported:?}, but plan {planned:?}");
            match planned {
                Ok(()) => run_if_small(device, problem).with_context(|| format!("{problem:?}")),
                Err(error) if blamed(&error).is_some() => Ok(()),
                Err(error) => Err(error).context("the error names no argument"),
            }
        })
    })
}

/// Runs on tensors of zeros, which must give zeros.
fn run_if_small(device: &Device, problem: &Problem) -> Result<()> {
    let sizes @ Sizes { q, k, v, out, kv_lens, page_table, bias, mask, .. } = problem.sizes()?;
    let sparse =
        [sizes.indices, sizes.compressed_k, sizes.compressed_page_table, sizes.compressed_indices];
    let counts = [q, k, v, out, kv_lens, page_table, bias, mask, problem.batch()];
    let largest = counts.into_iter().chain(sparse).max();
    if largest > Some(MAX_ELEMENTS_TO_RUN)
        || device.plan(problem)?.workspace_bytes() > MAX_WORKSPACE_TO_RUN
    {
        return Ok(());
    }
    Run::new(device, &zeros(problem)?)?.once()?.expect_all(0.0)
}

/// Each sequence has 20 keys, and as many packed queries, if there is room.
fn zeros(problem: &Problem) -> Result<Sample> {
    let sizes = problem.sizes()?;
    let rows = |len| HostTensor::filled(0, 0, len);
    let pool = problem.compressed();
    let mut caches = [problem.cache()].into_iter().chain(pool.map(Compressed::cache));
    let has_no_pages = caches.any(|cache| matches!(cache, Cache::Paged { pages: 0, .. }));
    let keys = if has_no_pages { 0 } else { problem.max_kv_len().min(20) };
    let offsets = |len: usize, each: usize, tokens: usize| {
        (len > 0).then(|| (0..len).map(|entry| (each * entry).min(tokens) as i32).collect())
    };
    let queries = (problem.q_len().min(20), problem.packed_queries().unwrap_or(0));
    let is_paged = |pool: &Compressed| matches!(pool.cache(), Cache::Paged { .. });
    Ok(Sample {
        problem: problem.clone(),
        q: rows(sizes.q),
        k: rows(sizes.k),
        v: (!problem.values_in_keys()).then(|| rows(sizes.v)),
        cu_seqlens_q: offsets(sizes.cu_seqlens_q, queries.0, queries.1),
        cu_seqlens_k: offsets(sizes.cu_seqlens_k, keys, problem.cache().max_len()),
        kv_lens: (sizes.kv_lens > 0 && sizes.cu_seqlens_k == 0)
            .then(|| vec![keys as i32; sizes.kv_lens]),
        page_table: problem.page_table_stride().map(|_| vec![0; sizes.page_table]),
        pe: [None, None],
        sinks_16: None,
        extras: Default::default(),
        indices: problem.indices().map(|_| vec![0; sizes.indices]),
        compressed_k: pool.map(|_| rows(sizes.compressed_k)),
        compressed_page_table: pool.filter(is_paged).map(|_| vec![0; sizes.compressed_page_table]),
        compressed_indices: pool
            .and_then(Compressed::indices)
            .map(|_| vec![0; sizes.compressed_indices]),
        scales: Default::default(),
        score_offsets: None,
        quantised: None,
        bias_16: None,
        bias_32: (sizes.bias > 0).then(|| HostTensor::filled(0.0, 0, sizes.bias)),
        mask: (sizes.mask > 0).then(|| HostTensor::filled(!0, 0, sizes.mask)),
        scale: (sizes.scale > 0).then(|| vec![1.0]),
        sinks: None,
        slopes: None,
        out_lead: 0,
        wants: Statistics::NONE,
    })
}
