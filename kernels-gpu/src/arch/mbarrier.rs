//! Barriers in shared memory that count arrivals and bytes.

use core::arch::asm;

/// Makes the barriers that this thread has set up ready for TMA, the tensor cores and other CTAs.
pub fn publish_init() {
    if super::IS_HOPPER_OR_LATER {
        // SAFETY: only orders.
        unsafe { asm!("fence.mbarrier_init.release.cluster;") }
    }
}

/// An mbarrier. A phase ends when all arrivals, and all bytes that they announced, are in.
#[derive(Clone, Copy)]
pub struct Barrier(u32);

impl Barrier {
    /// The size of one.
    pub const BYTES: u32 = 8;

    /// # Safety
    /// `address` is shared memory kept for this barrier, and [`Self::init`] comes before other use.
    pub unsafe fn at(address: u32) -> Self {
        Self(address)
    }

    /// The barrier `count` places on.
    ///
    /// # Safety
    /// As for [`Self::at`].
    pub unsafe fn add(self, count: u32) -> Self {
        Self(self.0 + count * Self::BYTES)
    }

    /// Its address in shared memory.
    pub fn address(self) -> u32 {
        self.0
    }

    /// Sets the number of arrivals in a phase.
    pub fn init(self, arrivals: u32) {
        // SAFETY: the barrier owns its address.
        unsafe {
            asm!("mbarrier.init.shared::cta.b64 [{}], {};", in(reg32) self.0, in(reg32) arrivals)
        }
    }

    /// Arrives, in the threads where `chosen` holds. A predicate keeps the warp together.
    pub fn arrive_if(self, chosen: bool) {
        // SAFETY: the barrier owns its address.
        unsafe {
            asm!(
                "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p mbarrier.arrive.shared::cta.b64 _, [{}]; }}",
                in(reg32) u32::from(chosen), in(reg32) self.0,
            );
        }
    }

    /// Like [`Self::arrive_if`], and holds the phase open until TMA has delivered `bytes`.
    pub fn arrive_expecting_if(self, chosen: bool, bytes: u32) {
        // SAFETY: the barrier owns its address.
        unsafe {
            asm!(
                "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {}; }}",
                in(reg32) u32::from(chosen), in(reg32) self.0, in(reg32) bytes,
            );
        }
    }

    /// Holds the phase open until this thread's `cp.async` copies have landed.
    pub fn track_copies(self) {
        // SAFETY: the barrier owns its address.
        unsafe { asm!("cp.async.mbarrier.arrive.shared::cta.b64 [{}];", in(reg32) self.0) }
    }

    /// Waits for the end of the phase with this parity. Parity 1 of a new barrier has ended.
    #[allow(named_asm_labels, reason = "the braces give the label a scope of its own")]
    pub fn wait(self, parity: u32) {
        if !super::CHIP.has_run_on_hardware {
            return self.wait_or_trap(parity);
        }
        macro_rules! poll {
            ($how:literal) => {
                asm!(
                    concat!("{{ .reg .pred p; WAIT: mbarrier.", $how, ".parity.shared::cta.b64 p, [{}], {}; @!p bra WAIT; }}"),
                    in(reg32) self.0, in(reg32) parity,
                )
            };
        }
        // SAFETY: the barrier owns its address.
        unsafe { if super::IS_HOPPER_OR_LATER { poll!("try_wait") } else { poll!("test_wait") } }
    }

    /// A fault in kernels that have not run on hardware must not hang a GPU, so their wait traps after
    /// 30 s. No wait spans another kernel's run, and one CTA gets through a terabyte in that time.
    ///
    /// The timer alone will not do: it runs on while a debugger or a migration has the GPU frozen, and
    /// PTX leaves its value to the target. So the wait must also have polled for a long time.
    #[allow(named_asm_labels, reason = "the braces give the labels a scope of their own")]
    fn wait_or_trap(self, parity: u32) {
        /// Of 2^32 nanoseconds.
        const LIMIT_TICKS: u32 = 8;
        const LEAST_POLLS: u32 = 1 << 22;
        // SAFETY: the barrier owns its address.
        unsafe {
            asm!(
                "{{ .reg .pred p; .reg .b32 start, elapsed, polls;",
                "mbarrier.try_wait.parity.shared::cta.b64 p, [{0}], {1}; @p bra DONE;",
                "mov.u32 start, %globaltimer_hi; mov.u32 polls, {3};",
                "WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [{0}], {1}; @p bra DONE;",
                "setp.ne.u32 p, polls, 0; @p sub.u32 polls, polls, 1; @p bra WAIT;",
                "mov.u32 elapsed, %globaltimer_hi; sub.u32 elapsed, elapsed, start;",
                "setp.lt.u32 p, elapsed, {2}; @p bra WAIT;",
                "trap;",
                "DONE: }}",
                in(reg32) self.0, in(reg32) parity, const LIMIT_TICKS, const LEAST_POLLS,
            );
        }
    }
}
