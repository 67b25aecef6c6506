//! Loads each kernel once per device.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use fmha_abi::KernelSpec;
use fmha_driver::{Driver, Kernel};

use crate::Result;
use crate::kernels;

/// The kernels that have been asked for, by name. The map is locked only to find an entry.
#[derive(Default)]
pub(crate) struct KernelCache(Mutex<HashMap<&'static str, Arc<Entry>>>);

#[derive(Default)]
struct Entry {
    /// Held while the driver compiles, so that threads which need the same kernel compile it once.
    compiling: Mutex<()>,
    /// With the time that loading took.
    loaded: OnceLock<(Kernel, Duration)>,
}

impl KernelCache {
    pub(crate) fn load(&self, driver: &dyn Driver, kernel: &KernelSpec) -> Result<Kernel> {
        self.get_or_compile(kernel.name, || Ok(driver.load(&kernels::ptx(kernel), kernel.name)?))
    }

    pub(crate) fn get(&self, name: &str) -> Option<(Kernel, Duration)> {
        lock(&self.0).get(name)?.loaded.get().copied()
    }

    fn get_or_compile(
        &self,
        name: &'static str,
        compile: impl FnOnce() -> Result<Kernel>,
    ) -> Result<Kernel> {
        let entry = Arc::clone(lock(&self.0).entry(name).or_default());
        let _compiling = lock(&entry.compiling);
        if let Some(&(kernel, _)) = entry.loaded.get() {
            return Ok(kernel);
        }
        let start = Instant::now();
        let kernel = compile()?;
        Ok(entry.loaded.get_or_init(|| (kernel, start.elapsed())).0)
    }
}

/// Entries go in whole, so a panic under a lock leaves nothing wrong.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    fn kernel(handle: usize) -> Result<Kernel> {
        Ok(Kernel { handle, registers: 0, local_bytes: 0, max_cluster: 1 })
    }

    #[test]
    fn a_compile_holds_up_only_those_who_need_its_kernel() {
        let cache = &KernelCache::default();
        let ((started, has_started), (finish, may_finish)) = (mpsc::channel(), mpsc::channel());
        thread::scope(|scope| {
            let slow = scope.spawn(move || {
                cache.get_or_compile("slow", || {
                    started.send(()).unwrap();
                    may_finish
                        .recv_timeout(Duration::from_secs(60))
                        .expect("the others are held up");
                    kernel(1)
                })
            });
            has_started.recv().unwrap();
            let same = scope.spawn(|| cache.get_or_compile("slow", || kernel(2)));
            assert_eq!(cache.get_or_compile("other", || kernel(3)), kernel(3));
            assert_eq!(cache.get("slow"), None);
            finish.send(()).unwrap();
            assert_eq!([slow, same].map(|thread| thread.join().unwrap()), [kernel(1), kernel(1)]);
        });
    }
}
