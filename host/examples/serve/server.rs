//! The loop: take arrivals, schedule a step, run it, and now and then check it.

use std::error::Error;

use fmha::{Device, Step, bf16};

use crate::check::check_step;
use crate::config::Config;
use crate::engine::Engine;
use crate::scheduler::Scheduler;
use crate::workload::{Model, Request};

pub struct Server {
    config: Config,
    model: Model,
    engine: Engine,
    step: Step,
    qkv: Vec<bf16>,
    /// What the last step's accepted drafts need.
    pub copies: Vec<[i64; 2]>,
    pub scheduler: Scheduler,
    pub totals: Totals,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub steps: usize,
    pub tokens: usize,
    pub copies: usize,
    pub checked_tokens: usize,
    /// As a share of the largest output of the same token.
    pub largest_error: f64,
}

impl Server {
    pub fn new(device: &Device, config: Config) -> fmha::Result<Self> {
        let model = Model::new(&config);
        Ok(Self {
            engine: Engine::new(device, &config, &model.angles)?,
            step: Step::new(config.limits)?,
            qkv: Vec::with_capacity(config.limits.tokens * config.qkv_width()),
            copies: Vec::new(),
            scheduler: Scheduler::new(config),
            totals: Totals::default(),
            config,
            model,
        })
    }

    pub fn step(&mut self) -> Result<(), Box<dyn Error>> {
        let Self { config, model, engine, step, qkv, copies, scheduler, totals } = self;
        if let Some(request) = Request::arriving_at(totals.steps, config) {
            scheduler.submit(request);
        }
        let chunks = scheduler.fill(step)?;
        qkv.clear();
        for chunk in &chunks {
            (0..chunk.tokens).for_each(|token| qkv.extend_from_slice(model.qkv_in(chunk, token)));
        }
        engine.run(step, copies, qkv)?;
        *copies = scheduler.accept(step, &chunks)?;

        totals.steps += 1;
        totals.tokens += step.tokens();
        totals.copies += copies.len();
        if totals.steps.is_multiple_of(config.check_steps) {
            let error = check_step(config, model, &engine.out.to_vec()?, &chunks)
                .map_err(|error| format!("step {}: {error}", totals.steps))?;
            totals.largest_error = totals.largest_error.max(error);
            totals.checked_tokens += chunks.len();
        }
        Ok(())
    }
}
