//! Which keys a query sees, and so which tiles have to be read.

use fmha_abi::Rules;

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

    /// What any query from the first to the last of `tokens` sees. No edge moves back from one query
    /// to the next, and each query sees its own position, so the ranges leave no gaps.
    #[inline(always)]
    pub fn from_tokens(rules: &Rules, tokens: [u32; 2], q_len: u32, keys: u32) -> Self {
        let first = Self::from_position(rules, position(rules, tokens[0], q_len, keys), keys);
        let last = Self::from_position(rules, position(rules, tokens[1], q_len, keys), keys);
        Self { start: first.start, ..last }
    }

    /// Keys that both this query and a `later` one see.
    #[inline(always)]
    pub fn shared_with(self, later: Self) -> Self {
        Self { start: later.start, ..self }
    }

    /// Whether `key` is in the set.
    #[inline(always)]
    pub fn contains(self, key: u32) -> bool {
        (key < self.prefix_end) | ((self.start <= key) & (key < self.end))
    }

    /// Which of the 32 keys from `first` on are in the set, the first in the lowest bit.
    #[inline(always)]
    pub fn bits(self, first: u32) -> u32 {
        let from = |key: u32| u32::MAX.unbounded_shl(key.saturating_sub(first));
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
    /// The position of tile `index` among all the tiles of the sequence.
    #[inline(always)]
    pub fn position(self, index: u32) -> u32 {
        index + if index < self.leading { 0 } else { self.skipped }
    }
}
