//! Skip-Softmax, on scores built so that known tiles fall just above and just below the threshold.

use anyhow::{Context, Result, ensure};
use fmha::{Chip, DType, Splits};

use super::{decode_and_prefill, in_each_cache, under_each_rule, with_each_option};
use crate::case::{Case, ListPattern, Lists, Mask, MaskPattern, Part, Scores};
use crate::checks::invalid::expect_refused;
use crate::harness::{Harness, chip, describe, is_portable};
use crate::outputs::expect_same_bits;
use crate::run::Run;
use crate::sample::Sample;

checks! { "skip_softmax":
    only_hopper_and_sm100_have_it,
    tiles_just_below_the_threshold_are_skipped: NotPortable,
    the_threshold_follows_a_creeping_maximum: NotPortable,
    one_row_keeps_a_tile_for_its_group: NotPortable,
    each_split_keeps_its_first_tile: NotPortable,
    the_threshold_is_at_most_one: NotPortable,
    counts_add_up_over_runs: Capture + NotPortable,
    within_its_bound_with_each_cache_rule_and_option: NotPortable,
    a_factor_of_zero_is_exact_attention: NotPortable,
}

fn only_hopper_and_sm100_have_it(harness: &Harness) -> Result<()> {
    let device = harness.device();
    [Case::default(), Case::prefill(200, 200), Case::mla(4)].into_iter().try_for_each(|case| {
        let problem = Case { skip_softmax: Some(0.5), ..case }.problem();
        match is_portable(device) {
            true => expect_refused(device.plan(&problem), "skip_softmax"),
            false => Ok(device.supports(&problem)?),
        }
    })
}

/// The logarithm of the threshold is minus this.
const GAP: f32 = 2.0;
/// How far from the threshold a tile's maximum is put. Its weight is then 1.6% from it.
const NUDGE: f32 = 1.0 / 64.0;
/// The other keys of a tile score this much less than its maximum.
const BELOW_MAXIMUM: f32 = 0.5;

/// A tile's maximum in two terms that e4m3 holds, and whether it is skipped.
#[derive(Clone, Copy)]
struct Tile(f32, f32, bool);

/// The first tile is kept though it ends up far below. The running maximum moves twice.
const AROUND_THE_THRESHOLD: &[Tile] = &[
    Tile(-4.0, 0.0, false),
    Tile(0.0, 0.0, false),
    Tile(-GAP, -NUDGE, true),
    Tile(-GAP, NUDGE, false),
    Tile(1.0, 0.0, false),
    Tile(1.0 - GAP, NUDGE, false),
    Tile(1.0 - GAP, -NUDGE, true),
];

/// A case, and the tiles and groups that the documentation gives it.
#[derive(Clone)]
struct Shape {
    case: Case,
    tile_keys: usize,
    /// How many splits take its tiles in turn.
    lanes: usize,
    group_rows: usize,
}

/// Each kind of kernel. All have rows that do not exist, whose zero scores must not keep a tile.
fn shapes(harness: &Harness) -> Vec<Shape> {
    let is_hopper = chip(harness.widest_device()) == Chip::Sm90;
    let shape = |case: Case, tile_keys, lanes, group_rows| match is_hopper {
        true => Shape { case, tile_keys, lanes, group_rows },
        false => Shape { case, tile_keys: 64, lanes: 1, group_rows: 64 },
    };
    let (decode, prefill) = (Case { group: 5, ..Case::prefill(1, 0) }, Case::prefill(127, 0));
    let with_options = Case { device_scale: true, ..prefill.clone() };
    vec![
        shape(decode.clone(), 16, 4, 16),
        shape(decode.clone().with_dim(256).with_e4m3_cache().unscaled(), 16, 4, 16),
        shape(decode.with_dim(272), 64, 1, 64),
        shape(prefill.clone(), 128, 1, 64),
        shape(Case { dtype: DType::F16, ..prefill.clone().with_dim(128) }, 128, 1, 64),
        shape(prefill.clone().with_dim(256), 80, 1, 64),
        shape(with_options.with_dim(128), 96, 1, 64),
        shape(prefill.with_dim(144).with_e4m3_cache().unscaled(), 64, 1, 64),
    ]
}

/// A shape whose every split meets the same tiles.
struct Scene<'a> {
    shape: &'a Shape,
    tiles: &'a [Tile],
    /// A row and a tile, counted from the first key, where that row alone scores one more.
    dissent: Option<[usize; 2]>,
    /// `None` puts the threshold at `exp(-GAP)`.
    factor: Option<f32>,
}

impl<'a> Scene<'a> {
    fn new(shape: &'a Shape, tiles: &'a [Tile]) -> Self {
        Self { shape, tiles, dissent: None, factor: None }
    }

    fn rows(&self) -> usize {
        self.shape.case.q_len * self.shape.case.group
    }

    fn tile_count(&self) -> usize {
        self.tiles.len() * self.shape.lanes
    }

    fn is_skipped(&self, row: usize, tile: usize) -> bool {
        let group = |row: usize| row / self.shape.group_rows;
        let is_kept = self.dissent.is_some_and(|[by, at]| group(by) == group(row) && at == tile);
        self.tiles[tile / self.shape.lanes].2 && !is_kept
    }

    /// Tiles skipped and tiles seen.
    fn counts(&self) -> [u32; 2] {
        let groups = (0..self.rows()).step_by(self.shape.group_rows);
        let all = groups.flat_map(|row| (0..self.tile_count()).map(move |tile| (row, tile)));
        let skipped = all.clone().filter(|&(row, tile)| self.is_skipped(row, tile));
        [skipped.count() as u32, all.count() as u32]
    }

    /// The plan's bound is far above the length, which alone sets the threshold.
    fn case(&self) -> Case {
        let keys = self.tile_count() * self.shape.tile_keys;
        Case {
            scale: Some(1.0),
            skip_softmax: Some(self.factor.unwrap_or(keys as f32 * (-GAP).exp())),
            min_capacity: 2 * keys,
            lengths: vec![keys],
            ..self.shape.case.clone()
        }
    }

    /// Each row adds a level of its own to its scores, and each tile has its maximum at another key.
    fn sample(&self, case: &Case) -> Result<Sample> {
        let mut sample = Sample::new(case)?;
        let [dissenter, disputed] = self.dissent.unwrap_or([usize::MAX; 2]);
        sample.rewrite(case, Part::Q, |[_, query, head], column| {
            let row = query * case.group + head;
            let terms = [1.0, 1.0, 1.0, (row % 3) as f32 - 1.0, f32::from(row == dissenter)];
            terms.get(column).copied().unwrap_or(0.0)
        });
        sample.rewrite(case, Part::K, |[_, key, _], column| {
            let (tile, place) = (key / self.shape.tile_keys, key % self.shape.tile_keys);
            let Tile(level, nudge, _) = self.tiles[tile / self.shape.lanes];
            let is_maximum = place == tile * 29 % self.shape.tile_keys;
            let below = if is_maximum { 0.0 } else { -BELOW_MAXIMUM };
            let terms = [level, nudge, below, 4.0, f32::from(tile == disputed)];
            terms.get(column).copied().unwrap_or(0.0)
        });
        Ok(sample)
    }

    /// Exact attention, with a mask that hides what is skipped.
    fn without_skipped_keys(&self) -> Result<Sample> {
        let mask = Mask::new(MaskPattern::OneIn(1));
        let case = Case { skip_softmax: None, mask: Some(mask), ..self.case() };
        let (mut sample, strides) = (self.sample(&case)?, case.mask_strides(mask));
        let words = sample.mask.as_mut().context("the case has no mask")?.elements_mut();
        for row in 0..self.rows() {
            let start = row / case.group * strides.query + row % case.group * strides.head;
            for key in 0..case.longest() {
                let is_hidden = self.is_skipped(row, key / self.shape.tile_keys);
                words[start + key / 32] &= !(u32::from(is_hidden) << (key % 32));
            }
        }
        Ok(sample)
    }

    /// The counts are exact, and the result meets the usual rule over the keys that remain.
    fn verify(&self, harness: &Harness) -> Result<()> {
        let (case, counts) = (self.case(), self.counts());
        let verify = || -> Result<()> {
            let outputs = Run::new(harness.device(), &self.sample(&case)?)?.once()?;
            let found = outputs.skip_counts;
            ensure!(found == Some(counts), "skipped and seen are {found:?}, not {counts:?}");
            outputs.judge(&self.without_skipped_keys()?)
        };
        verify().with_context(|| describe(&case))
    }
}

fn tiles_just_below_the_threshold_are_skipped(harness: &Harness) -> Result<()> {
    let verify = |shape| Scene::new(shape, AROUND_THE_THRESHOLD).verify(harness);
    shapes(harness).iter().try_for_each(verify)
}

/// It rises at a new place in each tile, and too slowly for prefill's softmax to take notice.
fn the_threshold_follows_a_creeping_maximum(harness: &Harness) -> Result<()> {
    let around =
        |top| [Tile(top, 0.0, false), Tile(top - GAP, -NUDGE, true), Tile(top - GAP, NUDGE, false)];
    let tiles: Vec<_> = (0..16).flat_map(|step| around(step as f32 / 16.0)).collect();
    let is_narrow_prefill = |shape: &&Shape| shape.case.q_len > 1 && shape.case.head_dim <= 128;
    let verify = |shape| Scene::new(shape, &tiles).verify(harness);
    shapes(harness).iter().filter(is_narrow_prefill).try_for_each(verify)
}

/// The row is the last of all, or lies in the middle of the first group.
fn one_row_keeps_a_tile_for_its_group(harness: &Harness) -> Result<()> {
    let tiles = [Tile(0.0, 0.0, false), Tile(-GAP, -NUDGE, true), Tile(-GAP, -NUDGE, true)];
    for (turn, shape) in shapes(harness).iter().enumerate() {
        let scene = Scene::new(shape, &tiles);
        let row = [scene.rows() - 1, scene.rows() / 3][turn % 2];
        Scene { dissent: Some([row, 2 * shape.lanes - 1]), ..scene }.verify(harness)?;
    }
    Ok(())
}

/// The second split knows nothing of the first one's maximum.
fn each_split_keeps_its_first_tile(harness: &Harness) -> Result<()> {
    let whole = [
        Tile(0.0, 0.0, false),
        Tile(-3.0, 0.0, true),
        Tile(-3.0, 0.0, true),
        Tile(-6.0, 0.0, true),
    ];
    let mut halves = whole;
    halves[2].2 = false;
    for shape in shapes(harness).into_iter().filter(|shape| shape.case.q_len == 1) {
        Scene::new(&shape, &whole).verify(harness)?;
        let split = Shape { case: Case { splits: Splits::Fixed(2), ..shape.case }, ..shape };
        Scene::new(&split, &halves).verify(harness)?;
    }
    Ok(())
}

/// However large the factor, a tile that raises the maximum is kept.
fn the_threshold_is_at_most_one(harness: &Harness) -> Result<()> {
    let tiles = [Tile(0.0, 0.0, false), Tile(0.0, -NUDGE, true), Tile(0.0, NUDGE, false)];
    let verify =
        |shape| Scene { factor: Some(f32::MAX), ..Scene::new(shape, &tiles) }.verify(harness);
    shapes(harness).iter().step_by(3).try_for_each(verify)
}

/// In a stream and in a graph. A run that is given no counts gives the same bits.
fn counts_add_up_over_runs(harness: &Harness) -> Result<()> {
    for shape in shapes(harness).iter().step_by(3).take(2) {
        let scene = Scene::new(shape, &AROUND_THE_THRESHOLD[..3]);
        let mut run = Run::new(harness.device(), &scene.sample(&scene.case())?)?;
        let graph = run.capture()?;
        run.launch()?;
        // SAFETY: these are the stream and the buffers that `Plan::run` has just accepted.
        unsafe { run.plan.run_raw(run.stream.as_raw(), &run.pointers()) }?;
        let counted = run.replay(&graph)?;
        let (found, wanted) = (counted.skip_counts, scene.counts().map(|count| 3 * count));
        ensure!(found == Some(wanted), "three runs counted {found:?}, not {wanted:?}");

        run.buffers.skip_counts = None;
        expect_same_bits(counted.rows(), run.once()?.rows())?;
    }
    Ok(())
}

/// Scores fall fast enough to leave tiles out even under a factor whose bound is tight.
fn within_its_bound_with_each_cache_rule_and_option(harness: &Harness) -> Result<()> {
    let lists = Some(Lists::new(150, ListPattern::TopK));
    let mut cases =
        vec![Case { lists, ..Case::default() }, Case::deepseek_v4(4, 2, None).with_dim(64)];
    for case in decode_and_prefill().map(|case| Case { kv_heads: 1, ..case }) {
        cases.extend(in_each_cache(case.clone()).into_iter().skip(1));
        cases.extend(under_each_rule(case.clone()));
        cases.extend(with_each_option(case.clone()));
        cases.push(case.in_e4m3());
    }
    let mut skipped = 0;
    for case in cases {
        let case = Case { scores: Scores::Ramp(-2.0), skip_softmax: Some(1e-3), ..case };
        skipped += harness.verify(&case)?.skip_counts.map_or(0, |[skipped, _]| skipped);
    }
    ensure!(skipped > 0, "no case skipped a tile");
    Ok(())
}

fn a_factor_of_zero_is_exact_attention(harness: &Harness) -> Result<()> {
    let [decode, prefill] = decode_and_prefill();
    for case in [decode.clone().with_e4m3_cache(), decode, prefill, Case::mla(4)] {
        let (device, exact) = (harness.device(), Case { scores: Scores::Falling, ..case });
        let zero = Case { skip_softmax: Some(0.0), ..exact.clone() };
        let mut exact = Run::new(device, &Sample::new(&exact)?)?;
        let mut zero = Run::new(device, &Sample::new(&zero)?)?;
        let names = [&exact.plan, &zero.plan].map(fmha::Plan::kernel_names);
        ensure!(names[0] == names[1], "{:?} ran in place of {:?}", names[1], names[0]);
        let outputs = zero.once()?;
        ensure!(outputs.skip_counts == Some([0, 0]), "it counted {:?}", outputs.skip_counts);
        expect_same_bits(exact.once()?.rows(), outputs.rows())?;
    }
    Ok(())
}
