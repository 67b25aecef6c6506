//! The arguments of an attention call that are not tensors.

use fmha::{Align, Device, Problem, Sage, Splits};
use pyo3::prelude::*;

use crate::error::{Error, Result};

/// Read from the fields of `fmha._launch.Call`, which says what each means.
#[derive(FromPyObject)]
pub(crate) struct Options {
    max_q_len: Option<i64>,
    max_kv_len: Option<i64>,
    scale: Option<f32>,
    causal: bool,
    top_left: bool,
    window_left: i64,
    window_right: i64,
    chunk: i64,
    prefix: i64,
    softcap: f32,
    splits: i64,
    batch_invariant: bool,
    appended_keys: usize,
    sm_margin: i64,
    sage: bool,
    sage_blocks: Option<[i64; 3]>,
    skip_softmax: f32,
    with_skip_counts: bool,
}

impl Options {
    pub(crate) fn bounds_queries(&self) -> bool {
        self.max_q_len.is_some()
    }

    /// The `device` with the multiprocessors that the call may count on, if that is not all.
    pub(crate) fn budgeted(&self, device: &Device) -> Result<Option<Device>> {
        match (self.sm_margin, i64::from(device.info().sm_count)) {
            (0, _) => Ok(None),
            (margin, sms) if (1..sms).contains(&margin) => {
                Ok(Some(device.with_sm_budget((sms - margin) as u32)?))
            }
            (margin, sms) => Err(Error::wrong_value(format_args!(
                "sm_margin is {margin}, but must be from 0 to {}",
                sms - 1
            ))),
        }
    }

    pub(crate) fn apply(&self, mut problem: Problem) -> Result<Problem> {
        if let Some(bound) = self.max_q_len {
            problem = problem.with_q_len(count("max_q_len", bound)?);
        }
        if let Some(bound) = self.max_kv_len {
            let bound = count("max_kv_len", bound)?.min(problem.max_kv_len());
            problem = problem.with_max_kv_len(bound);
        }
        if let Some(scale) = self.scale {
            problem = problem.with_scale(scale);
        }
        if self.chunk != 0 {
            problem = problem.with_chunk(count("chunk", self.chunk)?);
        }
        if self.softcap != 0.0 {
            problem = problem.with_softcap(self.softcap);
        }
        if self.splits != 0 {
            problem = problem.with_splits(Splits::Fixed(count("splits", self.splits)?));
        }
        if self.batch_invariant {
            problem = problem.with_splits(Splits::BatchInvariant);
        }
        if let Some(blocks) = self.sage_blocks {
            let [q, k, v] = blocks.map(|tokens| count("sage_blocks", tokens));
            problem = problem.with_sage(Sage::new().with_blocks(q?, k?, v?));
        } else if self.sage {
            problem = problem.with_sage(Sage::new());
        }
        if self.skip_softmax != 0.0 || self.with_skip_counts {
            problem = problem.with_skip_softmax(self.skip_softmax);
        }
        Ok(problem
            .with_appended_keys(self.appended_keys)
            .with_causal(self.causal)
            .with_align(if self.top_left { Align::TopLeft } else { Align::BottomRight })
            .with_window(self.window_left.try_into().ok(), self.window_right.try_into().ok())
            .with_prefix(count("prefix", self.prefix)?))
    }
}

pub(crate) fn count(name: &str, value: i64) -> Result<usize> {
    usize::try_from(value)
        .map_err(|_| Error::wrong_value(format_args!("{name} is {value}, but must be at least 0")))
}
