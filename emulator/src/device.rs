//! The stand-in for the CUDA driver.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fmha_driver::{
    DeviceInfo, DevicePtr, Driver, DriverError, Graph, Kernel, Launch, Pdl, Result, Stream,
    TensorMap, TensorMapSpec,
};

use crate::limits::{check_launch, max_cluster};
use crate::machine::{Job, Machine};
use crate::memory::GlobalMemory;
use crate::program::Program;
use crate::tensor_map::Tensor;
use crate::{Chip, Config, program_cache};

/// An emulated GPU.
///
/// A launch runs to its end inside the call that makes it, and that call returns any
/// [`DriverError::Fault`]. The device stays usable afterwards. Calls from several threads take turns.
pub struct Emulator {
    chip: Chip,
    info: DeviceInfo,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    seed: u64,
    memory: GlobalMemory,
    machine: Machine,
    /// A kernel's handle is its index plus one.
    programs: Vec<Arc<Program>>,
    /// The streams that were created, each with what it has captured if it is capturing.
    streams: HashMap<Stream, Option<Vec<Job>>>,
    graphs: HashMap<Graph, Vec<Job>>,
    /// The memory of each capture, by its stream and size, and then of its graph.
    capture_memory: HashMap<(Stream, usize), DevicePtr>,
    graph_memory: Vec<(Graph, DevicePtr)>,
    /// How the last kernel of each stream was launched.
    last_pdl: HashMap<Stream, Pdl>,
    last_handle: usize,
}

impl Emulator {
    /// Makes a device with nothing allocated or loaded.
    pub fn new(config: Config) -> Self {
        let capability @ (major, minor) = (config.chip.number() / 10, config.chip.number() % 10);
        let info = DeviceInfo {
            name: format!("emulated sm_{major}{minor}"),
            capability,
            sm_count: config.sm_count.max(1),
            max_shared_bytes: config.chip.max_shared_bytes(),
            l2_bytes: 50 << 20,
            memory_bytes: GlobalMemory::CAPACITY,
            memory_bandwidth: None,
            driver_version: None,
        };
        let state = Mutex::new(State { seed: config.seed, ..State::default() });
        Self { chip: config.chip, info, state }
    }

    /// Sets the seed of later launches. A launch's schedule depends on nothing that came before it.
    pub fn set_seed(&self, seed: u64) {
        self.state().seed = seed;
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn new_handle(&mut self) -> usize {
        self.last_handle += 1;
        self.last_handle
    }

    /// What `stream` has captured so far, or `None` if it is not capturing.
    fn capture(&mut self, call: &'static str, stream: Stream) -> Result<Option<&mut Vec<Job>>> {
        match self.streams.get_mut(&stream) {
            Some(capture) => Ok(capture.as_mut()),
            None if stream == Stream::default() => Ok(None),
            None => Err(refused(call, format!("{stream:?} does not exist"))),
        }
    }

    fn require_not_capturing(&mut self, call: &'static str, stream: Stream) -> Result<()> {
        match self.capture(call, stream)? {
            Some(_) => Err(refused(call, "the stream is capturing")),
            None => Ok(()),
        }
    }

    fn run(&mut self, job: &Job) -> Result<()> {
        self.machine.run(job, &mut self.memory, self.seed).map_err(DriverError::Fault)
    }
}

fn refused(call: &'static str, message: impl Into<String>) -> DriverError {
    DriverError::Call { call, message: message.into() }
}

impl Driver for Emulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }

    fn alloc(&self, bytes: usize) -> Result<DevicePtr> {
        if bytes == 0 {
            return Err(refused("cuMemAlloc", "the size is zero"));
        }
        self.state().memory.allocate(bytes).ok_or(DriverError::OutOfMemory { bytes })
    }

    unsafe fn free(&self, address: DevicePtr) -> Result<()> {
        self.state().memory.free(address).map_err(|why| refused("cuMemFree", why))
    }

    unsafe fn write(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        let mut state = self.state();
        let to = state.memory.bytes_mut(to, from.len());
        to.map(|to| to.copy_from_slice(from)).map_err(|why| refused("cuMemcpyHtoD", why))
    }

    unsafe fn read(&self, from: DevicePtr, to: &mut [u8]) -> Result<()> {
        let state = self.state();
        let from = state.memory.bytes(from, to.len());
        from.map(|from| to.copy_from_slice(from)).map_err(|why| refused("cuMemcpyDtoH", why))
    }

    unsafe fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        self.state().memory.copy(to, from, bytes).map_err(|why| refused("cuMemcpyDtoD", why))
    }

    unsafe fn fill(&self, to: DevicePtr, value: u8, bytes: usize) -> Result<()> {
        let mut state = self.state();
        let to = state.memory.bytes_mut(to, bytes);
        to.map(|to| to.fill(value)).map_err(|why| refused("cuMemsetD8", why))
    }

    fn load(&self, ptx: &str, entry: &str) -> Result<Kernel> {
        let program = program_cache::load(ptx, entry, self.chip).map_err(|refusal| {
            refused("cuModuleLoadData", format!("PTX line {}: {}", refusal.line, refusal.reason))
        })?;
        let programs = &mut self.state().programs;
        programs.push(program);
        Ok(Kernel {
            handle: programs.len(),
            registers: 0,
            local_bytes: 0,
            max_cluster: max_cluster(self.chip),
        })
    }

    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let map = match self.chip.is_hopper_or_later() {
            true => Tensor::encode(spec),
            false => Err(format!("{:?} does not have TMA", self.chip)),
        };
        map.map_err(|why| refused("cuTensorMapEncodeTiled", why))
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: &Launch,
        stream: Stream,
        params: &[&[u8]],
    ) -> Result<()> {
        const CALL: &str = "cuLaunchKernelEx";
        let mut state = self.state();
        let program = state.programs.get(kernel.handle.wrapping_sub(1));
        let program = program.ok_or_else(|| refused(CALL, "the kernel is not loaded"))?;
        check_launch(self.chip, program, launch, params).map_err(|why| refused(CALL, why))?;
        let job = Job::new(Arc::clone(program), *launch, params);
        let ahead = state.last_pdl.insert(stream, launch.pdl);
        if launch.pdl == Pdl::Independent && ahead.is_some_and(|ahead| ahead != Pdl::Off) {
            let why =
                "an independent kernel follows one that may start before earlier work has ended";
            return Err(DriverError::Fault(why.to_owned()));
        }
        match state.capture(CALL, stream)? {
            Some(captured) => captured.push(job),
            None => state.run(&job)?,
        }
        Ok(())
    }

    fn create_stream(&self) -> Result<Stream> {
        let mut state = self.state();
        let stream = Stream(state.new_handle());
        state.streams.insert(stream, None);
        Ok(stream)
    }

    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        let removed = self.state().streams.remove(&stream).map(drop);
        removed.ok_or_else(|| refused("cuStreamDestroy", format!("{stream:?} does not exist")))
    }

    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        self.state().require_not_capturing("cuStreamSynchronize", stream)
    }

    fn synchronize_context(&self) -> Result<()> {
        Ok(())
    }

    unsafe fn stream_id(&self, stream: Stream) -> Result<Option<u64>> {
        Ok(self.state().capture("cuStreamGetId", stream)?.is_none().then_some(stream.0 as u64))
    }

    unsafe fn graph_memory(&self, stream: Stream, bytes: usize) -> Result<Option<DevicePtr>> {
        let mut state = self.state();
        if state.capture("cuStreamGetCaptureInfo", stream)?.is_none() {
            return Ok(None);
        }
        if !state.capture_memory.contains_key(&(stream, bytes)) {
            let address = state.memory.allocate(bytes).ok_or(DriverError::OutOfMemory { bytes })?;
            state.capture_memory.insert((stream, bytes), address);
        }
        Ok(state.capture_memory.get(&(stream, bytes)).copied())
    }

    unsafe fn order_streams(&self, earlier: Stream, later: Stream) -> Result<()> {
        let mut state = self.state();
        [earlier, later]
            .into_iter()
            .try_for_each(|stream| state.require_not_capturing("cuStreamWaitEvent", stream))
    }

    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        const CALL: &str = "cuStreamBeginCapture";
        if stream == Stream::default() {
            return Err(refused(CALL, "the default stream cannot be captured"));
        }
        let mut state = self.state();
        state.require_not_capturing(CALL, stream)?;
        state.streams.insert(stream, Some(Vec::new()));
        Ok(())
    }

    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        let mut state = self.state();
        let jobs = state.streams.get_mut(&stream).and_then(Option::take);
        let jobs =
            jobs.ok_or_else(|| refused("cuStreamEndCapture", "the stream is not capturing"))?;
        let graph = Graph(state.new_handle());
        state.graphs.insert(graph, jobs);
        let State { capture_memory, graph_memory, .. } = &mut *state;
        let own = capture_memory.extract_if(|&(of, _), _| of == stream);
        graph_memory.extend(own.map(|(_, address)| (graph, address)));
        Ok(graph)
    }

    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()> {
        const CALL: &str = "cuGraphLaunch";
        let mut state = self.state();
        state.require_not_capturing(CALL, stream)?;
        let jobs = state.graphs.get(&graph).cloned();
        let jobs = jobs.ok_or_else(|| refused(CALL, format!("{graph:?} does not exist")))?;
        jobs.iter().try_for_each(|job| state.run(job))
    }

    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        let State { graphs, graph_memory, memory, .. } = &mut *self.state();
        for (_, address) in graph_memory.extract_if(.., |&mut (of, _)| of == graph) {
            memory.free(address).map_err(|why| refused("cuGraphExecDestroy", why))?;
        }
        let removed = graphs.remove(&graph).map(drop);
        removed.ok_or_else(|| refused("cuGraphExecDestroy", format!("{graph:?} does not exist")))
    }

    /// This is the time that emulating took, which says nothing about a GPU.
    unsafe fn time(
        &self,
        stream: Stream,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        self.state().require_not_capturing("cuEventSynchronize", stream)?;
        let start = Instant::now();
        work()?;
        Ok(start.elapsed())
    }
}
