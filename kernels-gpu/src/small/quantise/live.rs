//! Finds the *live* keys: those that the mask and the bias show to at least one query.
//!
//! The others may hold anything, so they must not reach K's mean or a block's scale.

use fmha_abi::{QUANTISE_THREADS, QuantiseParams};

use super::head::{Head, Role};
use crate::attention::element::Element;
use crate::attention::tables::WORD_KEYS;
use crate::attention::visible::{self, Visible};
use crate::ptx::{global, math, warp};
use crate::schedule::Span;

/// The work of block `index` of the finders. A warp makes one word at a time.
#[inline(always)]
pub fn find<E: Element>(p: &QuantiseParams, index: u32) {
    const WARPS: u32 = QUANTISE_THREADS / warp::LANES;
    let head = Head::new(p, Role::Keys, &p.k, &p.finders, index);
    let [queries] = Span::load(&p.queries, head.sequence, 1, p.batch);
    let mut word = head.part * WARPS + warp::index();
    while word * WORD_KEYS < head.span.count {
        math::keep_rolled();
        let bits = find_word::<E>(&head, queries.count, word * WORD_KEYS);
        if warp::elect() {
            // SAFETY: there is a bit for each key within the bound.
            unsafe { global::store_u32(p.live.at(head.sequence, word, head.index), bits) };
        }
        word += p.finders.parts.get() * WARPS;
    }
}

/// Each lane takes a row, from the last query back: under most masks that one sees every live key.
#[inline(always)]
fn find_word<E: Element>(head: &Head, queries: u32, first_key: u32) -> u32 {
    let (p, keys, wanted) = (head.p, head.span.count, head.keys.bits(first_key));
    let is_same_for_all_queries = p.mask.row | p.bias.tensor.row == 0;
    let rows = if is_same_for_all_queries { queries.min(1) } else { queries } * p.group.get();
    let (mut live, mut first_row) = (0, 0);
    while (first_row < rows) & (live != wanted) {
        math::keep_rolled();
        let (from_last, member) = p.group.div_rem((first_row + warp::lane()).min(rows - 1));
        let (token, query_head) = (queries - 1 - from_last, head.index * p.group.get() + member);
        let position = visible::position(&p.rules, token, queries, keys);
        let mut bits = wanted & !live;
        if !is_same_for_all_queries {
            bits &= Visible::from_position(&p.rules, position, keys).bits(first_key);
        }
        if p.mask.address != 0 {
            let row = p.mask.at(head.sequence, token, query_head);
            // SAFETY: a row has a bit for each key.
            bits &= unsafe { global::load_u32_cached(row + u64::from(first_key / WORD_KEYS) * 4) };
        }
        if p.bias.tensor.address != 0 {
            let row = p.bias.tensor.at(head.sequence, token, query_head);
            bits = without_infinite_bias::<E>(p, row, first_key, bits);
        }
        live |= warp::or(bits);
        first_row += warp::LANES;
    }
    live
}

/// Clears those `bits` whose key has a bias of -inf in a `row`.
#[inline(always)]
fn without_infinite_bias<E: Element>(
    p: &QuantiseParams,
    row: u64,
    first_key: u32,
    bits: u32,
) -> u32 {
    let (bytes, mut kept) = (p.bias.element_bytes, 0);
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
#[inline(always)]
pub fn bits(head: &Head, first: u32) -> u32 {
    let live = &head.p.live;
    if head.role == Role::Queries || live.address == 0 {
        return u32::MAX;
    }
    let address = live.at(head.sequence, first / WORD_KEYS, head.index);
    // SAFETY: the launch before has written a bit for each key.
    unsafe { global::load_if::<32>(first < head.span.count, address) >> (first % WORD_KEYS) }
}

/// How many keys of a head are live. The whole warp calls this together.
#[inline(always)]
pub fn count(head: &Head) -> u32 {
    if head.p.live.address == 0 {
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
