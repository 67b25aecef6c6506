//! A decoded kernel: every name resolved, every modifier checked.

mod tcgen05;

use std::ops::{Range, RangeInclusive};

use crate::numeric::Half;
use crate::registers::{LANES, Mask, Registers, Row, lanes_where, per_lane};
use crate::simd::vectorized;
pub use tcgen05::{
    Shape, TensorAddress, TensorMma, TensorMmaInput, TensorTransfer, ThreadTensorWork,
    WarpTensorWork,
};

pub struct Program {
    pub name: String,
    /// Where each parameter lies in parameter space.
    pub params: Vec<Range<usize>>,
    pub threads: RangeInclusive<u64>,
    /// Whether it has any `tcgen05.fence`.
    pub explicit_fences: bool,
    /// The blocks that share each `tcgen05.mma`: one, or a pair.
    pub cta_group: usize,
    /// The size that its clusters must have.
    pub required_cluster: Option<u64>,
    /// The last one is an exit, so no thread runs off the end.
    pub instructions: Vec<Instruction>,
    /// The size of a warp's register file.
    pub rows: usize,
    pub constants: Vec<(Row, u32)>,
    pub specials: Vec<(Row, Special)>,
}

/// A value that depends on where a thread is in the launch.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Special {
    Thread,
    Lane,
    Threads,
    Block,
    Blocks,
    Cluster,
    Clusters,
    RankInCluster,
    BlocksInCluster,
    SharedAddress,
    SharedBytes,
}

pub struct Instruction {
    pub line: u32,
    pub guard: Option<Predicate>,
    pub operation: Operation,
    /// Those of its operands that some wgmma or `tcgen05.ld` may have in flight.
    pub hazards: Box<[Use]>,
}

impl Instruction {
    pub fn as_mma(&self) -> Option<&Mma> {
        let Operation::Synchronize(how) = &self.operation else { return None };
        match &**how {
            Synchronize::Collective { action: Collective::Mma(mma), .. } => Some(mma),
            _ => None,
        }
    }

    /// The registers that it writes, if it is a `tcgen05.ld`.
    pub fn loaded_from_tensor_memory(&self) -> &[Row] {
        let Operation::Synchronize(how) = &self.operation else { return &[] };
        match &**how {
            Synchronize::Collective {
                action: Collective::Tensor(WarpTensorWork::Load(load)),
                ..
            } => &load.registers,
            _ => &[],
        }
    }
}

#[derive(Clone, Copy)]
pub struct Use {
    pub row: Row,
    pub written: bool,
}

/// Does an instruction's arithmetic in the lanes of a mask.
pub type Arithmetic = Box<dyn Fn(&mut Registers, Mask) + Send + Sync>;

pub enum Operation {
    Arithmetic(Arithmetic),
    /// A hint, or a fence that sequential execution always satisfies.
    Nothing,
    Branch(usize),
    Trap,
    Load(Box<Transfer>),
    Store(Box<Transfer>),
    /// `st.async`, with its mbarrier.
    AsyncStore(Box<Transfer>, Address),
    Atomic(Box<Atomic>),
    TensorCopy(Box<TensorCopy>),
    PeerCopy(Box<PeerCopy>),
    TensorPrefetch {
        map: Address,
        rank: usize,
    },
    AsyncCopy(Box<AsyncCopy>),
    Tensor(Box<ThreadTensorWork>),
    ProxyFence,
    WaitForPriorGrid,
    Synchronize(Box<Synchronize>),
}

/// An operation that may have to wait, or may let other threads go on.
pub enum Synchronize {
    Exit,
    Mbarrier(Address, MbarrierAction),
    MbarrierWait {
        address: Address,
        parity: Row,
        done: Row,
        /// Whether it is `test_wait`, which never blocks.
        polls: bool,
    },
    /// `cp.async.mbarrier.arrive`
    AsyncArrive {
        mbarrier: Address,
        increment: bool,
    },
    AsyncWaitAll,
    /// Runs once the lanes in `members`, or else the whole warp, have all reached it.
    Collective {
        members: Option<Row>,
        action: Collective,
    },
}

impl From<Synchronize> for Operation {
    fn from(how: Synchronize) -> Self {
        Self::Synchronize(Box::new(how))
    }
}

pub enum Collective {
    /// Nothing but the meeting itself.
    Meet,
    /// Arithmetic across lanes.
    Exchange(Arithmetic),
    Matrix(WarpMatrix),
    Tensor(WarpTensorWork),
    Barrier(Barrier),
    ClusterArrive,
    ClusterWait,
    Mma(Mma),
    MmaCommit,
    MmaWait {
        pending_groups: usize,
    },
}

#[derive(Clone, Copy)]
pub struct Predicate {
    pub row: Row,
    pub negated: bool,
}

impl Predicate {
    pub fn lanes(self, registers: &Registers) -> Mask {
        let words = registers.words(self.row);
        let set = vectorized(
            #[inline(always)]
            || lanes_where(|lane| words[lane] != 0),
        );
        if self.negated { !set } else { set }
    }
}

/// An operand that may have either 32 or 64 bits.
#[derive(Clone, Copy)]
pub struct Register {
    pub row: Row,
    pub wide: bool,
}

impl Register {
    #[inline(always)]
    pub fn read(self, registers: &Registers) -> [u64; LANES] {
        if self.wide { registers.read(self.row) } else { registers.words(self.row).map(u64::from) }
    }

    #[inline(always)]
    pub fn in_lane(self, registers: &Registers, lane: usize) -> u64 {
        let high = if self.wide { registers.words(self.row.high())[lane] } else { 0 };
        u64::from(high) << 32 | u64::from(registers.words(self.row)[lane])
    }

    #[inline(always)]
    pub fn set_lane(self, registers: &mut Registers, lane: usize, value: u64) {
        registers.words_mut(self.row)[lane] = value as u32;
        if self.wide {
            registers.words_mut(self.row.high())[lane] = (value >> 32) as u32;
        }
    }

    pub fn fill(self, registers: &mut Registers, value: u64, mask: Mask) {
        registers.write(self.row, [value as u32; LANES], mask);
        if self.wide {
            registers.write(self.row.high(), [(value >> 32) as u32; LANES], mask);
        }
    }

    #[inline(always)]
    pub fn write(self, registers: &mut Registers, values: &[u64; LANES], mask: Mask) {
        if self.wide {
            registers.write(self.row, *values, mask);
        } else {
            registers.write(self.row, per_lane(|lane| values[lane] as u32), mask);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Param,
    /// The block's own shared memory.
    Shared,
    /// The shared memory of any block in the cluster.
    Cluster,
}

#[derive(Clone, Copy)]
pub struct Address {
    pub space: Space,
    pub base: Register,
    pub offset: u64,
}

impl Address {
    #[inline(always)]
    pub fn in_lane(self, registers: &Registers, lane: usize) -> u64 {
        let sum = self.base.in_lane(registers, lane).wrapping_add(self.offset);
        if self.base.wide { sum } else { (sum as u32).into() }
    }

    pub fn is_uniform(self, registers: &Registers, mask: Mask) -> bool {
        let is_uniform = |row| registers.uniform::<u32>(row, mask).is_some();
        is_uniform(self.base.row) && (!self.base.wide || is_uniform(self.base.row.high()))
    }
}

/// A load or a store of one to four adjacent elements.
pub struct Transfer {
    pub address: Address,
    pub element_bytes: usize,
    pub signed: bool,
    pub elements: Box<[Register]>,
}

impl Transfer {
    /// A power of two, 16 at most.
    pub fn bytes(&self) -> usize {
        self.element_bytes * self.elements.len()
    }
}

/// A read-modify-write.
pub struct Atomic {
    pub address: Address,
    pub bytes: usize,
    /// From the old value and the operand.
    pub update: fn(u64, u64) -> u64,
    pub operand: Register,
    pub old_value: Option<Register>,
}

#[derive(Clone, Copy)]
pub enum MbarrierAction {
    Init {
        count: Row,
    },
    Invalidate,
    /// Expects `bytes` more and then arrives `count` times. Either may be zero.
    Update {
        bytes: Row,
        count: Row,
    },
}

/// A bulk copy into the shared memory of another block.
pub struct PeerCopy {
    pub destination: Address,
    pub source: Address,
    pub bytes: Row,
    pub mbarrier: Address,
}

/// A TMA load of one box.
pub struct TensorCopy {
    pub destination: Address,
    pub map: Address,
    pub coordinates: Vec<Row>,
    pub mbarrier: Address,
}

/// A `cp.async`.
pub struct AsyncCopy {
    pub destination: Address,
    pub source: Address,
    pub bytes: usize,
    /// How many of the bytes are read. The rest are zero.
    pub source_bytes: Row,
    /// Where this holds, none is.
    pub ignores_source: Option<Predicate>,
}

pub struct Barrier {
    pub id: Row,
    /// `None` for the whole block.
    pub threads: Option<Row>,
    pub waits: bool,
    pub reduction: Option<BarrierReduction>,
}

#[derive(Clone, Copy)]
pub struct BarrierReduction {
    pub vote: Predicate,
    pub result: Row,
    /// From the number of threads that voted for and against.
    pub outcome: fn(u32, u32) -> u32,
}

/// Work on matrices that are spread over the registers of one warp.
pub enum WarpMatrix {
    Load(MatrixTransfer),
    Store(MatrixTransfer),
    Product(WarpProduct),
}

/// An `ldmatrix` or `stmatrix`. Each lane's address names one row.
pub struct MatrixTransfer {
    pub matrices: [Row; 4],
    pub address: Address,
    pub transposed: bool,
}

/// An `mma.sync` of shape m16n8k16.
pub struct WarpProduct {
    pub format: Half,
    pub results: [Row; 4],
    pub a: [Row; 4],
    pub b: [Row; 2],
    pub addends: [Row; 4],
}

/// The type of a wgmma's A and B. It multiplies 32 bytes of each row.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum MmaFormat {
    Half(Half),
    E4m3,
    /// Its sums are integers.
    Int8,
}

/// A `wgmma.mma_async` of 64 rows, and twice as many columns as it has accumulators.
pub struct Mma {
    pub format: MmaFormat,
    pub accumulators: Vec<Row>,
    pub a: MmaInput,
    pub b: SharedMatrix,
    pub accumulate: Row,
}

impl Mma {
    /// The registers that hold A, if any do.
    pub fn a_registers(&self) -> &[Row] {
        match &self.a {
            MmaInput::Registers(rows) => rows,
            MmaInput::Shared(_) => &[],
        }
    }
}

pub enum MmaInput {
    Registers([Row; 4]),
    Shared(SharedMatrix),
}

#[derive(Clone, Copy)]
pub struct SharedMatrix {
    pub descriptor: Row,
    /// M or N runs along memory, instead of K.
    pub transposed: bool,
}
