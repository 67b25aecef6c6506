//! Passes pieces of work from the scheduler to the other warps.

use core::hint::select_unpredictable;
use core::mem::{offset_of, transmute};

use fmha_abi::Tiling;

use super::memory;
use super::ring::{Ring, Stage};
use crate::attention::softmax::Mass;
use crate::ptx::{block, math, shared, warp};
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
    /// The word at this lane's [`own_offset`]. Had one lane to store them all, the scheduler would need
    /// a register for each at once.
    #[inline(always)]
    fn own_word(self) -> u32 {
        const WORDS: usize = memory::PIECE_BYTES as usize / 4;
        // SAFETY: a message is all `u32`s.
        let mut words = unsafe { transmute::<Message, [u32; WORDS]>(self) };
        let own = own_offset() / 4;
        for bit in 0..5 {
            for low in 0..WORDS {
                let high = low + (1 << bit);
                if low % (2 << bit) == 0 && high < WORDS {
                    words[low] = select_unpredictable(own >> bit & 1 != 0, words[high], words[low]);
                }
            }
        }
        math::opaque(words[0])
    }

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
#[derive(Clone, Copy)]
pub struct Sent(u32);

impl Sent {
    /// The piece, and whether there is one. This comes before the next message is sent.
    #[inline(always)]
    pub fn read(self) -> (Piece, bool) {
        // SAFETY: only the scheduler writes the slot.
        let message = unsafe { Message::load(self.0) };
        (message.piece, message.present != 0)
    }

    /// The piece alone.
    #[inline(always)]
    pub fn piece(self) -> Piece {
        self.read().0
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
        let own_word = |piece, present| {
            Message { piece, present, last_was_valid: last_was_valid.into() }.own_word()
        };
        self.send_words(match piece {
            Some(piece) => own_word(piece, 1),
            None => own_word(Piece::default(), 0),
        })
    }

    /// Sends the last message once more.
    #[inline(always)]
    pub fn send_again(&mut self, last: Sent) -> Sent {
        // SAFETY: only the scheduler writes the slot.
        self.send_words(unsafe { shared::load(last.0 + own_offset()) })
    }

    /// Sends the message of which each lane has the `word` at its [`own_offset`].
    #[inline(always)]
    fn send_words(&mut self, word: u32) -> Sent {
        let vacancy = self.0.await_vacancy();
        let sent = Sent(vacancy.address);
        // SAFETY: the slot is empty, and lanes that share a word give it the same value.
        unsafe { shared::store(vacancy.address + own_offset(), word) };
        vacancy.hand_over();
        sent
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

/// The place of this lane's word in a message.
#[inline(always)]
fn own_offset() -> u32 {
    warp::lane().min(memory::PIECE_BYTES / 4 - 1) * 4
}
