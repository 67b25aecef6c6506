//! The sizes of the model, the cache and the traffic.

use fmha::StepLimits;

/// The parent of each token in a step of a reply: the last one that was sampled, two guesses at the next, and a guess
/// after each of those.
pub const TREE: [Option<usize>; 5] = [None, Some(0), Some(0), Some(1), Some(2)];

/// Everything that is fixed before the first step.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// A step has room for a tree from each sequence, and a sequence for one behind its longest reply.
    pub limits: StepLimits,
    /// The most tokens of one prompt in a step.
    pub chunk_tokens: usize,
    pub longest_prompt: usize,
    pub longest_reply: usize,
    /// The mean number of steps from one request to the next.
    pub arrival_steps: usize,
    /// The number of steps from one check against the reference to the next.
    pub check_steps: usize,
}

impl Config {
    pub const GPU: Self = Self {
        heads: 8,
        kv_heads: 2,
        head_dim: 128,
        limits: StepLimits {
            pages: 1024,
            page_size: 16,
            sequences: 32,
            tokens: 352,
            max_kv_len: 1040,
            tree: TREE.len(),
        },
        chunk_tokens: 192,
        longest_prompt: 512,
        longest_reply: 512,
        arrival_steps: 5,
        check_steps: 500,
    };

    /// Small enough for the emulator, with a pool that runs out and is reused within a few steps.
    pub const SMALL: Self = Self {
        heads: 4,
        kv_heads: 1,
        head_dim: 64,
        limits: StepLimits {
            pages: 14,
            page_size: 8,
            sequences: 3,
            tokens: 40,
            max_kv_len: 64,
            tree: TREE.len(),
        },
        chunk_tokens: 24,
        longest_prompt: 40,
        longest_reply: 12,
        arrival_steps: 2,
        check_steps: 1,
    };

    /// The most slots that have to move after a step.
    pub fn copies(&self) -> usize {
        2 * self.limits.sequences
    }

    /// The elements of one token's queries, or of its output.
    pub fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The elements of one token's keys, or of its values.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    /// The elements of one token's row of stacked Q, K and V.
    pub fn qkv_width(&self) -> usize {
        self.q_width() + 2 * self.kv_width()
    }
}
