//! The arithmetic around attention. Activations are f32, with one row for each token.

use std::ops::Range;

use anyhow::Result;

use crate::weights::Weights;

/// A matrix of `[outputs, inputs]`, with no bias.
pub struct Linear {
    weight: Vec<f32>,
    outputs: usize,
    inputs: usize,
}

impl Linear {
    pub fn take(weights: &mut Weights, name: &str, outputs: usize, inputs: usize) -> Result<Self> {
        Ok(Self { weight: weights.take(name, &[outputs, inputs])?, outputs, inputs })
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.weight[index * self.inputs..][..self.inputs]
    }

    pub fn apply(&self, x: &[f32]) -> Vec<f32> {
        let Self { ref weight, outputs, inputs } = *self;
        let tokens = x.len() / inputs;
        let mut y = vec![0.0; tokens * outputs];
        let (x_row, y_row) = (inputs as isize, outputs as isize);
        // SAFETY: x holds `[tokens, inputs]`, the weight `[outputs, inputs]` and y `[tokens,
        // outputs]`, each with no gaps. The weight's strides are swapped, which transposes it.
        #[rustfmt::skip]
        unsafe {
            matrixmultiply::sgemm(
                tokens, inputs, outputs,
                1.0, x.as_ptr(), x_row, 1, weight.as_ptr(), 1, x_row,
                0.0, y.as_mut_ptr(), y_row, 1,
            );
        };
        y
    }
}

/// Divides each row by its root mean square, and scales each column.
pub struct RmsNorm {
    weight: Vec<f32>,
    epsilon: f32,
}

impl RmsNorm {
    pub fn take(weights: &mut Weights, name: &str, width: usize, epsilon: f32) -> Result<Self> {
        Ok(Self { weight: weights.take(name, &[width])?, epsilon })
    }

    pub fn apply(&self, x: &[f32]) -> Vec<f32> {
        let rows = x.chunks_exact(self.weight.len()).flat_map(|row| {
            let scale = (dot(row, row) / row.len() as f32 + self.epsilon).sqrt().recip();
            row.iter().zip(&self.weight).map(move |(x, weight)| x * scale * weight)
        });
        rows.collect()
    }
}

/// The rotary embedding of some consecutive positions.
pub struct Rotation {
    /// `[tokens, dim / 2]`
    sin_cos: Vec<(f32, f32)>,
    dim: usize,
}

impl Rotation {
    pub fn new(positions: Range<usize>, dim: usize, theta: f64) -> Self {
        let frequency = |pair: usize| theta.powf(-2.0 * pair as f64 / dim as f64);
        let sin_cos = positions
            .flat_map(|position| (0..dim / 2).map(move |pair| position as f64 * frequency(pair)))
            .map(|angle| (angle.sin() as f32, angle.cos() as f32))
            .collect();
        Self { sin_cos, dim }
    }

    /// Rotates `[tokens, heads, dim]`. Element `i` of a head is paired with `i + dim / 2`.
    pub fn apply(&self, mut x: Vec<f32>, heads: usize) -> Vec<f32> {
        let half = self.dim / 2;
        for (token, sin_cos) in x.chunks_mut(heads * self.dim).zip(self.sin_cos.chunks(half)) {
            for head in token.chunks_mut(self.dim) {
                let (low, high) = head.split_at_mut(half);
                for ((a, b), (sin, cos)) in low.iter_mut().zip(high).zip(sin_cos) {
                    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
                }
            }
        }
        x
    }
}

pub fn swiglu(gate: &[f32], up: &[f32]) -> Vec<f32> {
    gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect()
}

pub fn add(sum: &mut [f32], term: &[f32]) {
    sum.iter_mut().zip(term).for_each(|(sum, term)| *sum += term);
}

pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The index of the first of the largest values.
pub fn argmax(values: &[f32]) -> usize {
    (0..values.len()).fold(0, |best, index| if values[index] > values[best] { index } else { best })
}
