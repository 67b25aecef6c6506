//! Tensors that are missing, unasked for, too small, misaligned or of the wrong type.

use anyhow::{Result, ensure};
use fmha::{BiasType, Buffer, DType, Element, HeadValues, Tensors, f16};

use super::expect_refused;
use crate::buffers::{Buffers, GUARD, Rows};
use crate::case::{Bias, BiasPattern, Case, Lists, Mask, MaskPattern, Sinks, Statistics, Storage};
use crate::harness::Harness;
use crate::run::Run;
use crate::sample::Sample;

/// The name of an argument, and a way to spoil it.
pub(super) type Defect = (&'static str, fn(&mut Buffers));

/// A sample that has every tensor that its cache allows.
fn full_sample(storage: Storage) -> Result<Sample> {
    let case = Case {
        storage,
        bias: Some(Bias::new(BiasType::F32, BiasPattern::Normal)),
        mask: Some(Mask::new(MaskPattern::OneIn(2))),
        device_scale: true,
        sinks: Some(Sinks::Constant(0.0)),
        slopes: Some(HeadValues::PerHead),
        wants: Statistics::ALL,
        ..Case::default()
    };
    Sample::new(&case.with_packed(&[(1, 40), (20, 20)]))
}

/// A sample with V in K, and lists for its cache and for a paged pool.
fn sparse_sample() -> Result<Sample> {
    Sample::new(&Case { lists: Some(Lists::of(&[3, 5])), ..Case::deepseek_v4(4, 4, Some(8)) })
}

/// Takes this many elements off a buffer.
pub(super) fn cut<'a, T: Element>(
    buffer: impl IntoIterator<Item = &'a mut Buffer<T>>,
    elements: usize,
) {
    for buffer in buffer {
        *buffer = buffer.device().zeros(buffer.len() - elements).expect("a smaller buffer fits");
    }
}

/// Takes one element off Q, K, V or the pool.
pub(super) fn cut_rows<'a>(rows: impl IntoIterator<Item = &'a mut Rows>) {
    for rows in rows {
        match rows {
            Rows::Of16(rows) => cut([&mut rows.buffer], 1),
            Rows::Of8(rows) => cut([&mut rows.buffer], 1),
        }
    }
}

pub(super) fn expect_each_refused(
    harness: &Harness,
    sample: &Sample,
    defects: &[Defect],
) -> Result<()> {
    let device = harness.device();
    for &(argument, spoil) in defects {
        let mut run = Run::new(device, sample)?;
        spoil(&mut run.buffers);
        expect_refused(run.launch(), argument)?;
        ensure!(run.finish()?.is_untouched(), "a run refused for its {argument} wrote output");
    }
    Ok(())
}

pub fn bad_tensors_are_refused_by_name(harness: &Harness) -> Result<()> {
    let defects: &[Defect] = &[
        ("q", |all| cut_rows([&mut all.q])),
        ("k", |all| cut_rows([&mut all.k])),
        ("v", |all| cut_rows(&mut all.v)),
        ("out", |all| all.out.lead = GUARD + 8),
        ("lse", |all| cut(&mut all.statistics.lse, GUARD + 1)),
        ("row_max", |all| cut(&mut all.statistics.row_max, GUARD + 1)),
        ("row_sum", |all| cut(&mut all.statistics.row_sum, GUARD + 1)),
        ("cu_seqlens_q", |all| cut(&mut all.cu_seqlens_q, 1)),
        ("kv_lens", |all| cut(&mut all.kv_lens, 1)),
        ("page_table", |all| cut(&mut all.page_table, 1)),
        ("bias", |all| cut(all.bias_32.as_mut().map(|bias| &mut bias.buffer), 1)),
        ("mask", |all| cut(all.mask.as_mut().map(|mask| &mut mask.buffer), 1)),
        ("scale", |all| cut(&mut all.scale, 1)),
        ("sinks", |all| cut(&mut all.sinks, 1)),
        ("alibi_slopes", |all| cut(&mut all.slopes, 1)),
        // Long enough, but not aligned.
        ("out", |all| all.out.lead = 4),
        ("v", |all| (all.v, all.gives_k_twice) = (None, false)),
        ("cu_seqlens_q", |all| all.cu_seqlens_q = None),
        ("kv_lens", |all| all.kv_lens = None),
        ("page_table", |all| all.page_table = None),
        ("bias", |all| all.bias_32 = None),
        ("mask", |all| all.mask = None),
        ("scale", |all| all.scale = None),
        ("sinks", |all| all.sinks = None),
        ("alibi_slopes", |all| all.slopes = None),
    ];
    expect_each_refused(harness, &full_sample(Storage::paged(16))?, defects)?;
    let of_a_packed_cache: &[Defect] = &[
        ("cu_seqlens_k", |all| cut(&mut all.cu_seqlens_k, 1)),
        ("cu_seqlens_k", |all| all.cu_seqlens_k = None),
        ("kv_lens", |all| all.kv_lens = all.out.buffer.device().zeros(1).ok()),
        ("page_offsets", |all| all.extras.page_offsets = all.out.buffer.device().zeros(3).ok()),
        ("page_table", |all| all.page_table = all.out.buffer.device().zeros(2).ok()),
    ];
    expect_each_refused(harness, &full_sample(Storage::PACKED)?, of_a_packed_cache)
}

pub fn bad_sparse_tensors_are_refused_by_name(harness: &Harness) -> Result<()> {
    let defects: &[Defect] = &[
        ("indices", |all| cut(&mut all.indices, 1)),
        ("compressed_k", |all| cut_rows(&mut all.compressed_k)),
        ("compressed_page_table", |all| cut(&mut all.compressed_page_table, 1)),
        ("compressed_indices", |all| cut(&mut all.compressed_indices, 1)),
        ("indices", |all| all.indices = None),
        ("compressed_k", |all| all.compressed_k = None),
        ("compressed_page_table", |all| all.compressed_page_table = None),
        ("compressed_indices", |all| all.compressed_indices = None),
        ("v", |all| all.gives_k_twice = true),
    ];
    expect_each_refused(harness, &sparse_sample()?, defects)
}

/// They are not ignored.
pub fn undeclared_tensors_are_refused(harness: &Harness) -> Result<()> {
    type Borrow = fn(&mut Buffers, Buffers);
    let extras: [(&str, Borrow); 6] = [
        ("cu_seqlens_q", |all, full| all.cu_seqlens_q = full.cu_seqlens_q),
        ("cu_seqlens_k", |all, full| all.cu_seqlens_k = full.cu_seqlens_k),
        ("bias", |all, full| all.bias_32 = full.bias_32),
        ("mask", |all, full| all.mask = full.mask),
        ("scale", |all, full| all.scale = full.scale),
        ("sinks", |all, full| all.sinks = full.sinks),
    ];
    let sparse_extras: [(&str, Borrow); 4] = [
        ("indices", |all, full| all.indices = full.indices),
        ("compressed_k", |all, full| all.compressed_k = full.compressed_k),
        ("compressed_page_table", |all, full| {
            all.compressed_page_table = full.compressed_page_table
        }),
        ("compressed_indices", |all, full| all.compressed_indices = full.compressed_indices),
    ];
    let (device, plain) = (harness.device(), Sample::new(&Case::default())?);
    for (full, extras) in
        [(full_sample(Storage::PACKED)?, &extras[..]), (sparse_sample()?, &sparse_extras)]
    {
        for (argument, borrow) in extras {
            let mut run = Run::new(device, &plain)?;
            borrow(&mut run.buffers, Buffers::new(device, &full)?);
            expect_refused(run.launch(), argument)?;
        }
    }
    Ok(())
}

pub fn wrong_element_type_is_refused(harness: &Harness) -> Result<()> {
    let sample = Sample::new(&Case { dtype: DType::Bf16, ..Case::default() })?;
    let device = harness.device();
    let Run { plan, stream, mut buffers, mut workspace } = Run::new(device, &sample)?;
    let (q, v) = (device.upload(&sample.q.buffer)?, device.upload(&sample.k.buffer)?);
    let k = device.zeros::<f16>(v.len())?;
    let tensors = Tensors::new(&q, &k, &v, &mut buffers.out.buffer);
    expect_refused(plan.run(&*stream, tensors, &mut workspace), "k")?;

    let mut run = Run::new(device, &full_sample(Storage::Dense)?)?;
    let (halves, floats) = (device.zeros::<u16>(1 << 16)?, device.zeros::<f32>(1 << 16)?);
    let tensors = run.buffers.tensors().bias(&halves);
    expect_refused(run.plan.run(&*run.stream, tensors, &mut run.workspace), "bias")?;
    let tensors = run.buffers.tensors().mask(&floats);
    expect_refused(run.plan.run(&*run.stream, tensors, &mut run.workspace), "mask")
}

pub fn small_workspace_is_refused(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let mut run = Run::new(device, &full_sample(Storage::paged(16))?)?;
    run.workspace = device.workspace(run.plan.workspace_bytes() - 1)?;
    expect_refused(run.launch(), "workspace")
}
