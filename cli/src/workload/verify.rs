//! Checks a workload's result against the f64 reference, a few rows at a time.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Result, bail};
use fmha::{BiasType, Cache, ScoreStrides, Strides};
use fmha_conformance::{Expected, Report, widen};

use super::lists::Lists;
use super::random::{self, Generator};
use super::values::Row;
use super::{Workload, data};
use crate::exit::WrongResult;
use crate::skipped::Skipped;
use crate::tensors::{Elements, Named};

/// How many queries of a sequence are sampled besides its first and its last.
const RANDOM_QUERIES: usize = 3;
/// How many queries are judged together under a window. Each gets a score for all the others' keys.
const WINDOWED_QUERIES: usize = 128;
/// Sage's error on normal values, as a share of the largest output: it rounds both V and the
/// weights to e4m3, and each may move by a sixteenth.
const SAGE_ERROR: f64 = 0.125;
/// Rounding normal Q and K to int8 moves a score by about 0.01, and a row may see only one key.
const SAGE_LSE_ERROR: f64 = 0.08;

/// How much of the output is compared with the reference. All of it must be finite either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Everything,
    /// Two heads each of a few queries in the largest, the smallest and the last sequence.
    Sample,
}

/// The largest errors among the rows that were compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// As a share of the largest output among the rows that were judged together.
    pub relative_error: f64,
    pub lse_error: f64,
    pub rows: usize,
    /// Of the whole step, if it has Skip-Softmax.
    pub skipped: Option<Skipped>,
}

/// Rows of one sequence that share a KV head, and are judged together. With lists or a pool,
/// they are rows of one query.
struct Part {
    sequence: usize,
    queries: Range<usize>,
    kv_head: usize,
    heads: Vec<usize>,
}

impl Part {
    /// The sequence, query and head of each row.
    fn rows(&self) -> impl Iterator<Item = [usize; 3]> {
        let in_heads =
            move |query| self.heads.iter().map(move |&head| [self.sequence, query, head]);
        self.queries.clone().flat_map(in_heads)
    }
}

impl Workload {
    /// Runs the step on the last copy of the cache, and holds it to the accuracy rule.
    pub fn verify(&mut self, coverage: Coverage) -> Result<Accuracy> {
        let starts = self.cache_starts(self.copies - 1);
        let skipped = self.run_and_count(starts)?;
        let (out, lse) = (self.buffers.out.to_vec()?, self.buffers.lse.to_vec()?);
        let dtype = self.plan.problem().out_dtype();
        if let Some(index) = out.iter().position(|&bits| !widen(dtype, bits).is_finite()) {
            bail!(WrongResult(format!("wrong result: output {index} is unwritten or not finite")));
        }

        let mut accuracy = Accuracy { skipped, ..Accuracy::default() };
        for part in self.parts(coverage) {
            let mut report = self.judge(&part, &self.expected(&part, starts)?, &out, &lse);
            self.allow_approximation(&mut report, skipped);
            if !report.passed() {
                let Part { sequence, queries, heads, .. } = part;
                let place = format!("sequence {sequence}, queries {queries:?}, heads {heads:?}");
                bail!(WrongResult(format!("wrong result in {place}: {report}")));
            }
            // `max` drops the NaN that an all-zero output gives.
            accuracy.relative_error =
                accuracy.relative_error.max(report.error / report.largest_output);
            accuracy.lse_error = accuracy.lse_error.max(report.lse_error);
            accuracy.rows += part.rows().count();
        }
        self.verified = out;
        Ok(accuracy)
    }

    fn run_and_count(&mut self, starts: [usize; 2]) -> Result<Option<Skipped>> {
        let counts = self.shape.options.skip_softmax.map(|_| self.buffers.out.device().zeros(2));
        self.buffers.skip_counts = counts.transpose()?;
        self.buffers.launch(&self.plan, &self.stream, starts)?;
        self.stream.synchronize()?;
        Ok(self.buffers.skip_counts.take().as_ref().map(Skipped::read).transpose()?)
    }

    fn parts(&self, coverage: Coverage) -> Vec<Part> {
        let (shape, kv_heads) = (&self.shape, self.shape.kv_heads);
        let group = shape.heads / kv_heads;
        let part = |sequence, queries, kv_head, in_group: &BTreeSet<usize>| Part {
            sequence,
            queries,
            kv_head,
            heads: in_group.iter().map(|member| kv_head * group + member).collect(),
        };
        match coverage {
            Coverage::Everything => {
                let whole_group = (0..group).collect();
                let run = match (shape.indices, shape.compressed, shape.options.window.left) {
                    (None, None, None) => shape.max_q_len(),
                    (None, None, Some(_)) => WINDOWED_QUERIES,
                    _ => 1,
                };
                let runs: Vec<_> = (shape.all_queries().filter(|(_, query)| query % run == 0))
                    .map(|(at, query)| (at, query..shape.q_len(at).min(query + run)))
                    .collect();
                (runs.iter().flat_map(|run| (0..kv_heads).map(move |kv_head| (run, kv_head))))
                    .map(|((at, queries), kv_head)| {
                        part(*at, queries.clone(), kv_head, &whole_group)
                    })
                    .collect()
            }
            // Each query is judged alone: beside the large outputs of one that sees few keys, an
            // error in one that sees many would pass.
            Coverage::Sample => {
                let ends_of_group = BTreeSet::from([0, group - 1]);
                (self.sampled_queries().into_iter().zip((0..kv_heads).rev().cycle()))
                    .map(|((at, query), kv_head)| {
                        part(at, query..query + 1, kv_head, &ends_of_group)
                    })
                    .collect()
            }
        }
    }

    /// Pairs of a sequence and one of its queries.
    fn sampled_queries(&self) -> BTreeSet<(usize, usize)> {
        let (shape, batch) = (&self.shape, self.shape.batch());
        let size = |&sequence: &usize| (shape.q_len(sequence), shape.kv_len(sequence));
        let extremes = [(0..batch).max_by_key(size), (0..batch).min_by_key(size)];
        let sequences: BTreeSet<_> = extremes.into_iter().flatten().chain([batch - 1]).collect();
        let mut generator = Generator::new();
        let mut sample = BTreeSet::new();
        for sequence in sequences {
            let q_len = shape.q_len(sequence);
            let random = (0..RANDOM_QUERIES).map(|_| generator.draw() % q_len);
            sample.extend(random.chain([0, q_len - 1]).map(|query| (sequence, query)));
        }
        sample
    }

    /// Gathers a part into a dense problem of its own. Its queries have lost their positions
    /// there, so all that depends on those goes into a bias.
    fn expected(&self, part: &Part, starts: [usize; 2]) -> Result<Expected> {
        let (shape, problem) = (&self.shape, self.plan.problem());
        let (keys, entries) = self.keys_and_entries(part);
        let [k_rows, v_rows] = self.cache_rows(part, &keys, &entries, starts);
        let k = self.data.caches.gather(&k_rows, shape.dim)?;
        let v = self.data.caches.gather(&v_rows, shape.value_dim())?;
        let q_rows: Vec<_> = part.rows().map(|row| self.data.q_row(shape, problem, row)).collect();
        let q = self.data.q.gather(&q_rows, shape.dim)?;
        let offsets = |row| {
            let of_keys = keys.iter().copied().map(self.data.score_offsets(shape, row));
            of_keys.chain(entries.iter().map(|_| 0.0))
        };
        let bias: Vec<f32> = part.rows().flat_map(offsets).collect();
        let sinks: Option<Vec<f32>> =
            part.heads.iter().map(|&head| self.data.sinks.get(head).copied()).collect();

        let (heads, len) = (part.heads.len(), k_rows.len());
        let dense = (shape.bare_problem(heads, Cache::dense(len)))
            .with_kv_heads(1)
            .with_q_len(part.queries.len())
            .with_bias(BiasType::F32, ScoreStrides::new(0, len, heads * len));
        let (bias, sinks) = (Some(Elements::Floats(bias)), sinks.map(Elements::Floats));
        let inputs = Named { v: Some(v), bias, sinks, ..Named::new(q, k, |_| None) };
        Ok(Expected::new(&dense, &inputs.for_reference())?)
    }

    /// The keys and the compressed entries that some query of a part reads.
    fn keys_and_entries(&self, part: &Part) -> (Vec<usize>, Vec<usize>) {
        let (shape, data, at) = (&self.shape, &self.data, part.sequence);
        let (first, last) = (part.queries.start, part.queries.end - 1);
        let listed_or = |lists: &Option<Lists>, all: Range<usize>| match lists {
            Some(lists) => lists.named(data.token(shape, at, first)),
            None => all.collect(),
        };
        (
            listed_or(&data.indices, shape.reach(at, first).start..shape.reach(at, last).end),
            listed_or(&data.compressed_indices, shape.complete_entries(at, first)),
        )
    }

    /// The rows of K and those of V, for `keys` and then `entries`.
    fn cache_rows(
        &self,
        part: &Part,
        keys: &[usize],
        entries: &[usize],
        [k_start, second_start]: [usize; 2],
    ) -> [Vec<Row>; 2] {
        let (problem, data) = (self.plan.problem(), &self.data);
        let second_part = |cache, table, strides: Strides, positions: &[usize]| -> Vec<Row> {
            let slots = positions.iter().map(|&key| data::slot(cache, table, part.sequence, key));
            let starts = slots.map(|(outer, slot)| strides.offset(outer, slot, part.kv_head));
            starts.map(|start| Row { start: second_start + start, first: None }).collect()
        };
        let k_row =
            |&key| data.k_row(&self.shape, problem, k_start, [part.sequence, key, part.kv_head]);
        let mut k: Vec<_> = keys.iter().map(k_row).collect();
        if let Some((pool, strides)) = problem.compressed().zip(problem.compressed_strides()) {
            k.extend(second_part(pool.cache(), &data.compressed_page_table, strides, entries));
        }
        if problem.values_in_keys() {
            return [k.clone(), k];
        }
        let v_strides = problem.v_strides().expect("no workload has a transposed V");
        [k, second_part(self.shape.padded_cache(), &data.page_table, v_strides, keys)]
    }

    /// Extends the exact rule by what Sage's rounding or the skipped tiles account for.
    fn allow_approximation(&self, report: &mut Report, skipped: Option<Skipped>) {
        if self.shape.options.sage {
            report.allowed_error = SAGE_ERROR * report.largest_output;
            report.allowed_lse_error = SAGE_LSE_ERROR;
        }
        if let Some(factor) = self.shape.options.skip_softmax
            && skipped.is_some_and(|skipped| skipped.tiles > 0)
        {
            // The LSE shows how much weight was really left out, which is far below its bound.
            let left_out = -(-report.lse_error).exp_m1();
            report.allowed_error += 2.0 * left_out * random::LARGEST;
            report.allowed_lse_error += f64::from(factor).ln_1p();
        }
    }

    fn judge(&self, part: &Part, expected: &Expected, out: &[u16], lse: &[f32]) -> Report {
        let (problem, value_dim) = (self.plan.problem(), self.shape.value_dim());
        let out_rows = self.row_starts(part, problem.out_strides());
        let out: Vec<u16> = out_rows.flat_map(|row| &out[row..][..value_dim]).copied().collect();
        let lse: Vec<f32> =
            self.row_starts(part, problem.lse_strides()).map(|at| lse[at]).collect();
        expected.judge(&out, Some(&lse))
    }

    fn row_starts(&self, part: &Part, strides: Strides) -> impl Iterator<Item = usize> {
        part.rows().map(move |[at, query, head]| self.data.query_row(strides, at, query, head))
    }
}
