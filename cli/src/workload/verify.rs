//! Checks a workload's result against the f64 reference, one KV head of one sequence at a time.

use std::collections::BTreeSet;

use anyhow::{Result, bail};
use fmha::Cache;
use fmha::internal::{Expected, Report};
use fmha::reference::Inputs;

use super::{Q_START, Workload};
use crate::exit::WrongResult;
use crate::{half_float, limits};

/// How much of the output is compared with the reference. All of it must be finite either way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Coverage {
    Everything,
    /// Two heads each of the longest, the shortest and the last sequence.
    Sample,
}

/// The largest errors among the rows that were compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    /// As a share of the largest output of the same sequence and KV head.
    pub relative_error: f64,
    pub lse_error: f64,
    pub rows: usize,
}

/// Query heads of one sequence that share a KV head.
struct Part {
    sequence: usize,
    kv_head: usize,
    heads: Vec<usize>,
}

impl Workload {
    /// Runs the step on the last copy of the cache, and holds it to the accuracy rule.
    pub fn verify(&mut self, coverage: Coverage) -> Result<Accuracy> {
        let starts = self.cache_starts(self.copies - 1);
        self.buffers.launch(&self.plan, &self.stream, starts)?;
        self.stream.synchronize()?;
        self.judge_result(coverage, starts)
    }

    fn judge_result(&self, coverage: Coverage, starts: [usize; 2]) -> Result<Accuracy> {
        let (out, lse) = (self.buffers.out.to_vec()?, self.buffers.lse.to_vec()?);
        let dtype = self.plan.problem().dtype();
        if let Some(index) = out.iter().position(|&bits| !half_float::is_finite(dtype, bits)) {
            bail!(WrongResult(format!("wrong result: output {index} is unwritten or not finite")));
        }

        let mut accuracy = Accuracy::default();
        for part in self.parts(coverage) {
            let report = self.judge_part(&part, starts, &out, &lse)?;
            if !report.passed() {
                let Part { sequence, heads, .. } = part;
                let place = format!("sequence {sequence}, heads {heads:?}");
                bail!(WrongResult(format!("wrong result in {place}: {report}")));
            }
            // `max` drops the NaN that an all-zero output gives.
            accuracy.relative_error =
                accuracy.relative_error.max(report.error / report.largest_output);
            accuracy.lse_error = accuracy.lse_error.max(report.lse_error);
            accuracy.rows += part.heads.len() * self.shape.q_len;
        }
        Ok(accuracy)
    }

    fn parts(&self, coverage: Coverage) -> Vec<Part> {
        let (batch, kv_heads) = (self.shape.batch, self.shape.kv_heads);
        let group = self.shape.heads / kv_heads;
        let part = |sequence, kv_head, in_group: &BTreeSet<usize>| Part {
            sequence,
            kv_head,
            heads: in_group.iter().map(|member| kv_head * group + member).collect(),
        };
        match coverage {
            Coverage::Everything => {
                let whole_group = (0..group).collect();
                let pairs = 0..batch * kv_heads;
                pairs.map(|pair| part(pair / kv_heads, pair % kv_heads, &whole_group)).collect()
            }
            Coverage::Sample => {
                let length = |sequence: &usize| self.lengths[*sequence];
                let extremes = [(0..batch).max_by_key(length), (0..batch).min_by_key(length)];
                let sequences: BTreeSet<_> =
                    extremes.into_iter().flatten().chain([batch - 1]).collect();
                let ends_of_group = BTreeSet::from([0, group - 1]);
                let kv_heads = (0..kv_heads).rev().cycle();
                let pairs = sequences.into_iter().zip(kv_heads);
                pairs.map(|(sequence, kv_head)| part(sequence, kv_head, &ends_of_group)).collect()
            }
        }
    }

    /// Gathers a part into a dense problem of its own, and compares the two results.
    fn judge_part(
        &self,
        part: &Part,
        cache_starts: [usize; 2],
        out: &[u16],
        lse: &[f32],
    ) -> Result<Report> {
        let (problem, dim) = (self.plan.problem(), self.shape.dim);
        let rows: Vec<(usize, usize)> = (0..self.shape.q_len)
            .flat_map(|query| part.heads.iter().map(move |&head| (query, head)))
            .collect();
        let row_starts = |strides: fmha::Strides| {
            rows.iter().map(move |&(query, head)| strides.offset(part.sequence, query, head))
        };
        let q = self.noise_rows(row_starts(problem.q_strides()).map(|row| Q_START + row))?;
        let part_out: Vec<u16> =
            row_starts(problem.out_strides()).flat_map(|row| &out[row..][..dim]).copied().collect();
        let part_lse: Vec<f32> = row_starts(problem.lse_strides()).map(|row| lse[row]).collect();

        let length = self.lengths[part.sequence] as usize;
        let [k, v] = cache_starts
            .map(|start| self.noise_rows((0..length).map(|key| start + self.key_start(part, key))));
        let dense = self.shape.problem_over(part.heads.len(), Cache::dense(length));
        let expected = Expected::new(&dense, &Inputs::new(&q, &k?, &v?))?;
        Ok(expected.judge(&part_out, Some(&part_lse))?)
    }

    /// Where a key's row starts in K, and likewise in V.
    fn key_start(&self, part: &Part, key: usize) -> usize {
        let problem = self.plan.problem();
        let (outer, token) = match problem.cache() {
            Cache::Paged { page_size, table_width, .. } => {
                let page = self.page_table[part.sequence * table_width + key / page_size];
                (page as usize, key % page_size)
            }
            _ => (part.sequence, key),
        };
        problem.k_strides().offset(outer, token, part.kv_head)
    }

    fn noise_rows(&self, starts: impl ExactSizeIterator<Item = usize>) -> Result<Vec<u16>> {
        let mut rows = limits::zeroed(starts.len() * self.shape.dim)?;
        for (row, start) in rows.chunks_mut(self.shape.dim).zip(starts) {
            self.noise.read(start, row);
        }
        Ok(rows)
    }
}
