//! Lists the KV tiles in which a mask shows any key to a block of rows, so that prefill can skip the rest.

use fmha_abi::{LIST_TILES_THREADS, ListTilesParams};

use crate::arch::{cta, global, math, pdl, shared, warp};
use crate::attention::mask::WORD_KEYS;

/// The most words of a mask's row in a KV tile.
const MAX_TILE_WORDS: u32 = 4;
const ROWS_IN_FLIGHT: u32 = 4;

/// The kernel. Each CTA makes one list. Its warps divide the rows, and each lane looks at one tile.
pub unsafe fn run(params: &ListTilesParams) {
    const { assert!(LIST_TILES_THREADS == warp::LANES * warp::LANES) };
    let (outer, block) = params.blocks.div_rem(cta::index());
    let (sequence, kv_head) = params.kv_heads.div_rem(outer);
    let token_of = |row: u32| params.group.div_rem(row).0.min(params.queries - 1);
    let [first, last] = [block * params.rows, (block + 1) * params.rows - 1].map(token_of);
    let rows = (last - first + 1) * params.heads.get();
    let row_address = |row: u32| {
        let (token, head) = params.heads.div_rem(row.min(rows - 1));
        params.mask.at(sequence, first + token, kv_head * params.heads.get() + head)
    };
    let list = params.lists + u64::from(cta::index()) * u64::from(params.tiles + 1) * 4;
    let entry = |index: u32| list + u64::from(index) * 4;
    pdl::launch_dependents();
    pdl::wait();

    let (mut listed, mut tile) = (0, warp::lane());
    while tile - warp::lane() < params.tiles {
        let (mut bits, mut row) = (0, warp::index() * ROWS_IN_FLIGHT);
        let first_key = tile * params.tile_keys;
        while row < rows {
            math::keep_rolled();
            for nth in 0..ROWS_IN_FLIGHT * MAX_TILE_WORDS {
                let word = first_key / WORD_KEYS + nth % MAX_TILE_WORDS;
                let exists =
                    (word * WORD_KEYS < first_key + params.tile_keys) & (word < params.words);
                let address = row_address(row + nth / MAX_TILE_WORDS) + u64::from(word) * 4;
                // SAFETY: the row exists, and has that word.
                bits |= unsafe { global::load_if::<32>(exists, address) };
            }
            row += ROWS_IN_FLIGHT * warp::LANES;
        }
        // A short tile has only a part of its word.
        bits = bits >> (first_key % WORD_KEYS) << WORD_KEYS.saturating_sub(params.tile_keys);
        // SAFETY: shared memory has a word for each warp, and barriers part writes from reads.
        let shown = unsafe {
            shared::store(shared::base() + warp::index() * 4, warp::ballot(bits != 0));
            cta::sync();
            warp::or(shared::load(shared::base() + warp::lane() * 4))
        };
        cta::sync();
        let place = listed + (shown & ((1 << warp::lane()) - 1)).count_ones();
        let is_chosen = (warp::index() == 0) & (shown >> warp::lane() & 1 != 0);
        // SAFETY: a list has room for every tile.
        unsafe { global::store_f32_if(is_chosen, entry(place), f32::from_bits(tile)) };
        (listed, tile) = (listed + shown.count_ones(), tile + warp::LANES);
    }
    for index in (listed + cta::thread()..=params.tiles).step_by(LIST_TILES_THREADS as usize) {
        // SAFETY: and for one more.
        unsafe { global::store_u32(entry(index), params.tiles) };
    }
}
