//! The bias and the mask: tables in global memory with an entry for each query and key.

use super::element::Element;
use super::fragment::{self, Fragment};
use super::rows::OwnRows;
use super::sparse::{NO_KEY, Picks};
use crate::ptx::{global, math};

/// Keys in a word of the mask.
pub const WORD_KEYS: u32 = 32;

/// A thread's way to the tables, for its two rows.
pub trait Tables {
    /// Adds the bias to the scores of the tile at `first_key`.
    fn add_bias<E: Element, const STEPS: usize>(
        &mut self,
        tile: &mut Fragment<STEPS>,
        first_key: u32,
    );

    /// Word `index` of a row's mask for that tile, with the first key in the lowest bit. Only the
    /// bits of this thread's columns count.
    fn mask_word(&self, half: usize, first_key: u32, index: usize) -> u32;

    /// The keys of that tile, if they need not follow one another.
    #[inline(always)]
    fn picks(&self) -> Option<Picks> {
        None
    }
}

/// Word `index` of a row of the mask, counted from the one that holds `first_key`.
#[inline(always)]
pub fn load_mask_word(own: OwnRows, half: usize, first_key: u32, index: usize) -> u32 {
    let exists = first_key + index as u32 * WORD_KEYS < own.keys;
    let row = own.get(half).table_address(&own.p.mask);
    // SAFETY: a row has a bit for each key.
    unsafe {
        global::load_if::<32>(exists, row + u64::from(first_key / WORD_KEYS) * 4 + index as u64 * 4)
    }
}

/// Reads one tile's entries when they are needed, and holds no registers for them meanwhile.
pub struct Direct<'a> {
    own: OwnRows<'a>,
    picks: Option<Picks>,
}

impl<'a> Direct<'a> {
    /// For the scores from `first_slot` on.
    #[inline(always)]
    pub fn new(own: OwnRows<'a>, first_slot: u32) -> Self {
        Self {
            own,
            picks: if own.tiling.sparse { Some(Picks::new(own, first_slot)) } else { None },
        }
    }

    #[inline(always)]
    fn add_values<const BITS: u32, const STEPS: usize>(
        &self,
        tile: &mut Fragment<STEPS>,
        half: usize,
        first_key: u32,
        widen: impl Fn(u32) -> f32,
    ) {
        let own_key = first_key + fragment::first_column(fragment::place());
        let (room, bytes) = (self.own.keys.saturating_sub(own_key), u64::from(BITS / 8));
        let row = self.own.get(half).table_address(&self.own.p.bias.tensor);
        let own_first = row + u64::from(own_key) * bytes;
        tile.update(
            half,
            #[inline(always)]
            |score, offset| {
                let (exists, address) = match self.picks {
                    None => (offset < room, own_first + u64::from(offset) * bytes),
                    Some(picks) => {
                        let key = picks.key(offset);
                        (key != NO_KEY, row + u64::from(key) * bytes)
                    }
                };
                // SAFETY: a row has a value for each key.
                math::add_bias(score, widen(unsafe { global::load_if::<BITS>(exists, address) }))
            },
        );
    }
}

impl Tables for Direct<'_> {
    #[inline(always)]
    fn add_bias<E: Element, const STEPS: usize>(
        &mut self,
        tile: &mut Fragment<STEPS>,
        first_key: u32,
    ) {
        // A branch for each row keeps ptxas from running out of registers with all loads at once.
        for half in 0..2 {
            if math::opaque(self.own.p.bias.element_bytes) == 4 {
                self.add_values::<32, _>(tile, half, first_key, f32::from_bits);
            } else {
                self.add_values::<16, _>(tile, half, first_key, |bits| E::widen(bits as u16));
            }
        }
    }

    #[inline(always)]
    fn mask_word(&self, half: usize, first_key: u32, index: usize) -> u32 {
        let picks = match self.picks {
            Some(picks) if picks.are_listed => picks,
            // Only a tile that lies within one word starts inside it.
            _ => {
                return load_mask_word(self.own, half, first_key, index) >> (first_key % WORD_KEYS);
            }
        };
        let (row, mut bits) = (self.own.get(half).table_address(&self.own.p.mask), 0);
        for nth in 0..math::opaque(8) {
            math::keep_rolled();
            let offset = fragment::offset(nth / 4, nth as usize % 4);
            let key = picks.key(index as u32 * WORD_KEYS + offset % WORD_KEYS);
            // SAFETY: a row has a bit for each key.
            let word = unsafe {
                global::load_if::<32>(key != NO_KEY, row + u64::from(key / WORD_KEYS) * 4)
            };
            bits |= ((word >> (key % WORD_KEYS)) & 1) << offset;
        }
        bits << fragment::first_column(fragment::place())
    }

    #[inline(always)]
    fn picks(&self) -> Option<Picks> {
        self.picks
    }
}
