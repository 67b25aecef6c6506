//! Attention in f64 on the host: the definition that the kernels are tested against.
//!
//! It takes the same [`Problem`] and the same memory as a plan, and shares no code with the
//! kernels. Like them, it clamps lengths, reads a page outside the pool as zeros, and is not
//! affected by slots or page ids that no query sees.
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

mod inputs;
mod precision;
mod rows;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

pub use inputs::Inputs;
pub(crate) use inputs::Source;
pub(crate) use precision::{Exact, Plain, widen};

#[cfg(test)]
pub(crate) use rows::is_visible;

use crate::error::try_filled;
use crate::problem::Checked;
use crate::{Problem, Result};
use inputs::Operands;
use precision::Precision;
use rows::RowBlock;

/// Below this many scores for each, a thread costs more to start than it saves.
const SCORES_PER_THREAD: usize = 1 << 16;

/// The result of [`attention`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The output, with no gaps, in the order of the problem's [`Layout`](crate::Layout) whatever
    /// its `out_strides`.
    pub out: Vec<f64>,
    /// The natural log-sum-exp of each row of `out`.
    pub lse: Vec<f64>,
    /// The largest size that a row's elements would have if their terms had random signs.
    pub(crate) uncancelled_size: f64,
}

/// Computes `problem` in f64, on every core if it is large.
pub fn attention(problem: &Problem, inputs: &Inputs<'_>) -> Result<Output> {
    evaluate::<Exact>(problem, inputs)
}

pub(crate) fn evaluate<P: Precision>(problem: &Problem, inputs: &Inputs<'_>) -> Result<Output> {
    let problem = &Checked::new(problem)?;
    let operands = Operands::new(problem, inputs)?;
    let rows = problem.sizes.lse;
    let output = Mutex::new(Output {
        out: try_filled(0.0, rows.saturating_mul(problem.value_dim))?,
        lse: try_filled(0.0, rows)?,
        uncancelled_size: 0.0,
    });

    let next_block = AtomicUsize::new(0);
    let work = || -> Result<()> {
        while let Some(block) = RowBlock::nth(problem, next_block.fetch_add(1, Ordering::Relaxed)) {
            let results = block.attend::<P>(problem, &operands)?;
            let mut output = output.lock().unwrap_or_else(PoisonError::into_inner);
            for row in results {
                output.out[row.index * problem.value_dim..][..problem.value_dim]
                    .copy_from_slice(&row.out);
                output.lse[row.index] = row.lse;
                output.uncancelled_size = output.uncancelled_size.max(row.uncancelled_size);
            }
        }
        Ok(())
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(rows.saturating_mul(problem.max_len) / SCORES_PER_THREAD);
    thread::scope(|scope| {
        // A thread that cannot start leaves its share to the others.
        let others: Vec<_> =
            (1..threads).flat_map(|_| thread::Builder::new().spawn_scoped(scope, work)).collect();
        work()?;
        others.into_iter().try_for_each(|other| {
            other.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })?;
    Ok(output.into_inner().unwrap_or_else(PoisonError::into_inner))
}
