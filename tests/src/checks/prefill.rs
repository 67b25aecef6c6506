//! Long queries, in fixed shapes, the simplest first. Each case must launch a prefill kernel.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fmha::{Align, Chip, DType, HeadValues, KernelInfo, Splits, Tensors};

use super::kernels::serves_a_mode;
use super::mixed::step;
use crate::case::{Case, Rules, Scores, Sinks, Statistics, Storage, Values};
use crate::harness::{Harness, chip, describe, expect_prefill};
use crate::run::Run;
use crate::sample::{POISON, Sample};

checks! { "prefill":
    one_block_and_one_tile,
    many_blocks_and_many_tiles,
    causal_in_both_alignments,
    each_kernel_runs,
    each_kind_of_cache,
    each_rule,
    keys_round_the_edges_of_tiles,
    rows_round_the_edges_of_blocks,
    value_dims_that_differ,
    any_group,
    queries_in_boxes,
    blocks_take_many_pieces_in_a_row,
    sequences_that_see_nothing,
    row_max_and_row_sum,
    stacked_qkv_in_one_buffer,
    the_library_picks_it_for_long_queries,
}

/// The dims of Q and V that have a kernel of their own.
const TUNED_DIMS: [(usize, usize); 10] = [
    (32, 32),
    (48, 48),
    (64, 64),
    (80, 80),
    (96, 96),
    (112, 112),
    (128, 128),
    (192, 192),
    (256, 256),
    (192, 128),
];

fn causal(queries: usize, keys: usize) -> Case {
    Case { rules: Rules::causal(), ..Case::prefill(queries, keys) }
}

fn verify_each(harness: &Harness, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    cases.into_iter().try_for_each(|case| harness.verify_prefill(&case).map(drop))
}

/// A case for each width of each kind of kernel. A cap below one calls for those that serve every option.
pub fn for_each_kernel(case: Case) -> impl Iterator<Item = Case> {
    let plain = TUNED_DIMS.map(|dims| (dims, None));
    let capped = [128, 256].map(|dim| ((dim, dim), Some(5.0)));
    let full = [64, 128, 192, 256].map(|dim| ((dim, dim), Some(0.9)));
    plain.into_iter().chain(capped).chain(full).map(move |((head_dim, value_dim), softcap)| Case {
        head_dim,
        value_dim,
        softcap,
        ..case.clone()
    })
}

/// When this fails, look no further.
fn one_block_and_one_tile(harness: &Harness) -> Result<()> {
    verify_each(harness, [Case::prefill(128, 64).with_dim(128)])
}

fn many_blocks_and_many_tiles(harness: &Harness) -> Result<()> {
    verify_each(harness, [64, 128].map(|dim| Case::prefill(400, 900).with_dim(dim)))
}

fn causal_in_both_alignments(harness: &Harness) -> Result<()> {
    for align in [Align::BottomRight, Align::TopLeft] {
        let rules = Rules { align, ..Rules::causal() };
        let shapes = [(400, 400), (130, 500), (500, 130)];
        verify_each(harness, shapes.map(|(q, k)| Case { rules, ..Case::prefill(q, k) }))?;
    }
    Ok(())
}

/// Where a width has two heights, so little work takes the lower, and batch invariance the taller.
fn each_kernel_runs(harness: &Harness) -> Result<()> {
    let device = harness.widest_device();
    let names = KernelInfo::of(device.chip()?).map(|kernel| kernel.name);
    let mut unused: BTreeSet<_> =
        names.filter(|name| name.starts_with("prefill") && !serves_a_mode(name)).collect();
    // With the A100's shared memory, a twin with longer tiles always does this one's work.
    unused.retain(|name| chip(device) != Chip::Sm80 || !name.ends_with("d256"));
    for dtype in [DType::Bf16, DType::F16] {
        let cases = [Splits::Fixed(1), Splits::BatchInvariant].map(|splits| Case {
            dtype,
            splits,
            group: 2,
            ..causal(110, 370)
        });
        for case in cases.into_iter().flat_map(for_each_kernel) {
            if unused.remove(device.plan(&case.problem())?.kernel_names().pop().unwrap_or_default())
            {
                Run::verified(device, &Sample::new(&case)?).with_context(|| describe(&case))?;
            }
        }
    }
    ensure!(unused.is_empty(), "no case ran {unused:?}");
    Ok(())
}

/// Pages of 64 and 256 keys straddle tiles, whose lengths are not all powers of two.
fn each_kind_of_cache(harness: &Harness) -> Result<()> {
    let larger_pages = [8, 64, 256].map(Storage::paged);
    for storage in Storage::EACH_FOR_PREFILL.into_iter().chain(larger_pages) {
        let case = Case { storage, kv_heads: 2, lengths: vec![390, 77], ..causal(70, 0) };
        verify_each(harness, [64, 128].map(|dim| case.clone().with_dim(dim)))?;
    }
    Ok(())
}

/// With equal weights on `V[j] = j`, one key too many or too few moves a row's LSE.
fn each_rule(harness: &Harness) -> Result<()> {
    let window = Rules { left: Some(100), ..Rules::causal() };
    let chunk = Rules { chunk: Some(150), ..Rules::default() };
    let each_rule = [
        window,
        Rules { left: Some(0), ..window },
        Rules { prefix: 4, ..window },
        Rules { prefix: 200, ..window },
        Rules { left: Some(70), right: Some(45), ..Rules::default() },
        Rules { right: Some(45), align: Align::TopLeft, ..Rules::default() },
        chunk,
        Rules { causal: true, prefix: 9, ..chunk },
    ];
    let (scores, values) = (Scores::Equal, Values::Index);
    let case = Case { dtype: DType::F16, scores, values, ..Case::prefill(420, 700) };
    verify_each(harness, each_rule.map(|rules| Case { rules, ..case.clone() }))
}

/// Every kernel's tile is a multiple of 16 keys, from 64 to 192.
fn keys_round_the_edges_of_tiles(harness: &Harness) -> Result<()> {
    let edges = (64..=192).step_by(16).flat_map(|edge| [edge - 1, edge, edge + 1]);
    let case = Case { lengths: edges.chain([1]).collect(), ..Case::prefill(65, 0) };
    let cases =
        TUNED_DIMS.map(|(head_dim, value_dim)| Case { head_dim, value_dim, ..case.clone() });
    verify_each(harness, cases)
}

/// A warpgroup has 64 rows, and a block two to four warpgroups.
fn rows_round_the_edges_of_blocks(harness: &Harness) -> Result<()> {
    for queries in [128, 192, 256, 384].into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]) {
        let case = Case { lengths: vec![20, 30], ..Case::prefill(queries, 0) };
        verify_each(harness, [64, 128].map(|dim| case.clone().with_dim(dim)))?;
    }
    Ok(())
}

fn value_dims_that_differ(harness: &Harness) -> Result<()> {
    let dims =
        [(192, 128), (128, 64), (64, 256), (256, 8), (8, 8), (72, 40), (136, 120), (200, 200)];
    let cases = dims.map(|(head_dim, value_dim)| Case { head_dim, value_dim, ..causal(140, 200) });
    verify_each(harness, cases)?;
    verify_each(harness, [causal(140, 200).with_values_in_keys(192, 128)])
}

/// Groups that divide no block, and groups with more heads than a block has rows.
fn any_group(harness: &Harness) -> Result<()> {
    let shapes =
        [(2, 70), (3, 70), (5, 53), (6, 40), (7, 40), (8, 33), (48, 17), (71, 17), (200, 17)];
    let sinks = Some(Sinks::Random(HeadValues::PerHead));
    let cases = shapes.map(|(group, queries)| {
        let kv_heads = if group < 10 { 2 } else { 1 };
        Case { group, kv_heads, sinks, ..causal(queries, 90) }
    });
    verify_each(harness, cases)
}

/// TMA loads a whole tile of Q that holds whole groups or lies within one, and the others are gathered.
fn queries_in_boxes(harness: &Harness) -> Result<()> {
    for (group, queries) in [(1, 300), (4, 70), (64, 17), (192, 17), (256, 17)] {
        let case = Case { group, kv_heads: 2, lengths: vec![40, 30], ..causal(queries, 0) };
        verify_each(harness, [case.with_dim(72)])?;
    }
    let packed = Case { group: 4, kv_heads: 2, ..step(&[(33, 40), (1, 20), (70, 70), (64, 64)]) };
    verify_each(harness, [Case { splits: Splits::Fixed(1), ..packed }])
}

/// Each piece follows one of another length, or one with no keys, through the same barriers.
fn blocks_take_many_pieces_in_a_row(harness: &Harness) -> Result<()> {
    let lengths = [200, 0, 1, 380, 0, 0, 64, 177];
    let lengths: Vec<_> = lengths.into_iter().cycle().take(harness.sized(8, 96)).collect();
    for (turn, storage) in Storage::EACH_FOR_PREFILL.into_iter().enumerate() {
        let (lengths, dim) = (lengths.clone(), [128, 64][turn % 2]);
        let case = Case { storage, kv_heads: 2, lengths, ..causal(200, 0).with_dim(dim) };
        let device = harness.narrow_device();
        expect_prefill(device, &case)?;
        Run::verified(device, &Sample::new(&case)?).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// With no capacity the cache has no memory either, and so no tensor map.
fn sequences_that_see_nothing(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH_FOR_PREFILL {
        for (sink, lengths) in [(None, vec![0, 0]), (None, vec![0, 5]), (Some(-3.5), vec![0, 5])] {
            let sinks = sink.map(Sinks::Constant);
            let case = Case { storage, sinks, lengths, ..causal(300, 0) };
            let outputs = harness.verify_prefill(&case)?;
            let mut blind = outputs.rows().filter(|row| row.at[0] == 0 || row.at[1] < 295);
            blind
                .try_for_each(|row| outputs.expect_empty(row, sink.unwrap_or(f32::NEG_INFINITY)))
                .with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// The maximum grows too slowly to call for a rescaling, and must be exact all the same.
fn row_max_and_row_sum(harness: &Harness) -> Result<()> {
    let only_max = Statistics { row_max: true, ..Statistics::NONE };
    let only_sum = Statistics { row_sum: true, ..Statistics::NONE };
    let case = Case { scores: Scores::Fan(0.005), scale: Some(1.0), ..causal(100, 600) };
    for sinks in [None, Some(Sinks::Constant(1.0))] {
        let each = [Statistics::ALL, only_max, only_sum];
        verify_each(harness, each.map(|wants| Case { wants, sinks, ..case.clone() }))?;
    }
    Ok(())
}

fn stacked_qkv_in_one_buffer(harness: &Harness) -> Result<()> {
    let case = Case { kv_heads: 2, group: 3, lengths: vec![90; 2], ..causal(90, 0) }.stacked();
    let (device, sample) = (harness.device(), Sample::new(&case)?);
    expect_prefill(device, &case)?;
    let v = sample.v.as_ref().context("the case has no V")?;
    let mut stacked = v.buffer.clone();
    for slice in [&sample.q, &sample.k] {
        let elements = stacked.iter_mut().zip(&slice.buffer);
        elements.filter(|&(_, &bits)| bits != POISON).for_each(|(to, &bits)| *to = bits);
    }
    ensure!(!stacked.contains(&POISON), "the slices leave gaps");

    let stacked = device.upload(&stacked)?;
    let [q, k, v] = [sample.q.lead, sample.k.lead, v.lead].map(|lead| stacked.view().offset(lead));
    let mut run = Run::new(device, &Sample { wants: Statistics::NONE, ..sample.clone() })?;
    let tensors = Tensors::new(q, k, v, &mut run.buffers.out.buffer);
    run.plan.run(&*run.stream, tensors, &mut run.workspace)?;
    run.finish()?.judge(&sample)
}

/// The other checks ask for whole sequences, which leaves the library no choice.
fn the_library_picks_it_for_long_queries(harness: &Harness) -> Result<()> {
    let case = Case { kv_heads: 8, group: 4, splits: Splits::Balanced, ..causal(2048, 8192) };
    for storage in Storage::EACH_FOR_PREFILL {
        expect_prefill(harness.widest_device(), &Case { storage, ..case.clone() })?;
    }
    Ok(())
}
