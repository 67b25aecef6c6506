//! The kernels that ship in this crate, and what a device made of them.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use fmha_abi::{ChipSpec, KernelSpec, kernels_of};

use crate::{Chip, Device, Error, Result, kernels};

/// A kernel that ships in this crate. Kernels and their names may change in any release.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct KernelInfo {
    /// The name of its entry point, as a profiler shows it.
    pub name: &'static str,
    /// The compute capabilities of the GPUs that get it by default, among those that are known.
    pub capabilities: &'static [(u32, u32)],
    /// Whether it has been run on a GPU, and not only assembled and emulated.
    pub has_run_on_hardware: bool,
    /// What it computes, in a line.
    pub summary: String,
}

impl KernelInfo {
    /// Every kernel, for every GPU.
    pub fn all() -> impl Iterator<Item = Self> {
        fmha_abi::kernels().map(Self::new)
    }

    /// Those that a device plans with, if this is its [chip](Device::chip).
    pub fn of(chip: Chip) -> impl Iterator<Item = Self> {
        kernels_of(chip).map(Self::new)
    }

    fn new(kernel: &KernelSpec) -> Self {
        static CAPABILITIES: LazyLock<HashMap<&str, Vec<(u32, u32)>>> = LazyLock::new(|| {
            let mut all = HashMap::<_, Vec<_>>::new();
            for chip in Chip::ALL {
                for kernel in kernels_of(chip) {
                    all.entry(kernel.name).or_default().extend(ChipSpec::of(chip).capabilities);
                }
            }
            all
        });
        Self {
            name: kernel.name,
            capabilities: &CAPABILITIES[kernel.name],
            has_run_on_hardware: ChipSpec::of(kernel.chip).has_run_on_hardware,
            summary: kernels::summary(kernel),
        }
    }
}

/// A kernel as one device compiled it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct LoadedKernel {
    /// Registers per thread. Zero on the emulator.
    pub registers: u32,
    /// Local memory per thread. Anything but zero means that the driver's compiler spilled.
    pub local_bytes: u32,
    /// How long it took to unpack and compile.
    pub load_time: Duration,
}

impl Device {
    /// Describes the kernel of this [name](KernelInfo::name), if the device has loaded it.
    pub fn loaded_kernel(&self, name: &str) -> Option<LoadedKernel> {
        let (kernel, load_time) = self.kernels().get(name)?;
        Some(LoadedKernel {
            registers: kernel.registers,
            local_bytes: kernel.local_bytes,
            load_time,
        })
    }

    /// Loads a kernel ahead of any plan that needs it, unless the device already has, and describes it.
    pub fn load_kernel(&self, name: &str) -> Result<LoadedKernel> {
        let unknown = || Error::invalid("kernel", name, "one that runs on this device");
        let mut own = kernels_of(self.chip()?);
        let kernel = own.find(|kernel| kernel.name == name).ok_or_else(unknown)?;
        self.kernels().load(self.driver(), kernel)?;
        self.loaded_kernel(name).ok_or_else(unknown)
    }
}
