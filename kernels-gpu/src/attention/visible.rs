//! Which keys a query sees, and so which tiles have to be read.

use core::ops::Range;

use fmha_abi::{Params, Rules, Tiling};

use super::sparse;

use crate::ptx::math;

/// A set of keys: those before `prefix_end`, and those in `start..end`.
#[derive(Clone, Copy, Default)]
pub struct Visible {
    prefix_end: u32,
    start: u32,
    end: u32,
}

/// Where query `token` of `q_len` stands among `keys` keys. It may stand before the first.
#[inline(always)]
pub fn position(rules: &Rules, token: u32, q_len: u32, keys: u32) -> i32 {
    token as i32 + if rules.bottom_right != 0 { keys as i32 - q_len as i32 } else { 0 }
}

impl Visible {
    /// The first `count` keys.
    #[inline(always)]
    pub fn first(count: u32) -> Self {
        Self { prefix_end: 0, start: 0, end: count }
    }

    /// What the query at `position` sees of `keys` keys.
    #[inline(always)]
    pub fn from_position(rules: &Rules, position: i32, keys: u32) -> Self {
        let reach = ((position + 1 + rules.right as i32).max(0) as u32).min(keys);
        let (mut start, mut end) = ((position - rules.left as i32).max(0) as u32, reach);
        if rules.chunk.get() != 0 {
            let place = position.max(0) as u32;
            let chunk_start = place - rules.chunk.div_rem(place).1;
            start = start.max(chunk_start);
            end = if position < 0 { 0 } else { end.min(chunk_start + rules.chunk.get()) };
        }
        Self { prefix_end: rules.prefix.min(reach), start, end }
    }

    /// The slots that the query at `position` reads. They are its keys, unless the kernel is
    /// [`sparse`].
    #[inline(always)]
    pub fn slots(p: &Params, tiling: Tiling, position: i32, keys: u32) -> Self {
        let keys_seen = Self::from_position(&p.rules, position, keys);
        if !tiling.sparse {
            return keys_seen;
        }
        let main = if p.list.given != 0 { Self::first(p.list.len) } else { keys_seen };
        let entries = match p.compressed.list.given {
            0 => sparse::complete_entries(p, position, keys),
            _ => p.compressed.list.len,
        };
        // The host allows a prefix or a pool, and never both.
        Self {
            prefix_end: main.prefix_end + entries,
            start: main.start + p.compressed_slots,
            end: main.end + p.compressed_slots,
        }
    }

    /// The slots that any query from the first to the last of `tokens` reads, and that all of them read.
    /// No edge moves back from one query to the next, and each sees its own position, so there are no gaps.
    #[inline(always)]
    pub fn to_any_and_all(
        p: &Params,
        tiling: Tiling,
        tokens: [u32; 2],
        q_len: u32,
        keys: u32,
    ) -> [Self; 2] {
        let first = Self::slots(p, tiling, position(&p.rules, tokens[0], q_len, keys), keys);
        let last = Self::slots(p, tiling, position(&p.rules, tokens[1], q_len, keys), keys);
        [Self { start: first.start, ..last }, Self { start: last.start, ..first }]
    }

    /// The keys that any query of a whole sequence sees, when there are no lists and no pool.
    #[inline(always)]
    pub fn to_sequence(rules: &Rules, q_len: u32, keys: u32) -> Self {
        let to = |token| Self::from_position(rules, position(rules, token, q_len, keys), keys);
        if q_len == 0 { Self::first(0) } else { Self { start: to(0).start, ..to(q_len - 1) } }
    }

    /// How many keys are in the set.
    #[inline(always)]
    pub fn count(self) -> u32 {
        self.prefix_end + self.end.saturating_sub(self.start.max(self.prefix_end))
    }

    /// A smaller set that still has all of these keys that lie in `start..end`.
    #[inline(always)]
    pub fn within(self, [start, end]: [u32; 2]) -> Self {
        Self {
            prefix_end: self.prefix_end.min(end),
            // An empty range may start anywhere, and a tile there would be out of bounds.
            start: self.start.max(start).min(self.end),
            end: self.end.min(end),
        }
    }

    /// What lies in `start..end` of the set's first range, the prefix, or of its second.
    #[inline(always)]
    pub fn range_within(self, index: u32, [start, end]: [u32; 2]) -> Range<u32> {
        let whole = if index == 0 { 0..self.prefix_end } else { self.start..self.end };
        whole.start.max(start)..whole.end.min(end)
    }

    /// Whether `key` is in the set.
    #[inline(always)]
    pub fn contains(self, key: u32) -> bool {
        (key < self.prefix_end) | ((self.start <= key) & (key < self.end))
    }

    /// Which of the 32 keys from `first` on are in the set, the first in the lowest bit.
    #[inline(always)]
    pub fn bits(self, first: u32) -> u32 {
        let from = |key: u32| math::shift_left(u32::MAX, (key as i32 - first as i32).max(0) as u32);
        !from(self.prefix_end) | (from(self.start) & !from(self.end))
    }

    /// Whether one of the two ranges holds all `count` keys from `first` on.
    #[inline(always)]
    pub fn covers(self, first: u32, count: u32) -> bool {
        (first + count <= self.prefix_end) | ((self.start <= first) & (first + count <= self.end))
    }

    /// The tiles of `tile_keys` keys that hold any of the set.
    #[inline(always)]
    pub fn tiles(self, tile_keys: u32) -> Tiles {
        let leading = self.prefix_end.div_ceil(tile_keys);
        let resume = (self.start / tile_keys).max(leading);
        let trailing = self.end.div_ceil(tile_keys).saturating_sub(resume);
        Tiles { count: leading + trailing, leading, skipped: resume - leading }
    }
}

/// The tiles to read, numbered without the gap between prefix and window.
#[derive(Clone, Copy, Default)]
pub struct Tiles {
    /// How many there are.
    pub count: u32,
    leading: u32,
    skipped: u32,
}

impl Tiles {
    /// How many there are, if no more than `most` are counted behind the prefix.
    #[inline(always)]
    pub fn count_with_at_most(self, most: u32) -> u32 {
        self.count.min(self.leading + most)
    }

    /// The position of tile `index` among all the tiles of the sequence.
    #[inline(always)]
    pub fn position(self, index: u32) -> u32 {
        index + if index < self.leading { 0 } else { self.skipped }
    }
}
