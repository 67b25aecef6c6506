//! MLA for more than 64 rows, whose CTAs work in pairs. Every case must be planned on such a kernel. Hopper has
//! them only for plain scores over 8-bit rows.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, Chip, Device, HeadValues, KernelInfo, Splits};

use super::formats::uneven;
use super::kernels::in_each_type;
use super::untrusted::expect_nan_in;
use crate::case::{
    Bias, BiasPattern, Case, ListPattern, Lists, Mask, MaskPattern, Pool, Rules, Scores, Sinks,
    Statistics, Storage,
};
use crate::harness::{Harness, chip, describe};
use crate::run::Run;
use crate::sample::{Format, Sample};

checks! { "pairs":
    each_kernel_runs: NotPortable,
    each_kind_of_cache: NotPortable,
    each_width: NotPortable,
    rows_round_the_edge_of_a_cta: NotPortable,
    each_score_option: Blackwell,
    a_row_max_in_either_half_of_a_tile: NotPortable,
    each_way_to_split: NotPortable,
    lists_and_the_pool: NotPortable,
    each_format: NotPortable,
    many_work_tiles_in_a_row: NotPortable,
    bad_input_gives_nan: NotPortable,
}

/// The next of the devices that `pick` gives which has room for a pair.
fn with_two_sms<'a>(pick: impl Fn() -> &'a Device) -> &'a Device {
    std::iter::repeat_with(pick).find(|it| it.info().sm_count >= 2).expect("it never ends")
}

/// Checks that the sample's last kernel is a pair's, and that it gathers if TMA cannot load its rows.
fn expect_pair(device: &Device, sample: &Sample) -> Result<()> {
    let problem = &sample.problem;
    let has_lists = sample.indices.is_some() || sample.compressed_indices.is_some();
    let gathers = has_lists || problem.cache_dtype().bytes() == 1;
    let name = device.plan(problem)?.kernel_names().pop().unwrap_or_default();
    ensure!(name.ends_with(if gathers { "_r128_gather" } else { "_r128" }), "{name} would run");
    Ok(())
}

fn verify_on(device: &Device, sample: &Sample) -> Result<()> {
    expect_pair(device, sample)?;
    Run::verified(device, sample).map(drop)
}

fn verify_each(harness: &Harness, cases: impl IntoIterator<Item = Case>) -> Result<()> {
    cases.into_iter().try_for_each(|case| {
        let case = for_a_pair(harness, case);
        verify_on(with_two_sms(|| harness.device()), &Sample::new(&case)?)
            .with_context(|| describe(&case))
    })
}

/// A step under stream-K, and a chunk of a prompt with two row blocks under the persistent scheduler.
fn decode_and_prefill(case: Case) -> [Case; 2] {
    [
        Case { q_len: 2, group: 45, lengths: vec![200, 9], ..case.clone() },
        Case { q_len: 35, group: 4, splits: Splits::Fixed(1), lengths: vec![100], ..case },
    ]
}

fn takes_16_bits(harness: &Harness) -> bool {
    chip(harness.device()) == Chip::Sm100
}

/// The case over a cache that must be gathered, and as it is if a pair can load that by TMA.
fn over_each_type(harness: &Harness, case: Case) -> impl Iterator<Item = Case> + use<> {
    takes_16_bits(harness).then(|| case.clone()).into_iter().chain([case.with_e4m3_cache()])
}

/// The first of those.
fn for_a_pair(harness: &Harness, case: Case) -> Case {
    if takes_16_bits(harness) { case } else { case.with_e4m3_cache() }
}

/// On one tile. When this fails, look no further.
fn each_kernel_runs(harness: &Harness) -> Result<()> {
    let in_keys = Case { lengths: vec![64], ..Case::mla(128) };
    let apart = Case { group: 128, lengths: vec![64], ..Case::of_dim(512) };
    let cases = [in_keys, apart].into_iter().flat_map(|case| over_each_type(harness, case));
    let mut unused: BTreeSet<_> = KernelInfo::of(chip(harness.device()))
        .map(|it| it.name)
        .filter(|it| it.contains("_r128"))
        .collect();
    for case in cases.flat_map(in_each_type) {
        unused.remove(harness.widest_device().plan(&case.problem())?.kernel_names()[0]);
        verify_each(harness, [case])?;
    }
    ensure!(unused.is_empty(), "no case ran {unused:?}");
    Ok(())
}

/// A page of 40 keys straddles the halves of a tile, and one of 128 holds four of them.
fn each_kind_of_cache(harness: &Harness) -> Result<()> {
    let others = [Storage::PACKED, Storage::paged(40), Storage::paged(128)];
    for storage in Storage::EACH_FOR_PREFILL.into_iter().chain(others) {
        let rules = Rules { left: Some(130), prefix: 3, ..Rules::causal() };
        let cases = [Case::of_dim(512), Case::mla(1)].map(|case| Case { storage, rules, ..case });
        verify_each(harness, cases.into_iter().flat_map(decode_and_prefill))?;
    }
    Ok(())
}

/// With up to 256 columns of V, the second CTA's slab is all zeros.
fn each_width(harness: &Harness) -> Result<()> {
    let case = Case { kv_heads: 2, group: 65, lengths: vec![70], ..Case::default() };
    for (head_dim, value_dim) in [(264, 264), (320, 256), (512, 8), (520, 512), (576, 392)] {
        let apart = Case { head_dim, value_dim, ..case.clone() };
        let in_keys = case.clone().with_values_in_keys(head_dim, value_dim);
        let cases = [apart, in_keys].into_iter();
        verify_each(harness, cases.flat_map(|case| over_each_type(harness, case)))?;
    }
    Ok(())
}

/// In a packed batch a row block may have no rows for its second CTA.
fn rows_round_the_edge_of_a_cta(harness: &Harness) -> Result<()> {
    let lengths = harness.sized(vec![97], vec![97, 1, 3000]);
    let shapes = [(65, 1), (127, 1), (129, 1), (16, 8), (67, 3), (128, 2)];
    let even =
        shapes.map(|(heads, q_len)| Case { q_len, lengths: lengths.clone(), ..Case::mla(heads) });
    let packed = [
        Case::mla(3).with_packed(&[(1, 100), (43, 43), (0, 0), (21, 70), (22, 30)]),
        Case::mla(72).with_packed(&[(1, 130), (2, 2), (0, 9)]),
    ];
    verify_each(harness, even.into_iter().chain(packed))
}

fn each_score_option(harness: &Harness) -> Result<()> {
    let plain = Case { scores: Scores::Peaked, wants: Statistics::ALL, ..Case::mla(1) };
    let per_sequence = HeadValues::PerSequenceAndHead;
    let bias = Some(Bias::new(BiasType::Output, BiasPattern::Holes));
    let cases = [
        Case { softcap: Some(5.0), sinks: Some(Sinks::Random(per_sequence)), ..plain.clone() },
        Case {
            slopes: Some(per_sequence),
            scale: Some(-0.03),
            device_scale: true,
            ..plain.clone()
        },
        Case { bias, mask: Some(Mask::new(MaskPattern::Hidden)), ..plain },
    ];
    verify_each(harness, cases.into_iter().flat_map(decode_and_prefill))
}

/// On Blackwell, two warps share each row. A score far above the rest overflows P unless both hear of it.
fn a_row_max_in_either_half_of_a_tile(harness: &Harness) -> Result<()> {
    let case =
        Case { splits: Splits::Fixed(1), scale: Some(100.0), lengths: vec![192], ..Case::mla(65) };
    let each = [5, 40, 70, 190].map(|key| Scores::OneAboveRest { key });
    let cases = each.map(|scores| Case { scores, ..case.clone() }).into_iter();
    verify_each(harness, cases.flat_map(in_each_type))
}

/// Each CTA combines its own rows, unless there are so many splits that a second kernel does.
fn each_way_to_split(harness: &Harness) -> Result<()> {
    let sinks = Some(Sinks::Random(HeadValues::PerHead));
    let case = Case { sinks, lengths: vec![harness.sized(330, 20_000), 70], ..Case::mla(100) };
    for splits in [Splits::Balanced, Splits::Fixed(3), Splits::Fixed(128)] {
        let case = for_a_pair(harness, Case { splits, ..case.clone() });
        verify_each(harness, [case.clone(), case.clone().with_packed(&[(1, 300), (2, 70)])])?;
        verify_on(harness.widest_device(), &Sample::new(&case)?)
            .with_context(|| describe(&case))?;
    }
    Ok(())
}

fn lists_and_the_pool(harness: &Harness) -> Result<()> {
    let lists = Some(Lists::new(100, ListPattern::Hostile));
    let (slopes, mask) = (Some(HeadValues::PerHead), Some(Mask::new(MaskPattern::Hidden)));
    let apart = Case { lists, group: 70, ..Case::of_dim(512) };
    let cases = [
        Case::sparse_mla(128, 150),
        if takes_16_bits(harness) { Case { slopes, mask, ..apart } } else { apart },
        Case { lists, q_len: 17, splits: Splits::Fixed(1), lengths: vec![40], ..Case::mla(65) },
        Case::deepseek_v4(128, 4, Some(40)),
        Case::deepseek_v4(66, 2, None),
        Case { pool: Some(Pool::new(2)), ..Case::deepseek_v4(66, 2, None) },
    ];
    verify_each(harness, cases.into_iter().flat_map(|case| over_each_type(harness, case)))
}

fn each_format(harness: &Harness) -> Result<()> {
    let apart = Case { group: 80, kv_heads: 2, lengths: vec![100], ..Case::of_dim(320) };
    for (format, case) in [
        (Format::DeepSeekV32, Case::mla(128)),
        (Format::DeepSeekV32, Case::sparse_mla(128, 70)),
        (Format::DeepSeekV4, Case::deepseek_v4(128, 4, Some(20))),
        (Format::PerToken, apart),
        (Format::PerToken, Case::mla(80).with_values_in_keys(400, 320)),
        (Format::Apart([true; 2]), Case::mla(128)),
        (Format::Apart([true; 2]), Case::sparse_mla(128, 70)),
    ] {
        if matches!(format, Format::Apart(_)) && !takes_16_bits(harness) {
            continue;
        }
        verify_on(with_two_sms(|| harness.device()), &uneven(&case)?.recode(format)?)
            .with_context(|| format!("{format:?} in {}", describe(&case)))?;
    }
    Ok(())
}

/// Each follows one of another length, or one with no keys, through the same barriers of both CTAs.
fn many_work_tiles_in_a_row(harness: &Harness) -> Result<()> {
    let lengths = [270, 0, 1, 0, 0, 64, 65];
    let lengths: Vec<_> = lengths.into_iter().cycle().take(harness.sized(7, 300)).collect();
    let prompt = Case { q_len: 17, splits: Splits::Fixed(1), ..Case::of_dim(512) };
    for case in [Case::mla(65), prompt].into_iter().flat_map(|case| over_each_type(harness, case)) {
        let case = Case { lengths: lengths.clone(), ..case };
        verify_on(with_two_sms(|| harness.narrow_device()), &Sample::new(&case)?)
            .with_context(|| describe(&case))?;
    }
    Ok(())
}

/// Both CTAs must find it, since each writes half of the rows.
fn bad_input_gives_nan(harness: &Harness) -> Result<()> {
    for case in over_each_type(harness, Case::mla(128)) {
        let mut sample = Sample::new(&Case { lengths: vec![64, 0, 64, 50], ..case.clone() })?;
        sample.kv_lens = Some(vec![i32::MAX, i32::MIN, 64, 50]);
        let table = sample.page_table.as_mut().context("it has pages")?;
        let width = table.len() / 4;
        table[2 * width] = -1;
        let device = with_two_sms(|| harness.device());
        expect_pair(device, &sample)?;
        expect_nan_in(device, &sample, &[0, 1, 2]).with_context(|| describe(&case))?;
    }
    Ok(())
}
