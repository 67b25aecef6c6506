//! Continuous batching: which requests run in each step, and how many tokens each brings.

use std::collections::VecDeque;

use crate::config::Config;
use crate::pages::{Lease, PageAllocator};
use crate::step::{Chunk, Step};
use crate::workload::Request;

/// Requests that find this many waiting are turned away.
const QUEUE_LEN: usize = 64;

pub struct Scheduler {
    config: Config,
    allocator: PageAllocator,
    waiting: VecDeque<Request>,
    /// Oldest first.
    running: Vec<Running>,
    pub finished: usize,
    pub turned_away: usize,
}

struct Running {
    request: Request,
    lease: Lease,
    /// How many of its tokens earlier steps have put in the cache.
    cached: usize,
}

impl Scheduler {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            allocator: PageAllocator::new(config.pages),
            waiting: VecDeque::with_capacity(QUEUE_LEN),
            running: Vec::with_capacity(config.batch),
            finished: 0,
            turned_away: 0,
        }
    }

    pub fn submit(&mut self, request: Request) {
        if self.waiting.len() < QUEUE_LEN {
            self.waiting.push_back(request);
        } else {
            self.turned_away += 1;
        }
    }

    /// Every running request gets one token, so that no prompt holds up a reply. Prompts share the
    /// rest of the step, oldest first.
    pub fn next_step(&mut self) -> Step {
        self.retire();
        self.admit();

        let mut step = Step::new(self.config);
        let mut spare = self.config.step_tokens - self.running.len();
        for Running { request, lease, cached } in &mut self.running {
            let wanted = request.prompt_len.saturating_sub(*cached);
            let tokens = wanted.clamp(1, self.config.chunk_tokens).min(1 + spare);
            spare -= tokens - 1;

            let positions = *cached..*cached + tokens;
            *cached = positions.end;
            self.allocator.grow(lease, cached.div_ceil(self.config.page_size));
            step.push(Chunk { request: request.id, positions }, lease.pages());
        }
        step
    }

    fn retire(&mut self) {
        for done in self.running.extract_if(.., |each| each.cached == each.request.final_len) {
            self.allocator.release(done.lease);
            self.finished += 1;
        }
    }

    fn admit(&mut self) {
        while self.running.len() < self.config.batch
            && let Some(&request) = self.waiting.front()
            && let pages = request.final_len.div_ceil(self.config.page_size)
            && let Some(lease) = self.allocator.reserve(pages)
        {
            self.waiting.pop_front();
            self.running.push(Running { request, lease, cached: 0 });
        }
    }
}
