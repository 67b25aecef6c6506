//! The sizes of the model, the cache and the traffic.

/// Everything that is fixed before the first step.
#[derive(Clone, Copy, Debug)]
pub struct Config {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub pages: usize,
    pub page_size: usize,
    /// The most requests that run at once.
    pub batch: usize,
    /// The most tokens in a step. It is at least `batch`, so that every request can decode.
    pub step_tokens: usize,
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
        pages: 1024,
        page_size: 16,
        batch: 32,
        step_tokens: 256,
        chunk_tokens: 192,
        longest_prompt: 512,
        longest_reply: 512,
        arrival_steps: 10,
        check_steps: 500,
    };

    /// Small enough for the emulator, with a pool that runs out and is reused within a few steps.
    pub const SMALL: Self = Self {
        heads: 4,
        kv_heads: 1,
        head_dim: 64,
        pages: 12,
        page_size: 8,
        batch: 3,
        step_tokens: 32,
        chunk_tokens: 24,
        longest_prompt: 40,
        longest_reply: 12,
        arrival_steps: 3,
        check_steps: 1,
    };

    /// The pages of the longest request.
    pub fn table_width(&self) -> usize {
        (self.longest_prompt + self.longest_reply).div_ceil(self.page_size)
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
