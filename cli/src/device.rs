//! The `--device` option.

use std::str::FromStr;

use anyhow::{Result, bail};
use fmha::{Chip, Device, EmulatorOptions};

use crate::progress;

/// What must be said wherever kernels that no GPU has run are listed or used.
pub const NOT_RUN_ON_HARDWARE: &str =
    "the kernels for sm100 are emulated and assembled, but have not run on hardware";

/// Where a command was asked to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// A supported GPU, or else the emulator.
    Auto,
    /// The first supported GPU.
    AnyGpu,
    Gpu(usize),
    Emulator(Chip),
    /// The f64 reference, which runs no kernels.
    Reference,
}

impl FromStr for Choice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cuda" => Ok(Self::AnyGpu),
            "reference" => Ok(Self::Reference),
            _ => (text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()))
                .map(Self::Gpu)
                .or(text.strip_prefix("emu-").and_then(Chip::named).map(Self::Emulator))
                .ok_or(
                    "expected auto, cuda, cuda:N, reference, or emu-sm80, 86, 89, 90, 100 or 120",
                ),
        }
    }
}

/// An open device, and how it came to be picked.
pub struct Opened {
    pub device: Device,
    /// Its name as `--device` takes it.
    pub name: String,
    /// Why `auto` passed over the GPUs.
    no_gpu: Option<fmha::Error>,
}

impl Choice {
    pub fn open(self) -> Result<Opened> {
        Ok(match self {
            Self::Auto => first_supported_gpu()
                .or_else(|no_gpu| Opened::emulator(Chip::Sm90, Some(no_gpu)))?,
            Self::AnyGpu => first_supported_gpu()?,
            Self::Gpu(ordinal) => Opened::gpu(ordinal)?,
            Self::Emulator(chip) => Opened::emulator(chip, None)?,
            Self::Reference => bail!("--device reference runs no kernels, and is for `fmha run`"),
        })
    }
}

impl Opened {
    fn gpu(ordinal: usize) -> fmha::Result<Self> {
        let device = Device::cuda(ordinal)?;
        check_usable(&device)?;
        Ok(Self { device, name: format!("cuda:{ordinal}"), no_gpu: None })
    }

    fn emulator(chip: Chip, no_gpu: Option<fmha::Error>) -> fmha::Result<Self> {
        let device = Device::emulator(EmulatorOptions::default().with_chip(chip))?;
        Ok(Self { device, name: format!("emu-{}", chip.name()), no_gpu })
    }

    pub fn is_gpu(&self) -> bool {
        self.device.info().cuda_version.is_some()
    }

    /// Whether its kernels have been run on a real GPU.
    pub fn has_run_on_hardware(&self) -> bool {
        self.device
            .chip()
            .is_ok_and(|chip| fmha::KernelInfo::of(chip).all(|it| it.has_run_on_hardware))
    }

    /// Says which device this is. It waits until the input has been accepted, so that a refusal
    /// is the only line on standard error.
    pub fn announce(&self) {
        let Self { name, device, no_gpu } = self;
        match no_gpu {
            None => progress::note(format_args!("using {name} ({})", device.info().name)),
            Some(why) => progress::note(format_args!("using {name}, the CPU emulator: {why}")),
        }
        if !self.has_run_on_hardware() {
            progress::note(NOT_RUN_ON_HARDWARE);
        }
    }
}

/// The least of problems is refused only for want of kernels or a driver, in the library's words.
pub fn check_usable(device: &Device) -> fmha::Result<()> {
    device.supports(&fmha::Problem::new(fmha::DType::Bf16, 1, 64, fmha::Cache::dense(1)))
}

/// The first GPU that has kernels, or else what is wrong with GPU 0.
fn first_supported_gpu() -> fmha::Result<Opened> {
    Opened::gpu(0).or_else(|first_error| {
        (1..Device::cuda_count()?).find_map(|ordinal| Opened::gpu(ordinal).ok()).ok_or(first_error)
    })
}

/// A device's size and driver, in a line.
pub fn describe(device: &Device) -> String {
    let info = device.info();
    let (major, minor) = info.capability;
    let mut line =
        format!("{}, compute capability {major}.{minor}, {} SMs", info.name, info.sm_count);
    if let Some(chip) = device.chip().ok().filter(|&chip| Some(chip) != Chip::of(info.capability)) {
        line += &format!(", with the kernels of {}", chip.name());
    }
    match info.cuda_version {
        Some((major, minor)) => {
            let memory = crate::limits::size(info.memory_bytes);
            format!("{line}, {memory}, driver for CUDA {major}.{minor}")
        }
        None => line,
    }
}
