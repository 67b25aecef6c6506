//! Passes pieces of work from the scheduler to the other warps.

use core::mem::{offset_of, transmute};

use fmha_abi::Tiling;

use super::memory;
use super::ring::{Ring, Stage};
use crate::attention::softmax::Mass;
use crate::ptx::{block, shared, warp};
use crate::schedule::Piece;

/// A piece, or word that there are no more.
struct Message {
    piece: Piece,
    present: u32,
    /// 1 when the input of the piece before this one was found valid.
    last_was_valid: u32,
}

type Words = [[f32; 4]; memory::PIECE_BYTES as usize / 16];

impl Message {
    /// # Safety
    /// The slot at `address` holds a message.
    #[inline(always)]
    unsafe fn load(address: u32) -> Self {
        // SAFETY: the caller's promise.
        let message = unsafe {
            let words =
                core::array::from_fn(|index| shared::load_f32x4(address + index as u32 * 16));
            transmute::<Words, Message>(words)
        };
        warp::sync();
        message
    }
}

/// The slot of the scheduler's last message. Reading the piece back spares its registers meanwhile.
pub struct Sent(u32);

impl Sent {
    /// The piece. This comes before the next message is sent.
    #[inline(always)]
    pub fn piece(self) -> Piece {
        // SAFETY: only the scheduler writes the slot.
        unsafe { Message::load(self.0) }.piece
    }
}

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

    /// Sends a piece, or word that there are no more, with the verdict on the piece before.
    #[inline(always)]
    pub fn send(&mut self, piece: Option<Piece>, last_was_valid: bool) -> Sent {
        let message = Message {
            present: u32::from(piece.is_some()),
            piece: piece.unwrap_or_default(),
            last_was_valid: last_was_valid.into(),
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
        Sent(vacancy.address)
    }

    /// Whether the input of the piece last received was valid. That comes with the next message.
    #[inline(always)]
    pub fn await_verdict(&self) -> bool {
        // SAFETY: the slot holds a message until this warp has received it.
        unsafe {
            shared::load(self.0.peek_stage() + offset_of!(Message, last_was_valid) as u32) != 0
        }
    }

    /// A piece's `masses`, or NaN if the verdict on it is bad.
    #[inline(always)]
    pub fn validated(&self, masses: [Mass; 2]) -> [Mass; 2] {
        let is_valid = self.await_verdict();
        masses.map(|mass| mass.or_nan(is_valid))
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
        let message = unsafe { Message::load(stage.address()) };
        ((message.piece, message.present != 0), stage)
    }
}
