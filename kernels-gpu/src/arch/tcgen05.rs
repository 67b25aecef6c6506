//! Blackwell's tensor cores, and the tensor memory that they work in.
//!
//! A whole warp makes each call here. One elected lane, always the same, issues MMAs and commits.
//! The loads and stores are `asm!`, so each is tied to an intrinsic that LLVM knows to be convergent.

use core::arch::asm;

use fmha_abi::Element;

use super::descriptor::Descriptor;
use super::mbarrier::Barrier;
use super::warp;

const DESCRIPTOR_VERSION: u64 = 1;

unsafe extern "unadjusted" {
    /// Orders this thread's use of tensor memory before its next arrival on a barrier.
    #[link_name = "llvm.nvvm.tcgen05.fence.before.thread.sync"]
    pub safe fn fence_before_sync();
    /// Orders this thread's use of tensor memory after the barrier that it has just passed.
    #[link_name = "llvm.nvvm.tcgen05.fence.after.thread.sync"]
    pub safe fn fence_after_sync();
    /// Waits for this warp's stores to tensor memory.
    #[link_name = "llvm.nvvm.tcgen05.wait.st"]
    pub safe fn wait_stores();
}

/// The columns of tensor memory in an SM. Each has 128 lanes of 32 bits.
pub const COLUMNS: u32 = 512;

/// A place in tensor memory.
#[derive(Clone, Copy)]
pub struct TmemAddress(pub u32);

impl TmemAddress {
    /// The place `columns` further on.
    pub fn column(self, columns: u32) -> Self {
        Self(self.0 + columns)
    }

    /// The same column in one `half` of each warp's 32 lanes. A matrix of 64 rows takes only one,
    /// and a load or a store reaches only one.
    pub fn half(self, half: u32) -> Self {
        Self(self.0 + ((half * warp::LANES / 2) << 16))
    }

    /// The same column in the 32 lanes that warp `warp` of the CTA may touch.
    pub fn for_warp(self, warp: u32) -> Self {
        Self(self.0 + ((warp % 4 * warp::LANES) << 16))
    }
}

/// The CTAs that share each MMA. All of a kernel's instructions must agree on that.
#[derive(Clone, Copy)]
pub enum Group {
    /// Only its own.
    One,
    /// A cluster of two. The same warp of each allocates and frees, and the first issues the MMAs and commits.
    Pair,
}

impl Group {
    /// That of so many `ctas`.
    pub const fn of(ctas: u32) -> Self {
        if ctas > 1 { Self::Pair } else { Self::One }
    }
}

/// An instruction that names its `$group` between two pieces of its text.
macro_rules! in_group {
    ($group:expr, $head:literal, $tail:expr $(, $($operands:tt)*)?) => {
        match $group {
            Group::One => asm!(concat!($head, ".cta_group::1", $tail) $(, $($operands)*)?),
            Group::Pair => asm!(concat!($head, ".cta_group::2", $tail) $(, $($operands)*)?),
        }
    };
}

/// Takes all tensor memory, waiting for it if need be, and stores its address in shared memory.
///
/// # Safety
/// A CTA does this once, and the same warp calls [`free`]. `slot` is four bytes kept for this.
/// In a pair, both CTAs have started.
pub unsafe fn allocate(group: Group, slot: u32) {
    warp::sync();
    in_group!(group, "tcgen05.alloc", ".sync.aligned.shared::cta.b32 [{}], {};", in(reg32) slot, const COLUMNS);
    in_group!(group, "tcgen05.relinquish_alloc_permit", ".sync.aligned;");
}

/// Gives tensor memory back.
///
/// # Safety
/// `base` came from [`allocate`], and every use of it by the whole `group` is ordered before this.
pub unsafe fn free(group: Group, base: TmemAddress) {
    warp::sync();
    in_group!(group, "tcgen05.dealloc", ".sync.aligned.b32 {}, {};", in(reg32) base.0, const COLUMNS);
}

/// Which axis of the right operand runs along its rows in shared memory.
#[derive(Clone, Copy)]
pub enum Major {
    /// The one that is summed over, so it computes `a * b^T`.
    K,
    /// The columns of the result, so it computes `a * b`.
    N,
}

/// Describes an MMA 16 deep, summed in f32.
#[derive(Clone, Copy)]
pub struct InstructionDescriptor(u32, Group);

impl InstructionDescriptor {
    /// For operands of one type, and a result of 64 or 128 `rows` by `columns` in the whole `group`.
    pub const fn new(group: Group, of: Element, [rows, columns]: [u32; 2], b: Major) -> Self {
        const F32_RESULT: u32 = 1;
        let format = match of {
            Element::F16 => 0,
            Element::Bf16 => 1,
        };
        let b_major = match b {
            Major::K => 0,
            Major::N => 1,
        };
        let types = (F32_RESULT << 4) | (format << 7) | (format << 10);
        Self(types | (b_major << 16) | ((columns / 8) << 17) | ((rows / 16) << 24), group)
    }
}

macro_rules! mma {
    ($group:expr, $a:literal, $($operands:tt)*) => {
        in_group!(
            $group,
            "{{ .reg .pred elected, add; elect.sync _|elected, -1; setp.ne.b32 add, {}, 0; @elected tcgen05.mma",
            concat!(".kind::f16 [{}], ", $a, ", {}, {}, add; }}"),
            $($operands)*
        )
    };
}

/// Starts an MMA of two operands in shared memory. It is added to `result`, or replaces it.
///
/// # Safety
/// No one else touches the result or writes the operands until a [`commit`] reports it done.
pub unsafe fn mma_ss(
    shape: InstructionDescriptor,
    result: TmemAddress,
    a: Descriptor,
    b: Descriptor,
    add: bool,
) {
    mma!(shape.1, "{}", in(reg32) u32::from(add), in(reg32) result.0, in(reg64) a.bits(DESCRIPTOR_VERSION), in(reg64) b.bits(DESCRIPTOR_VERSION), in(reg32) shape.0);
}

/// [`mma_ss`], with the left operand in tensor memory, two values to a column.
///
/// # Safety
/// As for [`mma_ss`].
pub unsafe fn mma_ts(
    shape: InstructionDescriptor,
    result: TmemAddress,
    a: TmemAddress,
    b: Descriptor,
    add: bool,
) {
    mma!(shape.1, "[{}]", in(reg32) u32::from(add), in(reg32) result.0, in(reg32) a.0, in(reg64) b.bits(DESCRIPTOR_VERSION), in(reg32) shape.0);
}

/// Arrives on `barrier` when all MMAs started so far are done, in each CTA of the `group`.
///
/// # Safety
/// None of them ends before that.
pub unsafe fn commit(group: Group, barrier: Barrier) {
    match group {
        Group::One => asm!(
            "{{ .reg .pred elected; elect.sync _|elected, -1; \
             @elected tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [{}]; }}",
            in(reg32) barrier.address(),
        ),
        Group::Pair => asm!(
            "{{ .reg .pred elected; elect.sync _|elected, -1; \
             @elected tcgen05.commit.cta_group::2.mbarrier::arrive::one.shared::cluster.multicast::cluster.b64 [{}], {}; }}",
            in(reg32) barrier.address(), in(reg16) 0b11_u16,
        ),
    }
    warp::sync();
}

/// Loads `STEPS` times 16 columns of a warp's 16 rows, laid out as an accumulator's registers.
///
/// # Safety
/// The columns are allocated and in this warp's lanes, and no MMA is writing them.
pub unsafe fn load<const STEPS: usize>(from: TmemAddress) -> [[f32; 8]; STEPS] {
    let mut values = [[0.0; 8]; STEPS];
    // The wait is in the same `asm!`, or LLVM could copy a register before it has its value.
    macro_rules! load {
        ($repeat:literal, $first:ident $(, $step:literal)*) => {
            asm!(
                concat!(
                    "tcgen05.ld.sync.aligned.16x256b.", $repeat, ".b32 {{{}, {}, {}, {}, {}, {}, {}, {}",
                    $(super::eight_more!($step),)* "}}, [{}]; tcgen05.wait::ld.sync.aligned;",
                ),
                out(reg32) values[$first][0], out(reg32) values[$first][1], out(reg32) values[$first][2],
                out(reg32) values[$first][3], out(reg32) values[$first][4], out(reg32) values[$first][5],
                out(reg32) values[$first][6], out(reg32) values[$first][7],
                $(
                    out(reg32) values[$first + $step][0], out(reg32) values[$first + $step][1],
                    out(reg32) values[$first + $step][2], out(reg32) values[$first + $step][3],
                    out(reg32) values[$first + $step][4], out(reg32) values[$first + $step][5],
                    out(reg32) values[$first + $step][6], out(reg32) values[$first + $step][7],
                )*
                in(reg32) from.column($first as u32 * 16).0,
            )
        };
    }
    warp::sync();
    let mut first = 0;
    while first + 4 <= STEPS {
        load!("x8", first, 1, 2, 3);
        first += 4;
    }
    for step in first..STEPS {
        load!("x2", step);
    }
    values
}

/// Starts storing 16 columns of a warp's 16 rows, from an accumulator's registers.
///
/// # Safety
/// The columns are allocated and in this warp's lanes, and no MMA is using them.
/// [`wait_stores`] follows.
pub unsafe fn store(to: TmemAddress, values: [f32; 8]) {
    asm!(
        "tcgen05.st.sync.aligned.16x256b.x2.b32 [{}], {{{}, {}, {}, {}, {}, {}, {}, {}}};",
        in(reg32) to.0, in(reg32) values[0], in(reg32) values[1], in(reg32) values[2], in(reg32) values[3],
        in(reg32) values[4], in(reg32) values[5], in(reg32) values[6], in(reg32) values[7],
    );
}

/// Starts storing 16 values of each of a warp's 16 rows in eight columns, as a left operand.
///
/// # Safety
/// As for [`store`].
pub unsafe fn store_packed(to: TmemAddress, [a, b, c, d]: [u32; 4]) {
    asm!(
        "tcgen05.st.sync.aligned.16x128b.x2.b32 [{}], {{{}, {}, {}, {}}};",
        in(reg32) to.0, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d,
    );
}
