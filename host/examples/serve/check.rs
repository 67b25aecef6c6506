//! Compares a step's output with the f64 reference.
//!
//! The reference is given each request's keys straight from the model. It sees no page, slot or
//! table, so a mistake in any of those shows as a difference.

use std::error::Error;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Problem, bf16};

use crate::config::Config;
use crate::workload::{Chunk, Model, scramble};

/// The library's bound for bf16, as a share of the largest output.
const ALLOWED_ERROR: f64 = 0.01;

/// Checks one token of each chunk against a step's output. Returns the largest error.
pub fn check_step(
    config: &Config,
    model: &Model,
    out: &[bf16],
    chunks: &[Chunk],
) -> Result<f64, Box<dyn Error>> {
    let (mut largest, mut first) = (0.0, 0);
    for chunk in chunks {
        let token = scramble(chunk.cached, chunk.request) % chunk.tokens;
        let found = &out[(first + token) * config.q_width()..];
        let exact = exact_output(config, model, chunk, token)?;
        first += chunk.tokens;

        let size = exact.iter().fold(0.0, |size, element| element.abs().max(size));
        for (found, exact) in found.iter().zip(exact) {
            let error = (found.to_f64() - exact).abs() / size;
            if error.is_nan() || error > ALLOWED_ERROR {
                return Err(format!(
                    "token {token} of {chunk:?} gives {found}, but the reference {exact}"
                )
                .into());
            }
            largest = error.max(largest);
        }
    }
    Ok(largest)
}

fn exact_output(
    config: &Config,
    model: &Model,
    chunk: &Chunk,
    token: usize,
) -> fmha::Result<Vec<f64>> {
    let cached = (0..chunk.cached).map(|position| model.qkv(chunk.request, position));
    let rows: Vec<_> =
        cached.chain(chunk.path(token).into_iter().map(|it| model.qkv_in(chunk, it))).collect();
    let rotated = |heads, position| {
        rotated(heads, &model.angles[position * config.head_dim..][..config.head_dim])
    };
    let (mut k, mut v) = (Vec::new(), Vec::new());
    for (position, row) in rows.iter().enumerate() {
        let (keys, values) = row[config.q_width()..].split_at(config.kv_width());
        k.extend(rotated(keys, position));
        v.extend_from_slice(values);
    }
    let q = rotated(&model.qkv_in(chunk, token)[..config.q_width()], rows.len() - 1);
    let problem =
        Problem::new(DType::Bf16, config.heads, config.head_dim, Cache::dense(rows.len()))
            .with_kv_heads(config.kv_heads);
    Ok(reference::attention(&problem, &Inputs::new(&q, &k, &v))?.out)
}

/// RoPE on the halves of each head.
fn rotated(heads: &[bf16], angles: &[f32]) -> Vec<bf16> {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    let element = |(index, own): (usize, &bf16)| {
        let (half, pair) = (cos.len(), index % cos.len());
        let other =
            if index % angles.len() < half { -heads[index + half] } else { heads[index - half] };
        bf16::from_f32(own.to_f32() * cos[pair] + other.to_f32() * sin[pair])
    };
    heads.iter().enumerate().map(element).collect()
}
