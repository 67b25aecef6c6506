//! What a run leaves alone. Most of these checks take memory away from under a kernel, which is
//! harmless only on the emulator: it reports an access outside every allocation as a fault.

use anyhow::{Context, Result, ensure};
use fmha::{Align, Cache, Pointers, Problem, Splits};

use super::lists::at_each_width;
use crate::buffers::Buffers;
use crate::case::{Case, Lists, Mask, MaskPattern, Part, Rules, Scores, Storage};
use crate::harness::{Harness, describe, expect_prefill};
use crate::run::Run;
use crate::sample::{HostTensor, Sample};

checks! { "reads":
    nothing_past_the_page_table,
    no_hidden_pages: Emulator,
    no_hidden_pages_when_wide_or_sparse: Emulator,
    no_hidden_tiles_of_a_dense_cache: Emulator,
    no_values_that_decode_skips: Emulator + Hopper,
    each_block_of_rows_skips_its_hidden_tiles,
    no_tile_that_a_mask_hides,
}

/// The largest tile. A kernel may read the hidden keys that share a tile with visible ones.
const TILE_KEYS: usize = 192;
/// The most rows in a block.
const BLOCK_ROWS: usize = 256;
const KEYS: usize = 3000;
/// A page this far into the pool lies in no allocation.
const MISSING_PAGE: i32 = 1 << 20;

/// The table's allocation ends at its second entry. On a GPU it takes compute-sanitizer to notice.
fn nothing_past_the_page_table(harness: &Harness) -> Result<()> {
    let case = Case { storage: Storage::paged(16), lengths: vec![17], ..Case::default() };
    ensure!(case.problem().sizes()?.page_table == 2);
    harness.verify(&case).map(drop)
}

/// Cases that hide most of their cache, each by a different rule, in decode and in prefill.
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
        let decode = [Splits::Balanced, Splits::Fixed(4), Splits::BatchInvariant].map(|s| (3, s));
        decode.into_iter().chain([(20, Splits::Fixed(1))]).map(move |(q_len, splits)| Case {
            q_len,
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

fn no_hidden_pages(harness: &Harness) -> Result<()> {
    for page_size in [16, 3] {
        for case in mostly_hidden(Storage::paged(page_size)) {
            verify_without_hidden_pages(harness, &case, page_size)?;
        }
    }
    Ok(())
}

/// A window beside a pool, and a list, leave most of a long cache alone.
fn no_hidden_pages_when_wide_or_sparse(harness: &Harness) -> Result<()> {
    let window = Case { rules: Rules { left: Some(70), ..Rules::causal() }, ..Case::mla(4) };
    let listed = Case { lists: Some(Lists::of(&[2000, -1, 700])), ..Case::mla(4) };
    let cases = [window, listed, Case::deepseek_v4(4, 128, None)];
    for case in cases.into_iter().flat_map(at_each_width) {
        let case = Case { storage: Storage::paged(16), lengths: vec![KEYS], ..case };
        verify_without_hidden_pages(harness, &case, 16)?;
    }
    Ok(())
}

/// The plan is told of a pool far larger than its allocation, and hidden entries point out there.
fn verify_without_hidden_pages(harness: &Harness, case: &Case, page_size: usize) -> Result<()> {
    let sample = Sample::new(case)?;
    let mut present = sample.clone();
    for (entry, id) in present.page_table.iter_mut().flatten().enumerate() {
        if !is_near_visible(case, entry * page_size) {
            *id = MISSING_PAGE;
        }
    }
    let width = sample.problem.sizes()?.page_table;
    let problem = case.problem_over(Cache::paged(MISSING_PAGE as usize + 1, page_size, width));
    verify_with_missing_memory(harness, &sample, &problem, &present, |_| ())
        .with_context(|| describe(case))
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

/// Only the first tile matters, and only its values are allocated. The keys are whole laps of every kernel.
fn no_values_that_decode_skips(harness: &Harness) -> Result<()> {
    for dim in [64, 128, 256] {
        let case = Case {
            scores: Scores::Ramp(-2.0),
            skip_softmax: Some(1e-3),
            scale: Some(1.0),
            splits: Splits::Fixed(1),
            lengths: vec![24 * 64],
            ..Case::of_dim(dim)
        };
        let sample = Sample::new(&case)?;
        let cut = |all: &HostTensor| HostTensor { buffer: all.buffer[..64 * dim].into(), lead: 0 };
        let present = Sample { v: sample.v.as_ref().map(cut), ..sample.clone() };
        verify_with_missing_memory(harness, &sample, &sample.problem, &present, |_| ())
            .with_context(|| describe(&case))?;
    }
    Ok(())
}

/// One row of V is NaN. A weight of zero does not stop that from spreading, so rows that stay
/// finite never multiplied by its tile, though other rows of the sequence did.
fn each_block_of_rows_skips_its_hidden_tiles(harness: &Harness) -> Result<()> {
    const TOKENS: usize = 1100;
    const REACH: usize = 100;
    for (rules, bad_key) in [
        (Rules::causal(), TOKENS - 1),
        (Rules { left: Some(REACH), ..Rules::causal() }, 0),
        (Rules { right: Some(REACH), ..Rules::default() }, TOKENS - 1),
        (Rules { left: Some(REACH), prefix: 4, ..Rules::causal() }, 2 * TILE_KEYS),
        (Rules { chunk: Some(REACH), ..Rules::default() }, 0),
    ] {
        let prefill = Case { rules, ..Case::prefill(TOKENS, TOKENS) };
        expect_prefill(harness.device(), &prefill)?;
        // These two run on a decode kernel.
        let split = Case { splits: Splits::Fixed(2), ..prefill.clone() };
        let transposed = Case { storage: Storage::TransposedV, ..prefill.clone() };
        for case in [prefill, if bad_key == 0 { split } else { transposed }] {
            let mut sample = Sample::new(&case)?;
            sample.change(
                &case,
                Part::V,
                |at, _, old| if at[1] == bad_key { f32::NAN } else { old },
            );
            let outputs = Run::new(harness.device(), &sample)?.once()?;

            let spoilt = outputs.rows().filter(|&row| outputs.values(row).any(f32::is_nan));
            let farthest = spoilt.map(|row| row.at[1].abs_diff(bad_key)).max();
            ensure!(
                farthest.is_some_and(|distance| distance < REACH + BLOCK_ROWS + TILE_KEYS),
                "key {bad_key} reached rows as far as {farthest:?} from it: {}",
                describe(&case)
            );
        }
    }
    Ok(())
}

/// Likewise: V is NaN in every block of keys that the mask hides, between the blocks that it shows.
fn no_tile_that_a_mask_hides(harness: &Harness) -> Result<()> {
    // A multiple of every tile's length.
    const BLOCK: usize = 384;
    let mask = Some(Mask::new(MaskPattern::Blocks(BLOCK)));
    let whole = Case { mask, ..Case::prefill(70, 8 * BLOCK) };
    let split = Case { splits: Splits::Balanced, ..whole.clone().with_packed(&[(70, 8 * BLOCK)]) };
    for case in [split, whole.clone().with_dim(128), whole.with_dim(512)] {
        let sample = Sample::new(&case)?;
        let mut spoilt = sample.clone();
        spoilt.change(&case, Part::V, |at, _, old| match at[1] / BLOCK % 3 {
            0 => old,
            _ => f32::NAN,
        });
        let outputs = Run::new(harness.device(), &spoilt)?.once()?;
        outputs.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}
