//! From weighted sums to the output and the LSE.

use core::marker::PhantomData;

use fmha_abi::DecodeParams;

use super::element::Element;
use super::fragment::{self, QUAD, STEP_COLUMNS};
use super::rows::Row;
use super::softmax::Mass;
use crate::ptx::global;

/// A thread's part of an output row whose keys have all been seen.
pub struct Output<E> {
    address: u64,
    /// Columns from `address` to the end of the row. Past the end it is negative.
    room: i32,
    factor: f32,
    element: PhantomData<E>,
}

impl<E: Element> Output<E> {
    /// Closes the row's softmax, for a thread that writes from `quartet` on. The one with quartet 0
    /// writes the LSE. This is the only place where the sink comes in.
    #[inline(always)]
    pub fn new(p: &DecodeParams, row: Row, mass: Mass, quartet: u32) -> Self {
        let (factor, lse) = mass.close::<E>(row.lookup(&p.sinks, f32::NEG_INFINITY));
        if quartet == 0 && p.lse.address != 0 {
            // SAFETY: the row exists.
            unsafe { global::store_u32(row.address(&p.lse), lse.to_bits()) };
        }
        let column = quartet / QUAD * STEP_COLUMNS + fragment::first_column(quartet % QUAD);
        let address = row.address(&p.out) + u64::from(column) * 2;
        Self { address, room: p.v.dim as i32 - column as i32, factor, element: PhantomData }
    }

    /// Writes the quartet that lies `step` steps on.
    #[inline(always)]
    pub fn write(&self, step: u32, sums: [f32; 4]) {
        for index in [0, 2] {
            let offset = fragment::offset(step, index);
            let pair = E::pack(sums[index] * self.factor, sums[index + 1] * self.factor);
            if (offset as i32) < self.room {
                // SAFETY: the row exists and has this column.
                unsafe { global::store_u32(self.address + u64::from(offset) * 2, pair) };
            }
        }
    }
}
