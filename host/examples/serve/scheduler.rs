//! Continuous batching: which requests run in each step, and how many tokens each brings.

use std::collections::VecDeque;

use fmha::{Result, Step};

use crate::config::{Config, TREE};
use crate::pages::{Lease, PageAllocator};
use crate::workload::{Chunk, Request};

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
            allocator: PageAllocator::new(config.limits.pages),
            waiting: VecDeque::with_capacity(QUEUE_LEN),
            running: Vec::with_capacity(config.limits.sequences),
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

    /// Fills a step. Every running request gets room for a tree, so that no prompt holds up a reply. Prompts share
    /// the rest, oldest first.
    pub fn fill(&mut self, step: &mut Step) -> Result<Vec<Chunk>> {
        self.retire();
        self.admit();
        step.clear();

        let Config { limits, chunk_tokens, .. } = self.config;
        let mut spare = limits.tokens - TREE.len() * self.running.len();
        let push = |running: &mut Running| {
            let Running { request, ref mut lease, cached } = *running;
            let prompt =
                request.prompt_len.saturating_sub(cached).min(chunk_tokens).min(TREE.len() + spare);
            let (is_tree, tokens) = if prompt == 0 { (true, TREE.len()) } else { (false, prompt) };
            spare -= tokens.saturating_sub(TREE.len());
            self.allocator.grow(lease, (cached + tokens).div_ceil(limits.page_size));
            match is_tree {
                true => step.push_tree(lease.pages(), cached, &TREE)?,
                false => step.push(lease.pages(), cached..cached + tokens)?,
            }
            Ok(Chunk { request: request.id, cached, tokens, is_tree })
        };
        self.running.iter_mut().map(push).collect()
    }

    /// Counts the tokens that a step's sequences keep, and returns the copies that put those in order.
    pub fn accept(&mut self, step: &Step, chunks: &[Chunk]) -> Result<Vec<[i64; 2]>> {
        let mut copies = Vec::new();
        for (sequence, chunk) in chunks.iter().enumerate() {
            let accepted = chunk.accepted();
            self.running[sequence].cached += accepted.len();
            copies.extend(step.accept(sequence, &accepted)?);
        }
        Ok(copies)
    }

    fn retire(&mut self) {
        for done in self.running.extract_if(.., |each| each.cached >= each.request.final_len) {
            self.allocator.release(done.lease);
            self.finished += 1;
        }
    }

    fn admit(&mut self) {
        while self.running.len() < self.config.limits.sequences
            && let Some(&request) = self.waiting.front()
            && let pages = (request.final_len + TREE.len()).div_ceil(self.config.limits.page_size)
            && let Some(lease) = self.allocator.reserve(pages)
        {
            self.waiting.pop_front();
            self.running.push(Running { request, lease, cached: 0 });
        }
    }
}
