//! Passes pieces of work from the scheduler to the other warps.

use core::mem::transmute;

use fmha_abi::Tiling;

use super::memory;
use super::ring::{Ring, Stage};
use crate::ptx::{block, shared, warp};
use crate::schedule::Piece;

/// A piece, or word that there are no more.
struct Message {
    piece: Piece,
    present: u32,
    _padding: u32,
}

type Words = [[f32; 4]; memory::PIECE_BYTES as usize / 16];

/// One warp's end of the ring of pieces. In decode, the first message is the scheduler's guess.
pub struct Pieces(Ring);

impl Pieces {
    /// Before the first message.
    #[inline(always)]
    pub fn new(tiling: Tiling) -> Self {
        Self(memory::piece_ring(tiling))
    }

    /// For consumers. In decode they pass over the guess, and wait for the previous kernel.
    #[inline(always)]
    pub fn of_consumer(tiling: Tiling) -> Self {
        let mut pieces = Self::new(tiling);
        if !tiling.is_prefill() {
            drop(pieces.0.await_stage());
            block::await_earlier_kernels();
        }
        pieces
    }

    /// Waits until there is room to send.
    #[inline(always)]
    pub fn await_demand(&self) {
        self.0.peek_vacancy();
    }

    /// Sends a piece, or word that there are no more.
    #[inline(always)]
    pub fn send(&mut self, piece: Option<Piece>) {
        let message = Message {
            present: u32::from(piece.is_some()),
            piece: piece.unwrap_or_default(),
            _padding: 0,
        };
        let vacancy = self.0.await_vacancy();
        if warp::lane() == 0 {
            // SAFETY: a message is all `u32`s, and the slot is empty.
            unsafe {
                for (index, four) in (0..).zip(&transmute::<Message, Words>(message)) {
                    shared::store_f32x4(vacancy.address + index * 16, *four);
                }
            }
            vacancy.filled.arrive_if(true);
        }
        warp::sync();
    }

    /// The next piece, and whether there is one. As an `Option` it would be copied under a condition,
    /// and ptxas would keep the last piece's registers for the other case.
    #[inline(always)]
    pub fn receive(&mut self) -> (Piece, bool) {
        self.receive_holding_slot().0
    }

    /// Likewise, but its slot stays taken until the stage is dropped.
    #[inline(always)]
    pub fn receive_holding_slot(&mut self) -> ((Piece, bool), Stage) {
        let stage = self.0.await_stage();
        // SAFETY: the slot holds a message.
        let message = unsafe {
            let words = core::array::from_fn(|index| {
                shared::load_f32x4(stage.address() + index as u32 * 16)
            });
            transmute::<Words, Message>(words)
        };
        warp::sync();
        ((message.piece, message.present != 0), stage)
    }
}
