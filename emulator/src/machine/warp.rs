//! A warp: its registers, and where each of its lanes is.

use super::async_copy::AsyncQueue;
use super::wgmma::IssuedProducts;
use crate::memory::SharedPlace;
use crate::program::Program;
use crate::registers::{LANES, Mask, Registers};

#[derive(Default)]
pub struct Warp {
    /// The rank of its block in the cluster.
    pub block: usize,
    /// Its place in its block.
    pub index: usize,
    pub registers: Registers,
    /// The lanes that have not exited.
    pub live: Mask,
    /// Every live lane is in exactly one, except for the lanes that are running.
    pub strands: Vec<Strand>,
    pub products: IssuedProducts,
    /// The `tcgen05.ld` instructions that it has not waited for.
    pub tensor_loads: Vec<usize>,
    pub async_work: AsyncQueue,
    pub cluster_arrivals: u64,
}

/// Lanes that are at the same instruction and go on together.
#[derive(Clone, Copy)]
pub struct Strand {
    pub pc: usize,
    pub lanes: Mask,
    pub wait: Wait,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Nothing,
    /// For the other lanes of a collective.
    Lanes,
    Mbarrier {
        place: SharedPlace,
        parity: u32,
    },
    Barrier {
        id: usize,
    },
    ClusterBarrier,
    AsyncCopies,
    Products,
}

impl Wait {
    /// Whether a strand that waits so has been moved past the instruction that made it wait.
    pub fn follows_instruction(self) -> bool {
        !matches!(self, Self::Nothing | Self::Lanes)
    }
}

impl Warp {
    /// Sets up what all the blocks of a launch have in common.
    pub fn load(&mut self, program: &Program, block: usize, index: usize) {
        (self.block, self.index) = (block, index);
        self.registers.reset(program.rows);
        for &(row, value) in &program.constants {
            *self.registers.words_mut(row) = [value; LANES];
        }
    }

    pub fn start(&mut self, program: &Program, lanes: Mask) {
        self.live = lanes;
        self.strands.clear();
        self.park(0, lanes, Wait::Nothing);
        self.products.reset(program.rows);
        self.tensor_loads.clear();
        self.async_work.clear();
        self.cluster_arrivals = 0;
    }

    pub fn park(&mut self, pc: usize, lanes: Mask, wait: Wait) {
        if lanes != 0 {
            self.strands.push(Strand { pc, lanes, wait });
        }
    }

    /// Removes the lanes that are at `pc` and have this `wait`.
    pub fn take_lanes(&mut self, pc: usize, wait: Wait) -> Mask {
        let taken = self.strands.extract_if(.., |strand| strand.pc == pc && strand.wait == wait);
        taken.fold(0, |lanes, strand| lanes | strand.lanes)
    }

    /// The earliest instruction at which lanes are ready to run.
    pub fn first_ready(&self) -> Option<usize> {
        let ready = self.strands.iter().filter(|strand| strand.wait == Wait::Nothing);
        ready.map(|strand| strand.pc).min()
    }

    pub fn wake(&mut self, wait: Wait) {
        for strand in self.strands.iter_mut().filter(|strand| strand.wait == wait) {
            strand.wait = Wait::Nothing;
        }
    }
}
