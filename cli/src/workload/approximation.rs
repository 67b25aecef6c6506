//! The ways in which a generated step trades accuracy for speed.

use anyhow::{Result, ensure};
use fmha::{Problem, Scale};
use fmha_conformance::SetIfSome;

use super::Shape;
use crate::options::{DType, Options};

/// Keys are faint in runs of this many: whole tiles of the kernels for dim 128 with plain scores.
const FAINT_RUN: usize = 128;
/// How far the score of a faint key lies below the others. Leaving it out changes no result.
const FAINT_SCORE: f64 = -24.0;
/// The first element of every query, where keys may be faint.
pub const FAINT_GAIN: f64 = 8.0;

impl Shape {
    pub fn kv_dtype(&self) -> fmha::DType {
        self.cache_dtype.unwrap_or(self.dtype).into()
    }

    /// The same step on the same kind of data, with no FP8, Sage or Skip-Softmax.
    pub fn exact(self) -> Self {
        let dtype = if self.dtype == DType::E4m3 { DType::Bf16 } else { self.dtype };
        let options = Options { sage: false, skip_softmax: None, ..self.options };
        Self { dtype, cache_dtype: None, options, ..self }
    }

    /// Adds a scale for each e4m3 tensor. Each is 1, and is there so that reading it is timed.
    pub(super) fn approximate(&self, problem: Problem) -> Result<Problem> {
        if let Some(share) = self.faint {
            ensure!((0.0..1.0).contains(&share), "faint is {share}, but must be from 0 to below 1");
            ensure!(
                !self.options.sage,
                "faint cannot be used with sage, whose scales it would spoil"
            );
        }
        let is_fp8_cache = self.kv_dtype() == fmha::DType::E4m3;
        let [q_scale, k_scale, v_scale] =
            [self.dtype == DType::E4m3, is_fp8_cache, is_fp8_cache && !self.values_in_keys]
                .map(|has| has.then_some(Scale::PerTensor));
        Ok(problem
            .set(q_scale, Problem::with_q_scale)
            .set(k_scale, Problem::with_k_scale)
            .set(v_scale, Problem::with_v_scale))
    }

    /// The first element of a key, if keys may be faint. Faint runs are spread evenly, and the
    /// first run is never one.
    pub(super) fn first_of_key(&self, key: usize) -> Option<f64> {
        let (share, run) = (self.faint?, key / FAINT_RUN);
        let faint_before = |run: usize| (run as f64 * share) as usize;
        let is_faint = faint_before(run + 1) > faint_before(run);
        Some(if is_faint { FAINT_SCORE * (self.dim as f64).sqrt() / FAINT_GAIN } else { 0.0 })
    }
}
