//! Under PDL a kernel may start before the one ahead of it has ended, and speculate on the lengths. It must
//! still see all that the earlier kernel writes.

use std::rc::Rc;

use anyhow::{Context, Result};
use fmha::{
    BiasType, Buffer, Cache, DType, Device, Plan, Pointers, Problem, Splits, Stream, Strides,
    Tensors, Workspace,
};

use super::lists::at_each_width;
use super::mixed::step;
use crate::case::{
    Bias, BiasPattern, Blocks, Case, ListPattern, Lists, Mask, MaskPattern, Pool, Scaling,
    ScoreLayout, Storage,
};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::Sample;

checks! { "early_start":
    lengths_come_from_the_run_before: Capture,
    page_table_comes_from_the_run_before: Capture,
    keys_come_from_the_run_before: Capture,
    query_offsets_come_from_the_run_before: Capture,
    key_offsets_come_from_the_run_before: Capture,
    bias_comes_from_the_run_before: Capture,
    mask_comes_from_the_run_before: Capture,
    scale_comes_from_the_run_before: Capture,
    e4m3_scales_come_from_the_run_before: Capture,
    sage_quantises_what_the_run_before_writes: Capture + Hopper,
    lists_come_from_the_run_before: Capture,
    the_pool_comes_from_the_run_before: Capture,
}

/// A run whose output is a copy of its V: one row for each sequence, repeated for every key. The
/// mean of equal f16 values is exact, and small integers are f16 values too.
struct Copier {
    plan: Plan,
    workspace: Workspace,
    /// Both Q and K.
    zeros: Buffer<u16>,
    source: Buffer<u16>,
    out: Buffer<u16>,
}

impl Copier {
    const ROW: usize = 256;

    /// More keys make it last longer.
    fn new(device: &Device, bits: &[u16], keys: usize) -> Result<Self> {
        let rows = bits.len().div_ceil(Self::ROW);
        let repeated = Strides::new(Self::ROW, 0, 0);
        let problem = Problem::new(DType::F16, 1, Self::ROW, Cache::dense(keys))
            .with_batch(rows)
            .with_k_strides(repeated)
            .with_v_strides(repeated)
            .with_splits(Splits::Fixed(1));
        let plan = device.plan(&problem)?;
        let zeros = || device.zeros(rows * Self::ROW);
        let mut source = zeros()?;
        source.write_at(0, bits)?;
        let workspace = device.workspace(plan.workspace_bytes())?;
        Ok(Self { plan, workspace, zeros: zeros()?, source, out: zeros()? })
    }

    fn launch(&mut self, stream: &Stream) -> fmha::Result<()> {
        let tensors = Tensors::new(&self.zeros, &self.zeros, &self.source, &mut self.out);
        self.plan.run(stream, tensors, &mut self.workspace)
    }
}

/// Decode in a small batch and a large one, a prompt, and a mixed step.
fn each_kind_of_run(harness: &Harness) -> [Case; 4] {
    let (paged, longest) = (Storage::paged(16), harness.sized(150, 3000));
    let decode = |lengths| Case { storage: paged, lengths, ..Case::default() };
    [
        decode(vec![longest, 0, 70]),
        // A warp holds the lengths of up to 32 sequences, and so can see whether they have changed.
        decode((0..40).map(|index| index % 16 * harness.sized(1, 20)).collect()),
        Case { storage: paged, lengths: vec![150, 30], ..Case::prefill(70, 0) },
        Case { splits: Splits::Fixed(1), ..step(&[(20, 90), (1, 150), (0, 5), (2, 40)]) },
    ]
    .map(|case| Case { dtype: DType::F16, ..case })
}

/// Lists for the cache and for a pool. They hold no -1, whose halves are not f16 values.
fn sparse_runs(harness: &Harness) -> [Case; 2] {
    let lists = Some(Lists::new(harness.sized(20, 500), ListPattern::Drawn));
    let pool = Some(Pool { lists, ..Pool::new(4) });
    let lengths = vec![harness.sized(40, 3000), 9];
    at_each_width(Case { dtype: DType::F16, lists, pool, lengths, ..Case::mla(4) })
}

/// A case of the same problem in which every tensor holds something else.
fn stale(case: &Case) -> Case {
    let mut stale = Case { seed: 1, scale: case.device_scale.then_some(1.0), ..case.clone() };
    stale.scales = case.scales.map(|scaling| scaling.and(Some(Scaling::Constant(1.0))));
    stale.lengths.reverse();
    stale.packing.iter_mut().for_each(|packing| packing.counts.reverse());
    stale
}

/// Runs each case right behind a run that writes one of its tensors, which until then holds that of
/// another sample. `bits` gives that tensor, and `address` its place among the arguments.
fn verify_behind_its_writer(
    harness: &Harness,
    cases: impl IntoIterator<Item = Case>,
    bits: fn(&mut Sample) -> Vec<u16>,
    address: fn(&mut Pointers) -> &mut u64,
) -> Result<()> {
    let device = harness.device();
    for case in cases {
        let stale = bits(&mut Sample::new(&stale(&case))?);
        let mut sample = Sample::new(&case)?;

        let mut copier = Copier::new(device, &bits(&mut sample), harness.sized(2, 4096))?;
        let mut run = Run::new(device, &sample)?;
        let (stream, mut pointers) = (Rc::clone(&run.stream), run.pointers());
        *address(&mut pointers) = copier.out.address();
        let queue = |copier: &mut Copier, plan: &Plan| {
            copier.launch(&stream)?;
            // SAFETY: the copier's output is as large as the tensor it stands for, and the rest
            // are the buffers of `run`.
            unsafe { plan.run_raw(stream.as_raw(), &pointers) }
        };
        let graph = stream.capture(|| queue(&mut copier, &run.plan))?;

        for in_graph in [false, true].repeat(harness.sized(1, 10)) {
            copier.out.write_at(0, &stale)?;
            if in_graph {
                // SAFETY: `copier` and `run` own all that the graph uses.
                unsafe { graph.replay(&*stream) }?;
            } else {
                queue(&mut copier, &run.plan)?;
            }
            let how = if in_graph { "in a graph" } else { "back to back" };
            run.finish()?.judge(&sample).with_context(|| format!("{how}: {}", describe(&case)))?;
        }
    }
    Ok(())
}

fn halves(words: impl IntoIterator<Item = u32>) -> Vec<u16> {
    words.into_iter().flat_map(|word| [word as u16, (word >> 16) as u16]).collect()
}

fn integers(entries: &Option<Vec<i32>>) -> Vec<u16> {
    halves(entries.iter().flatten().map(|entry| entry.cast_unsigned()))
}

fn lengths_come_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness).into_iter().chain(sparse_runs(harness)),
        |sample| integers(&sample.kv_lens),
        |pointers| &mut pointers.kv_lens,
    )
}

fn page_table_comes_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness),
        |sample| integers(&sample.page_table),
        |pointers| &mut pointers.page_table,
    )
}

fn keys_come_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness),
        |sample| sample.k.elements().into(),
        |pointers| &mut pointers.k,
    )
}

fn query_offsets_come_from_the_run_before(harness: &Harness) -> Result<()> {
    let [.., mixed] = each_kind_of_run(harness);
    verify_behind_its_writer(
        harness,
        [mixed.clone().with_packed(&[(3, 150), (0, 20), (1, 70)]), mixed],
        |sample| integers(&sample.cu_seqlens_q),
        |pointers| &mut pointers.cu_seqlens_q,
    )
}

fn key_offsets_come_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness).map(|case| Case { storage: Storage::PACKED, ..case }),
        |sample| integers(&sample.cu_seqlens_k),
        |pointers| &mut pointers.cu_seqlens_k,
    )
}

fn bias_comes_from_the_run_before(harness: &Harness) -> Result<()> {
    let (kind, layout) = (BiasType::Output, ScoreLayout::ANY_HEAD);
    let bias = Some(Bias { kind, pattern: BiasPattern::Normal, layout });
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness).map(|case| Case { bias, ..case }),
        |sample| sample.bias_16.iter().flat_map(|bias| bias.elements()).copied().collect(),
        |pointers| &mut pointers.bias,
    )
}

fn mask_comes_from_the_run_before(harness: &Harness) -> Result<()> {
    /// Without their top two bits, the halves of a word are f16 values that a mean keeps.
    const COPYABLE: u32 = 0x3fff_3fff;
    let mask = Some(Mask::new(MaskPattern::OneIn(2)));
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness).map(|case| Case { mask, ..case }),
        |sample| {
            let words = sample.mask.iter_mut().flat_map(|mask| mask.elements_mut());
            halves(words.map(|word| {
                *word &= COPYABLE;
                *word
            }))
        },
        |pointers| &mut pointers.mask,
    )
}

fn scale_comes_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        each_kind_of_run(harness).map(|case| Case { device_scale: true, ..case }),
        |sample| halves(sample.scale.iter().flatten().map(|scale| scale.to_bits())),
        |pointers| &mut pointers.scale,
    )
}

fn e4m3_scales_come_from_the_run_before(harness: &Harness) -> Result<()> {
    let scale = Some(Scaling::Constant(0.25));
    let [decode, _, prompt, _] = each_kind_of_run(harness);
    let cases = [decode.with_e4m3_cache(), prompt.clone().with_e4m3_cache(), prompt.in_e4m3()]
        .map(|case| Case { scales: [None, scale, scale], ..case });
    let bits = |sample: &mut Sample| halves(sample.scales[1].iter().flatten().map(|x| x.to_bits()));
    verify_behind_its_writer(harness, cases.clone(), bits, |pointers| &mut pointers.k_scale)?;
    verify_behind_its_writer(harness, cases, bits, |pointers| &mut pointers.v_scale)
}

fn sage_quantises_what_the_run_before_writes(harness: &Harness) -> Result<()> {
    let [_, _, prompt, _] = each_kind_of_run(harness);
    let cases = [prompt.with_sage(DType::F16, Blocks::default())];
    let keys = |sample: &mut Sample| sample.k.elements().into();
    verify_behind_its_writer(harness, cases.clone(), keys, |pointers| &mut pointers.k)?;
    let lengths = |sample: &mut Sample| integers(&sample.kv_lens);
    verify_behind_its_writer(harness, cases, lengths, |pointers| &mut pointers.kv_lens)
}

fn lists_come_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        sparse_runs(harness),
        |sample| integers(&sample.indices),
        |pointers| &mut pointers.indices,
    )?;
    verify_behind_its_writer(
        harness,
        sparse_runs(harness),
        |sample| integers(&sample.compressed_indices),
        |pointers| &mut pointers.compressed_indices,
    )
}

fn the_pool_comes_from_the_run_before(harness: &Harness) -> Result<()> {
    let [narrow, _] = sparse_runs(harness);
    verify_behind_its_writer(
        harness,
        [narrow],
        |sample| sample.compressed_k.iter().flat_map(|pool| pool.elements()).copied().collect(),
        |pointers| &mut pointers.compressed_k,
    )
}
