//! The map of a block's shared memory: barriers and pieces, the rings of Q, K and V, and the rest.

use fmha_abi::{
    CONTROL_BYTES, Family, MAX_QUERY_SLOTS, MAX_STAGES, Params, SLAB_COLUMNS, SLAB_SLOTS, Tiling,
};

use super::ring::{Ring, Shape};
use crate::ptx::mbarrier::Barrier;
use crate::ptx::shared::{self, Word};

/// The size of a message about a piece.
pub const PIECE_BYTES: u32 = 96;
const PIECE_SLOTS: u32 = 4;
/// Barriers take the first half of the control area, and pieces the second.
const PIECES_OFFSET: u32 = CONTROL_BYTES / 2;

const VOTES_OFFSET: u32 = PIECES_OFFSET + PIECE_SLOTS * PIECE_BYTES;
const VOTES_BYTES: u32 = 16;
const VALIDATOR_OFFSET: u32 = VOTES_OFFSET + 3 * VOTES_BYTES;

// The first barrier of each user.
const INBOX: u32 = 0;
const QUERY: u32 = INBOX + 2;
const PIECES: u32 = QUERY + 2 * MAX_QUERY_SLOTS;
const CACHE: u32 = PIECES + 2 * PIECE_SLOTS;
const SPARE: u32 = CACHE + 2 * MAX_STAGES;
const END: u32 = SPARE + 10;

const _: () = assert!(END * Barrier::BYTES <= PIECES_OFFSET);
const _: () = assert!(VALIDATOR_OFFSET + 12 <= CONTROL_BYTES);

#[inline(always)]
fn barrier(index: u32) -> Barrier {
    // SAFETY: the start of shared memory is kept for barriers, and each has an index of its own.
    unsafe { Barrier::at(shared::base()).add(index) }
}

/// One of ten barriers that are left for a chip's kernels to use as they like.
#[inline(always)]
pub fn spare_barrier(index: u32) -> Barrier {
    barrier(SPARE + index)
}

#[inline(always)]
fn ring(first_barrier: u32, offset: u32, slot_size: u32, slots: u32) -> Ring {
    Ring::new(Shape {
        barriers: barrier(first_barrier),
        address: shared::base() + offset,
        slot_size,
        slots,
    })
}

/// Carries pieces of work. With one slot no block takes work long before it is free. In decode, the wait
/// for Q sees to that.
#[inline(always)]
pub fn piece_ring(tiling: Tiling) -> Ring {
    ring(
        PIECES,
        PIECES_OFFSET,
        PIECE_BYTES,
        if tiling.family == Family::Decode { PIECE_SLOTS } else { 1 },
    )
}

#[inline(always)]
fn query_slots(p: &Params, tiling: Tiling) -> u32 {
    if tiling.is_prefill() { p.rings.query_slots } else { 1 }
}

/// Carries each piece's Q, one tile after another.
#[inline(always)]
pub fn query_ring(p: &Params, tiling: Tiling) -> Ring {
    ring(QUERY, CONTROL_BYTES, tiling.query_bytes(), query_slots(p, tiling))
}

/// Carries K tiles and, in decode, V tiles in turn with them.
#[inline(always)]
pub fn key_ring(p: &Params, tiling: Tiling) -> Ring {
    let offset = tiling.shared_bytes([query_slots(p, tiling), 0, 0]);
    ring(CACHE, offset, tiling.key_bytes(), p.rings.key_slots)
}

/// Carries V tiles in prefill.
#[inline(always)]
pub fn value_ring(p: &Params, tiling: Tiling) -> Ring {
    let offset = tiling.shared_bytes([query_slots(p, tiling), p.rings.key_slots, 0]);
    ring(CACHE + MAX_STAGES, offset, tiling.value_bytes(), p.rings.value_slots)
}

/// Carries one slab of a wide head's K tiles, and that of V in turn with it unless V lies in K.
#[inline(always)]
pub fn slab_ring(tiling: Tiling, slab: u32) -> Ring {
    let bytes = |columns: u32| tiling.keys * columns * 2;
    let offset = tiling.shared_bytes([1, 0, 0]) + SLAB_SLOTS * bytes(slab * SLAB_COLUMNS);
    ring(CACHE + slab * MAX_STAGES, offset, bytes(tiling.slab_columns(slab)), SLAB_SLOTS)
}

/// A word for each warp of consumer number `group`, for votes on skipping.
#[inline(always)]
pub fn votes(group: u32) -> u32 {
    shared::base() + VOTES_OFFSET + group * VOTES_BYTES
}

/// Three words that only the scheduler warp uses.
#[inline(always)]
pub fn scheduler_words() -> [Word; 3] {
    // SAFETY: they are kept for this.
    [0, 4, 8].map(|offset| unsafe { Word::at(shared::base() + VALIDATOR_OFFSET + offset) })
}

/// Where the warps of this block leave their parts of each row, or of each tile's scores.
#[inline(always)]
pub fn warp_inbox(p: &Params) -> u32 {
    shared::base() + p.rings.warp_inbox
}

/// Where the blocks of the cluster leave their parts of this block's rows.
#[inline(always)]
pub fn cluster_inbox(p: &Params) -> u32 {
    shared::base() + p.rings.cluster_inbox
}

/// Ends a phase when every cluster inbox of the cluster is ready.
#[inline(always)]
pub fn inboxes_open() -> Barrier {
    barrier(INBOX)
}

/// Ends a phase when this block's cluster inbox has all its parts.
#[inline(always)]
pub fn inbox_filled() -> Barrier {
    barrier(INBOX + 1)
}
