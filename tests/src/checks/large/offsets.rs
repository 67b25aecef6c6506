//! Offsets that do not fit in 32 bits.

use anyhow::{Context, Result, bail};
use fmha::{BiasType, Cache, Device, Element, Error, ScoreStrides, Strides, TransposedStrides};

use crate::buffers::{Buffers, DeviceTensor};
use crate::case::{Bias, BiasPattern, Case, Mask, MaskPattern, Storage};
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
    for (case, page_size) in short_and_long().into_iter().flat_map(|c| [(c.clone(), 32), (c, 2)]) {
        let storage = Storage::paged(page_size);
        let case = Case { storage, values_in_keys: true, lengths: vec![640], ..case };
        let sample = Sample::new(&case)?;
        let (width, pages_before) = (640 / page_size, FAR / sample.problem.k_strides().outer);

        let mut moved = sample.clone();
        moved.page_table.iter_mut().flatten().for_each(|id| *id += pages_before as i32);
        let k = scatter(device, &sample.k, 1, |_| FAR)?;
        let buffers = Buffers { k, ..Buffers::new(device, &moved)? };
        let problem = case.problem_over(Cache::paged(pages_before + width, page_size, width));
        let outputs = Run::with_buffers(device, &problem, buffers)?.once()?;
        outputs.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

/// The second of two sequences starts 8 GiB after the first.
pub fn sequence_past_2_to_the_32_elements(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let transposed = Case { storage: Storage::TransposedV, ..Case::of_dim(128) };
    for case in short_and_long().into_iter().chain([transposed]) {
        let case = Case { lengths: vec![301, 299], ..case };
        let sample = Sample::new(&case)?;
        let spread = |tensor| scatter(device, tensor, 2, |sequence| sequence * FAR);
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
