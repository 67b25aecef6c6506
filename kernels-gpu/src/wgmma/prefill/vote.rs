//! Skip-Softmax's vote, for warps that have no time to spare between their MMAs and the softmax.
//!
//! A few scores usually show that a tile matters, and then no row max is looked for and no warp waits.

use core::marker::PhantomData;

use fmha_abi::WARPGROUP_WARPS;

use crate::arch::math::max;
use crate::arch::{cta, shared, warp};
use crate::attention::skip::{self, Skipper};
use crate::attention::softmax::Scales;
use crate::kernel::{Kernel, Params};
use crate::producer::storage::SharedStorage;
use crate::tile::Fragment;

/// A warp's part in the votes of its warpgroup.
pub(super) struct Voter<K> {
    group: u32,
    /// The words of the four warps, and this one's.
    words: u32,
    own_word: u32,
    kernel: PhantomData<K>,
}

impl<K: Kernel> Voter<K> {
    /// For a warp of consumer warpgroup number `group`.
    pub fn new(params: &Params, group: u32) -> Self {
        let words = SharedStorage::<K>::new(params).spare_words() + group * 16;
        Self {
            group,
            words,
            own_word: words + cta::thread() / warp::LANES % WARPGROUP_WARPS * 4,
            kernel: PhantomData,
        }
    }

    /// [`Skipper::keeps`], except that the caller has it [follow](Skipper::follow) the tiles that are kept.
    /// The warpgroup must take a turn between two votes.
    pub fn keeps<const N: usize>(
        &self,
        params: &Params,
        skipper: &mut Skipper<K>,
        s: &Fragment<N>,
        scales: Scales,
    ) -> bool {
        if !K::CONFIG.skips {
            return true;
        }
        let few = |r| {
            let [a, b, c, d] = s.get(r, 0);
            max(max(a, b), max(c, d)) * scales[r]
        };
        // A branch round the whole vote would make ptxas serialise the MMAs.
        let vote = warp::any(!skip::is_on::<K>(params) | skipper.matters([few(0), few(1)]))
            || warp::any(skipper.matters(s.max(scales)));
        // SAFETY: each warp has a word of its own, which all lanes give the same value.
        unsafe { shared::store(self.own_word, vote.into()) };
        if vote {
            cta::pass_own_warpgroup(self.group);
            return true;
        }
        cta::sync_own_warpgroup(self.group);
        // SAFETY: every warp has written.
        let [a, b, c, d] = unsafe { shared::load_u32x4(self.words) };
        skipper.count(warp::any(a | b | c | d != 0))
    }
}
