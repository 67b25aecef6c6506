//! Stand-ins for a server's clients and its model. Both are pure functions, so a check can work out
//! what any request's keys should be without looking at the cache.

use std::iter::successors;

use fmha::bf16;

use crate::config::{Config, TREE};

/// How many different rows the model can give.
const ROWS: usize = 1 << 20;

/// A prompt, and the length at which its reply will end.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub id: usize,
    pub prompt_len: usize,
    pub final_len: usize,
}

impl Request {
    /// The request that arrives just before a step, if one does.
    pub fn arriving_at(step: usize, config: &Config) -> Option<Self> {
        let draw = |which, bound| scramble(step, which) % bound;
        let prompt_len = 1 + draw(0, config.longest_prompt);
        let final_len = prompt_len + 1 + draw(1, config.longest_reply);
        (draw(2, config.arrival_steps) == 0).then_some(Self { id: step, prompt_len, final_len })
    }
}

/// The tokens that one request brings to a step: a part of its prompt, or a [`TREE`] of drafts.
#[derive(Clone, Copy, Debug)]
pub struct Chunk {
    pub request: usize,
    /// How many of its tokens are in the cache.
    pub cached: usize,
    pub tokens: usize,
    pub is_tree: bool,
}

impl Chunk {
    /// The tokens that lead up to one of them, and that one.
    pub fn path(&self, token: usize) -> Vec<usize> {
        let parent = |&token: &usize| if self.is_tree { TREE[token] } else { token.checked_sub(1) };
        let mut path: Vec<_> = successors(Some(token), parent).collect();
        path.reverse();
        path
    }

    /// Those that the model will turn out to agree with.
    pub fn accepted(&self) -> Vec<usize> {
        let last_draft = scramble(self.request, self.cached) % TREE.len();
        self.path(if self.is_tree { last_draft } else { self.tokens - 1 })
    }
}

/// Gives each token the row that a QKV projection would: a window on a long run of noise.
pub struct Model {
    noise: Vec<bf16>,
    width: usize,
    /// For each position, RoPE's cosines and then its sines.
    pub angles: Vec<f32>,
}

impl Model {
    pub fn new(config: &Config) -> Self {
        // From -2 to 2, which spreads the scores enough for single keys to matter.
        let sample = |index| bf16::from_f32((scramble(index, 3) % 4096) as f32 / 1024.0 - 2.0);
        let (width, half) = (config.qkv_width(), config.head_dim / 2);
        let entry = |index: usize| {
            let (position, column) = (index / config.head_dim, index % config.head_dim);
            let angle = position as f32 * 1e4f32.powf(-((column % half) as f32) / half as f32);
            if column < half { angle.cos() } else { angle.sin() }
        };
        let angles = (0..config.limits.max_kv_len * config.head_dim).map(entry).collect();
        Self { noise: (0..ROWS + width).map(sample).collect(), width, angles }
    }

    /// The row of the token that a request really has at a position.
    pub fn qkv(&self, request: usize, position: usize) -> &[bf16] {
        &self.noise[scramble(request, position) % ROWS..][..self.width]
    }

    /// That of one of a chunk's tokens. A draft that will be rejected has some other.
    pub fn qkv_in(&self, chunk: &Chunk, token: usize) -> &[bf16] {
        match chunk.is_tree.then(|| chunk.accepted().binary_search(&token)) {
            None => self.qkv(chunk.request, chunk.cached + token),
            Some(Ok(depth)) => self.qkv(chunk.request, chunk.cached + depth),
            Some(Err(_)) => self.qkv(!chunk.request, chunk.cached + token),
        }
    }
}

/// A hash of two numbers, with the finaliser of SplitMix64.
pub fn scramble(first: usize, second: usize) -> usize {
    let mut bits = ((first as u64) << 32 | second as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits ^ bits >> 31) as usize
}
