//! The emulated device.

use std::sync::Arc;

use fmha_emulator::{Config, Emulator};

use super::{Backend, Device};
use crate::{Chip, Error, Result};

const MAX_SM_COUNT: u32 = 256;

/// What [`Device::emulator`] emulates. The default is a Hopper with four multiprocessors.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct EmulatorOptions {
    chip: Chip,
    sm_count: u32,
    seed: u64,
}

impl Default for EmulatorOptions {
    fn default() -> Self {
        Self { chip: Chip::default(), sm_count: 4, seed: 0 }
    }
}

impl EmulatorOptions {
    /// Sets the architecture.
    pub fn with_chip(self, chip: Chip) -> Self {
        Self { chip, ..self }
    }

    /// Sets the number of multiprocessors, 1 to 256, which decides how plans split their work.
    pub fn with_sm_count(self, sm_count: u32) -> Self {
        Self { sm_count, ..self }
    }

    /// Sets the seed that orders threads and asynchronous copies. Results do not depend on it.
    pub fn with_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }
}

impl Device {
    /// A device that interprets the same kernels on the CPU. It is for tests: it checks every
    /// access, and is many thousands of times slower than a GPU.
    pub fn emulator(options: EmulatorOptions) -> Result<Self> {
        let EmulatorOptions { chip, sm_count, seed } = options;
        if !(1..=MAX_SM_COUNT).contains(&sm_count) {
            let allowed = format_args!("from 1 to {MAX_SM_COUNT}");
            return Err(Error::invalid("sm_count", sm_count, allowed));
        }
        let chip = fmha_emulator::Chip::named(chip.name()).expect("every chip is emulated");
        Self::open(Backend::Other(Arc::new(Emulator::new(Config { chip, sm_count, seed }))))
    }
}
