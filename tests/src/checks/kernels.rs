//! Each shipped kernel, as this device compiles and runs it.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fmha::{Chip, DType, HeadValues, KernelInfo};

use super::prefill::for_each_kernel;
use crate::case::{Blocks, Case, ListPattern, Lists, Rules, Scores, Sinks, Storage};
use crate::harness::{Harness, Skip, chip, describe, emulator_like, is_portable};
use crate::outputs::Outputs;
use crate::run::Run;
use crate::sample::{Format, Sample, epsilon};

checks! { "kernels":
    one_tile,
    each_decode_kernel_runs,
    each_sparse_kernel_runs,
    each_wide_kernel_runs,
    each_e4m3_kernel_runs,
    each_general_kernel_runs,
    each_sage_kernel_runs: Hopper,
    each_scaled_kernel_runs: NotPortable,
    each_skipping_kernel_runs: Hopper,
    each_widening_kernel_runs: NotPortable,
    widest_heads_with_sixteen_rows,
    none_uses_local_memory: Gpu,
    emulator_agrees_with_gpu: Gpu,
}

/// The two round `exp2` and long sums differently, which rarely reaches the output's last bit.
const MIN_IDENTICAL_SHARE: f64 = 0.9;
const MAX_LSE_DIFFERENCE: f32 = 1e-4;

/// A few tiles in each type, width, row count and way to fetch keys.
fn variants() -> impl Iterator<Item = Case> {
    let shapes = [64, 128, 192, 256].into_iter().flat_map(|dim| Storage::EACH.map(|s| (dim, s)));
    let cases = shapes.flat_map(|(dim, storage)| {
        [DType::Bf16, DType::F16].map(|dtype| Case {
            dtype,
            storage,
            q_len: 3,
            kv_heads: 2,
            rules: Rules::causal(),
            lengths: vec![301, 70],
            ..Case::of_dim(dim)
        })
    });
    cases.flat_map(Case::narrow_and_wide)
}

pub(super) fn in_each_type(case: Case) -> [Case; 2] {
    [DType::Bf16, DType::F16].map(|dtype| Case { dtype, ..case.clone() })
}

/// Narrow heads with lists, and with a pool.
fn sparse_variants() -> impl Iterator<Item = Case> {
    let lists = Some(Lists::new(150, ListPattern::Hostile));
    let cases = [Case { lists, ..Case::default() }, Case::deepseek_v4(4, 2, None)];
    (cases.into_iter().flat_map(|case| [128, 256].map(|dim| case.clone().with_dim(dim))))
        .flat_map(in_each_type)
}

/// V apart, transposed and in K, that with a score modifier, and then with lists and with a pool.
fn wide_variants() -> impl Iterator<Item = Case> {
    let cases = [
        Case::of_dim(512),
        Case { storage: Storage::TransposedV, ..Case::of_dim(512) },
        Case::mla(4),
        Case::mla(4).with_dim(512),
        Case { slopes: Some(HeadValues::PerHead), ..Case::mla(4) },
        Case::sparse_mla(4, 70),
        Case::deepseek_v4(4, 4, Some(20)),
    ];
    cases.into_iter().flat_map(in_each_type)
}

/// Whether a kernel exists only for 8-bit types, Sage or Skip-Softmax.
pub fn serves_a_mode(name: &str) -> bool {
    ["_e4m3", "_general", "_sage", "_scaled", "_skip", "_widening"]
        .iter()
        .any(|part| name.contains(part))
}

/// A causal prompt of two tiles or more at each of these widths, in each 16-bit type.
fn prompts(dims: &[usize]) -> impl Iterator<Item = Case> {
    let case = Case { rules: Rules::causal(), ..Case::prefill(70, 200) };
    dims.iter().flat_map(move |&dim| in_each_type(case.clone().with_dim(dim)))
}

/// Those that widen an e4m3 cache in registers.
fn e4m3_decode_variants() -> impl Iterator<Item = Case> {
    let case = Case { q_len: 3, kv_heads: 2, lengths: vec![301, 70], ..Case::default() };
    let mla = case.clone().with_values_in_keys(576, 512);
    let cases = [64, 128, 256, 512].map(|dim| case.clone().with_dim(dim));
    cases.into_iter().chain([mla]).map(Case::with_e4m3_cache).flat_map(in_each_type)
}

fn general_variants() -> impl Iterator<Item = Case> {
    let with_slopes = |case| Case { slopes: Some(HeadValues::PerHead), ..case };
    prompts(&[128, 256]).map(Case::with_e4m3_cache).map(with_slopes)
}

fn widening_variants() -> impl Iterator<Item = Case> {
    prompts(&[64, 128, 256]).map(Case::with_e4m3_cache)
}

fn skipping_variants() -> impl Iterator<Item = Case> {
    let (scores, skip_softmax) = (Scores::Falling, Some(0.01));
    // Decode has whole laps of tiles, and a shorter one.
    let and_decode = |case: Case| [Case { q_len: 2, lengths: vec![900, 70], ..case.clone() }, case];
    prompts(&[64, 128, 256]).flat_map(and_decode).map(move |case| Case {
        scores,
        skip_softmax,
        scale: Some(0.5),
        ..case
    })
}

/// When this fails, look no further.
fn one_tile(harness: &Harness) -> Result<()> {
    harness.verify(&Case { lengths: vec![64], ..Case::of_dim(128) }).map(drop)
}

fn each_decode_kernel_runs(harness: &Harness) -> Result<()> {
    expect_each_runs(harness, variants(), |name| {
        name.starts_with("decode") && !name.ends_with("sparse") && !serves_a_mode(name)
    })
}

fn each_sparse_kernel_runs(harness: &Harness) -> Result<()> {
    expect_each_runs(harness, sparse_variants(), |name| name.ends_with("sparse"))
}

/// `pairs` has those for 128 rows.
fn each_wide_kernel_runs(harness: &Harness) -> Result<()> {
    expect_each_runs(harness, wide_variants(), |name| {
        name.starts_with("mla") && !name.contains("_r128")
    })
}

fn skip_on_sm100(harness: &Harness) -> Result<()> {
    ensure!(chip(harness.device()) != Chip::Sm100, Skip("sm100 has no such kernel".into()));
    Ok(())
}

fn each_e4m3_kernel_runs(harness: &Harness) -> Result<()> {
    let on_fp8_cores = prompts(&[128, 256]).step_by(2).map(Case::in_e4m3);
    expect_each_runs(harness, e4m3_decode_variants().chain(on_fp8_cores), |name| {
        name.contains("_e4m3") && (name.starts_with("decode") || name.starts_with("prefill"))
    })
}

fn each_general_kernel_runs(harness: &Harness) -> Result<()> {
    skip_on_sm100(harness)?;
    let wide = prompts(&[512]).flat_map(|case| [case.clone(), case.with_values_in_keys(576, 512)]);
    expect_each_runs(harness, general_variants().chain(wide), |name| name.ends_with("general"))
}

fn each_sage_kernel_runs(harness: &Harness) -> Result<()> {
    let cases =
        prompts(&[128, 256]).map(|case| case.clone().with_sage(case.dtype, Blocks::default()));
    expect_each_runs(harness, cases, |name| name.starts_with("prefill") && name.ends_with("sage"))
}

fn each_scaled_kernel_runs(harness: &Harness) -> Result<()> {
    let case = Case { q_len: 3, kv_heads: 2, lengths: vec![301, 70], ..Case::default() };
    let cases = [64, 128, 256].into_iter().flat_map(|dim| in_each_type(case.clone().with_dim(dim)));
    let cases = cases.chain(prompts(&[64, 128, 256]));
    let sample = |case: &Case| Sample::new(case)?.recode(Format::PerToken);
    expect_samples_reach_each(harness, cases, sample, |name| name.ends_with("scaled"))
}

fn each_skipping_kernel_runs(harness: &Harness) -> Result<()> {
    expect_each_runs(harness, skipping_variants(), |name| name.ends_with("skip"))
}

fn each_widening_kernel_runs(harness: &Harness) -> Result<()> {
    expect_each_runs(harness, widening_variants(), |name| name.ends_with("widening"))
}

/// Checks that the cases are right, and that they reach all of the device's kernels in a family.
fn expect_each_runs(
    harness: &Harness,
    cases: impl Iterator<Item = Case>,
    is_in_family: fn(&str) -> bool,
) -> Result<()> {
    expect_samples_reach_each(harness, cases, Sample::new, is_in_family)
}

fn expect_samples_reach_each(
    harness: &Harness,
    cases: impl Iterator<Item = Case>,
    sample: fn(&Case) -> Result<Sample>,
    is_in_family: fn(&str) -> bool,
) -> Result<()> {
    let device = harness.device();
    let mut unused: BTreeSet<_> = KernelInfo::of(chip(device))
        .map(|kernel| kernel.name)
        .filter(|name| is_in_family(name))
        .collect();
    ensure!(!unused.is_empty(), "the device has no such kernel");
    for case in cases {
        let sample = sample(&case)?;
        Run::verified(device, &sample).with_context(|| describe(&case))?;
        unused.remove(device.plan(&sample.problem)?.kernel_names().pop().unwrap_or_default());
    }
    ensure!(unused.is_empty(), "no case ran {unused:?}");
    Ok(())
}

/// Hopper's kernel for this has the shortest ring. Blackwell has none, and uses one for 64 rows.
fn widest_heads_with_sixteen_rows(harness: &Harness) -> Result<()> {
    for storage in Storage::EACH {
        let case = Case { storage, group: 16, lengths: vec![900, 0, 65], ..Case::of_dim(256) };
        harness.verify(&case)?;
    }
    Ok(())
}

/// The user's driver does the real compiling, and may spill where the pinned ptxas did not.
fn none_uses_local_memory(harness: &Harness) -> Result<()> {
    let device = harness.device();
    for kernel in KernelInfo::of(chip(device)) {
        let bytes = device.load_kernel(kernel.name)?.local_bytes;
        ensure!(bytes == 0, "{} uses {bytes} bytes of local memory", kernel.name);
    }
    Ok(())
}

/// Machines without a GPU rely on the emulator, so it must give what the hardware gives.
fn emulator_agrees_with_gpu(harness: &Harness) -> Result<()> {
    let gpu = harness.device();
    let twin = emulator_like(gpu, gpu.info().sm_count)?;
    let with_options = Case {
        scores: Scores::Peaked,
        sinks: Some(Sinks::Random(HeadValues::PerHead)),
        slopes: Some(HeadValues::PerHead),
        lengths: vec![3000, 0, 129],
        ..Case::of_dim(128)
    };
    let long = Case { group: 2, rules: Rules::causal(), ..Case::prefill(70, 300) };
    // The hardware truncates inside a product, and the emulator does not. Over 512 columns that would
    // change the rounding of many f16 weights.
    let wide = wide_variants().map(|case| Case { scores: Scores::Coarse, ..case });
    let decode = variants().chain(sparse_variants()).chain(wide).chain([with_options]);
    let modes = e4m3_decode_variants().chain(general_variants()).chain(widening_variants());
    let modes = modes.chain(skipping_variants().filter(|_| !is_portable(gpu)));
    for case in decode.chain(for_each_kernel(long)).chain(modes) {
        let sample = Sample::new(&case)?;
        let (real, emulated) = (Run::new(gpu, &sample)?.once()?, Run::new(&twin, &sample)?.once()?);
        expect_nearly_same_bits(&real, &emulated).with_context(|| describe(&case))?;
    }
    Ok(())
}

fn expect_nearly_same_bits(real: &Outputs, emulated: &Outputs) -> Result<()> {
    let epsilon = epsilon(real.problem.dtype());
    let largest = real.rows().flat_map(|row| real.values(row)).fold(0.0, |max, x| x.abs().max(max));
    let (mut identical, mut total) = (0u32, 0u32);
    for (gpu_row, emulated_row) in real.rows().zip(emulated.rows()) {
        let at = gpu_row.at;
        for (a, b) in real.values(gpu_row).zip(emulated.values(emulated_row)) {
            ensure!((a - b).abs() <= epsilon * largest, "row {at:?}: GPU {a}, emulator {b}");
            identical += u32::from(a == b);
            total += 1;
        }
        if let (Some(a), Some(b)) = (gpu_row.lse, emulated_row.lse) {
            let close = a == b || (a - b).abs() <= MAX_LSE_DIFFERENCE;
            ensure!(close, "LSE of row {at:?}: GPU {a}, emulator {b}");
        }
    }
    let share = f64::from(identical) / f64::from(total);
    ensure!(share >= MIN_IDENTICAL_SHARE, "only {identical} of {total} elements are identical");
    Ok(())
}
