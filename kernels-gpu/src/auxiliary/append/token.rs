//! Where a new token stands, and where it goes. Nothing that is read here is trusted.

use fmha_abi::AppendParams;

use crate::arch::{global, math, warp};
use crate::attention::pack_gqa::Span;
use crate::auxiliary::slots;
use crate::kv::paging::{entry_address, page_without_table};
use crate::scheduler::SpanReader;

/// One new token.
pub struct Token {
    /// Its sequence, or the first if that is not known.
    pub sequence: u32,
    /// For RoPE.
    pub position: i32,
    /// Its page and its row there, unless it is padding or bad.
    pub slot: Option<[u32; 2]>,
    /// Whether it belongs in the cache and cannot be put there.
    pub is_bad: bool,
}

/// A token's place among the keys of its sequence.
#[derive(Clone, Copy)]
enum Place {
    Padding,
    Bad,
    Key { sequence: u32, keys: Span, key: u32 },
}

impl Token {
    /// Token number `index`. The whole warp calls this together.
    ///
    /// # Safety
    /// It exists.
    pub unsafe fn find(params: &AppendParams, index: u32) -> Self {
        let [slot, position, sequence] = [&params.slots, &params.positions, &params.sequences]
            // SAFETY: each has an entry for every token.
            .map(|given| (given.address != 0).then(|| unsafe { slots::load(given, index.into()) }));
        let place = match sequence {
            _ if params.batch == 0 => Place::Padding,
            Some(sequence) => named_place(params, sequence, position.unwrap_or(-1)),
            None => last_place(params, index),
        };
        let (sequence, own_position, own_slot) = match place {
            Place::Key { sequence, keys, key } => {
                let position = key + params.keys.has_padding * keys.start;
                (sequence, position as i32, locate(params, sequence, keys.start + key))
            }
            Place::Padding | Place::Bad => (0, 0, None),
        };
        let (slot, is_padding) = match slot {
            Some(slot) => (slots::locate(&params.cache, slot), slot < 0),
            None => (own_slot, matches!(place, Place::Padding)),
        };
        // With a slot but no position, it needs its place for that.
        let is_lost =
            (params.batch != 0) & position.is_none() & !matches!(place, Place::Key { .. });
        Self {
            sequence,
            position: position.unwrap_or(if is_lost & !is_padding { -1 } else { own_position }),
            slot,
            is_bad: slot.is_none() & !is_padding,
        }
    }
}

/// The place of a token whose `sequence` and `key` are given.
fn named_place(params: &AppendParams, sequence: i32, key: i32) -> Place {
    let Ok(sequence) = u32::try_from(sequence) else { return Place::Padding };
    match keys_of(params, sequence) {
        Some(keys) if (sequence < params.batch) & ((key as u32) < keys.count) => {
            Place::Key { sequence, keys, key: key as u32 }
        }
        _ => Place::Bad,
    }
}

/// That of token number `index`, where each sequence's new tokens are its last keys.
fn last_place(params: &AppendParams, index: u32) -> Place {
    let (sequence, from_end) = if params.queries.offsets == 0 {
        let (sequence, query) = params.q_len.div_rem(index);
        (sequence, params.q_len.get() - query)
    } else {
        let Some(sequence) = owner(params, index) else { return Place::Padding };
        match queries(params).load_checked(sequence) {
            (queries, true) => (sequence, (queries.start + queries.count).wrapping_sub(index)),
            (_, false) => return Place::Bad,
        }
    };
    match keys_of(params, sequence) {
        Some(keys) if from_end.wrapping_sub(1) < keys.count => {
            Place::Key { sequence, keys, key: keys.count - from_end }
        }
        // A batch is padded with lengths of zero.
        Some(Span { count: 0, .. }) => Place::Padding,
        _ => Place::Bad,
    }
}

/// The first sequence that has packed token number `index`. A search by halves would let one bad offset
/// hide the tokens of other sequences.
fn owner(params: &AppendParams, index: u32) -> Option<u32> {
    const IN_FLIGHT: usize = 4;
    let mut first = 0;
    while first < params.batch {
        math::keep_rolled();
        let spans = queries(params).load::<IN_FLIGHT>(first + warp::lane(), warp::LANES, true);
        let mut from_last = 0;
        for nth in 0..IN_FLIGHT {
            let (span, sequence) = (spans[nth], first + nth as u32 * warp::LANES + warp::lane());
            let has_it = (index.wrapping_sub(span.start) < span.count) & (sequence < params.batch);
            from_last = from_last.max(if has_it { params.batch - sequence } else { 0 });
        }
        match warp::max(from_last) {
            0 => first += IN_FLIGHT as u32 * warp::LANES,
            from_last => return Some(params.batch - from_last),
        }
    }
    None
}

fn queries(params: &AppendParams) -> SpanReader {
    // SAFETY: they are among the parameters.
    unsafe { SpanReader::of_queries(&params.queries, params.batch) }
}

fn keys_of(params: &AppendParams, sequence: u32) -> Option<Span> {
    // SAFETY: they are among the parameters.
    let reader = unsafe { SpanReader::of_keys(&params.keys, params.batch) };
    let (keys, is_as_given) = reader.load_checked(sequence);
    is_as_given.then_some(keys)
}

/// The page and row at a `place` that lies within a sequence's span, unless the page is outside the pool.
fn locate(params: &AppendParams, sequence: u32, place: u32) -> Option<[u32; 2]> {
    let paging = &params.paging;
    if paging.table == 0 {
        return Some([page_without_table(paging, sequence), place]);
    }
    let (entry, row) = paging.page_size.div_rem(place);
    // SAFETY: spans are clamped to what the table holds.
    let page = unsafe { global::load_u32_cached(entry_address(paging, sequence, entry)) };
    (page < paging.pages).then_some([page, row])
}
