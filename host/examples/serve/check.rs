//! Compares a step's output with the f64 reference.
//!
//! The reference is given each request's keys straight from the model. It sees no page, slot or
//! table, so a mistake in any of those shows as a difference.

use std::error::Error;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Problem};

use crate::config::Config;
use crate::engine::Engine;
use crate::step::Step;
use crate::workload::{Model, scramble};

/// The library's bound for bf16, as a share of the largest output.
const ALLOWED_ERROR: f64 = 0.01;

/// Checks one token of each request in the step that has just run. Returns the largest error.
pub fn check_step(
    config: &Config,
    model: &Model,
    engine: &Engine,
    step: &Step,
) -> Result<f64, Box<dyn Error>> {
    let mut largest = 0.0;
    for (chunk, &first_token) in step.chunks.iter().zip(&step.cu_seqlens_q) {
        let index = scramble(chunk.request, chunk.positions.start) % chunk.positions.len();
        let (request, position) = (chunk.request, chunk.positions.start + index);
        let found = engine.output(first_token as usize + index)?;
        let exact = exact_output(config, model, request, position)?;

        let size = exact.iter().fold(0.0, |size, element| element.abs().max(size));
        for (found, exact) in found.iter().zip(exact) {
            let error = (found.to_f64() - exact).abs() / size;
            if error.is_nan() || error > ALLOWED_ERROR {
                let token = format!("token {position} of request {request}");
                return Err(format!("{token} gives {found}, but the reference {exact}").into());
            }
            largest = error.max(largest);
        }
    }
    Ok(largest)
}

fn exact_output(
    config: &Config,
    model: &Model,
    request: usize,
    position: usize,
) -> fmha::Result<Vec<f64>> {
    let (mut k, mut v) = (Vec::new(), Vec::new());
    for earlier in 0..=position {
        let kv = &model.qkv(request, earlier)[config.q_width()..];
        k.extend_from_slice(&kv[..config.kv_width()]);
        v.extend_from_slice(&kv[config.kv_width()..]);
    }
    let q = &model.qkv(request, position)[..config.q_width()];
    let problem =
        Problem::new(DType::Bf16, config.heads, config.head_dim, Cache::dense(position + 1))
            .with_kv_heads(config.kv_heads);
    Ok(reference::attention(&problem, &Inputs::new(q, &k, &v))?.out)
}
