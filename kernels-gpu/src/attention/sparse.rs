//! Lists of keys, and the compressed pool.
//!
//! A sparse kernel's tiles run over *slots*: first the compressed pool's, and then the cache's. A slot
//! is an entry or a key; or, where that part has a list, a place in the list, which *picks* one.
//! To the schedule, the pool is only a prefix that every window keeps.

use fmha_abi::{List, Params, Tiling};

use super::fragment;
use super::rows::OwnRows;
use super::tables::WORD_KEYS;
use super::visible::Visible;
use crate::ptx::{global, warp};

/// What a slot picks when it has no key that its query sees.
pub const NO_KEY: u32 = u32::MAX;

/// Words of slots in a sparse kernel's tile.
const WORDS: usize = 2;

/// Whether each block of rows lies within one token, as lists need.
#[inline(always)]
pub fn is_by_token(p: &Params, tiling: Tiling) -> bool {
    tiling.sparse && p.token_blocks.get() != 0
}

/// How many entries of the pool the query at `position` sees: those whose tokens have all come.
#[inline(always)]
pub fn complete_entries(p: &Params, position: i32, keys: u32) -> u32 {
    let tokens = ((position + 1).max(0) as u32).min(keys);
    p.compressed.ratio.div_rem(tokens).0.min(p.compressed.capacity)
}

/// The part of the slots that a tile lies in.
#[derive(Clone, Copy)]
pub struct Part {
    /// Whether it is the compressed pool.
    pub is_compressed: bool,
    /// Its first slot.
    pub origin: u32,
    list: List,
}

impl Part {
    /// The one that has `slot`.
    #[inline(always)]
    pub fn of(p: &Params, tiling: Tiling, slot: u32) -> Self {
        match tiling.sparse {
            true if slot < p.compressed_slots => {
                Self { is_compressed: true, origin: 0, list: p.compressed.list }
            }
            true => Self { is_compressed: false, origin: p.compressed_slots, list: p.list },
            false => Self { is_compressed: false, origin: 0, list: List { given: 0, ..p.list } },
        }
    }

    /// Whether it has a list.
    #[inline(always)]
    pub fn is_listed(self) -> bool {
        self.list.given != 0
    }

    /// What the list has for `N` words of slots from `first_slot` on, a lane for each slot. The list is not
    /// trusted.
    #[inline(always)]
    pub fn picks<const N: usize>(self, own: OwnRows, first_slot: u32) -> [u32; N] {
        let (p, row) = (own.p, own.rows.get(own.p, 0));
        let visible = match self.is_compressed {
            true => Visible::first(complete_entries(p, own.position(row), own.keys)),
            false => Visible::from_position(&p.rules, own.position(row), own.keys),
        };
        let (list, first) =
            (row.address(&self.list.tensor), first_slot - self.origin + warp::lane());
        core::array::from_fn(
            #[inline(always)]
            |word| {
                let nth = first + word as u32 * WORD_KEYS;
                let exists = nth < self.list.len;
                // SAFETY: each query has a list of this length.
                let key = unsafe { global::load_if::<32>(exists, list + u64::from(nth) * 4) };
                if exists & visible.contains(key) { key } else { NO_KEY }
            },
        )
    }
}

/// The keys behind a warp's scores, spread over its lanes.
#[derive(Clone, Copy)]
pub struct Picks {
    keys: [u32; WORDS],
    /// Whether they came from a list. If not they are the slots themselves, up to the last key.
    pub are_listed: bool,
}

impl Picks {
    /// Those from `first_slot` on.
    #[inline(always)]
    pub fn new(own: OwnRows, first_slot: u32) -> Self {
        let part = Part::of(own.p, own.tiling, first_slot);
        if part.is_listed() {
            return Self { keys: part.picks(own, first_slot), are_listed: true };
        }
        let slots = [0, WORD_KEYS].map(|first| first_slot + first + warp::lane());
        Self {
            keys: slots.map(|slot| if slot < own.keys { slot } else { NO_KEY }),
            are_listed: false,
        }
    }

    /// Whether this lane's slots have keys, as far as a list decides that.
    #[inline(always)]
    pub fn are_all_there(self) -> bool {
        !self.are_listed | (self.keys[0].max(self.keys[1]) != NO_KEY)
    }

    /// Which of 32 slots have a key, the first in the lowest bit.
    #[inline(always)]
    pub fn word(self, index: usize) -> u32 {
        warp::ballot(self.keys[index] != NO_KEY)
    }

    /// The key that lies `offset` past this thread's first column.
    #[inline(always)]
    pub fn key(self, offset: u32) -> u32 {
        let lane = fragment::first_column(fragment::place()) + offset % WORD_KEYS;
        warp::from_lane(self.keys[(offset / WORD_KEYS) as usize], lane)
    }
}
