//! Times a workload in a CUDA graph, over copies of its cache that outgrow L2.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fmha::{Device, Stream};

use super::{NAN, Phase, Shape, Workload, cache_lens};
use crate::exit::WrongResult;
use crate::{limits, progress};

/// This much is read before any of it is read again, so that none of it is still in L2.
const ROTATED_BYTES: usize = 400_000_000;
/// Keeps the graph of a tiny shape to a size that builds quickly.
const MAX_COPIES: usize = 4096;
const MIN_DECODE_CALLS: usize = 8;
const PREFILL_CALLS: usize = 3;
/// A prefill call with this much arithmetic takes milliseconds, and has a graph to itself.
const LONG_CALL_FLOPS: f64 = 1.5e12;
const DECODE_REPLAYS: usize = 15;
const PREFILL_REPLAYS: usize = 7;
const REPLAYS_PER_ROUND: usize = 3;
/// Launches between waits: far too few to fill the driver's queue and block the host.
const LAUNCHES_PER_BURST: usize = 8;
const DECODE_BURSTS: usize = 5;

/// How many copies of the cache to time `shape` on: enough to pass L2, if half of memory allows.
/// Prefill is not bound by memory, and needs one.
pub fn rotated_copies(device: &Device, shape: &Shape) -> Result<usize> {
    Workload::check_fits(device, shape, 1)?;
    if shape.phase == Phase::Prefill {
        return Ok(1);
    }
    let lens = cache_lens(&shape.problem()?.sizes()?);
    let copy_bytes = lens.iter().sum::<usize>() * shape.kv_dtype().bytes();
    let wanted = ROTATED_BYTES.div_ceil(shape.visible_bytes().max(1));
    let affordable = device.info().memory_bytes / 2 / copy_bytes.max(1);
    let copies = wanted.min(affordable).clamp(2, MAX_COPIES);
    Workload::check_fits(device, shape, copies)?;
    Ok(copies)
}

impl Workload {
    /// The device's time for one step, in a graph that rotates over the caches.
    ///
    /// It follows [`Workload::verify`], and requires the graph to give the bits checked there.
    pub fn time_on_device(&mut self) -> Result<Duration> {
        let replays = match self.shape.phase {
            Phase::Decode => {
                self.note_if_l2_helps();
                DECODE_REPLAYS
            }
            Phase::Prefill => PREFILL_REPLAYS,
        };
        self.buffers.out.fill(.., NAN)?;
        let time = self.time_replays(replays)?;
        ensure!(
            self.buffers.out.to_vec()? == self.verified,
            WrongResult("wrong result: the graph gave other bits than a single run".to_owned())
        );
        Ok(time)
    }

    /// The same from a few replays and with no check, to take turns with other builds.
    pub fn time_one_round(&mut self) -> Result<Duration> {
        Ok(self.time_replays(REPLAYS_PER_ROUND)?)
    }

    /// The device's time with PDL off, when a step cannot start until the last has ended.
    pub fn time_without_overlap(&mut self) -> Result<Duration> {
        let without_pdl = self.plan.device().with_pdl(false).plan(self.plan.problem())?;
        let plan = std::mem::replace(&mut self.plan, without_pdl);
        let time = self.time_on_device();
        self.plan = plan;
        time
    }

    /// The host's time to queue one step at the safe level, with no graph.
    pub fn time_on_host(&mut self) -> Result<Duration> {
        let mut times = Vec::new();
        let bursts = if self.shape.phase == Phase::Decode { DECODE_BURSTS } else { 1 };
        for _ in 0..bursts {
            for launch in 0..LAUNCHES_PER_BURST {
                // A server's layers each have their own cache, too.
                let starts = self.cache_starts(launch % self.copies);
                let start = Instant::now();
                self.buffers.launch(&self.plan, &self.stream, starts)?;
                times.push(start.elapsed());
            }
            self.stream.synchronize()?;
        }
        Ok(median(times))
    }

    fn note_if_l2_helps(&self) {
        let rotated_bytes = self.copies * self.shape.visible_bytes();
        if rotated_bytes < ROTATED_BYTES {
            let (name, rotated) = (&self.shape.name, limits::size(rotated_bytes));
            progress::note(format_args!("{name} rotates over only {rotated}, so L2 may help it"));
        }
    }

    fn time_replays(&mut self, replays: usize) -> fmha::Result<Duration> {
        let calls = self.calls();
        let Self { plan, stream, buffers, .. } = self;
        time_graph(stream, &calls, replays, |starts| buffers.launch(plan, stream, starts))
    }

    /// The caches of each call in a graph: whole rotations, so the last is the one verified.
    fn calls(&self) -> Vec<[usize; 2]> {
        let calls = match self.shape.phase {
            Phase::Decode => MIN_DECODE_CALLS.next_multiple_of(self.copies),
            Phase::Prefill if self.shape.flops() < LONG_CALL_FLOPS => PREFILL_CALLS,
            Phase::Prefill => 1,
        };
        (0..calls).map(|call| self.cache_starts(call % self.copies)).collect()
    }
}

/// Captures `queue` for each of `calls` into one graph, and gives the median time of one call.
fn time_graph(
    stream: &Stream,
    calls: &[[usize; 2]],
    replays: usize,
    mut queue: impl FnMut([usize; 2]) -> fmha::Result<()>,
) -> fmha::Result<Duration> {
    let graph = stream.capture(|| calls.iter().copied().try_for_each(&mut queue))?;
    // SAFETY: `queue` borrows all that the graph uses, and lives until this function returns.
    let replay = || unsafe { graph.replay(stream) };
    let timed_replay = |_| {
        // The first replay keeps the GPU busy while the host queues the timed one.
        replay()?;
        stream.time(replay)
    };
    let times = (0..replays).map(timed_replay).collect::<fmha::Result<_>>()?;
    Ok(median(times) / calls.len() as u32)
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}
