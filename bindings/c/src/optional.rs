//! Fields for which zero is a real value, so that a flag must say whether they are given.
//!
//! The flag comes last. An initialiser that forgets `FMHA_GIVEN` then sets a value and no flag,
//! which is refused, and not a flag and a value of zero.

use fmha::{ScoreStrides, Strides, TransposedStrides};

use crate::status::{Failure, Result};

/// A count that may be absent. Initialise it with `FMHA_GIVEN(value)`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_optional_size {
    /// The count.
    pub value: usize,
    /// 1 if it is given.
    pub given: u64,
}

/// A number that may be absent. Initialise it with `FMHA_GIVEN(value)`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_optional_float {
    /// The number.
    pub value: f32,
    /// 1 if it is given.
    pub given: u32,
}

/// The strides of Q, K, V or the output, in elements: `FMHA_GIVEN(outer, token, head)`. Each is a
/// multiple of 16 bytes, and the last axis is contiguous.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_strides {
    /// From one sequence or page to the next. A packed tensor has no such axis.
    pub outer: usize,
    /// From one token to the next.
    pub token: usize,
    /// From one head to the next.
    pub head: usize,
    /// 1 if they are given.
    pub given: u64,
}

/// The strides of a transposed V, in elements: `FMHA_GIVEN(batch, head, dim)`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_transposed_strides {
    /// From one sequence to the next.
    pub batch: usize,
    /// From one head to the next.
    pub head: usize,
    /// From one row of tokens to the next.
    pub dim: usize,
    /// 1 if they are given.
    pub given: u64,
}

/// The strides of a bias in elements, or of a mask in words: `FMHA_GIVEN(batch, head, query)`. Keys
/// are contiguous, and a stride of 0 broadcasts.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_score_strides {
    /// From one sequence to the next.
    pub batch: usize,
    /// From one query head to the next.
    pub head: usize,
    /// From one query to the next.
    pub query: usize,
    /// 1 if they are given.
    pub given: u64,
}

impl fmha_optional_size {
    pub(crate) fn get(self, name: &str) -> Result<Option<usize>> {
        optional(name, self.given, self.value, 0)
    }
}

impl fmha_optional_float {
    pub(crate) fn get(self, name: &str) -> Result<Option<f32>> {
        optional(name, self.given.into(), self.value, 0.0)
    }
}

impl fmha_strides {
    pub(crate) fn get(self, name: &str) -> Result<Option<Strides>> {
        let strides = Strides::new(self.outer, self.token, self.head);
        optional(name, self.given, strides, Strides::new(0, 0, 0))
    }
}

impl fmha_transposed_strides {
    pub(crate) fn get(self, name: &str) -> Result<Option<TransposedStrides>> {
        let strides = TransposedStrides::new(self.batch, self.head, self.dim);
        optional(name, self.given, strides, TransposedStrides::new(0, 0, 0))
    }
}

impl fmha_score_strides {
    pub(crate) fn get(self, name: &str) -> Result<Option<ScoreStrides>> {
        let strides = ScoreStrides::new(self.batch, self.head, self.query);
        optional(name, self.given, strides, ScoreStrides::new(0, 0, 0))
    }
}

fn optional<T: PartialEq>(name: &str, given: u64, value: T, zero: T) -> Result<Option<T>> {
    let refuse = |allowed| Err(Failure::invalid(format_args!("{name}.given"), given, allowed));
    match given {
        1 => Ok(Some(value)),
        0 if value == zero => Ok(None),
        0 => refuse("1, since a value is set"),
        _ => refuse("0 or 1"),
    }
}
