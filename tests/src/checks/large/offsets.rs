//! Offsets that do not fit in 32 bits.

use anyhow::{Context, Result, bail};
use fmha::{
    BiasType, Cache, Compressed, Device, Element, Error, ScoreStrides, Strides, TransposedStrides,
};

use crate::SetIfSome;
use crate::buffers::{Buffers, DeviceTensor, Rows};
use crate::case::{Bias, BiasPattern, Case, Mask, MaskPattern, Storage, ValueSource};
use crate::harness::{Harness, Skip, describe};
use crate::run::Run;
use crate::sample::{HostTensor, Sample};

/// An offset of this many elements, 8 GiB, wraps to zero in 32 bits.
const FAR: usize = 1 << 32;

/// A case for decode, and one for prefill.
fn short_and_long() -> [Case; 2] {
    [Case::of_dim(128), Case::prefill(70, 0).with_dim(128)]
}

/// Cuts a tensor into `parts` and puts each where `place` says, in a buffer that is otherwise zero.
fn scatter<T: Element>(
    device: &Device,
    tensor: &HostTensor<T>,
    parts: usize,
    place: impl Fn(usize) -> usize,
) -> Result<DeviceTensor<T>> {
    let part_len = tensor.buffer.len() / parts;
    let mut buffer = match device.zeros(place(parts - 1) + part_len) {
        Err(error @ Error::OutOfMemory { .. }) => bail!(Skip(error.to_string())),
        allocated => allocated?,
    };
    for (index, part) in tensor.buffer.chunks(part_len).enumerate() {
        buffer.write_at(place(index), part)?;
    }
    Ok(DeviceTensor { buffer, lead: 0 })
}

/// The sample's pages are the last of a huge pool.
pub fn page_past_2_to_the_32_elements(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let listed = Case::sparse_mla(4, 100);
    let others = [Case::of_dim(512), listed.clone().with_dim(512), listed.with_dim(128)];
    let [short, long] = short_and_long().map(Case::with_e4m3_cache);
    let in_e4m3 = [short, long.clone(), long.in_e4m3()].map(Case::unscaled);
    let cases = short_and_long().into_iter().chain(others).chain(in_e4m3);
    for (case, page_size) in cases.flat_map(|case| [(case.clone(), 32), (case, 2)]) {
        let storage = Storage::paged(page_size);
        let case = Case { storage, value_source: ValueSource::InKeys, lengths: vec![640], ..case };
        let sample = Sample::new(&case)?;
        let (width, pages_before) = (640 / page_size, FAR / sample.problem.k_strides().outer);

        let mut moved = sample.clone();
        let ids = moved.page_table.iter_mut().flatten();
        ids.for_each(|id| *id = id.saturating_add(pages_before as i32));
        let k = match sample.problem.cache_dtype().bytes() {
            1 => Rows::Of8(scatter(device, &sample.k.bytes(), 1, |_| FAR)?),
            _ => Rows::Of16(scatter(device, &sample.k, 1, |_| FAR)?),
        };
        let buffers = Buffers { k, ..Buffers::new(device, &moved)? };
        let problem = case.problem_over(Cache::paged(pages_before + width, page_size, width));
        let outputs = Run::with_buffers(device, &problem, buffers)?.once()?;
        outputs.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// The same for the pages of compressed entries.
pub fn compressed_page_past_2_to_the_32_elements(harness: &Harness) -> Result<()> {
    const PAGE: usize = 64;
    const WIDTH: usize = 3;
    let device = harness.device();
    for (dim, top_k) in [(512, None), (512, Some(100)), (128, None), (128, Some(100))] {
        let case = Case { lengths: vec![640], ..Case::deepseek_v4(4, 4, top_k).with_dim(dim) };
        let (sample, pages_before) = (Sample::new(&case)?, FAR / (PAGE * dim));

        let mut moved = sample.clone();
        let ids = moved.compressed_page_table.iter_mut().flatten();
        ids.for_each(|id| *id = id.saturating_add(pages_before as i32));
        let far = |pool| scatter(device, pool, 1, |_| FAR).map(Rows::Of16);
        let compressed_k = sample.compressed_k.as_ref().map(far).transpose()?;
        let buffers = Buffers { compressed_k, ..Buffers::new(device, &moved)? };
        let pool = Compressed::new(Cache::paged(pages_before + WIDTH, PAGE, WIDTH), 4)
            .set(top_k, Compressed::with_indices);
        let problem = case.problem().with_compressed(pool);
        let outputs = Run::with_buffers(device, &problem, buffers)?.once()?;
        outputs.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// The second of two sequences starts 8 GiB after the first.
pub fn sequence_past_2_to_the_32_elements(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let transposed = Case { storage: Storage::TransposedV, ..Case::of_dim(128) };
    for case in short_and_long().into_iter().chain([
        transposed.clone().with_dim(512),
        transposed,
        Case::of_dim(512),
    ]) {
        let case = Case { lengths: vec![301, 299], ..case };
        let sample = Sample::new(&case)?;
        let spread = |tensor| scatter(device, tensor, 2, |sequence| sequence * FAR).map(Rows::Of16);
        let (k, v) = (spread(&sample.k)?, sample.v.as_ref().map(spread).transpose()?);
        let buffers = Buffers { k, v, ..Buffers::new(device, &sample)? };

        let Strides { token, head, .. } = sample.problem.k_strides();
        let rows = Strides::new(FAR, token, head);
        let problem = sample.problem.clone().with_k_strides(rows);
        let problem = match problem.v_transposed_strides() {
            Some(v) => {
                problem.with_v_transposed_strides(TransposedStrides::new(FAR, v.head, v.dim))
            }
            None => problem.with_v_strides(rows),
        };
        let outputs = Run::with_buffers(device, &problem, buffers)?.once()?;
        outputs.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// The second sequence's bias and mask start 4 GiB after the first's.
pub fn bias_and_mask_past_2_to_the_32_bytes(harness: &Harness) -> Result<()> {
    const FAR_WORDS: usize = FAR / size_of::<u32>();
    let device = harness.device();
    let (bias, mask) =
        (Bias::new(BiasType::F32, BiasPattern::Holes), Mask::new(MaskPattern::Hidden));
    for case in short_and_long() {
        let case = Case { bias: Some(bias), mask: Some(mask), lengths: vec![256, 199], ..case };
        let sample = Sample::new(&case)?;
        let place = |sequence| sequence * FAR_WORDS;
        let buffers = Buffers {
            bias_32: sample
                .bias_32
                .as_ref()
                .map(|all| scatter(device, all, 2, place))
                .transpose()?,
            mask: sample.mask.as_ref().map(|all| scatter(device, all, 2, place)).transpose()?,
            ..Buffers::new(device, &sample)?
        };
        let spread = |near: ScoreStrides| ScoreStrides::new(FAR_WORDS, near.head, near.query);
        let problem = (sample.problem.clone())
            .with_bias(bias.kind, spread(case.bias_strides(bias)))
            .with_mask(spread(case.mask_strides(mask)));
        let outputs = Run::with_buffers(device, &problem, buffers)?.once()?;
        outputs.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}
