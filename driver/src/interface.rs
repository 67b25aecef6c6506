//! The calls that a GPU and the emulator both answer.

use std::time::Duration;

use crate::{Result, TensorMap, TensorMapSpec};

/// An address in device memory.
pub type DevicePtr = u64;

/// A `CUstream`. Zero is the default stream.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Stream(pub usize);

/// A captured graph, ready to replay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Graph(pub usize);

/// A loaded kernel. It stays loaded for as long as its driver lives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    /// The driver's name for it: a `CUfunction` on a GPU.
    pub handle: usize,
    /// Registers per thread, as the driver compiled it. Zero on the emulator.
    pub registers: u32,
    /// Local memory per thread. Anything but zero means that the driver's compiler spilled.
    pub local_bytes: u32,
    /// The most blocks that a cluster of it may have in this context.
    pub max_cluster: u32,
}

/// What planning needs to know about a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceInfo {
    /// The product name.
    pub name: String,
    /// Major and minor compute capability.
    pub capability: (u32, u32),
    /// The streaming multiprocessors that this context may use.
    pub sm_count: u32,
    /// The most dynamic shared memory that one block may ask for.
    pub max_shared_bytes: u32,
    /// The size of the L2 cache.
    pub l2_bytes: usize,
    /// The size of device memory.
    pub memory_bytes: usize,
    /// Its peak bandwidth in bytes a second, if the device has a memory clock to tell of.
    pub memory_bandwidth: Option<u64>,
    /// The CUDA version that the driver serves, as 1000 * major + 10 * minor. `None` when emulated.
    pub driver_version: Option<u32>,
}

/// The shape of one launch. Grid, cluster and block are one-dimensional.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Launch {
    /// Blocks in the grid.
    pub blocks: u32,
    /// Blocks in a cluster; 1 for none.
    pub cluster: u32,
    /// Threads in a block.
    pub threads: u32,
    /// Dynamic shared memory per block.
    pub shared_bytes: u32,
    /// How it may overlap the kernel ahead of it in the stream.
    pub pdl: Pdl,
}

/// Programmatic dependent launch: a kernel may start before the one ahead of it has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pdl {
    /// It starts once all earlier work has ended.
    Off,
    /// Until it runs `griddepcontrol.wait`, it must not write global memory, and what it reads there may
    /// be stale.
    Dependent,
    /// It shares no memory with the kernel ahead, except to read. That one was launched with
    /// [`Pdl::Off`], so all before it have ended. Each block runs `griddepcontrol.wait` before it ends.
    Independent,
}

impl Pdl {
    /// [`Pdl::Dependent`] if PDL is `on`.
    pub fn dependent_if(on: bool) -> Self {
        if on { Self::Dependent } else { Self::Off }
    }
}

/// One context on one device. Every call works from any thread, whatever context is current there.
pub trait Driver: Send + Sync {
    /// Describes the device.
    fn info(&self) -> &DeviceInfo;

    /// Allocates `bytes` (at least one) of uninitialised memory, aligned to 256.
    fn alloc(&self, bytes: usize) -> Result<DevicePtr>;

    /// Frees an allocation once the work already launched has ended.
    ///
    /// # Safety
    /// `address` came from [`Driver::alloc`] and is not used again.
    unsafe fn free(&self, address: DevicePtr) -> Result<()>;

    /// Copies to the device, after all launched work and before any later work.
    ///
    /// # Safety
    /// The destination lies inside one allocation.
    unsafe fn write(&self, to: DevicePtr, from: &[u8]) -> Result<()>;

    /// Copies from the device, after all launched work.
    ///
    /// # Safety
    /// The source lies inside one allocation.
    unsafe fn read(&self, from: DevicePtr, to: &mut [u8]) -> Result<()>;

    /// Copies within the device, ordered like [`Driver::write`].
    ///
    /// # Safety
    /// Each range lies inside one allocation, and they do not overlap.
    unsafe fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()>;

    /// Sets every byte of a range, ordered like [`Driver::write`].
    ///
    /// # Safety
    /// The range lies inside one allocation.
    unsafe fn fill(&self, to: DevicePtr, value: u8, bytes: usize) -> Result<()>;

    /// Compiles `ptx` and returns its kernel `entry`, allowed as much shared memory as there is.
    fn load(&self, ptx: &str, entry: &str) -> Result<Kernel>;

    /// Encodes a tensor map for TMA. This touches neither the device nor the heap.
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap>;

    /// Queues a kernel, with the bytes of each of its parameters in `params`.
    ///
    /// # Safety
    /// The parameters are what the kernel expects, and the memory they name outlives the run.
    unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: &Launch,
        stream: Stream,
        params: &[&[u8]],
    ) -> Result<()>;

    /// Creates a stream that does not wait for the default one.
    fn create_stream(&self) -> Result<Stream>;

    /// Destroys a stream. Its queued work still runs.
    ///
    /// # Safety
    /// `stream` came from [`Driver::create_stream`] and is not used again.
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()>;

    /// Waits for a stream's work.
    ///
    /// # Safety
    /// `stream` is a live stream of this context.
    unsafe fn synchronize(&self, stream: Stream) -> Result<()>;

    /// Waits for all launched work.
    fn synchronize_context(&self) -> Result<()>;

    /// A number that no other stream of this process ever has, or `None` while the stream is capturing.
    ///
    /// # Safety
    /// `stream` is a live stream of this context.
    unsafe fn stream_id(&self, stream: Stream) -> Result<Option<u64>>;

    /// Zeroed memory for the graph that `stream` is being captured into, or `None` if it is not. The same
    /// capture and stream get the same memory each time, and it lasts as long as the graph and this driver.
    ///
    /// # Safety
    /// `stream` is a live stream of this context, and every replay leaves the memory zero.
    unsafe fn graph_memory(&self, stream: Stream, bytes: usize) -> Result<Option<DevicePtr>>;

    /// Makes what is queued on `later` from now on wait for what has been on `earlier`. The host does not wait.
    ///
    /// # Safety
    /// Both are live streams of this context.
    unsafe fn order_streams(&self, earlier: Stream, later: Stream) -> Result<()>;

    /// Makes launches on `stream` go into a graph instead of running.
    ///
    /// # Safety
    /// `stream` is a live stream of this context.
    unsafe fn begin_capture(&self, stream: Stream) -> Result<()>;

    /// Ends the capture on `stream`.
    ///
    /// # Safety
    /// `stream` is a live stream of this context.
    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph>;

    /// Queues a graph's launches.
    ///
    /// # Safety
    /// Graph and stream are live, and so is all memory that the captured launches name.
    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()>;

    /// Destroys a graph.
    ///
    /// # Safety
    /// `graph` came from [`Driver::end_capture`] and is not used again.
    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()>;

    /// How long the device takes over what `work` queues on `stream`. Waits for it.
    ///
    /// # Safety
    /// `stream` is a live stream of this context.
    unsafe fn time(&self, stream: Stream, work: &mut dyn FnMut() -> Result<()>)
    -> Result<Duration>;
}
