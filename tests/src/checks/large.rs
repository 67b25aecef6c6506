//! Sizes at which counters overflow, grids run out and every SM has work.

use anyhow::{Context, Result, bail};
use fmha::{Cache, DType, Device, Error, HeadValues, Splits, Strides, TransposedStrides};

use crate::buffers::{Buffers, DeviceTensor};
use crate::case::{Case, Rules, Scores, Sinks, Storage, Values};
use crate::harness::{Harness, Skip, describe};
use crate::run::Run;
use crate::sample::{HostTensor, Sample};

checks! { "large":
    over_a_million_keys,
    batch_of_65536,
    one_sequence_across_every_sm,
    serving_batches_fill_the_gpu: Gpu,
    page_past_2_to_the_32_elements: Gpu,
    sequence_past_2_to_the_32_elements: Gpu,
}

/// An offset of this many elements, 8 GiB, wraps to zero in 32 bits.
const FAR: usize = 1 << 32;

fn over_a_million_keys(harness: &Harness) -> Result<()> {
    let case = Case {
        group: 1,
        storage: Storage::paged(64),
        values: Values::Index,
        lengths: vec![(1 << 20) + 77],
        ..Case::of_dim(8)
    };
    harness.verify(&case)?;
    let rules = Rules { left: Some(1000), prefix: 4, ..Rules::causal() };
    let slopes = Some(HeadValues::PerHead);
    harness.verify(&Case { q_len: 3, rules, slopes, values: Values::Normal, ..case }).map(drop)
}

/// One more than the second and third axes of a grid can count.
fn batch_of_65536(harness: &Harness) -> Result<()> {
    // The emulator takes long over each sequence that has keys, so few have.
    let period = harness.sized(257, 1);
    let length = |index: usize| if index.is_multiple_of(period) { 1 + index % 5 } else { 0 };
    let lengths = (0..65_536).map(length).collect();
    harness.verify(&Case { group: 1, lengths, ..Case::of_dim(8) }).map(drop)
}

fn one_sequence_across_every_sm(harness: &Harness) -> Result<()> {
    for splits in [Splits::Balanced, Splits::Fixed(128), Splits::BatchInvariant] {
        let case = Case {
            group: 8,
            splits,
            scores: Scores::Peaked,
            sinks: Some(Sinks::Random(HeadValues::PerHead)),
            lengths: vec![harness.sized(20_000, 70_000)],
            ..Case::of_dim(128)
        };
        Run::verified(harness.widest_device(), &Sample::new(&case)?)
            .with_context(|| describe(&case))?;
    }
    Ok(())
}

/// Ragged batches in the head shapes of real models, with more work than there are blocks.
fn serving_batches_fill_the_gpu(harness: &Harness) -> Result<()> {
    // Query tokens, KV heads, group, dim, sequences, longest sequence.
    let shapes = [
        (1, 8, 4, 128, 40, 1500),
        (1, 32, 1, 128, 9, 1200),
        (1, 8, 8, 64, 150, 500),
        (4, 4, 7, 128, 12, 4000),
        (1, 2, 8, 256, 20, 3000),
        (16, 1, 16, 192, 5, 3000),
    ];
    let storages = [16, 16, 64, 16, 256, 5].map(Storage::paged);
    for (index, (q_len, kv_heads, group, dim, batch, longest)) in shapes.into_iter().enumerate() {
        let mut rng = fastrand::Rng::with_seed(index as u64);
        harness.verify(&Case {
            dtype: [DType::Bf16, DType::F16][index % 2],
            q_len,
            kv_heads,
            group,
            storage: storages[index],
            rules: Rules::causal(),
            lengths: (0..batch).map(|_| rng.usize(..=longest)).collect(),
            ..Case::of_dim(dim)
        })?;
    }
    Ok(())
}

/// Cuts a tensor into `parts` and puts each where `place` says, in a buffer that is otherwise zero.
fn scatter(
    device: &Device,
    tensor: &HostTensor,
    parts: usize,
    place: impl Fn(usize) -> usize,
) -> Result<DeviceTensor> {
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
fn page_past_2_to_the_32_elements(harness: &Harness) -> Result<()> {
    let device = harness.device();
    for page_size in [32, 2] {
        let storage = Storage::paged(page_size);
        let case = Case { storage, values_in_keys: true, lengths: vec![640], ..Case::of_dim(128) };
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
fn sequence_past_2_to_the_32_elements(harness: &Harness) -> Result<()> {
    let device = harness.device();
    for storage in [Storage::Dense, Storage::TransposedV] {
        let case = Case { storage, lengths: vec![301, 299], ..Case::of_dim(128) };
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
