//! Runs the PTX of fmha on a CPU.
#![allow(unused_variables)]
mod config;
pub use config::{Chip, Config};
use fmha_driver::*;
use std::time::Duration;
/// An emulated GPU.
pub struct Emulator {
    info: DeviceInfo,
}
impl Emulator {
    /// Makes a device with empty memory.
    pub fn new(config: Config) -> Self {
        Self {
            info: DeviceInfo {
                name: "emulated sm_90".into(),
                capability: (9, 0),
                sm_count: config.sm_count,
                max_shared_bytes: 232_448,
                l2_bytes: 50 << 20,
                memory_bytes: 16 << 30,
                driver_version: None,
            },
        }
    }
    /// Sets the seed of later launches.
    pub fn set_seed(&self, seed: u64) {}
}
impl Driver for Emulator {
    fn info(&self) -> &DeviceInfo {
        &self.info
    }
    fn alloc(&self, bytes: usize) -> Result<DevicePtr> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn free(&self, address: DevicePtr) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn write(&self, to: DevicePtr, from: &[u8]) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn read(&self, from: DevicePtr, to: &mut [u8]) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn copy(&self, to: DevicePtr, from: DevicePtr, bytes: usize) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn fill(&self, to: DevicePtr, value: u8, bytes: usize) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    fn load(&self, ptx: &str, entry: &str) -> Result<Kernel> {
        Err(DriverError::Fault("not emulated".into()))
    }
    fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: &Launch,
        stream: Stream,
        params: &[&[u8]],
    ) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    fn create_stream(&self) -> Result<Stream> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn destroy_stream(&self, stream: Stream) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn synchronize(&self, stream: Stream) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn begin_capture(&self, stream: Stream) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn end_capture(&self, stream: Stream) -> Result<Graph> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn replay(&self, graph: Graph, stream: Stream) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn destroy_graph(&self, graph: Graph) -> Result<()> {
        Err(DriverError::Fault("not emulated".into()))
    }
    unsafe fn time(
        &self,
        stream: Stream,
        work: &mut dyn FnMut() -> Result<()>,
    ) -> Result<Duration> {
        Err(DriverError::Fault("not emulated".into()))
    }
}
