//! One step's work, as the arrays that the kernels read.

use std::ops::Range;

use crate::config::Config;

/// The tokens that one request brings to a step.
#[derive(Clone, Debug)]
pub struct Chunk {
    pub request: usize,
    pub positions: Range<usize>,
}

/// The chunks of a step. Their tokens lie end to end, and every array is padded to its full size.
pub struct Step {
    config: Config,
    pub chunks: Vec<Chunk>,
    /// Padded with the last offset: an unused sequence has no queries.
    pub cu_seqlens_q: Vec<i32>,
    /// Padded with 0: an unused sequence has no keys.
    pub kv_lens: Vec<i32>,
    /// Where each token's K and V go. Padded with -1, which is not written.
    pub slots: Vec<i32>,
    /// Entries past a sequence's length are never read.
    pub page_table: Vec<i32>,
}

impl Step {
    pub fn new(config: Config) -> Self {
        Self {
            config,
            chunks: Vec::with_capacity(config.batch),
            cu_seqlens_q: vec![0; config.batch + 1],
            kv_lens: vec![0; config.batch],
            slots: vec![-1; config.step_tokens],
            page_table: vec![-1; config.batch * config.table_width()],
        }
    }

    /// Adds a request's chunk. `pages` covers all its positions so far.
    pub fn push(&mut self, chunk: Chunk, pages: &[i32]) {
        let (sequence, first, size) = (self.chunks.len(), self.tokens(), self.config.page_size);
        for (slot, position) in self.slots[first..].iter_mut().zip(chunk.positions.clone()) {
            *slot = pages[position / size] * size as i32 + (position % size) as i32;
        }
        self.cu_seqlens_q[sequence + 1..].fill((first + chunk.positions.len()) as i32);
        self.kv_lens[sequence] = chunk.positions.end as i32;
        let row = &mut self.page_table[sequence * self.config.table_width()..];
        row[..pages.len()].copy_from_slice(pages);
        self.chunks.push(chunk);
    }

    pub fn tokens(&self) -> usize {
        self.cu_seqlens_q[self.config.batch] as usize
    }

    /// Whether every request brings one token.
    pub fn is_decode(&self) -> bool {
        self.tokens() == self.chunks.len()
    }
}
