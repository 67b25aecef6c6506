//! What the tensors hold. Normal data alone hides faults: it gives every key about the same weight.

use fastrand::Rng;
use fmha::HeadValues;

use super::{Case, Part};

/// The largest value in a [`Values::Index`] ramp, which f16 can hold.
const RAMP_TOP: f32 = 32768.0;
/// The same in eight bits: e4m3 holds it under any scale that is drawn.
const EIGHT_BIT_RAMP_TOP: f32 = 28.0;
/// No value of [`normal`] is larger.
const LARGEST_NORMAL: f32 = 3.5;

/// The contents of Q and K. From `Rising` on, they put `q.k` in one column, so that it is exact.
#[derive(Clone, Copy, Debug)]
pub enum Scores {
    Normal,
    /// Normal, and eight times as large, so that a few keys take all the weight.
    Peaked,
    /// Normal, and rounded to eighths, so that `q.k` is exact in f32 however its terms are summed.
    Coarse,
    /// Normal, and K has a mean of this size in each column, as the keys of real models do.
    Shifted(f32),
    /// Q is zero.
    Equal,
    /// `q.k` grows with the key, so that every tile brings a new maximum.
    Rising,
    /// `q.k` falls with the key.
    Falling,
    /// `q.k` changes by this much from each key to the next.
    Ramp(f32),
    /// The same, times a factor from -1 to 1 that each row draws. So the rows of one warp meet their
    /// maxima at different times.
    Fan(f32),
    /// `q.k` is 1/4, 1/2, 3/4 or 1 at random, so that the maximum is tied.
    Levels,
    /// `q.k` is minus one of those.
    NegativeLevels,
    /// `q.k` is the square of this, with either sign for each row, plus a whole number up to 8. It is exact
    /// up to 2048.
    Raised(f32),
    /// `q.k` is zero for one key and -1 for the rest.
    OneAboveRest {
        key: usize,
    },
}

/// The contents of V. Where V is in K, only columns that the scores ignore follow the pattern.
#[derive(Clone, Copy, Debug)]
pub enum Values {
    Normal,
    /// The output is 1 exactly when the weights add up.
    Ones,
    /// As large as f16 holds, with a sign for each sequence. Only for 16 bits.
    Largest,
    /// `V[j] = j`, scaled down in long sequences. The output is the mean position attended to.
    Index,
}

#[derive(Clone, Copy, Debug)]
pub enum Sinks {
    /// Some negligible, some dominant and some absent.
    Random(HeadValues),
    Constant(f32),
}

impl Scores {
    pub fn query(self, column: usize, rng: &mut Rng) -> f32 {
        match self {
            Self::Normal | Self::Shifted(_) => normal(rng),
            Self::Peaked => 8.0 * normal(rng),
            Self::Coarse => coarse(rng),
            Self::Equal => 0.0,
            Self::Raised(size) if column == 0 => {
                if rng.bool() {
                    size
                } else {
                    -size
                }
            }
            Self::Raised(_) => f32::from(column == 1),
            Self::Fan(_) if column == 0 => f32::from(rng.i8(-4..=4)) / 4.0,
            _ => f32::from(column == 0),
        }
    }

    /// Whether Q is zero in a column, which leaves K free to hold a value there.
    pub fn ignores(self, column: usize) -> bool {
        match self {
            Self::Normal | Self::Peaked | Self::Coarse | Self::Shifted(_) => false,
            Self::Equal => true,
            Self::Raised(_) => column > 1,
            _ => column > 0,
        }
    }

    pub fn key(self, key: usize, column: usize, rng: &mut Rng) -> f32 {
        match (self, column) {
            (Self::Coarse, _) => coarse(rng),
            (Self::Shifted(mean), _) => mean * (column as f32).cos() + normal(rng),
            (Self::Rising, 0) => (key as f32).sqrt() * 8.0,
            (Self::Falling, 0) => (key as f32).sqrt() * -8.0,
            (Self::Ramp(step) | Self::Fan(step), 0) => key as f32 * step,
            (Self::Raised(size), 0) => size,
            (Self::Raised(_), 1) => f32::from(rng.u8(..=8)),
            (Self::Levels, 0) => f32::from(rng.u8(1..=4)) / 4.0,
            (Self::NegativeLevels, 0) => f32::from(rng.u8(1..=4)) / -4.0,
            (Self::OneAboveRest { key: peak }, 0) => -f32::from(key != peak),
            _ => normal(rng),
        }
    }
}

impl Case {
    /// An element of V.
    pub fn value(&self, sequence: usize, key: usize, rng: &mut Rng) -> f32 {
        let top = if self.dtype_of(Part::V).bytes() == 1 { EIGHT_BIT_RAMP_TOP } else { RAMP_TOP };
        match self.values {
            Values::Normal => normal(rng),
            Values::Ones => 1.0,
            Values::Largest => {
                if self.lengths[sequence].is_multiple_of(2) {
                    65504.0
                } else {
                    -65504.0
                }
            }
            Values::Index => key as f32 * (top / self.lengths[sequence] as f32).min(1.0),
        }
    }

    /// About the largest magnitude that the patterns put in a tensor.
    pub fn largest(&self, part: Part, sequence: usize) -> f32 {
        let (last, rng) = (self.lengths[sequence].saturating_sub(1), &mut Rng::with_seed(0));
        LARGEST_NORMAL.max(match (part, self.scores) {
            (Part::Q, Scores::Peaked) => 8.0 * LARGEST_NORMAL,
            (Part::Q, _) => 0.0,
            (Part::K, Scores::Shifted(mean)) => mean + LARGEST_NORMAL,
            (Part::K, scores) => scores.key(last, 0, rng).abs(),
            (Part::V, _) => self.value(sequence, last, rng),
        })
    }
}

impl Sinks {
    pub fn shape(self) -> HeadValues {
        match self {
            Self::Random(shape) => shape,
            Self::Constant(_) => HeadValues::PerHead,
        }
    }

    pub fn value(self, rng: &mut Rng) -> f32 {
        match self {
            Self::Random(_) if rng.u8(..8) == 0 => f32::NEG_INFINITY,
            Self::Random(_) => 2.0 + 3.0 * normal(rng),
            Self::Constant(sink) => sink,
        }
    }
}

fn coarse(rng: &mut Rng) -> f32 {
    (8.0 * normal(rng)).round() / 8.0
}

/// Close to a standard normal, and cheap enough for millions of keys: a sum of four uniforms.
pub fn normal(rng: &mut Rng) -> f32 {
    let bits = rng.u64(..);
    let sum: f32 = (0..4).map(|part| f32::from((bits >> (16 * part)) as u16)).sum();
    (sum / f32::from(u16::MAX) - 2.0) * 3f32.sqrt()
}
