//! Attention in f64 on the host: the definition that the kernels are tested against.
//!
//! It takes the same [`Problem`] and the same memory as a plan, and shares no code with the
//! kernels. Like them, it gives NaN for input that cannot be honoured, such as a length past the cache
//! or a page outside the pool, and is not affected by slots, entries or page ids that no query sees.
//!
//! 8-bit elements are multiplied by their scales exactly, except where a format says that the product is rounded.
//! Sage on 16-bit input and Skip-Softmax change nothing here: the result is the exact attention that they
//! approximate.
//!
//! ```
//! use fmha::reference::{self, Inputs};
//! use fmha::{Cache, DType, Problem, f16};
//!
//! // A query of zeros weighs its keys equally, and this window keeps the last four of eight.
//! let problem = Problem::new(DType::F16, 1, 8, Cache::dense(8)).with_window(Some(3), None);
//! let (q, k) = ([f16::ZERO; 8], [f16::ONE; 64]);
//! let v: Vec<f16> = (0..64u8).map(|element| f16::from(element / 8)).collect();
//!
//! let output = reference::attention(&problem, &Inputs::new(&q, &k, &v))?;
//! assert_eq!(output.out, [5.5; 8]);
//! # Ok::<(), fmha::Error>(())
//! ```

mod elements;
mod formats;
mod inputs;
mod keys;
mod merge;
mod owners;
mod precision;
mod reader;
mod rows;
mod scales;
mod sequence;
mod softmax;
mod validity;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

pub(crate) use elements::Elements;
pub use inputs::Inputs;
pub(crate) use keys::{is_visible, listed, lists_of, reach};
pub use merge::{Merged, merge};
pub use owners::Row;

use crate::fallible::try_filled;
use crate::problem::Checked;
use crate::{Problem, Result};
use precision::{Exact, Precision, Unfused};
use reader::Reader;
use rows::{RowBlock, RowOutput};

/// Below this many scores for each, a thread costs more to start than it saves.
const SCORES_PER_THREAD: usize = 1 << 16;

/// The result of [`attention`].
///
/// A packed row that belongs to no sequence reads as one that sees no key.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The output, with no gaps, in the order of the problem's [`Layout`](crate::Layout) whatever
    /// its `out_strides`.
    pub out: Vec<f64>,
    /// The natural log-sum-exp of each row, laid out as a run's.
    pub lse: Vec<f64>,
    /// Each row's largest visible score, or its sink if that is larger.
    pub row_max: Vec<f64>,
    /// Each row's sum of `exp(score - row_max)`, the sink included.
    pub row_sum: Vec<f64>,
    /// The largest size that a row's elements would have if their terms had random signs. Rounding
    /// errors follow it, also where the terms cancel.
    pub uncancelled_size: f64,
    /// The rows that belong to a sequence: all of them, unless queries are packed.
    pub rows: Vec<Row>,
}

impl Output {
    /// Rows that have seen no key.
    fn empty(rows: usize, value_dim: usize, owned: Vec<Row>) -> Result<Self> {
        Ok(Self {
            out: try_filled(0.0, rows.saturating_mul(value_dim))?,
            lse: try_filled(f64::NEG_INFINITY, rows)?,
            row_max: try_filled(f64::NEG_INFINITY, rows)?,
            row_sum: try_filled(0.0, rows)?,
            uncancelled_size: 0.0,
            rows: owned,
        })
    }

    fn store(&mut self, problem: &Checked, row: &RowOutput) {
        let index = problem.strides.lse.offset(row.sequence, row.token, row.head);
        let out_row = problem.strides.rows.offset(row.sequence, row.token, row.head);
        self.out[out_row * problem.shape.value_dim..][..problem.shape.value_dim]
            .copy_from_slice(&row.out);
        self.lse[index] = row.softmax.lse();
        self.row_max[index] = row.softmax.max;
        self.row_sum[index] = row.softmax.sum;
        self.uncancelled_size = self.uncancelled_size.max(row.uncancelled_size);
    }

    /// Makes the rows whose input cannot be honoured NaN.
    fn refuse_bad_rows(&mut self, problem: &Checked) {
        for row in self.rows.iter().filter(|row| row.is_refused) {
            let index = problem.strides.lse.offset(row.sequence, row.token, row.head);
            let out_row = problem.strides.rows.offset(row.sequence, row.token, row.head);
            self.out[out_row * problem.shape.value_dim..][..problem.shape.value_dim].fill(f64::NAN);
            [self.lse[index], self.row_max[index], self.row_sum[index]] = [f64::NAN; 3];
        }
    }
}

/// Computes `problem` in f64, on every core if it is large.
pub fn attention(problem: &Problem, inputs: &Inputs<'_>) -> Result<Output> {
    evaluate::<Exact>(problem, inputs)
}

/// Computes `problem` as a framework does without a fused kernel: with f32 sums, and with scores, weights
/// and output rounded to Q's type, or for 8-bit queries to the precision of e4m3. Its error is the
/// yardstick for a kernel's.
pub fn unfused_attention(problem: &Problem, inputs: &Inputs<'_>) -> Result<Output> {
    evaluate::<Unfused>(problem, inputs)
}

fn evaluate<P: Precision>(problem: &Problem, inputs: &Inputs<'_>) -> Result<Output> {
    let problem = &Checked::new(problem)?;
    let mut reader = Reader::new(problem, inputs)?;
    let (rows, owners) = (problem.sizes.lse, owners::claim(problem, &mut reader)?);
    let (reader, output) =
        (&reader, Mutex::new(Output::empty(rows, problem.shape.value_dim, owners)?));

    let next_block = AtomicUsize::new(0);
    let take_block = || RowBlock::nth(problem, reader, next_block.fetch_add(1, Ordering::Relaxed));
    let work = || -> Result<()> {
        while let Some(block) = take_block() {
            let results = block.attend::<P>(problem, reader)?;
            let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
            results.iter().for_each(|row| output.store(problem, row));
        }
        Ok(())
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(rows.saturating_mul(keys::most(problem)) / SCORES_PER_THREAD);
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let others: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        work()?;
        others.into_iter().try_for_each(|other| {
            other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    let mut output = output.into_inner().unwrap_or_else(PoisonError::into_inner);
    output.refuse_bad_rows(problem);
    Ok(output)
}
