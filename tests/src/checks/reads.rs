//! What a run leaves alone. These checks take memory away from under a kernel, which is harmless
//! only on the emulator: it reports an access outside every allocation as a fault.

use anyhow::{Context, Result, ensure};
use fmha::{Align, Cache, Pointers, Problem, Splits};

use crate::buffers::Buffers;
use crate::case::{Case, Rules, Storage};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::{HostTensor, Sample};

checks! { "reads":
    nothing_past_the_page_table,
    no_hidden_pages: Emulator,
    no_hidden_tiles_of_a_dense_cache: Emulator,
}

/// The largest tile. A kernel may read the hidden keys that share a tile with visible ones.
const TILE_KEYS: usize = 128;
const KEYS: usize = 3000;
/// A page this far into the pool lies in no allocation.
const MISSING_PAGE: i32 = 1 << 20;

/// The table's allocation ends at its second entry. On a GPU it takes compute-sanitizer to notice.
fn nothing_past_the_page_table(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), lengths: vec![17], ..Case::default() };
    ensure!(case.problem().sizes()?.page_table == 2);
    harness.verify(&case).map(drop)
}

/// Cases that hide most of their cache, each by a different rule.
fn mostly_hidden(storage: Storage) -> impl Iterator<Item = Case> {
    let window = Rules { left: Some(300), ..Rules::causal() };
    let each_rule = [
        Rules::default(),
        window,
        Rules { prefix: 70, ..window },
        Rules { chunk: Some(700), ..Rules::default() },
        Rules { align: Align::TopLeft, ..Rules::causal() },
        Rules { align: Align::TopLeft, right: Some(200), ..Rules::default() },
    ];
    each_rule.into_iter().flat_map(move |rules| {
        [Splits::Balanced, Splits::Fixed(4), Splits::BatchInvariant].map(|splits| Case {
            q_len: 3,
            storage,
            rules,
            splits,
            min_capacity: 2 * KEYS,
            lengths: vec![KEYS],
            ..Case::default()
        })
    })
}

/// Whether a key is within a tile's length of one that is seen.
fn is_near_visible(case: &Case, key: usize) -> bool {
    case.visible(0).any_of(key.saturating_sub(TILE_KEYS)..key + TILE_KEYS)
}

/// Runs `problem` on `present`, which lacks some of the memory of `sample`, and judges the result.
fn verify_with_missing_memory(
    harness: &Harness,
    sample: &Sample,
    problem: &Problem,
    present: &Sample,
    adjust: impl FnOnce(&mut Pointers),
) -> Result<()> {
    let device = harness.device();
    let mut run = Run::with_buffers(device, problem, Buffers::new(device, present)?)?;
    let mut pointers = run.pointers();
    adjust(&mut pointers);
    // SAFETY: the device is emulated, so a stray access is an error and touches nothing.
    unsafe { run.plan.run_raw(run.stream.as_raw(), &pointers) }?;
    run.finish()?.judge(sample)
}

/// The plan is told of a pool far larger than its allocation, and hidden entries point out there.
fn no_hidden_pages(harness: &Harness) -> Result<()> {
    for page_size in [16, 3] {
        for case in mostly_hidden(Storage::paged(page_size)) {
            let sample = Sample::new(&case)?;
            let mut present = sample.clone();
            for (entry, id) in present.page_table.iter_mut().flatten().enumerate() {
                if !is_near_visible(&case, entry * page_size) {
                    *id = MISSING_PAGE;
                }
            }
            let width = sample.problem.sizes()?.page_table;
            let problem =
                case.problem_over(Cache::paged(MISSING_PAGE as usize + 1, page_size, width));
            verify_with_missing_memory(harness, &sample, &problem, &present, |_| ())
                .with_context(|| describe(&case))?;
        }
    }
    Ok(())
}

/// Only the stretch of K and V around the visible keys is allocated.
fn no_hidden_tiles_of_a_dense_cache(harness: &Harness) -> Result<()> {
    for case in mostly_hidden(Storage::Dense) {
        let sample = Sample::new(&case)?;
        let near: Vec<_> = (0..2 * KEYS).filter(|&key| is_near_visible(&case, key)).collect();
        let kept = near[0] * case.head_dim..(near[near.len() - 1] + 1) * case.head_dim;
        let cut =
            |all: &HostTensor| HostTensor { buffer: all.buffer[kept.clone()].into(), lead: 0 };
        let present = Sample { k: cut(&sample.k), v: sample.v.as_ref().map(cut), ..sample.clone() };
        let missing_bytes = (kept.start * case.dtype.bytes()) as u64;
        verify_with_missing_memory(harness, &sample, &sample.problem, &present, |pointers| {
            pointers.k -= missing_bytes;
            pointers.v -= missing_bytes;
        })
        .with_context(|| describe(&case))?;
    }
    Ok(())
}
