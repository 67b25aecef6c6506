//! Passes work tiles from the scheduler warp to the others, through a pipeline.

use core::hint::select_unpredictable;
use core::mem::{offset_of, transmute, zeroed};

use super::work_tile::WorkTile;
use crate::arch::{cta, math, pdl, shared, warp};
use crate::attention::softmax::RowStats;
use crate::pipeline::{Consumer, Payload, Producer};

/// The size of a message.
pub const MESSAGE_BYTES: u32 = size_of::<Contents>() as u32;
const WORDS: usize = MESSAGE_BYTES as usize / 4;

/// A work tile, or word that there are no more.
struct Contents {
    work: WorkTile,
    flags: u32,
}

/// There is a work tile.
const IS_PRESENT: u32 = 1;
/// The input of the work tile before this one was found valid.
const LAST_WAS_VALID: u32 = 2;

impl Contents {
    /// This lane's word of the message for `work`.
    fn own_word_for(work: Option<WorkTile>, flags: u32) -> u32 {
        match work {
            Some(work) => Self { work, flags: IS_PRESENT | flags }.own_word(),
            // SAFETY: it is all `u32`s, and is marked as absent.
            None => Self { work: unsafe { zeroed() }, flags }.own_word(),
        }
    }

    /// The word at this lane's [`own_offset`]. Had one lane to store them all, the scheduler would need
    /// a register for each at once.
    fn own_word(self) -> u32 {
        // SAFETY: it is all `u32`s.
        let mut words = unsafe { transmute::<Self, [u32; WORDS]>(self) };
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
}

/// The place of this lane's word in a message.
fn own_offset() -> u32 {
    warp::lane().min(WORDS as u32 - 1) * 4
}

/// A stage of the pipeline.
pub struct Message(u32);

impl Payload for Message {
    unsafe fn at(address: u32) -> Self {
        Self(address)
    }
}

impl Message {
    /// Writes a work tile, or word that there are no more. The whole warp calls this together.
    #[cfg(feature = "sm80")]
    pub fn write(&mut self, work: Option<WorkTile>) {
        self.store(Contents::own_word_for(work, 0));
    }

    fn store(&mut self, own_word: u32) {
        // SAFETY: the stage is held, and lanes that share a word give it the same value.
        unsafe { shared::store(self.0 + own_offset(), own_word) };
    }

    /// The work tile, and whether there is one. As an `Option` it would be copied under a condition, and
    /// ptxas would keep the last one's registers for the other case.
    pub fn read(&self) -> (WorkTile, bool) {
        // SAFETY: the stage is held, and holds contents.
        let contents = unsafe {
            let vectors =
                core::array::from_fn(|index| shared::load_f32x4(self.0 + index as u32 * 16));
            transmute::<[[f32; 4]; WORDS / 4], Contents>(vectors)
        };
        warp::sync();
        (contents.work, contents.flags & IS_PRESENT != 0)
    }
}

/// No message has this address.
const NONE_SENT: u32 = 0;

/// The scheduler's end.
pub struct WorkSender {
    pipe: Producer<Message>,
    /// Only this warp writes the stages, so it can read its last message back, which spares registers.
    last: Message,
}

impl WorkSender {
    /// Before the first message.
    pub fn new(pipe: Producer<Message>) -> Self {
        Self { pipe, last: Message(NONE_SENT) }
    }

    /// Waits until there is room to send. A message must have been sent.
    pub fn wait_for_demand(&mut self) {
        self.pipe.peek(|_| ());
    }

    /// What sends a work tile, or word that there are no more, with this verdict on the one before.
    pub fn with_verdict(&mut self, last_was_valid: bool) -> impl FnOnce(Option<WorkTile>) {
        move |work| _ = self.send_unless(work, last_was_valid, || false)
    }

    /// Sends one, unless at the last moment it `is_stale`. Tells whether it was sent.
    pub fn send_unless(
        &mut self,
        work: Option<WorkTile>,
        last_was_valid: bool,
        is_stale: impl FnOnce() -> bool,
    ) -> bool {
        let word = Contents::own_word_for(work, u32::from(last_was_valid) * LAST_WAS_VALID);
        let is_sent = !is_stale();
        if is_sent {
            self.send_words(word);
        }
        is_sent
    }

    /// What was last sent.
    pub fn last(&self) -> (WorkTile, bool) {
        self.last.read()
    }

    fn send_words(&mut self, word: u32) {
        if math::opaque(self.last.0) == NONE_SENT {
            // The other warps have set up the pipelines meanwhile.
            cta::wait_for_prompt();
        }
        let mut stage = self.pipe.acquire();
        self.last = Message(stage.0);
        stage.store(word);
        stage.commit();
    }
}

/// Any other warp's end.
pub struct WorkReceiver(Consumer<Message>);

impl WorkReceiver {
    /// Before the first message.
    pub fn new(pipe: Consumer<Message>) -> Self {
        Self(pipe)
    }

    /// The same, once the previous kernel has ended.
    pub fn after_previous_kernel(self) -> Self {
        pdl::wait();
        self
    }

    /// The next work tile, and whether there is one.
    pub fn receive(&mut self) -> (WorkTile, bool) {
        self.0.wait().read()
    }

    /// Whether the input of the work tile last received was valid. That comes with the next message.
    pub fn last_was_valid(&self) -> bool {
        self.peek_flag(LAST_WAS_VALID)
    }

    /// Whether the next message has a work tile.
    #[cfg(feature = "wgmma")]
    pub fn has_next(&self) -> bool {
        self.peek_flag(IS_PRESENT)
    }

    fn peek_flag(&self, flag: u32) -> bool {
        let offset = offset_of!(Contents, flags) as u32;
        // SAFETY: the stage is held.
        self.0.peek(|message| unsafe { shared::load(message.0 + offset) } & flag != 0)
    }

    /// Its `stats`, or NaN if it was not.
    pub fn validated(&self, stats: [RowStats; 2]) -> [RowStats; 2] {
        let is_valid = self.last_was_valid();
        stats.map(|row| row.or_nan(is_valid))
    }
}
