//! Stand-ins for a server's clients and its model. Both are pure functions, so a check can work out
//! what any request's keys should be without looking at the cache.

use fmha::bf16;

use crate::config::Config;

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

/// Gives each token the row that a QKV projection would: a window on a long run of noise.
pub struct Model {
    noise: Vec<bf16>,
    width: usize,
}

impl Model {
    pub fn new(config: &Config) -> Self {
        // From -2 to 2, which spreads the scores enough for single keys to matter.
        let sample = |index| bf16::from_f32((scramble(index, 3) % 4096) as f32 / 1024.0 - 2.0);
        let width = config.qkv_width();
        Self { noise: (0..ROWS + width).map(sample).collect(), width }
    }

    pub fn qkv(&self, request: usize, position: usize) -> &[bf16] {
        &self.noise[scramble(request, position) % ROWS..][..self.width]
    }
}

/// A hash of two numbers, with the finaliser of SplitMix64.
pub fn scramble(first: usize, second: usize) -> usize {
    let mut bits = ((first as u64) << 32 | second as u64).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    (bits ^ bits >> 31) as usize
}
