//! Loads each kernel once per device.

use std::collections::HashMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use fmha_driver::{Driver, Kernel};

use crate::Result;
use crate::kernels::Embedded;

/// Each loaded kernel, by name, with the time that loading took.
type Loaded = HashMap<&'static str, (Kernel, Duration)>;

#[derive(Default)]
pub(crate) struct KernelCache(Mutex<Loaded>);

impl KernelCache {
    pub(crate) fn load(&self, driver: &dyn Driver, embedded: &Embedded) -> Result<Kernel> {
        // Held while compiling, so that threads planning together compile a kernel once.
        let mut loaded = self.lock();
        if let Some(&(kernel, _)) = loaded.get(embedded.spec.name) {
            return Ok(kernel);
        }
        let start = Instant::now();
        let kernel = driver.load(&embedded.ptx(), embedded.spec.name)?;
        loaded.insert(embedded.spec.name, (kernel, start.elapsed()));
        Ok(kernel)
    }

    pub(crate) fn get(&self, name: &str) -> Option<(Kernel, Duration)> {
        self.lock().get(name).copied()
    }

    fn lock(&self) -> MutexGuard<'_, Loaded> {
        // Entries go in whole, so a panic elsewhere cannot leave the map wrong.
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
