//! Skip-Softmax's vote, for warps that have no time to spare between their products and the softmax.
//!
//! A few scores usually show that a tile matters, and then no maximum is looked for and no warp waits.

use fmha_abi::{CONSUMERS, Params};

use crate::attention::fragment::Fragment;
use crate::attention::skip::{self, Skipper};
use crate::pipeline::memory;
use crate::ptx::math::max;
use crate::ptx::{block, shared, warp};
use crate::variant::Variant;

/// A warp's part in the votes of its warpgroup.
pub struct Voter {
    group: u32,
    /// Where it writes its vote.
    word: u32,
}

impl Voter {
    /// For a warp of consumer number `group`.
    #[inline(always)]
    pub fn new(group: u32) -> Self {
        Self { group, word: memory::votes(group) + block::thread() / warp::LANES % CONSUMERS * 4 }
    }

    /// [`Skipper::keeps`], except that the caller has it [follow](Skipper::follow) the tiles that are kept.
    /// The warpgroup must take a turn between two votes.
    #[inline(always)]
    pub fn keeps<V: Variant, const STEPS: usize>(
        &self,
        p: &Params,
        skipper: &mut Skipper,
        tile: &Fragment<STEPS>,
        scale: f32,
    ) -> bool {
        if !V::SPEC.skips {
            return true;
        }
        let few = |half| {
            let [a, b, c, d] = tile.quartet(half, 0);
            max(max(a, b), max(c, d)) * scale
        };
        // A branch round the whole vote would make ptxas serialise the products.
        let vote = warp::any(!skip::is_on::<V>(p) | skipper.matters([few(0), few(1)]))
            || warp::any(skipper.matters(tile.largest(scale)));
        // SAFETY: each warp has a word of its own, which all lanes give the same value.
        unsafe { shared::store(self.word, vote.into()) };
        if vote {
            block::pass_own_warpgroup(self.group);
            return true;
        }
        block::sync_own_warpgroup(self.group);
        // SAFETY: every warp has written.
        let words = unsafe { shared::load_f32x4(memory::votes(self.group)) }.map(f32::to_bits);
        skipper.count(warp::any(words[0] | words[1] | words[2] | words[3] != 0))
    }
}
