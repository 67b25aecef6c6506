//! A kernel that starts early guesses its work from the lengths, and prefetches through the page
//! table. It must drop all of that when the kernel ahead of it then writes those tensors.

use std::rc::Rc;

use anyhow::{Context, Result};
use fmha::{
    Buffer, Cache, DType, Device, Plan, Pointers, Problem, Splits, Stream, Strides, Tensors,
    Workspace,
};

use crate::case::{Case, Storage};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::Sample;

checks! { "early_start":
    lengths_come_from_the_run_before: Capture,
    page_table_comes_from_the_run_before: Capture,
    keys_come_from_the_run_before: Capture,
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

/// Runs decode right behind a run that writes one of its tensors, which until then holds that of
/// another sample. `bits` gives that tensor, and `address` its place among the arguments.
fn verify_behind_its_writer(
    harness: &Harness,
    bits: fn(&Sample) -> Vec<u16>,
    address: fn(&mut Pointers) -> &mut u64,
) -> Result<()> {
    let (device, longest) = (harness.device(), harness.sized(150, 3000));
    // A warp holds the lengths of up to 32 sequences, and so can see whether they have changed.
    let large_batch = (0..40).map(|index| index % 16 * harness.sized(1, 20)).collect();
    for lengths in [vec![longest, 0, 70], large_batch] {
        let case =
            Case { dtype: DType::F16, storage: Storage::paged(16), lengths, ..Case::default() };
        let reversed = case.lengths.iter().rev().copied().collect();
        let stale = bits(&Sample::new(&Case { seed: 1, lengths: reversed, ..case.clone() })?);
        let sample = Sample::new(&case)?;

        let mut copier = Copier::new(device, &bits(&sample), harness.sized(2, 4096))?;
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

fn halves(words: Option<&[i32]>) -> Vec<u16> {
    words.into_iter().flatten().flat_map(|&word| [word as u16, (word >> 16) as u16]).collect()
}

fn lengths_come_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        |sample| halves(sample.kv_lens.as_deref()),
        |pointers| &mut pointers.kv_lens,
    )
}

fn page_table_comes_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        |sample| halves(sample.page_table.as_deref()),
        |pointers| &mut pointers.page_table,
    )
}

fn keys_come_from_the_run_before(harness: &Harness) -> Result<()> {
    verify_behind_its_writer(
        harness,
        |sample| sample.k.elements().into(),
        |pointers| &mut pointers.k,
    )
}
