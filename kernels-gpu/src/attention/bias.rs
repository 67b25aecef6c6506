//! The caller's bias and masks: tensors in global memory with an entry for each query and key.

use super::mask::{ColumnKeys, NO_KEY, WORD_KEYS, mask};
use super::pack_gqa::ThreadRows;
use crate::arch::element::Element;
use crate::arch::{global, math};
use crate::kernel::Kernel;
use crate::tile::{self, Fragment, STEP};

/// A thread's way to the bias and the mask of one KV tile, for its two rows.
pub trait BiasAndMask {
    /// Adds the bias to the scores.
    fn add_bias<const STEPS: usize>(&mut self, s: &mut Fragment<STEPS>);

    /// Word `index` of a row's mask, with the first key in the lowest bit. Only the bits of this thread's
    /// columns count.
    fn mask_word(&self, r: usize, index: usize) -> u32;

    /// The keys of the tile, if they need not follow one another.
    fn column_keys(&self) -> Option<ColumnKeys> {
        None
    }
}

/// Word `index` of a row of the mask, counted from the one that holds `first_key`. There must be a mask.
pub fn load_mask_word<K: Kernel>(
    rows: ThreadRows<K>,
    r: usize,
    first_key: u32,
    index: usize,
) -> u32 {
    let exists = first_key + index as u32 * WORD_KEYS < rows.keys();
    let row = rows.get(r).unpacked_address(&rows.params().mask);
    let address = row + u64::from(first_key / WORD_KEYS) * 4 + index as u64 * 4;
    // SAFETY: a row has a bit for each key.
    unsafe { global::load_if::<32>(exists, address) }
}

/// Hides what the tail mask hides of the tile at `first_key`.
pub fn apply_tail_mask<K: Kernel, const STEPS: usize>(
    rows: ThreadRows<K>,
    s: &mut Fragment<STEPS>,
    first_key: u32,
) {
    let tail = &rows.params().tail_mask;
    // The bit of the tile's first key. It is negative before the tail, where no key is hidden.
    let first_bit = (first_key + tail.keys) as i32 - rows.keys() as i32;
    if first_bit + (STEPS as u32 * STEP) as i32 <= 0 {
        return;
    }
    mask(s, |r, index| {
        let row = rows.get(r).address(&tail.tensor);
        let [low, high] = [0, 1].map(|next| {
            let word = (first_bit.div_euclid(WORD_KEYS as i32) + index as i32 + next) as u32;
            // SAFETY: each query has a row of so many words.
            let bits =
                unsafe { global::load_if::<32>(word < tail.words, row + u64::from(word) * 4) };
            u64::from(if word < tail.words { bits } else { u32::MAX })
        });
        ((high << WORD_KEYS | low) >> (first_bit as u32 % WORD_KEYS)) as u32
    });
}

/// Reads the entries when they are needed, and holds no registers for them meanwhile.
pub struct OnDemand<'a, K> {
    rows: ThreadRows<'a, K>,
    first_key: u32,
    keys: Option<ColumnKeys>,
}

impl<'a, K: Kernel> OnDemand<'a, K> {
    /// For the tile at `first_key`, or in a sparse kernel for the one with these `keys`.
    pub fn new(rows: ThreadRows<'a, K>, first_key: u32, keys: Option<ColumnKeys>) -> Self {
        Self { rows, first_key, keys }
    }

    /// The same for the rows of the warp's fragment number `index`.
    #[cfg(feature = "sm80")]
    pub fn of_fragment(self, index: usize) -> Self {
        Self { rows: self.rows.of_fragment(index), ..self }
    }

    fn add_row<const BITS: u32, const STEPS: usize>(
        &self,
        s: &mut Fragment<STEPS>,
        r: usize,
        widen: impl Fn(u32) -> f32,
    ) {
        let own_key = self.first_key + tile::first_column();
        let (room, bytes) = (self.rows.keys().saturating_sub(own_key), u64::from(BITS / 8));
        let row = self.rows.get(r).unpacked_address(&self.rows.params().bias.tensor);
        let own_first = row + u64::from(own_key) * bytes;
        s.update(r, |score, offset| {
            let (exists, address) = match self.keys {
                None => (offset < room, own_first + u64::from(offset) * bytes),
                Some(keys) => {
                    let key = keys.key(offset);
                    (key != NO_KEY, row + u64::from(key) * bytes)
                }
            };
            // SAFETY: a row has a value for each key.
            math::add_bias(score, widen(unsafe { global::load_if::<BITS>(exists, address) }))
        });
    }
}

impl<K: Kernel> BiasAndMask for OnDemand<'_, K> {
    fn add_bias<const STEPS: usize>(&mut self, s: &mut Fragment<STEPS>) {
        // A branch for each row keeps ptxas from running out of registers with all loads at once.
        for r in 0..2 {
            if math::opaque(self.rows.params().bias.element_bytes) == 4 {
                self.add_row::<32, _>(s, r, f32::from_bits);
            } else {
                self.add_row::<16, _>(s, r, |bits| K::Element::widen(bits as u16));
            }
        }
    }

    fn mask_word(&self, r: usize, index: usize) -> u32 {
        let keys = match self.keys {
            Some(keys) if keys.is_listed() => keys,
            // Only a tile that lies within one word starts inside it.
            _ => {
                let word = load_mask_word(self.rows, r, self.first_key, index);
                return word >> (self.first_key % WORD_KEYS);
            }
        };
        let (row, mut bits) = (self.rows.get(r).unpacked_address(&self.rows.params().mask), 0);
        for nth in 0..math::opaque(8) {
            math::keep_rolled();
            let offset = tile::column_offset(nth / 4, nth as usize % 4);
            let key = keys.key(index as u32 * WORD_KEYS + offset % WORD_KEYS);
            let address = row + u64::from(key / WORD_KEYS) * 4;
            // SAFETY: a row has a bit for each key.
            let word = unsafe { global::load_if::<32>(key != NO_KEY, address) };
            bits |= ((word >> (key % WORD_KEYS)) & 1) << offset;
        }
        bits << tile::first_column()
    }

    fn column_keys(&self) -> Option<ColumnKeys> {
        self.keys
    }
}
