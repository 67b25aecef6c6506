//! Decode: one warpgroup loads, and one computes.

use fmha_abi::{DecodeParams, Tiling};

use super::products;
use crate::attention::element::Element;
use crate::attention::fragment::{Fragment, STEP_COLUMNS};
use crate::attention::schedule::{Place, Schedule};
use crate::attention::score::Scorer;
use crate::attention::softmax::Softmax;
use crate::merge::{finish, inbox::Inbox};
use crate::pipeline::memory::WARPS;
use crate::pipeline::producer::{TensorMaps, is_gathered, produce};
use crate::pipeline::query;
use crate::pipeline::ring::Ring;
use crate::ptx::wgmma::Accumulator;
use crate::ptx::{block, cluster, warp};

/// With two blocks on an SM, the roles share 256 registers for each pair of threads.
const PRODUCER_REGISTERS: u32 = 72;
const CONSUMER_REGISTERS: u32 = 256 - PRODUCER_REGISTERS;

/// The kernel.
#[inline(always)]
pub fn run<E: Element, const DIM_STEPS: usize, const KEY_STEPS: usize, const V_TRANSPOSED: bool>(
    p: &DecodeParams,
    maps: TensorMaps,
) where
    [[f32; 8]; DIM_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    let (tiling, place) = (Tiling::of(DIM_STEPS as u32 * STEP_COLUMNS), Place::of_block(p));
    let (ring, inbox) = (Ring::new(p, tiling), Inbox::new(place));
    if place.ranks() > 1 {
        cluster::sync_after_init();
    }
    block::sync();
    let warp = warp::index();
    if warp < WARPS {
        if tiling.blocks_per_sm > 1 {
            block::release_registers::<PRODUCER_REGISTERS>();
        }
        produce(p, tiling, V_TRANSPOSED, maps, ring, warp);
    } else {
        if tiling.blocks_per_sm > 1 {
            block::claim_registers::<CONSUMER_REGISTERS>();
        }
        consume::<E, DIM_STEPS, KEY_STEPS>(p, tiling, V_TRANSPOSED, ring, inbox);
    }
}

/// The consumer role.
#[inline(always)]
fn consume<E: Element, const DIM_STEPS: usize, const KEY_STEPS: usize>(
    p: &DecodeParams,
    tiling: Tiling,
    v_transposed: bool,
    mut ring: Ring,
    mut inbox: Inbox,
) where
    [[f32; 8]; DIM_STEPS]: Accumulator,
    [[f32; 8]; KEY_STEPS]: Accumulator,
{
    block::await_earlier_kernels();
    block::let_next_kernel_start();
    for piece in Schedule::new(p, tiling.keys) {
        let scorer = Scorer::new(p, piece.rows, piece.sequence.keys);
        // SAFETY: every product is awaited before it returns.
        let q = unsafe { query::load(p, tiling, piece.rows) };
        let mut softmax = Softmax::START;
        let mut sums = Fragment::<DIM_STEPS>::ZERO;
        for index in piece.tiles.clone() {
            let first_key = piece.sequence.tiles.first_key(index);
            let gathered = |cache| is_gathered(cache, tiling, piece.sequence.visible, first_key);
            let mut tile = products::query_key::<E, KEY_STEPS>(q, ring.await_stage(gathered(&p.k)));
            scorer.apply(p, &mut tile, first_key);
            let factors = softmax.step::<E, KEY_STEPS>(&mut tile);
            // The maximum soon settles, and then there is nothing to rescale.
            if warp::any(factors != [1.0; 2]) {
                for half in 0..2 {
                    sums.update(half, |sum, _| sum * factors[half]);
                }
            }
            let weights = tile.pack::<E>();
            products::add_values::<E, _, _>(
                &mut sums,
                weights,
                ring.await_stage(gathered(&p.v)),
                v_transposed,
            );
        }
        finish::<E, DIM_STEPS>(p, &piece, &mut inbox, &sums, softmax.total());
    }
}
