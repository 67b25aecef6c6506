//! The bias and the mask: tables in global memory with an entry for each query and key.

use fmha_abi::{Params, Tensor, Tiling};

use super::element::Element;
use super::fragment::{self, Fragment};
use super::rows::Rows;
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

    /// Word `index` of a row's mask for that tile, with the first key in the lowest bit.
    fn mask_word(&self, half: usize, first_key: u32, index: usize) -> u32;
}

/// Reads the tables when they are needed, and holds no registers meanwhile.
#[derive(Clone, Copy)]
pub struct Direct<'a> {
    /// The kernel's parameters.
    pub p: &'a Params,
    /// The kernel's tiling.
    pub tiling: Tiling,
    /// The rows of the block.
    pub rows: Rows,
    /// Keys in their sequence. The tables are not read past them.
    pub keys: u32,
}

impl Direct<'_> {
    /// Where one of this thread's rows starts in `table`.
    #[inline(always)]
    pub fn row(self, table: &Tensor, half: usize) -> u64 {
        self.rows.get(self.p, fragment::row(self.tiling, half)).table_address(table)
    }

    /// Word `index` of the mask's row at `row`, counted from the one that holds `first_key`.
    #[inline(always)]
    pub fn load_mask_word(self, row: u64, first_key: u32, index: usize) -> u32 {
        let exists = first_key + index as u32 * WORD_KEYS < self.keys;
        let address = row + u64::from(first_key / WORD_KEYS) * 4 + index as u64 * 4;
        // SAFETY: a row has a bit for each key.
        unsafe { global::load_if::<32>(exists, address) }
    }

    #[inline(always)]
    fn add_values<const BITS: u32, const STEPS: usize>(
        self,
        tile: &mut Fragment<STEPS>,
        half: usize,
        first_key: u32,
        widen: impl Fn(u32) -> f32,
    ) {
        let own_key = first_key + fragment::first_column(fragment::place());
        let (room, bytes) = (self.keys.saturating_sub(own_key), u64::from(BITS / 8));
        let row = self.row(&self.p.bias.tensor, half) + u64::from(own_key) * bytes;
        tile.update(half, |score, offset| {
            // SAFETY: a row has a value for each key.
            let bits =
                unsafe { global::load_if::<BITS>(offset < room, row + u64::from(offset) * bytes) };
            math::add(score, widen(bits))
        });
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
            if math::opaque(self.p.bias.element_bytes) == 4 {
                self.add_values::<32, _>(tile, half, first_key, f32::from_bits);
            } else {
                self.add_values::<16, _>(tile, half, first_key, |bits| E::widen(bits as u16));
            }
        }
    }

    #[inline(always)]
    fn mask_word(&self, half: usize, first_key: u32, index: usize) -> u32 {
        // Only a tile that lies within one word starts inside it.
        self.load_mask_word(self.row(&self.p.mask, half), first_key, index)
            >> (first_key % WORD_KEYS)
    }
}
