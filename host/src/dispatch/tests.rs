//! What must hold of every launch, on GPUs of any size.

use fmha_abi::{Chip, ChipSpec, MAX_KV_STAGES, WORKSPACE_COUNTERS};
use fmha_driver::{DeviceInfo, Pdl};

use super::{Call, Dispatch, Target};
use crate::problem::Checked;
use crate::{BiasType, Cache, DType, Problem, ScoreStrides, Splits};

const MAX_SHARED_BYTES: u32 = 232_448;
const HOPPER: (u32, u32) = (9, 0);
const BLACKWELL: (u32, u32) = (10, 0);
const A100: (u32, u32) = (8, 0);
const ADA: (u32, u32) = (8, 9);

fn choose(capability: (u32, u32), sm_count: u32, problem: &Problem) -> Dispatch {
    let device = DeviceInfo {
        name: "test".into(),
        capability,
        sm_count,
        max_shared_bytes: MAX_SHARED_BYTES,
        l2_bytes: 50 << 20,
        memory_bytes: 80 << 30,
        memory_bandwidth: None,
        driver_version: None,
    };
    Dispatch::choose(
        Target::new(&device, Chip::of(capability).unwrap(), true),
        &Checked::new(problem).unwrap(),
    )
    .unwrap()
}

fn problem(batch: usize, kv_heads: usize, group: usize, dim: usize, keys: usize) -> Problem {
    Problem::new(DType::Bf16, kv_heads * group, dim, Cache::dense(keys))
        .with_batch(batch)
        .with_kv_heads(kv_heads)
}

fn many_problems() -> impl Iterator<Item = Problem> {
    let shapes = [(1, 1), (1, 8), (3, 7), (64, 8), (5000, 2)].into_iter();
    shapes
        .flat_map(|shape| [1, 4, 12, 16, 17, 64, 65, 200].map(|group| (shape, group)))
        .flat_map(|shape| [8, 64, 128, 136, 256, 512].map(|dim| (shape, dim)))
        .flat_map(|shape| [0, 100, 1024, 200_000].map(|keys| (shape, keys)))
        .map(|((((batch, kv_heads), group), dim), keys)| problem(batch, kv_heads, group, dim, keys))
}

/// Prompts and mixed steps, with the largest bias and without.
fn long_problems() -> impl Iterator<Item = Problem> {
    let shapes = [8, 64, 128, 192, 256, 512].into_iter().flat_map(|dim| [(dim, dim), (dim, 8)]);
    shapes.flat_map(|(dim, value_dim)| {
        let prompt = problem(9, 8, 4, dim, 3000).with_q_len(3000).with_value_dim(value_dim);
        let biased = prompt.clone().with_bias(BiasType::F32, ScoreStrides::new(0, 0, 0));
        let listed = prompt.clone().with_indices(100);
        [prompt.clone().with_packed_queries(4000), prompt, biased, listed]
    })
}

fn phases(problem: &Problem) -> Vec<&'static str> {
    let names = choose(HOPPER, 132, problem).kernel_names().into_iter();
    names.flat_map(|name| name.split('_').next()).collect()
}

#[test]
fn every_launch_fits_the_gpu_and_the_workspace_header() {
    let splits = [Splits::Balanced, Splits::Fixed(128), Splits::BatchInvariant];
    let problems = many_problems().chain(long_problems());
    for problem in problems.flat_map(|each| splits.map(|how| each.clone().with_splits(how))) {
        let large = [(HOPPER, 1), (HOPPER, 114), (HOPPER, 132), (BLACKWELL, 160)];
        for (capability, sms) in large.into_iter().chain([(A100, 108), (ADA, 58), ((12, 0), 188)]) {
            let most_bytes = ChipSpec::of(Chip::of(capability).unwrap()).shared_bytes;
            for Call { kernel, launch, params, .. } in choose(capability, sms, &problem).calls {
                let shared_bytes = kernel.shared_bytes..=most_bytes;
                assert!(shared_bytes.contains(&launch.shared_bytes), "{problem:?}");
                assert!(
                    params.shared.stages.k + params.shared.stages.v <= MAX_KV_STAGES,
                    "{problem:?}"
                );
                if kernel.name.starts_with("prefill") && params.persistent == 0 {
                    // Its CTAs take turns on the GPU, and share nothing.
                    assert!(launch.blocks > 0 && params.split_table == 0, "{problem:?}");
                    continue;
                }
                assert!((1..=sms * kernel.ctas_per_sm).contains(&launch.blocks), "{problem:?}");
                assert!(2 * launch.blocks <= WORKSPACE_COUNTERS, "{problem:?}");
            }
        }
    }
}

#[test]
fn prefill_is_chosen_for_more_rows_than_a_warpgroup_has() {
    assert_eq!(phases(&problem(1, 8, 4, 128, 100_000).with_q_len(2048)), ["prefill"]);
    assert_eq!(phases(&problem(1, 8, 4, 128, 100).with_q_len(100)), ["prefill"]);
    assert_eq!(phases(&problem(1, 8, 4, 128, 100_000).with_q_len(16)), ["decode"]);
    assert_eq!(phases(&problem(1, 8, 4, 128, 100_000).with_q_len(17)), ["prefill"]);
    let mixed = problem(64, 8, 4, 128, 4096).with_q_len(2048).with_packed_queries(2111);
    assert_eq!(phases(&mixed), ["decode", "prefill"]);
}

#[test]
fn blackwell_pairs_its_ctas_where_mla_has_more_rows_than_one_holds() {
    let plan = |sms, problem: &Problem| {
        let calls = choose(BLACKWELL, sms, problem).calls;
        assert!(calls.iter().all(|it| it.launch.blocks.is_multiple_of(it.launch.cluster)));
        let kind = |call: &Call| call.kernel.name.strip_prefix("mla_sm100_bf16_d512").unwrap();
        calls.iter().map(|call| (kind(call), call.launch.cluster)).collect::<Vec<_>>()
    };
    let (one, pair) = (("", 1), ("_r128", 2));
    let mla = |heads| problem(8, 1, heads, 512, 4096);
    for (problem, kernels) in [
        (mla(64), &[one][..]),
        (mla(65), &[pair]),
        (mla(128), &[pair]),
        (mla(16).with_q_len(4), &[one]),
        (mla(16).with_q_len(5), &[pair]),
        (mla(16).with_q_len(4096), &[pair]),
        (mla(16).with_q_len(4096).with_packed_queries(4200), &[one, pair]),
        (mla(128).with_cache_dtype(DType::E4m3), &[("_r128_gather", 2)]),
        (mla(128).with_indices(2048), &[("_r128_gather", 2)]),
        // With lists, a row block has the heads of one token.
        (mla(64).with_q_len(4096).with_indices(2048), &[("_gather", 1)]),
        (mla(128).with_splits(Splits::BatchInvariant), &[one]),
        (mla(128).with_skip_softmax(0.01), &[one]),
    ] {
        assert_eq!(plan(147, &problem), kernels, "{problem:?}");
    }
    assert_eq!(plan(1, &mla(128)), [one]);
}

#[test]
fn hopper_has_wide_kernels_of_its_own_for_plain_scores() {
    let apart = |heads| problem(8, 1, heads, 512, 4096);
    let mla = |heads| apart(heads).with_values_in_keys();
    let in_e4m3 = |heads| mla(heads).with_cache_dtype(DType::E4m3);
    for (problem, kernel) in [
        (apart(128), "mla_sm90_bf16_d512"),
        (mla(128), "mla_sm90_bf16_d512_plain"),
        (mla(128).with_softcap(30.0), "mla_sm90_bf16_d512"),
        (mla(128).with_indices(2048), "mla_sm90_bf16_d512_gather"),
        (mla(128).with_indices(2048).with_q_len(4096), "mla_sm90_bf16_d512_gather"),
        (mla(128).with_indices(2048).with_softcap(30.0), "mla_sm90_bf16_d512"),
        (in_e4m3(16), "decode_sm90_bf16_d512_r16_e4m3"),
        (in_e4m3(17), "mla_sm90_bf16_d512_gather"),
        (in_e4m3(65), "mla_sm90_bf16_d512_r128_gather"),
        (in_e4m3(128).with_indices(2048), "mla_sm90_bf16_d512_r128_gather"),
        (in_e4m3(64).with_indices(2048).with_q_len(2), "mla_sm90_bf16_d512_gather"),
    ] {
        assert_eq!(choose(HOPPER, 132, &problem).kernel_names(), [kernel], "{problem:?}");
    }
}

#[test]
fn blackwell_loads_an_e4m3_cache_as_it_is() {
    let names = |problem: Problem| {
        choose(BLACKWELL, 148, &problem.with_cache_dtype(DType::E4m3)).kernel_names()
    };
    let step = problem(8, 8, 4, 128, 4096);
    assert_eq!(names(step.clone()), ["decode_sm100_bf16_d128_r16_e4m3"]);
    assert_eq!(names(step.with_q_len(4096)), ["prefill_sm100_bf16_d128_widening"]);
    assert_eq!(names(problem(8, 1, 16, 512, 4096)), ["decode_sm100_bf16_d512_r16_e4m3"]);
    assert_eq!(names(problem(8, 1, 64, 512, 4096)), ["mla_sm100_bf16_d512_gather"]);
}

#[test]
fn prefill_has_room_to_split_only_where_that_could_pay() {
    let splits = |problem: &Problem| {
        let calls = choose(HOPPER, 132, problem).calls;
        calls.iter().any(|call| call.params.queue.partials > 0)
    };
    let chunk = problem(1, 8, 4, 128, 30_000).with_q_len(200);
    assert!(splits(&chunk));
    assert!(splits(&problem(64, 8, 4, 128, 8192).with_q_len(8192).with_packed_queries(8192)));
    assert!(!splits(&chunk.clone().with_splits(Splits::BatchInvariant)));
    assert!(!splits(&chunk.clone().with_skip_softmax(1.0)));
    assert!(!splits(&problem(1, 8, 4, 128, 4096).with_q_len(4096)));
    assert!(!splits(&problem(1, 8, 4, 128, 500).with_q_len(200)));
}

#[test]
fn short_sequences_take_small_ctas_unless_bits_must_not_follow_the_batch() {
    let threads = |problem: &Problem| choose(HOPPER, 132, problem).calls[0].launch.threads;
    let short = problem(500, 12, 1, 64, 70).with_q_len(70);
    assert_eq!(threads(&short), 256);
    assert_eq!(threads(&short.with_splits(Splits::BatchInvariant)), 512);
    assert_eq!(threads(&problem(8, 12, 1, 64, 3000).with_q_len(3000)), 512);
}

#[test]
fn a_balanced_workspace_stays_under_64_mib() {
    for problem in many_problems().chain(long_problems()) {
        for (capability, sms) in [(HOPPER, 132), (A100, 108), ((12, 0), 188)] {
            assert!(choose(capability, sms, &problem).workspace_bytes() < 64 << 20, "{problem:?}");
        }
    }
}

#[test]
fn tiles_follow_the_chips_shared_memory() {
    let prompt = problem(4, 8, 2, 256, 4096).with_q_len(4096);
    assert_eq!(choose(A100, 108, &prompt).kernel_names(), ["prefill_sm80_bf16_d256k64"]);
    assert_eq!(choose(ADA, 128, &prompt).kernel_names(), ["prefill_sm80_bf16_d256"]);
    let stages = |capability| {
        choose(capability, 108, &problem(64, 8, 4, 128, 8192)).calls[0].params.shared.stages.k
    };
    assert!(stages(A100) > stages(ADA));
}

#[test]
fn the_portable_kernels_need_neither_clusters_nor_pdl() {
    for problem in many_problems().chain(long_problems()) {
        for Call { launch, .. } in choose((12, 0), 170, &problem).calls {
            assert_eq!((launch.cluster, launch.pdl), (1, Pdl::Off), "{problem:?}");
        }
    }
}

/// Two on one SM would wait for each other's tensor memory, and in one cluster that never ends.
#[test]
fn a_blackwell_block_has_its_sm_to_itself() {
    for problem in many_problems().chain(long_problems()) {
        for Call { launch, .. } in choose(BLACKWELL, 148, &problem).calls {
            assert!(2 * launch.shared_bytes > MAX_SHARED_BYTES, "{problem:?}");
        }
    }
}

#[test]
fn a_packed_plan_counts_the_tokens_that_there_are() {
    let mla = Problem::new(DType::Bf16, 128, 576, Cache::paged(4096, 64, 2048))
        .with_kv_heads(1)
        .with_values_in_keys()
        .with_value_dim(512)
        .with_batch(1024)
        .with_packed_queries(16_384);
    let gqa = problem(65_536, 8, 4, 128, 8192).with_packed_queries(1 << 20);
    for problem in
        [mla.clone().with_indices(2048), mla.clone().with_splits(Splits::BatchInvariant), mla, gqa]
    {
        for (capability, sms) in [(HOPPER, 132), (BLACKWELL, 148)] {
            let calls = choose(capability, sms, &problem).calls;
            assert_eq!(calls[1].params.served_queries[1] as usize, problem.q_len(), "{problem:?}");
        }
    }
}

/// It is the length of a round, and so the time that a row block takes.
#[test]
fn a_window_bounds_the_tiles_of_a_block_of_rows() {
    let windowed = problem(1, 1, 1, 64, 20_000).with_q_len(20_000).with_window(Some(15), Some(0));
    let calls = choose(HOPPER, 132, &windowed.with_splits(Splits::Fixed(2))).calls;
    assert_eq!(calls[0].params.window_tiles, 3);
}

#[test]
fn an_empty_problem_may_have_any_other_extent() {
    let empty = problem(65_536, 65_536, 1, 8, 0).with_q_len(0);
    assert_eq!(choose(HOPPER, 132, &empty).calls[0].launch.blocks, 1);
}

#[test]
fn rows_that_vote_on_skipping_do_not_follow_the_bound_on_queries() {
    for q_len in [5, 7, 16] {
        let skipping = problem(2, 2, 4, 128, 4096).with_q_len(q_len).with_skip_softmax(1.0);
        let calls = choose(HOPPER, 132, &skipping.with_splits(Splits::BatchInvariant)).calls;
        assert_eq!(calls[0].params.block_rows.get(), 16);
    }
}

#[test]
fn portable_prefill_has_a_queue_only_where_the_host_cannot_count_its_work() {
    let prompts = problem(64, 12, 1, 64, 512).with_q_len(512);
    let (even, packed) = (prompts.clone(), prompts.with_packed_queries(64 * 512));
    let last = |problem| choose(ADA, 58, problem).calls.pop().unwrap();
    let (even, packed) = (last(&even), last(&packed));
    assert_eq!((even.params.persistent, even.launch.blocks), (0, 64 * 12 * 4));
    assert_eq!((packed.params.persistent, packed.launch.blocks), (1, 2 * 58));
}

#[test]
fn a_chunk_with_e4m3_queries_is_not_left_to_the_kernel_for_few_rows() {
    let chunk =
        Problem::new(DType::E4m3, 3, 64, Cache::dense(8192)).with_kv_heads(1).with_q_len(2048);
    assert_eq!(choose(HOPPER, 132, &chunk).kernel_names(), ["prefill_sm90_e4m3_d128"]);
}
