//! A driver that stands between `fmha` and the emulator.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use fmha::Device;
use fmha_driver::{
    DeviceInfo, DevicePtr, Driver, Graph, Kernel, Launch, Result, Stream, TensorMap, TensorMapSpec,
};
use fmha_emulator::{Config, Emulator};

use crate::harness::config_like;

/// Rewrites the text of a kernel.
pub type Edit = Box<dyn Fn(&str) -> String + Send + Sync>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    Launch(Launch),
    /// Any other, by name.
    Other(&'static str),
}

/// An emulator that notes each call, and may edit the kernels that it loads.
pub struct Spy {
    emulator: Emulator,
    edit: Edit,
    /// The largest cluster that it admits to.
    pub(crate) max_cluster: u32,
    /// Whether the next launch is only noted.
    pub(crate) drops_next_launch: AtomicBool,
    calls: Mutex<Vec<Call>>,
}

impl Spy {
    /// A spy that loads each kernel as `edit` rewrites it.
    pub fn editing(config: Config, edit: Edit) -> Self {
        Self {
            emulator: Emulator::new(config),
            edit,
            max_cluster: u32::MAX,
            drops_next_launch: false.into(),
            calls: Mutex::default(),
        }
    }

    /// A device whose calls it sees, with PDL on whatever the environment says.
    pub fn device(self: &Arc<Self>) -> Device {
        // SAFETY: the emulator answers every call, and checks every access.
        unsafe { Device::from_driver(self.clone()) }.expect("FMHA_PDL is valid").with_pdl(true)
    }

    /// The emulator behind it.
    pub fn emulator(&self) -> &Emulator {
        &self.emulator
    }

    /// A spy with the chip and the SM count of `device`, so that plans come out the same.
    pub(crate) fn like(device: &Device) -> Self {
        Self::editing(config_like(device, device.info().sm_count), Box::new(str::to_owned))
    }

    /// The calls made since this was last asked.
    pub(crate) fn take_calls(&self) -> Vec<Call> {
        std::mem::take(&mut self.calls())
    }

    fn calls(&self) -> MutexGuard<'_, Vec<Call>> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

macro_rules! forward {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        fn $name(&self, $($argument: $type),*) -> Result<$output> {
            self.calls().push(Call::Other(stringify!($name)));
            self.emulator.$name($($argument),*)
        }
    )*};
    ($(unsafe fn $name:ident($($argument:ident: $type:ty),*) -> $output:ty;)*) => {$(
        unsafe fn $name(&self, $($argument: $type),*) -> Result<$output> {
            self.calls().push(Call::Other(stringify!($name)));
            // SAFETY: the same call, under the same promises.
            unsafe { self.emulator.$name($($argument),*) }
        }
    )*};
}

impl Driver for Spy {
    fn info(&self) -> &DeviceInfo {
        self.emulator.info()
    }

    fn load(&self, ptx: &str, entry: &str) -> Result<Kernel> {
        self.calls().push(Call::Other("load"));
        let kernel = self.emulator.load(&(self.edit)(ptx), entry)?;
        Ok(Kernel { max_cluster: kernel.max_cluster.min(self.max_cluster), ..kernel })
    }

    unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: &Launch,
        stream: Stream,
        params: &[&[u8]],
    ) -> Result<()> {
        self.calls().push(Call::Launch(*launch));
        if self.drops_next_launch.swap(false, Ordering::Relaxed) {
            return Ok(());
        }
        // SAFETY: the same call, under the same promises.
        unsafe { self.emulator.launch(kernel, launch, stream, params) }
    }

    forward! {
        fn alloc(bytes: usize) -> DevicePtr;
        fn encode_tensor_map(spec: &TensorMapSpec) -> TensorMap;
        fn create_stream() -> Stream;
        fn synchronize_context() -> ();
    }

    forward! {
        unsafe fn free(address: DevicePtr) -> ();
        unsafe fn write(to: DevicePtr, from: &[u8]) -> ();
        unsafe fn read(from: DevicePtr, to: &mut [u8]) -> ();
        unsafe fn copy(to: DevicePtr, from: DevicePtr, bytes: usize) -> ();
        unsafe fn fill(to: DevicePtr, value: u8, bytes: usize) -> ();
        unsafe fn destroy_stream(stream: Stream) -> ();
        unsafe fn synchronize(stream: Stream) -> ();
        unsafe fn stream_id(stream: Stream) -> Option<u64>;
        unsafe fn graph_memory(stream: Stream, bytes: usize) -> Option<DevicePtr>;
        unsafe fn order_streams(earlier: Stream, later: Stream) -> ();
        unsafe fn begin_capture(stream: Stream) -> ();
        unsafe fn end_capture(stream: Stream) -> Graph;
        unsafe fn replay(graph: Graph, stream: Stream) -> ();
        unsafe fn destroy_graph(graph: Graph) -> ();
        unsafe fn time(stream: Stream, work: &mut dyn FnMut() -> Result<()>) -> Duration;
    }
}
