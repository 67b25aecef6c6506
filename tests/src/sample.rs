//! The tensors of a case, on the host. Whatever a kernel must ignore is filled with poison.

use std::collections::HashMap;

use anyhow::Result;
use fastrand::Rng;
use fmha::reference::Inputs;
use fmha::{Cache, DType, HeadValues, Problem, bf16, f16};

use crate::case::{Case, Placement, ROW_ALIGNMENT, Storage};

/// A NaN in both 16-bit types, and not one that arithmetic produces.
pub const POISON: u16 = 0xffa5;

/// The bits of a 16-bit tensor, which starts `lead` elements into its buffer.
#[derive(Clone)]
pub struct HostTensor {
    pub buffer: Vec<u16>,
    pub lead: usize,
}

/// A problem with all its inputs.
#[derive(Clone)]
pub struct Sample {
    pub problem: Problem,
    pub q: HostTensor,
    pub k: HostTensor,
    /// `None` when V is the first columns of K.
    pub v: Option<HostTensor>,
    /// `None` for a dense cache that every sequence fills.
    pub kv_lens: Option<Vec<i32>>,
    pub page_table: Option<Vec<i32>>,
    pub sinks: Option<Vec<f32>>,
    pub slopes: Option<Vec<f32>>,
    pub out_lead: usize,
    pub wants_lse: bool,
}

impl HostTensor {
    /// It ends at its last element, so that the emulator catches a read past that.
    fn poisoned(lead: usize, len: usize) -> Self {
        Self { buffer: vec![POISON; lead + len], lead }
    }

    pub fn elements(&self) -> &[u16] {
        &self.buffer[self.lead..]
    }

    fn write_row(&mut self, start: usize, step: usize, row: impl Iterator<Item = u16>) {
        for (column, bits) in row.enumerate() {
            self.buffer[self.lead + start + column * step] = bits;
        }
    }
}

impl Sample {
    /// A sequence's data follows from the seed and its length, and not from its place in the batch
    /// or the cache. So the same sequence can be run in different company.
    pub fn new(case: &Case) -> Result<Self> {
        let problem = case.problem();
        let sizes = problem.sizes()?;
        let lead = |placement| Placement::lead(placement, ROW_ALIGNMENT);
        let page_table = page_table(case, &problem, sizes.page_table);
        let needs_lengths = page_table.is_some()
            || case.lengths.iter().any(|&length| length != problem.cache().max_len());
        let mut sample = Self {
            q: HostTensor::poisoned(lead(case.placements.q), sizes.q),
            k: HostTensor::poisoned(lead(case.placements.k), sizes.k),
            v: (!case.values_in_keys).then(|| HostTensor::poisoned(case.v_lead(), sizes.v)),
            kv_lens: needs_lengths.then(|| case.lengths.iter().map(|&len| len as i32).collect()),
            page_table,
            sinks: case.sinks.map(|_| Vec::new()),
            slopes: case.slopes.map(|_| Vec::new()),
            out_lead: lead(case.placements.out),
            wants_lse: case.wants_lse,
            problem,
        };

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
        }
        Ok(sample)
    }

    /// The tensors as the reference takes them.
    pub fn inputs(&self) -> Inputs<'_> {
        let v = self.v.as_ref().unwrap_or(&self.k);
        let mut inputs = Inputs::new(self.q.elements(), self.k.elements(), v.elements());
        inputs = self.kv_lens.as_ref().map_or(inputs, |values| inputs.kv_lens(values));
        inputs = self.page_table.as_ref().map_or(inputs, |values| inputs.page_table(values));
        inputs = self.sinks.as_ref().map_or(inputs, |values| inputs.sinks(values));
        self.slopes.as_ref().map_or(inputs, |values| inputs.alibi_slopes(values))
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
        let strides = self.problem.q_strides();
        for token in 0..case.q_len {
            for head in 0..case.heads() {
                let row = (0..case.head_dim).map(|column| case.scores.query(column, rng));
                self.q.write_row(strides.offset(sequence, token, head), 1, narrow(case.dtype, row));
            }
        }
    }

    fn write_cache(&mut self, case: &Case, sequence: usize, rng: &mut Rng) {
        let length = case.lengths[sequence];
        let k_strides = self.problem.k_strides();
        let (v_rows, v_columns) = (self.problem.v_strides(), self.problem.v_transposed_strides());
        for key in (0..length).filter(|&key| case.is_seen(key, length)) {
            let (outer, token) = self.slot(sequence, key);
            for head in 0..case.kv_heads {
                let row = (0..case.head_dim).map(|column| case.scores.key(key, column, rng));
                self.k.write_row(k_strides.offset(outer, token, head), 1, narrow(case.dtype, row));

                let Some(v) = &mut self.v else { continue };
                let row = (0..case.value_dim).map(|_| case.values.value(key, length, rng));
                let row = narrow(case.dtype, row);
                if let Some(strides) = v_rows {
                    v.write_row(strides.offset(outer, token, head), 1, row);
                } else if let Some(strides) = v_columns {
                    v.write_row(
                        outer * strides.batch + head * strides.head + key,
                        strides.dim,
                        row,
                    );
                }
            }
        }
    }

    /// The sequence or page that holds a key, and its place there.
    fn slot(&self, sequence: usize, key: usize) -> (usize, usize) {
        match (self.problem.cache(), &self.page_table, self.problem.page_table_stride()) {
            (Cache::Paged { page_size, .. }, Some(table), Some(stride)) => {
                (table[sequence * stride + key / page_size] as usize, key % page_size)
            }
            _ => (sequence, key),
        }
    }
}

/// Shuffled page ids where a query sees the page, and garbage everywhere else.
fn page_table(case: &Case, problem: &Problem, len: usize) -> Option<Vec<i32>> {
    let (Storage::Paged(paging), Cache::Paged { pages, table_width, .. }) =
        (case.storage, problem.cache())
    else {
        return None;
    };
    let stride = problem.page_table_stride()?;
    let mut rng = Rng::with_seed(case.seed);
    let mut ids: Vec<_> = (0..pages as i32).collect();
    rng.shuffle(&mut ids);

    let garbage = [-1, i32::MIN, i32::MAX, pages as i32, 0, pages as i32 - 1];
    let mut table: Vec<_> = (0..len).map(|_| garbage[rng.usize(..garbage.len())]).collect();
    for (sequence, &length) in case.lengths.iter().enumerate() {
        for entry in 0..length.div_ceil(paging.size) {
            let mut keys = entry * paging.size..(entry + 1) * paging.size;
            if keys.any(|key| case.is_seen(key, length)) {
                let owner = if entry < paging.shared { 0 } else { sequence };
                table[sequence * stride + entry] = ids[owner * table_width + entry];
            }
        }
    }
    Some(table)
}

fn narrow(dtype: DType, values: impl Iterator<Item = f32>) -> impl Iterator<Item = u16> {
    values.map(move |value| match dtype {
        DType::F16 => f16::from_f32(value).to_bits(),
        _ => bf16::from_f32(value).to_bits(),
    })
}

/// The value of an element's bits.
pub fn widen(dtype: DType, bits: u16) -> f32 {
    match dtype {
        DType::F16 => f16::from_bits(bits).to_f32(),
        _ => bf16::from_bits(bits).to_f32(),
    }
}
