//! A step on generated data, which `fmha decode` and `fmha bench` check and time.

mod buffers;
mod data;
mod mask;
mod random;
mod shape;
#[cfg(test)]
mod tests;
mod timing;
mod verify;

use anyhow::Result;
use fmha::{BiasType, Device, Plan, Stream, internal};

pub use mask::Mask;
pub use shape::{DEFAULT_PAGE, Phase, Queries, Shape};
pub use timing::rotated_copies;
pub use verify::{Accuracy, Coverage};

use crate::limits;
use buffers::Buffers;
use data::Data;

/// Each K and V starts on a 4 KiB boundary, as it would in an allocation of its own.
const CACHE_ALIGNMENT: usize = 2048;

/// A planned step, with its tensors on the device.
pub struct Workload {
    shape: Shape,
    plan: Plan,
    data: Data,
    /// How many caches there are to rotate over.
    copies: usize,
    /// Elements from each K to its V, and from that V to the next K.
    cache_stride: usize,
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
        let (sizes, element) = (problem.sizes()?, problem.dtype().bytes());
        let bias_element =
            if shape.bias == Some(BiasType::F32) { size_of::<f32>() } else { element };
        let caches = limits::product(&[copies, 2, sizes.k.max(sizes.v), element]);
        let others = (sizes.q + sizes.out) * element
            + sizes.bias * bias_element
            + sizes.mask * size_of::<u32>();
        limits::check("the tensors", caches.saturating_add(others), device.info().memory_bytes)
    }

    pub fn new(device: &Device, shape: &Shape, copies: usize) -> Result<Self> {
        Self::check_fits(device, shape, copies)?;
        let problem = shape.problem()?;
        let sizes = problem.sizes()?;
        let plan = device.plan(&problem)?;
        let data = Data::new(shape, &problem)?;
        let cache_stride = sizes.k.max(sizes.v).next_multiple_of(CACHE_ALIGNMENT);
        let buffers = Buffers::new(device, &plan, &data, 2 * copies * cache_stride)?;
        let (shape, stream) = (shape.clone(), device.stream()?);
        Ok(Self { shape, plan, data, copies, cache_stride, stream, buffers, verified: Vec::new() })
    }

    /// The attention kernels that a step launches, in order.
    pub fn kernel_names(&self) -> Vec<&'static str> {
        internal::kernel_names(&self.plan)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// Where K and V of one copy start, in the noise and in the buffer of caches alike.
    fn cache_starts(&self, copy: usize) -> [usize; 2] {
        [2 * copy, 2 * copy + 1].map(|index| index * self.cache_stride)
    }
}
