//! A step on generated data, which `fmha decode` and `fmha bench` check and time.

mod approximation;
mod buffers;
mod data;
mod entry;
mod lists;
mod mask;
mod random;
mod shape;
#[cfg(test)]
mod tests;
mod timing;
mod values;
mod verify;
mod work;

use anyhow::Result;
use fmha::{BiasType, Device, Plan, Sizes, Stream};

pub use shape::{Phase, Shape};
pub use timing::rotated_copies;
pub use verify::{Accuracy, Coverage};

use crate::limits;
use buffers::Buffers;
use data::Data;

/// Each K, V and pool starts on a 4 KiB boundary, as it would in an allocation of its own.
const CACHE_ALIGNMENT: usize = 4096;

/// A NaN in both 16-bit types.
const NAN: u16 = 0x7fff;

/// A planned step, with its tensors on the device.
pub struct Workload {
    shape: Shape,
    plan: Plan,
    data: Data,
    /// How many caches there are to rotate over.
    copies: usize,
    /// From [`cache_lens`].
    cache_lens: [usize; 2],
    stream: Stream,
    buffers: Buffers,
    /// The output that [`Workload::verify`] passed.
    verified: Vec<u16>,
}

impl Workload {
    /// Says why `device` cannot run `shape` over `copies` caches, without allocating anything.
    pub fn check_fits(device: &Device, shape: &Shape, copies: usize) -> Result<()> {
        let problem = shape.problem()?;
        device.supports(&problem)?;
        let (sizes, element) = (problem.sizes()?, problem.out_dtype().bytes());
        let bias_element =
            if let Some((BiasType::F32, _)) = problem.bias() { size_of::<f32>() } else { element };
        let cache_len = sizes.k + sizes.v + sizes.compressed_k;
        let caches = limits::product(&[copies, cache_len, problem.cache_dtype().bytes()]);
        let others = sizes.q * problem.dtype().bytes()
            + sizes.out * element
            + sizes.bias * bias_element
            + sizes.mask * size_of::<u32>();
        let lists = limits::product(&[sizes.indices + sizes.compressed_indices, size_of::<i32>()]);
        let bytes = caches.saturating_add(others).saturating_add(lists);
        limits::check("the tensors", bytes, device.info().memory_bytes)
    }

    pub fn new(device: &Device, shape: &Shape, copies: usize) -> Result<Self> {
        Self::check_fits(device, shape, copies)?;
        let problem = shape.problem()?;
        let sizes = problem.sizes()?;
        let plan = device.plan(&problem)?;
        let data = Data::new(shape, &problem)?;
        let cache_lens = cache_lens(&sizes);
        let buffers = Buffers::new(device, shape, &plan, &data, copies)?;
        let (shape, stream) = (shape.clone(), device.stream()?);
        Ok(Self { shape, plan, data, copies, cache_lens, stream, buffers, verified: Vec::new() })
    }

    /// The attention kernels that a step launches, in order.
    pub fn kernel_names(&self) -> Vec<&'static str> {
        self.plan.kernel_names()
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// Where the two parts of one copy start, in the noise and in the buffer of caches alike.
    fn cache_starts(&self, copy: usize) -> [usize; 2] {
        let [first, second] = self.cache_lens;
        [0, first].map(|within| copy * (first + second) + within)
    }
}

/// The elements of the two parts of a copy of the cache: K, and then V, the pool or nothing.
/// A pool needs V in K, so there are never three.
fn cache_lens(sizes: &Sizes) -> [usize; 2] {
    [sizes.k, sizes.v.max(sizes.compressed_k)].map(|len| len.next_multiple_of(CACHE_ALIGNMENT))
}
