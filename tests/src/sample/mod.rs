//! The tensors of a case, on the host. Whatever a kernel must ignore is filled with poison.

pub mod e4m3;
mod expected;
mod formats;
mod forms;
mod page_table;
mod per_score;
mod quantised;
mod rows;
mod scales;
mod sparse;
mod tensor;

use std::collections::HashMap;

use anyhow::Result;
use fastrand::Rng;
use fmha::{BiasType, HeadValues, Problem};

use crate::case::{Case, Part, Placement, ROW_ALIGNMENT, Statistics, Storage, ValueSource};
pub use formats::Format;
pub use forms::Extras;
pub use rows::Position;
pub use tensor::{HostTensor, POISON, POISON_F32, epsilon, narrow, widen};

/// A problem with all its inputs.
#[derive(Clone)]
pub struct Sample {
    pub problem: Problem,
    pub q: HostTensor,
    pub k: HostTensor,
    /// `None` when V is the first columns of K.
    pub v: Option<HostTensor>,
    /// The last columns of Q and of K, where they are apart.
    pub pe: [Option<HostTensor>; 2],
    pub cu_seqlens_q: Option<Vec<i32>>,
    pub cu_seqlens_k: Option<Vec<i32>>,
    /// `None` for a packed cache, and for a dense one in which every sequence reaches the bound.
    pub kv_lens: Option<Vec<i32>>,
    pub page_table: Option<Vec<i32>>,
    pub extras: Extras<Vec<i32>>,
    pub indices: Option<Vec<i32>>,
    pub compressed_k: Option<HostTensor>,
    pub compressed_page_table: Option<Vec<i32>>,
    pub compressed_indices: Option<Vec<i32>>,
    /// Those of Q, K and V.
    pub scales: [Option<Vec<f32>>; 3],
    pub score_offsets: Option<Vec<f32>>,
    /// Where Sage quantises by itself, the same attention over input rounded to its steps.
    pub quantised: Option<Box<Sample>>,
    /// The bias, if it has the type of the output.
    pub bias_16: Option<HostTensor>,
    /// The bias, if it is f32.
    pub bias_32: Option<HostTensor<f32>>,
    pub mask: Option<HostTensor<u32>>,
    pub scale: Option<Vec<f32>>,
    pub sinks: Option<Vec<f32>>,
    /// In their place, if they have the type of the output.
    pub sinks_16: Option<Vec<u16>>,
    pub slopes: Option<Vec<f32>>,
    pub out_lead: usize,
    pub wants: Statistics<bool>,
}

impl Sample {
    /// A sequence's data follows from the seed and its lengths, and not from its place in the batch
    /// or the cache. So the same sequence can be run in different company.
    pub fn new(case: &Case) -> Result<Self> {
        let mut sample = Self::without_data(case)?;
        sample.scales = Part::ALL.map(|part| scales::draw(case, part));
        sample.draw_score_offsets(case)?;
        let mut shared_rng = Rng::with_seed(case.seed);
        sample.push_head_values(case, HeadValues::PerHead, &mut shared_rng);
        let mut rng_by_length = HashMap::new();
        for (sequence, &length) in case.lengths.iter().enumerate() {
            let rng = rng_by_length
                .entry(length)
                .or_insert_with(|| Rng::with_seed(case.seed ^ !(length as u64)).fork());
            sample.push_head_values(case, HeadValues::PerSequenceAndHead, rng);
            sample.write_queries(case, sequence, rng);
            sample.write_cache(case, sequence, rng);
            sample.write_pool(case, sequence, rng);
            sample.write_lists(case, sequence);
        }
        sample.write_mask(case);
        sample.write_bias(case);
        sample.quantise(case)?;
        Ok(sample)
    }

    /// The lengths and tables of a case, and poison where its data will go.
    fn without_data(case: &Case) -> Result<Self> {
        let problem = case.problem();
        let sizes = problem.sizes()?;
        let rows = |part, placement, len| {
            HostTensor::filled(POISON, Placement::lead(placement, case.alignment(part)), len)
        };
        let lengths = || case.lengths.iter().copied();
        let (cu_seqlens_k, needs_lengths) = match case.storage {
            Storage::Packed(padding) => (Some(padding.cu_seqlens(lengths())), false),
            Storage::Paged(_) => (None, true),
            _ => (None, lengths().any(|length| length != problem.max_kv_len())),
        };
        let bias_lead = |kind| case.bias.filter(|bias| bias.kind == kind).map(|b| b.layout.lead());
        let scale = case.scale.unwrap_or((case.head_dim as f32).sqrt().recip());
        Ok(Self {
            q: rows(Part::Q, case.placements.q, sizes.q),
            k: rows(Part::K, case.placements.k, sizes.k),
            v: (case.value_source == ValueSource::Apart)
                .then(|| HostTensor::filled(POISON, case.v_lead(), sizes.v)),
            pe: [None, None],
            cu_seqlens_q: case.packing.as_ref().map(|p| p.padding.cu_seqlens(case.query_counts())),
            cu_seqlens_k,
            kv_lens: needs_lengths.then(|| lengths().map(|length| length as i32).collect()),
            page_table: page_table::of_cache(case, &problem, sizes.page_table),
            extras: Extras::default(),
            indices: case.lists.map(|_| vec![0; sizes.indices]),
            compressed_k: case.pool.map(|pool| rows(Part::K, pool.placement, sizes.compressed_k)),
            compressed_page_table: page_table::of_pool(case, sizes.compressed_page_table),
            compressed_indices: (case.pool.and_then(|pool| pool.lists))
                .map(|_| vec![0; sizes.compressed_indices]),
            scales: Default::default(),
            score_offsets: None,
            quantised: None,
            bias_16: bias_lead(BiasType::Output)
                .map(|at| HostTensor::filled(POISON, at, sizes.bias)),
            bias_32: bias_lead(BiasType::F32)
                .map(|lead| HostTensor::filled(POISON_F32, lead, sizes.bias)),
            mask: case.mask.map(|mask| HostTensor::filled(!0, mask.layout.lead(), sizes.mask)),
            scale: case.device_scale.then(|| vec![scale]),
            sinks: case.sinks.map(|_| Vec::new()),
            sinks_16: None,
            slopes: case.slopes.map(|_| Vec::new()),
            out_lead: Placement::lead(case.placements.out, ROW_ALIGNMENT),
            wants: case.wants,
            problem,
        })
    }

    /// Adds a value for each head to the sinks and the slopes, if they have this shape.
    fn push_head_values(&mut self, case: &Case, shape: HeadValues, rng: &mut Rng) {
        let sinks = case.sinks.filter(|sinks| sinks.shape() == shape);
        if let (Some(values), Some(sinks)) = (&mut self.sinks, sinks) {
            values.extend((0..case.heads()).map(|_| sinks.value(rng)));
        }
        if let (Some(values), true) = (&mut self.slopes, case.slopes == Some(shape)) {
            values.extend((0..case.heads()).map(|_| (-8.0 * rng.f32()).exp2()));
        }
    }

    fn write_queries(&mut self, case: &Case, sequence: usize, rng: &mut Rng) {
        for query in 0..case.queries(sequence) {
            for head in 0..case.heads() {
                let row = (0..case.head_dim).map(|column| case.scores.query(column, rng));
                self.write(case, Part::Q, [sequence, query, head], row);
            }
        }
    }

    fn write_cache(&mut self, case: &Case, sequence: usize, rng: &mut Rng) {
        for key in case.visible(sequence).keys() {
            for at in (0..case.kv_heads).map(|head| [sequence, key, head]) {
                self.write(case, Part::K, at, key_row(case, sequence, key, rng));
                let row = (0..case.value_dim).map(|_| case.value(sequence, key, rng));
                self.write(case, Part::V, at, row);
            }
        }
    }

    /// The largest magnitude in V, or in the pool, under the largest scale.
    pub fn largest_value(&self) -> f32 {
        let largest =
            |values: &mut dyn Iterator<Item = f32>| values.map(f32::abs).fold(0.0, f32::max);
        let tensors = [self.v.as_ref().unwrap_or(&self.k)].into_iter().chain(&self.compressed_k);
        let elements = tensors.flat_map(|tensor| tensor.elements()).filter(|&&bits| bits != POISON);
        let part = if self.problem.values_in_keys() { Part::K } else { Part::V };
        let scales = self.scales[part as usize].as_deref().unwrap_or(&[1.0]);
        largest(&mut elements.map(|&bits| widen(self.problem.cache_dtype(), bits)))
            * largest(&mut scales.iter().copied())
    }
}

/// A row of K or of the pool.
fn key_row(case: &Case, sequence: usize, key: usize, rng: &mut Rng) -> impl Iterator<Item = f32> {
    let value_columns = if case.value_source == ValueSource::Apart { 0 } else { case.value_dim };
    (0..case.head_dim).map(move |column| {
        if column < value_columns && case.scores.ignores(column) {
            case.value(sequence, key, rng)
        } else {
            case.scores.key(key, column, rng)
        }
    })
}
