//! Which keys a query sees, and so which KV tiles have to be read.
//!
//! A *column* of S is usually a key. In a sparse kernel the columns run first through the compressed pool,
//! and then through the cache. Where either has a list, a column is a place in that list. To the scheduler
//! the pool is only a prefix that every window keeps.

use core::ops::Range;

use fmha_abi::{MaskRules, Scores};

use super::pack_gqa::position;
use crate::arch::{global, math, warp};
use crate::kernel::{Kernel, Params};
use crate::tile::{self, Fragment, own_columns_before};

/// Columns in a word of mask bits.
pub const WORD_KEYS: u32 = 32;

/// Words that cover the widest tile.
const MAX_WORDS: usize = 4;

/// Stands for a column that has no key that its query sees.
pub const NO_KEY: u32 = u32::MAX;

/// A set of keys, or of columns: those before `prefix_end`, and those in `start..end`.
#[derive(Clone, Copy)]
pub struct KeySet {
    prefix_end: u32,
    start: u32,
    end: u32,
}

/// How many entries of the pool the query at `position` sees: those whose tokens have all come.
pub fn complete_entries(params: &Params, position: i32, keys: u32) -> u32 {
    let tokens = ((position + 1).max(0) as u32).min(keys);
    params.compressed.ratio.div_rem(tokens).0.min(params.compressed.capacity)
}

/// For each of these `positions`, the furthest end of a sequence's ranges that hold it, or zero. Any two numbers
/// are a range.
pub fn range_ends<K: Kernel, const N: usize>(
    params: &Params,
    sequence: u32,
    positions: impl FnOnce() -> [i32; N],
) -> [i32; N] {
    let (ranges, mut furthest) = (&params.ranges, [0; N]);
    if K::CONFIG.scores != Scores::Full {
        return furthest;
    }
    let (positions, mut left) = (positions(), ranges.count);
    while left > 0 {
        math::keep_rolled();
        left -= 1;
        let index = sequence.min(params.batch - 1) * ranges.count + left;
        let address = ranges.address + u64::from(index) * 8;
        // SAFETY: each sequence has so many.
        let [start, end] =
            [0, 4].map(|offset| unsafe { global::load_u32_cached(address + offset) } as i32);
        for (furthest, position) in furthest.iter_mut().zip(&positions) {
            *furthest = if (start <= *position) & (*position < end) {
                end.max(*furthest)
            } else {
                *furthest
            };
        }
    }
    furthest
}

impl KeySet {
    /// The first `count` keys.
    pub fn first(count: u32) -> Self {
        Self { prefix_end: 0, start: 0, end: count }
    }

    /// What the query at `position` sees of `keys` keys. Its right edge is at least the [end of its ranges](range_ends).
    pub fn seen_from(rules: &MaskRules, position: i32, range_end: i32, keys: u32) -> Self {
        let reach = ((position + 1 + rules.right as i32).max(range_end) as u32).min(keys);
        let (mut start, mut end) = ((position - rules.left as i32).max(0) as u32, reach);
        if math::opaque(rules.chunk.get()) != 0 {
            let place = position.max(0) as u32;
            let chunk_start = place - rules.chunk.div_rem(place).1;
            start = start.max(chunk_start);
            end = if position < 0 { 0 } else { end.min(chunk_start + rules.chunk.get()) };
        }
        Self { prefix_end: rules.prefix.min(reach), start, end }
    }

    /// The columns that the query at `position` reads, likewise.
    pub fn columns<K: Kernel>(params: &Params, position: i32, range_end: i32, keys: u32) -> Self {
        let seen = Self::seen_from(&params.rules, position, range_end, keys);
        if !K::CONFIG.sparse {
            return seen;
        }
        let main = if params.list.given != 0 { Self::first(params.list.len) } else { seen };
        let entries = match params.compressed.list.given {
            0 => complete_entries(params, position, keys),
            _ => params.compressed.list.len,
        };
        // The host allows a prefix or a pool, and never both.
        Self {
            prefix_end: main.prefix_end + entries,
            start: main.start + params.compressed_columns,
            end: main.end + params.compressed_columns,
        }
    }

    /// The columns that any query from the first to the last of `tokens` reads, and that all of them read.
    /// No edge moves back from one query to the next, and each sees its own position, so there are no gaps.
    ///
    /// Ranges matter only if their `sequence` is given. They add nothing to what its very last query sees.
    pub fn union_and_intersection<K: Kernel>(
        params: &Params,
        sequence: Option<u32>,
        tokens: [u32; 2],
        q_len: u32,
        keys: u32,
    ) -> [Self; 2] {
        let [first, last] = tokens.map(|token| position(&params.rules, token, q_len, keys));
        let end = sequence.map_or(0, |sequence| range_ends::<K, 1>(params, sequence, || [last])[0]);
        let first = Self::columns::<K>(params, first, 0, keys);
        let last = Self::columns::<K>(params, last, end, keys);
        [Self { start: first.start, ..last }, Self { start: last.start, ..first }]
    }

    /// The keys that any query of a whole sequence sees, when there are no lists and no pool.
    pub fn of_sequence(rules: &MaskRules, q_len: u32, keys: u32) -> Self {
        let of = |token| Self::seen_from(rules, position(rules, token, q_len, keys), 0, keys);
        if q_len == 0 { Self::first(0) } else { Self { start: of(0).start, ..of(q_len - 1) } }
    }

    /// How many keys are in the set.
    pub fn count(self) -> u32 {
        self.prefix_end + self.end.saturating_sub(self.start.max(self.prefix_end))
    }

    /// What lies in `start..end` of the set's first range, the prefix, or of its second.
    pub fn range_within(self, index: u32, [start, end]: [u32; 2]) -> Range<u32> {
        let whole = if index == 0 { 0..self.prefix_end } else { self.start..self.end };
        whole.start.max(start)..whole.end.min(end)
    }

    /// Whether `key` is in the set.
    pub fn contains(self, key: u32) -> bool {
        (key < self.prefix_end) | ((self.start <= key) & (key < self.end))
    }

    /// Which of the 32 keys from `first` on are in the set, the first in the lowest bit.
    pub fn bits(self, first: u32) -> u32 {
        let from = |key: u32| math::shift_left(u32::MAX, (key as i32 - first as i32).max(0) as u32);
        !from(self.prefix_end) | (from(self.start) & !from(self.end))
    }

    /// Whether one of the two ranges holds all `count` keys from `first` on.
    pub fn covers(self, first: u32, count: u32) -> bool {
        (first + count <= self.prefix_end) | ((self.start <= first) & (first + count <= self.end))
    }

    /// The tiles of `tile_keys` keys that hold any of the set.
    pub fn tiles(self, tile_keys: u32) -> KvTiles {
        let leading = self.prefix_end.div_ceil(tile_keys);
        let resume = (self.start / tile_keys).max(leading);
        let trailing = self.end.div_ceil(tile_keys).saturating_sub(resume);
        KvTiles { count: leading + trailing, leading, skipped: resume - leading }
    }
}

/// The KV tiles to read, numbered without the gap between prefix and window.
#[derive(Clone, Copy)]
pub struct KvTiles {
    /// How many there are.
    pub count: u32,
    leading: u32,
    skipped: u32,
}

impl KvTiles {
    /// How many there are, if no more than `most` are counted behind the prefix.
    pub fn count_with_at_most(self, most: u32) -> u32 {
        self.count.min(self.leading + most)
    }

    /// Those of them that are in a list, which `rank` looks tiles up in. Positions are then places in it.
    pub fn listed(self, rank: impl Fn(u32) -> u32) -> Self {
        let resume = self.leading + self.skipped;
        let [leading, resume, end] = [self.leading, resume, self.count + self.skipped].map(rank);
        let (trailing, skipped) = (end.saturating_sub(resume), resume.saturating_sub(leading));
        Self { count: leading + trailing, leading, skipped }
    }

    /// The position of tile `index` among all the tiles of the sequence.
    pub fn position(self, index: u32) -> u32 {
        index + if index < self.leading { 0 } else { self.skipped }
    }
}

/// The keys behind the 64 columns of a sparse kernel's S, two in each lane.
#[derive(Clone, Copy)]
pub struct ColumnKeys {
    keys: [u32; 2],
    is_listed: bool,
}

impl ColumnKeys {
    /// Unless they came from a list, they are the columns themselves, up to the last key.
    ///
    /// # Safety
    /// Where there is a bias or a mask, each is [`NO_KEY`] or a key of the sequence.
    pub unsafe fn new(keys: [u32; 2], is_listed: bool) -> Self {
        Self { keys, is_listed }
    }

    /// For plain scores, which ask only whether a column has a key: those whose bit is set in `present`.
    #[cfg(feature = "tma")]
    pub fn among<K: Kernel>(present: [u32; 2], is_listed: bool) -> Self {
        assert!(K::CONFIG.scores == Scores::Plain);
        let key = |word: u32| if word >> warp::lane() & 1 != 0 { 0 } else { NO_KEY };
        Self { keys: present.map(key), is_listed }
    }

    /// Whether they came from a list.
    pub fn is_listed(self) -> bool {
        self.is_listed
    }

    /// Whether this lane's columns have keys, as far as a list decides that.
    pub fn has_no_gap(self) -> bool {
        !self.is_listed | (self.keys[0].max(self.keys[1]) != NO_KEY)
    }

    /// The key that lies `offset` past this thread's first column.
    pub fn key(self, offset: u32) -> u32 {
        let lane = tile::first_column() + offset % WORD_KEYS;
        warp::from_lane(self.keys[(offset / WORD_KEYS) as usize], lane)
    }

    /// Masks the columns that have no key.
    pub fn mask<const STEPS: usize>(self, s: &mut Fragment<STEPS>) {
        let mut words = [u32::MAX; MAX_WORDS];
        for index in 0..STEPS.div_ceil(2) {
            words[index] = warp::ballot(self.keys[index] != NO_KEY);
        }
        mask(s, |_, word| words[word]);
    }
}

/// Sets to -inf the scores whose bit is clear, where `bits(r, word)` covers 32 columns of a row.
pub fn mask<const STEPS: usize>(s: &mut Fragment<STEPS>, bits: impl Fn(usize, usize) -> u32) {
    let first_column = tile::first_column();
    for r in 0..2 {
        let mut words = [0; MAX_WORDS];
        for word in 0..STEPS.div_ceil(2) {
            words[word] = bits(r, word) >> first_column;
        }
        s.update(r, |score, offset| {
            let seen = words[(offset / WORD_KEYS) as usize] & (1 << (offset % WORD_KEYS)) != 0;
            if seen { score } else { f32::NEG_INFINITY }
        });
    }
}

/// Sets to -inf the scores of the tile at `first_key` that lie outside what each row has `seen`.
///
/// The bits stand for this thread's own columns only, so one instruction makes predicates of many.
pub fn mask_outside<const STEPS: usize>(
    s: &mut Fragment<STEPS>,
    first_key: u32,
    seen: [KeySet; 2],
) {
    const { assert!(4 * STEPS <= u32::BITS as usize) };
    let own_key = (first_key + tile::first_column()) as i32;
    let from = |key: u32| {
        math::shift_left(u32::MAX, own_columns_before((key as i32 - own_key).max(0) as u32))
    };
    for (r, KeySet { prefix_end, start, end }) in seen.into_iter().enumerate() {
        let bits = math::opaque(!from(prefix_end) | (from(start) & !from(end)));
        s.update(r, |score, offset| {
            if bits & (1 << own_columns_before(offset)) != 0 { score } else { f32::NEG_INFINITY }
        });
    }
}
