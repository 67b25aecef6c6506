//! The loop: take arrivals, schedule a step, run it, and now and then check it.

use std::error::Error;

use fmha::{Device, bf16};

use crate::check::check_step;
use crate::config::Config;
use crate::engine::Engine;
use crate::scheduler::Scheduler;
use crate::step::Step;
use crate::workload::{Model, Request};

pub struct Server {
    config: Config,
    model: Model,
    engine: Engine,
    qkv: Vec<bf16>,
    pub scheduler: Scheduler,
    pub totals: Totals,
}

#[derive(Debug, Default)]
pub struct Totals {
    pub steps: usize,
    pub replays: usize,
    pub tokens: usize,
    pub checked_tokens: usize,
    /// As a share of the largest output of the same token.
    pub largest_error: f64,
}

impl Server {
    pub fn new(device: &Device, config: Config) -> fmha::Result<Self> {
        Ok(Self {
            config,
            model: Model::new(&config),
            engine: Engine::new(device, config)?,
            qkv: Vec::with_capacity(config.step_tokens * config.qkv_width()),
            scheduler: Scheduler::new(config),
            totals: Totals::default(),
        })
    }

    /// Takes the request that has arrived, if any, and picks the next step's work.
    pub fn schedule(&mut self) -> Step {
        if let Some(request) = Request::arriving_at(self.totals.steps, &self.config) {
            self.scheduler.submit(request);
        }
        self.scheduler.next_step()
    }

    pub fn run(&mut self, step: &Step) -> Result<(), Box<dyn Error>> {
        self.qkv.clear();
        for chunk in &step.chunks {
            for position in chunk.positions.clone() {
                self.qkv.extend_from_slice(self.model.qkv(chunk.request, position));
            }
        }
        self.engine.run(step, &self.qkv)?;

        let totals = &mut self.totals;
        totals.steps += 1;
        totals.replays += usize::from(step.is_decode());
        totals.tokens += step.tokens();
        if totals.steps.is_multiple_of(self.config.check_steps) {
            let error = check_step(&self.config, &self.model, &self.engine, step)
                .map_err(|error| format!("step {}: {error}", totals.steps))?;
            totals.largest_error = totals.largest_error.max(error);
            totals.checked_tokens += step.chunks.len();
        }
        Ok(())
    }
}
