//! Finds the *live* keys: those that the mask and the bias show to at least one query.
//!
//! The others may hold anything, so they must not reach K's mean or a block's scale.

use fmha_abi::{QUANTISE_THREADS, QuantiseParams};

use super::head::{Head, Role};
use crate::arch::element::Element;
use crate::arch::{global, math, warp};
use crate::attention::mask::KeySet;
use crate::attention::mask::WORD_KEYS;
use crate::attention::pack_gqa;
use crate::scheduler::SpanReader;

/// The work of CTA `index` of those that find them. A warp makes one word at a time.
pub fn find<E: Element>(params: &QuantiseParams, index: u32) {
    const WARPS: u32 = QUANTISE_THREADS / warp::LANES;
    let head = Head::new(params, Role::Keys, &params.k, &params.finding, index);
    // SAFETY: they are among the parameters.
    let queries = unsafe { SpanReader::of_queries(&params.queries, params.batch) };
    let [queries] = queries.load(head.sequence, 1, false);
    let mut word = head.part * WARPS + warp::index();
    while word * WORD_KEYS < head.span.count {
        math::keep_rolled();
        let bits = find_word::<E>(&head, queries.count, word * WORD_KEYS);
        if warp::elect() {
            // SAFETY: there is a bit for each key within the bound.
            unsafe { global::store_u32(params.live.at(head.sequence, word, head.index), bits) };
        }
        word += params.finding.parts.get() * WARPS;
    }
}

/// Each lane takes a row, from the last query back: under most masks that one sees every live key.
fn find_word<E: Element>(head: &Head, queries: u32, first_key: u32) -> u32 {
    let (params, keys, wanted) = (head.params, head.span.count, head.keys.bits(first_key));
    let is_same_for_all_queries = params.mask.row | params.bias.tensor.row == 0;
    let rows = if is_same_for_all_queries { queries.min(1) } else { queries } * params.group.get();
    let (mut live, mut first_row) = (0, 0);
    while (first_row < rows) & (live != wanted) {
        math::keep_rolled();
        let (from_last, member) = params.group.div_rem((first_row + warp::lane()).min(rows - 1));
        let (token, query_head) =
            (queries - 1 - from_last, head.index * params.group.get() + member);
        let position = pack_gqa::position(&params.rules, token, queries, keys);
        let mut bits = wanted & !live;
        if !is_same_for_all_queries {
            bits &= KeySet::seen_from(&params.rules, position, 0, keys).bits(first_key);
        }
        if params.mask.address != 0 {
            let row = params.mask.at(head.sequence, token, query_head);
            // SAFETY: a row has a bit for each key.
            bits &= unsafe { global::load_u32_cached(row + u64::from(first_key / WORD_KEYS) * 4) };
        }
        if params.bias.tensor.address != 0 {
            let row = params.bias.tensor.at(head.sequence, token, query_head);
            bits = without_infinite_bias::<E>(params, row, first_key, bits);
        }
        live |= warp::or(bits);
        first_row += warp::LANES;
    }
    live
}

/// Clears those `bits` whose key has a bias of -inf in a `row`.
fn without_infinite_bias<E: Element>(
    params: &QuantiseParams,
    row: u64,
    first_key: u32,
    bits: u32,
) -> u32 {
    let (bytes, mut kept) = (params.bias.element_bytes, 0);
    for offset in 0..WORD_KEYS {
        let (exists, address) =
            (bits & (1 << offset) != 0, row + u64::from((first_key + offset) * bytes));
        // SAFETY: a row has a value for each key.
        let bias = unsafe {
            match bytes {
                4 => f32::from_bits(global::load_if::<32>(exists, address)),
                _ => E::widen(global::load_if::<16>(exists, address) as u16),
            }
        };
        kept |= u32::from(bias != f32::NEG_INFINITY) << offset;
    }
    bits & kept
}

/// Which keys from `first` on are live, as far as the end of its word; or all, if none was looked for.
pub fn bits(head: &Head, first: u32) -> u32 {
    let live = &head.params.live;
    if head.role == Role::Queries || live.address == 0 {
        return u32::MAX;
    }
    let address = live.at(head.sequence, first / WORD_KEYS, head.index);
    // SAFETY: the launch before has written a bit for each key.
    unsafe { global::load_if::<32>(first < head.span.count, address) >> (first % WORD_KEYS) }
}

/// How many keys of a head are live. The whole warp calls this together.
pub fn count(head: &Head) -> u32 {
    if head.params.live.address == 0 {
        return head.keys.count();
    }
    let (mut count, mut first) = (0, 0);
    while first < head.span.count {
        math::keep_rolled();
        count += bits(head, first + warp::lane() * WORD_KEYS).count_ones();
        first += warp::LANES * WORD_KEYS;
    }
    warp::from_lane(warp::running_sum(count), warp::LANES - 1)
}
