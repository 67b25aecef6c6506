//! Runs a launch: one cluster after another, and within a cluster one warp at a time.

mod access;
mod async_copy;
mod barrier;
mod byte_gemm;
mod collective;
mod delivery;
mod fault;
mod gemm;
mod matrix;
mod mbarrier;
mod pdl;
mod schedule;
mod step;
mod tcgen05;
mod tma;
mod warp;
mod warp_matrix;
mod wgmma;

use std::sync::Arc;

use fmha_driver::Launch;

use crate::memory::{GlobalMemory, Memory, SHARED_START, SharedMemory, in_block};
use crate::program::{Program, Special};
use crate::random::Random;
use crate::registers::{ALL_LANES, LANES, per_lane};
use barrier::NamedBarrier;
use delivery::Delivery;
use schedule::Habits;
use tcgen05::TensorCores;
use warp::Warp;
use wgmma::{WARPGROUP_WARPS, Warpgroup};

/// A launch that has passed the driver's checks.
#[derive(Clone)]
pub struct Job {
    program: Arc<Program>,
    launch: Launch,
    params: Vec<u8>,
}

impl Job {
    pub fn new(program: Arc<Program>, launch: Launch, values: &[&[u8]]) -> Self {
        let mut params = Vec::new();
        for (place, value) in program.params.iter().zip(values) {
            params.resize(place.start, 0);
            params.extend_from_slice(value);
        }
        Self { program, launch, params }
    }
}

/// The large buffers of a cluster, kept from one launch to the next.
#[derive(Default)]
pub struct Machine {
    warps: Vec<Warp>,
    shared: Vec<SharedMemory>,
    gemm: Box<gemm::Gemm>,
}

impl Machine {
    /// The error is the report of a fault.
    pub fn run(&mut self, job: &Job, global: &mut GlobalMemory, seed: u64) -> Result<(), String> {
        let (program, launch) = (&*job.program, job.launch);
        let blocks = launch.cluster as usize;
        let warps_per_block = (launch.threads as usize).div_ceil(LANES);
        self.shared.resize_with(blocks, SharedMemory::default);
        self.warps.resize_with(blocks * warps_per_block, Warp::default);
        for (index, warp) in self.warps.iter_mut().enumerate() {
            warp.load(program, index / warps_per_block, index % warps_per_block);
        }

        let mut random = Random::new(seed);
        for index in random.order(launch.blocks / launch.cluster) {
            let mut cluster = Cluster {
                program,
                launch,
                index,
                memory: Memory { global, params: &job.params, shared: &mut self.shared },
                warps: &mut self.warps,
                blocks: (0..blocks).map(|rank| Block::new(rank, warps_per_block)).collect(),
                tensor_cores: (0..blocks / program.cta_group)
                    .map(|_| TensorCores::new(program, warps_per_block))
                    .collect(),
                deliveries: Vec::new(),
                gemm: &mut self.gemm,
                habits: Habits::choose(&mut random),
                random: &mut random,
            };
            cluster.start();
            cluster.run().map_err(|fault| format!("{} (seed {seed})", cluster.report(&fault)))?;
            cluster.require_waited()?;
        }
        Ok(())
    }
}

/// The blocks that run together. Its methods, in the files of this module, do all the work.
struct Cluster<'a> {
    program: &'a Program,
    launch: Launch,
    /// Its place in the grid.
    index: u32,
    memory: Memory<'a>,
    /// Block after block.
    warps: &'a mut [Warp],
    blocks: Vec<Block>,
    /// Those of each block, or of each pair that shares its MMAs.
    tensor_cores: Vec<TensorCores>,
    /// Those in flight.
    deliveries: Vec<Delivery>,
    gemm: &'a mut gemm::Gemm,
    habits: Habits,
    random: &'a mut Random,
}

struct Block {
    /// Which of the cluster's warps are its own.
    warps: std::ops::Range<usize>,
    barriers: [NamedBarrier; 16],
    warpgroups: Vec<Warpgroup>,
    waited_for_prior_grid: bool,
}

impl Block {
    fn new(rank: usize, warps: usize) -> Self {
        Self {
            warps: rank * warps..(rank + 1) * warps,
            barriers: Default::default(),
            warpgroups: (0..warps / WARPGROUP_WARPS).map(|_| Warpgroup::default()).collect(),
            waited_for_prior_grid: false,
        }
    }
}

impl Cluster<'_> {
    fn start(&mut self) {
        let launch = self.launch;
        for shared in self.memory.shared.iter_mut() {
            shared.reset(launch.shared_bytes as usize);
        }
        for warp in self.warps.iter_mut() {
            let (rank, first_thread) = (warp.block as u32, (warp.index * LANES) as u32);
            let absent_lanes = (first_thread + LANES as u32).saturating_sub(launch.threads);
            warp.start(self.program, ALL_LANES >> absent_lanes);
            for &(row, special) in &self.program.specials {
                *warp.registers.words_mut(row) = per_lane(|lane| match special {
                    Special::Thread => first_thread + lane as u32,
                    Special::Lane => lane as u32,
                    Special::Threads => launch.threads,
                    Special::Block => self.index * launch.cluster + rank,
                    Special::Blocks => launch.blocks,
                    Special::Cluster => self.index,
                    Special::Clusters => launch.blocks / launch.cluster,
                    Special::RankInCluster => rank,
                    Special::BlocksInCluster => launch.cluster,
                    Special::SharedAddress => in_block(SHARED_START as u32, rank),
                    Special::SharedBytes => launch.shared_bytes,
                });
            }
        }
    }
}
