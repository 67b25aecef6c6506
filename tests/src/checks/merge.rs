//! Joining the results of attention over separate sets of keys.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use fmha::{Buffer, Cache, DType, Device, HeadValues, reference};
use proptest::prelude::*;
use proptest::sample::select;

use super::invalid::expect_refused;
use crate::buffers::GUARD;
use crate::case::{Case, Scores, Sinks};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::{POISON, POISON_F32, Sample, epsilon, narrow, widen};

checks! { "merge":
    matches_the_reference,
    may_overwrite_a_part,
    takes_the_lse_by_head,
    shards_give_what_one_run_gives: Capture,
    bad_arguments_are_refused_by_name,
}

/// What f32 arithmetic may add to the rounding of an output of about 1, or to an LSE.
const F32_SLACK: f64 = 1e-4;

#[derive(Clone, Copy, Debug)]
struct Shape {
    dtype: DType,
    parts: usize,
    rows: usize,
    value_dim: usize,
    /// The LSEs lie around this.
    level: f32,
    seed: u64,
}

/// An output and its LSE.
type Part = (Buffer<u16>, Buffer<f32>);

fn shapes() -> impl Strategy<Value = Shape> {
    let dtype = select(&[DType::Bf16, DType::F16][..]);
    let rows = prop_oneof![3 => 0..40usize, 1 => 40..600usize];
    let level = select(&[0.0, 0.0, 200.0, -200.0, 3e38, -3e38][..]);
    (
        dtype,
        1..=16usize,
        rows,
        prop_oneof![4 => 1..=32usize, 1 => 33..=64usize, 1 => Just(64)],
        level,
        any::<u64>().no_shrink(),
    )
        .prop_map(|(dtype, parts, rows, eighths, level, seed)| Shape {
            dtype,
            parts,
            rows,
            value_dim: 8 * eighths,
            level,
            seed,
        })
}

impl Shape {
    /// A third of each part's rows are empty, with NaN for an output.
    fn upload_parts(self, device: &Device) -> Result<Vec<Part>> {
        let mut rng = Rng::with_seed(self.seed);
        let part = |_| {
            let (mut out, mut lse) = (Vec::new(), Vec::new());
            for _ in 0..self.rows {
                let empty = rng.u8(..3) == 0;
                lse.push(if empty { f32::NEG_INFINITY } else { self.level + 8.0 * rng.f32() });
                let row = (0..self.value_dim).map(|_| narrow(self.dtype, 4.0 * rng.f32() - 2.0));
                out.extend(row.map(|bits| if empty { POISON } else { bits }));
            }
            Ok((device.upload(&out)?, device.upload(&lse)?))
        };
        (0..self.parts).map(part).collect()
    }

    fn poisoned_result(self, device: &Device) -> Result<Part> {
        let out = device.upload(&vec![POISON; self.rows * self.value_dim + GUARD])?;
        Ok((out, device.upload(&vec![POISON_F32; self.rows + GUARD])?))
    }

    fn download(self, (out, lse): &Part) -> Result<(Vec<f64>, Vec<f64>)> {
        let out = out.to_vec()?.into_iter().map(|bits| widen(self.dtype, bits).into());
        Ok((out.collect(), lse.to_vec()?.into_iter().map(f64::from).collect()))
    }

    fn exact(self, parts: &[Part]) -> Result<reference::Merged> {
        let parts = parts.iter().map(|part| self.download(part)).collect::<Result<Vec<_>>>()?;
        let parts: Vec<_> = parts.iter().map(|(out, lse)| (&out[..], &lse[..])).collect();
        Ok(reference::merge(self.value_dim, &parts)?)
    }

    fn expect_out(self, found: &[f64], exact: &[f64]) -> Result<()> {
        expect_close(found, exact, epsilon(self.dtype) / 2.0).context("out")
    }
}

/// Whatever `found` holds past the end of `exact` must still be NaN.
fn expect_close(found: &[f64], exact: &[f64], relative: f32) -> Result<()> {
    for (index, (&found, &exact)) in found.iter().zip(exact).enumerate() {
        let allowed = F32_SLACK + f64::from(relative) * exact.abs();
        let close = found == exact || (exact.is_finite() && (found - exact).abs() <= allowed);
        ensure!(close, "element {index} is {found}, not {exact}");
    }
    ensure!(found[exact.len()..].iter().all(|value| value.is_nan()), "written past its end");
    Ok(())
}

fn matches_the_reference(harness: &Harness) -> Result<()> {
    harness.for_all((shapes(), prop::bool::weighted(0.8)), |&(shape, wants_lse)| {
        let device = harness.device_for(shape.seed);
        let (stream, merger) = (device.stream()?, device.merger(shape.dtype, shape.value_dim)?);
        let (parts, mut result) = (shape.upload_parts(device)?, shape.poisoned_result(device)?);
        let views: Vec<_> = parts.iter().map(|(out, lse)| (out.view(), lse.view())).collect();
        let lse = wants_lse.then(|| result.1.view_mut());
        merger.run(&stream, shape.rows, &views, &mut result.0, lse)?;
        stream.synchronize()?;

        let ((out, lse), exact) = (shape.download(&result)?, shape.exact(&parts)?);
        shape.expect_out(&out, &exact.out)?;
        expect_close(&lse, if wants_lse { &exact.lse } else { &[] }, f32::EPSILON).context("lse")
    })
}

fn may_overwrite_a_part(harness: &Harness) -> Result<()> {
    harness.for_some(shapes(), |shape| {
        let device = harness.device_for(shape.seed);
        let (stream, merger) = (device.stream()?, device.merger(shape.dtype, shape.value_dim)?);
        let parts = shape.upload_parts(device)?;
        let (exact, target) = (shape.exact(&parts)?, &parts[shape.parts / 2]);
        let addresses: Vec<_> = parts.iter().map(|(o, lse)| (o.address(), lse.address())).collect();
        // SAFETY: every part has the rows, and outlives the wait.
        unsafe { merger.run_raw(stream.as_raw(), shape.rows, &addresses, target.0.address(), 0) }?;
        stream.synchronize()?;
        shape.expect_out(&shape.download(target)?.0, &exact.out)
    })
}

fn takes_the_lse_by_head(harness: &Harness) -> Result<()> {
    const BATCH: usize = 2;
    const TOKENS: usize = 7;
    const HEADS: usize = 3;
    let shape = Shape {
        dtype: DType::F16,
        parts: 3,
        rows: BATCH * TOKENS * HEADS,
        value_dim: 24,
        level: 0.0,
        seed: 1,
    };
    let row_at = |index: usize| {
        index / (HEADS * TOKENS) * HEADS * TOKENS + index % TOKENS * HEADS + index / TOKENS % HEADS
    };
    let device = harness.device();
    let (mut parts, mut result) = (shape.upload_parts(device)?, shape.poisoned_result(device)?);
    let exact = shape.exact(&parts)?;
    for (_, lse) in &mut parts {
        let by_row = lse.to_vec()?;
        lse.write(&(0..shape.rows).map(|index| by_row[row_at(index)]).collect::<Vec<_>>())?;
    }
    let views: Vec<_> = parts.iter().map(|(out, lse)| (out.view(), lse.view())).collect();
    let (stream, merger) = (
        device.stream()?,
        device.merger(shape.dtype, shape.value_dim)?.with_lse_by_head(HEADS, TOKENS)?,
    );
    expect_refused(merger.run(&stream, TOKENS, &views, &mut result.0, None), "rows")?;
    merger.run(&stream, shape.rows, &views, &mut result.0, Some(result.1.view_mut()))?;
    let (out, lse) = shape.download(&result)?;
    shape.expect_out(&out, &exact.out)?;
    expect_close(
        &lse,
        &(0..shape.rows).map(|index| exact.lse[row_at(index)]).collect::<Vec<_>>(),
        f32::EPSILON,
    )
}

/// The sample of a dense case, cut down to some of its keys.
fn shard(case: &Case, whole: &Sample, keys: Range<usize>, has_sinks: bool) -> Sample {
    let strides = whole.problem.k_strides();
    let case = Case { sinks: case.sinks.filter(|_| has_sinks), ..case.clone() };
    let problem = case.problem_over(Cache::dense(keys.len()));
    let length = |&length: &usize| (length.clamp(keys.start, keys.end) - keys.start) as i32;
    let mut shard = Sample {
        problem: problem.with_k_strides(strides).with_v_strides(strides),
        kv_lens: Some(case.lengths.iter().map(length).collect()),
        sinks: whole.sinks.clone().filter(|_| has_sinks),
        ..whole.clone()
    };
    for tensor in shard.v.iter_mut().chain([&mut shard.k]) {
        tensor.lead = keys.start * strides.token;
    }
    shard
}

/// The merge is queued right behind its parts, in a graph. Some parts are empty for some sequences,
/// one for all, and one sequence has nothing but its sink.
fn shards_give_what_one_run_gives(harness: &Harness) -> Result<()> {
    const SHARDS: [Range<usize>; 4] = [0..130, 130..130, 130..131, 131..400];
    const WITH_SINKS: usize = 2;
    let sinks = Some(Sinks::Random(HeadValues::PerHead));
    let decode = Case { dtype: DType::F16, scores: Scores::Peaked, ..Case::of_dim(128) };
    let (wide, prefill) = (decode.clone().with_dim(512), Case::prefill(70, 0));
    for case in [decode.clone(), wide, prefill]
        .map(|case| Case { sinks, ..case })
        .into_iter()
        .chain([decode])
    {
        let case = Case { lengths: vec![400, 100, 0, 131], ..case };
        let (device, whole) = (harness.device(), Sample::new(&case)?);
        let mut merged = Run::new(device, &whole)?;
        merged.once()?.judge(&whole).context("in one run")?;

        let parts = SHARDS.into_iter().enumerate().map(|(index, keys)| {
            Run::new(device, &shard(&case, &whole, keys, index == WITH_SINKS))
        });
        let mut parts = parts.collect::<Result<Vec<_>>>()?;
        let (merger, rows) =
            (device.merger(case.dtype, case.value_dim)?, whole.problem.sizes()?.lse);
        let Run { stream, buffers, .. } = &mut merged;
        let graph = stream.capture(|| -> Result<()> {
            let mut views = Vec::new();
            for Run { plan, buffers, workspace, .. } in &mut parts {
                plan.run(&**stream, buffers.tensors(), workspace)?;
                let lse = buffers.statistics.lse.as_ref().context("a part has no LSE")?;
                views.push((buffers.out.view(), lse.view()));
            }
            let lse = buffers.statistics.lse.as_mut().map(Buffer::view_mut);
            Ok(merger.run(&**stream, rows, &views, &mut buffers.out.buffer, lse)?)
        })?;
        // SAFETY: `parts` and `merged` own all that the graph uses.
        unsafe { graph.replay(&*merged.stream) }?;
        merged.finish()?.judge(&whole).with_context(|| describe(&case))?;
    }
    Ok(())
}

fn bad_arguments_are_refused_by_name(harness: &Harness) -> Result<()> {
    let device = harness.device();
    for value_dim in [0, 12, 520] {
        expect_refused(device.merger(DType::Bf16, value_dim), "value_dim")?;
    }
    let (stream, merger) = (device.stream()?, device.merger(DType::Bf16, 8)?);
    let (mut out, mut lse) = (device.zeros::<u16>(4 * 8)?, device.zeros::<f32>(3)?);
    let (part_out, part_lse) = (device.zeros::<u16>(5 * 8)?, device.zeros::<f32>(5)?);
    let part = (part_out.view(), part_lse.view());

    expect_refused(merger.run(&stream, 4, &[], &mut out, None), "parts")?;
    expect_refused(merger.run(&stream, 4, &[part; 17], &mut out, None), "parts")?;
    expect_refused(merger.run(&stream, 1 << 31, &[part], &mut out, None), "rows")?;
    expect_refused(merger.run(&stream, 5, &[part], &mut out, None), "out")?;
    expect_refused(merger.run(&stream, 4, &[part], &mut out, Some(lse.view_mut())), "lse")?;
    let (misaligned, short) = ((part.0.offset(1), part.1), (part.0, part.1.offset(2)));
    expect_refused(merger.run(&stream, 4, &[part, misaligned], &mut out, None), "a part's out")?;
    expect_refused(merger.run(&stream, 4, &[part, short], &mut out, None), "a part's lse")
}
