//! An mbarrier. Its state lives in its eight bytes, so one that was never initialised, or has been
//! overwritten, is usually found out.

use super::{Memory, Result, SharedPlace};
use crate::limits::within;

const COUNT_BITS: u32 = 20;
const MAX_COUNT: u64 = (1 << COUNT_BITS) - 1;
/// The top two bits of a live mbarrier. Fresh and zeroed memory both have others.
const LIVE: u64 = 0b10;

pub struct Mbarrier {
    parity: u64,
    arrivals_per_phase: u64,
    pending_arrivals: u64,
    /// Negative while bytes have landed ahead of being announced.
    pending_bytes: i64,
}

impl Mbarrier {
    pub const BYTES: usize = 8;

    pub fn new(arrivals: u32) -> Result<Self> {
        let arrivals = arrivals.into();
        within("an mbarrier's count", arrivals, 1..=MAX_COUNT)?;
        Ok(Self {
            parity: 0,
            arrivals_per_phase: arrivals,
            pending_arrivals: arrivals,
            pending_bytes: 0,
        })
    }

    /// Of the phase that is not complete yet.
    pub fn parity(&self) -> u32 {
        self.parity as u32
    }

    /// Only the phase before the current one is remembered.
    pub fn has_completed(&self, parity: u32) -> bool {
        self.parity != u64::from(parity & 1)
    }

    fn update(&mut self, arrivals: i64, bytes: i64) -> Result<()> {
        self.pending_bytes += bytes;
        if self.pending_bytes.unsigned_abs() > MAX_COUNT {
            return Err(format!("an mbarrier cannot count {} bytes", self.pending_bytes));
        }
        self.pending_arrivals = (self.pending_arrivals.checked_sub_signed(arrivals))
            .filter(|&pending| pending <= MAX_COUNT)
            .ok_or("more arrivals than the mbarrier's phase expects")?;
        if self.pending_arrivals == 0 && self.pending_bytes == 0 {
            self.parity ^= 1;
            self.pending_arrivals = self.arrivals_per_phase;
        }
        Ok(())
    }

    fn pack(&self) -> u64 {
        let biased_bytes = MAX_COUNT.wrapping_add_signed(self.pending_bytes);
        let counts = (biased_bytes << COUNT_BITS | self.pending_arrivals) << COUNT_BITS;
        LIVE << 62 | self.parity << 61 | counts | self.arrivals_per_phase
    }

    fn unpack(bits: u64) -> Option<Self> {
        (bits >> 62 == LIVE).then_some(Self {
            parity: bits >> 61 & 1,
            arrivals_per_phase: bits & MAX_COUNT,
            pending_arrivals: bits >> COUNT_BITS & MAX_COUNT,
            pending_bytes: (bits >> (2 * COUNT_BITS) & (2 * MAX_COUNT + 1)) as i64
                - MAX_COUNT as i64,
        })
    }
}

impl std::fmt::Display for Mbarrier {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self { arrivals_per_phase, pending_arrivals, pending_bytes, .. } = self;
        write!(f, "{pending_arrivals} of {arrivals_per_phase} arrivals and {pending_bytes} bytes")
    }
}

impl Memory<'_> {
    #[inline(always)]
    pub fn mbarrier(&self, place: SharedPlace) -> Result<Mbarrier> {
        let bytes = self.shared[place.block].bytes(place.address, Mbarrier::BYTES)?;
        Mbarrier::unpack(bytemuck::pod_read_unaligned(bytes))
            .ok_or_else(|| "the mbarrier is not initialised, or has been overwritten".into())
    }

    pub fn set_mbarrier(&mut self, place: SharedPlace, mbarrier: &Mbarrier) -> Result<()> {
        let bytes = self.shared[place.block].async_write(place.address, Mbarrier::BYTES)?;
        bytes.copy_from_slice(&mbarrier.pack().to_ne_bytes());
        Ok(())
    }

    pub fn invalidate_mbarrier(&mut self, place: SharedPlace) -> Result<()> {
        self.mbarrier(place)?;
        self.shared[place.block].async_write(place.address, Mbarrier::BYTES)?.fill(!0);
        Ok(())
    }

    /// Counts `arrivals` off and expects `bytes` more. Either may be negative.
    pub fn update_mbarrier(&mut self, place: SharedPlace, arrivals: i64, bytes: i64) -> Result<()> {
        let mut mbarrier = self.mbarrier(place)?;
        mbarrier.update(arrivals, bytes)?;
        self.set_mbarrier(place, &mbarrier)
    }
}
