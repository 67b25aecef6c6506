//! Rotary position embedding (RoPE): each pair of columns turns by an angle that grows with the position.

use core::array;

use fmha_abi::{PIECE_COLUMNS, Rope};

use crate::arch::element::Element;
use crate::arch::global;
use crate::arch::math::fma;

/// Two values that are NaN in either type.
pub const NAN: u32 = 0x7fff_7fff;

const PAIRS: usize = PIECE_COLUMNS as usize / 2;

/// Two vectors of a row that hold whole pairs, so that no lane needs another's and Q can turn in place.
#[derive(Clone, Copy)]
pub struct Piece {
    /// Their numbers in the row.
    pub vectors: [u32; 2],
    /// Its number among the pieces that turn, if it is one.
    turning: Option<u32>,
}

impl Piece {
    /// Piece `number` of a row that turns from its piece `first` on.
    pub fn new(rope: &Rope, first: u32, number: u32) -> Self {
        let turning = number.checked_sub(first).filter(|&nth| nth < rope.pieces);
        let vectors = match turning {
            Some(nth) if rope.is_interleaved == 0 => {
                [0, rope.pieces].map(|half| 2 * first + half + nth)
            }
            _ => [2 * number, 2 * number + 1],
        };
        Self { vectors, turning }
    }

    /// Its `values` as they are at a `position`. One that the tables lack makes them NaN.
    ///
    /// # Safety
    /// `rope` is among the parameters.
    pub unsafe fn rotate<E: Element>(
        self,
        rope: &Rope,
        position: i32,
        values: [[u32; 4]; 2],
    ) -> [[u32; 4]; 2] {
        let Some(nth) = self.turning else { return values };
        if position as u32 >= rope.positions {
            return [[NAN; 4]; 2];
        }
        let row = u64::from(position as u32) * rope.stride;
        // SAFETY: the tables have that row, with an entry for each pair.
        let [cos, sin] =
            [rope.cos, rope.sin].map(|table| unsafe { load::<E>(rope, table + row, nth) });
        let turn = |pair: usize, [x, y]: [f32; 2]| {
            [fma(x, cos[pair], -(y * sin[pair])), fma(x, sin[pair], y * cos[pair])]
        };
        if rope.is_interleaved != 0 {
            return array::from_fn(|vector| {
                array::from_fn(|word| {
                    let [x, y] = turn(4 * vector + word, E::unpack(values[vector][word]));
                    E::pack(x, y)
                })
            });
        }
        let [x, y] = values.map(widen::<E>);
        let turned: [_; PAIRS] = array::from_fn(|pair| turn(pair, [x[pair], y[pair]]));
        [0, 1].map(|half| {
            array::from_fn(|word| E::pack(turned[2 * word][half], turned[2 * word + 1][half]))
        })
    }
}

/// The entries of piece `nth` in a `row` of a table.
///
/// # Safety
/// The row has them.
unsafe fn load<E: Element>(rope: &Rope, row: u64, nth: u32) -> [f32; PAIRS] {
    let is_f32 = rope.is_f32 != 0;
    let address = row + u64::from(nth * PAIRS as u32) * if is_f32 { 4 } else { 2 };
    // SAFETY: the caller's promise.
    let words = unsafe {
        [
            global::load_u32x4_if::<true>(true, address),
            global::load_u32x4_if::<true>(is_f32, address + 16),
        ]
    };
    let narrow = widen::<E>(words[0]);
    array::from_fn(
        |pair| if is_f32 { f32::from_bits(words[pair / 4][pair % 4]) } else { narrow[pair] },
    )
}

fn widen<E: Element>(words: [u32; 4]) -> [f32; PAIRS] {
    array::from_fn(|index| E::unpack(words[index / 2])[index % 2])
}
