//! A decode step on generated data, which `fmha decode` and `fmha bench` check and time.

mod random;
mod shape;
mod timing;
mod verify;

use anyhow::Result;
use fmha::{Buffer, Cache, Device, Plan, Stream, Tensors, Workspace, internal};

pub use shape::{DEFAULT_PAGE, Shape};
pub use timing::rotated_copies;
pub use verify::{Accuracy, Coverage};

use crate::{half_float, limits};
use random::Noise;

/// Each K and V starts on a 4 KiB boundary, as it would in an allocation of its own.
const CACHE_ALIGNMENT: usize = 2048;
/// Where Q starts in the noise. It is odd, so that no query equals a key.
const Q_START: usize = 1;

/// A planned step, with its tensors on the device.
pub struct Workload {
    shape: Shape,
    plan: Plan,
    noise: Noise,
    lengths: Vec<i32>,
    page_table: Vec<i32>,
    /// How many caches there are to rotate over.
    copies: usize,
    /// Elements from each K to its V, and from that V to the next K.
    cache_stride: usize,
    stream: Stream,
    buffers: Buffers,
}

struct Buffers {
    q: Buffer<u16>,
    /// K and V of every copy in turn, filled with the noise from its start.
    caches: Buffer<u16>,
    lengths: Buffer<i32>,
    page_table: Option<Buffer<i32>>,
    out: Buffer<u16>,
    lse: Buffer<f32>,
    workspace: Workspace,
}

impl Workload {
    /// Says why `device` cannot run `shape` over `copies` caches, without allocating anything.
    pub fn check_fits(device: &Device, shape: &Shape, copies: usize) -> Result<()> {
        let problem = shape.problem()?;
        device.supports(&problem)?;
        let sizes = problem.sizes()?;
        let elements = limits::product(&[copies, 2, sizes.k]).saturating_add(sizes.q + sizes.out);
        let bytes = limits::product(&[elements, problem.dtype().bytes()]);
        limits::check("the tensors", bytes, device.info().memory_bytes)
    }

    pub fn new(device: &Device, shape: &Shape, copies: usize) -> Result<Self> {
        Self::check_fits(device, shape, copies)?;
        let problem = shape.problem()?;
        let sizes = problem.sizes()?;
        let plan = device.plan(&problem)?;
        let noise = Noise::new(problem.dtype());
        let cache_stride = sizes.k.next_multiple_of(CACHE_ALIGNMENT);
        // The problem's own limits keep every length within an `i32`.
        let lengths: Vec<i32> = shape.lengths().map(|len| len as i32).collect();
        let page_table = random::shuffled_pages(sizes.page_table);
        let is_paged = matches!(problem.cache(), Cache::Paged { .. });

        let mut q = limits::zeroed(sizes.q)?;
        noise.read(Q_START, &mut q);
        let mut buffers = Buffers {
            q: device.upload(&q)?,
            caches: noise.upload(device, 2 * copies * cache_stride)?,
            lengths: device.upload(&lengths)?,
            page_table: is_paged.then(|| device.upload(&page_table)).transpose()?,
            out: device.zeros(sizes.out)?,
            lse: device.zeros(sizes.lse)?,
            workspace: device.workspace(plan.workspace_bytes())?,
        };
        buffers.out.fill(.., half_float::NAN)?;
        let (shape, stream) = (shape.clone(), device.stream()?);
        Ok(Self { shape, plan, noise, lengths, page_table, copies, cache_stride, stream, buffers })
    }

    pub fn kernel_name(&self) -> &'static str {
        internal::kernel_name(&self.plan)
    }

    pub fn workspace_bytes(&self) -> usize {
        self.plan.workspace_bytes()
    }

    /// Where K and V of one copy start, in the noise and in the buffer of caches alike.
    fn cache_starts(&self, copy: usize) -> [usize; 2] {
        [2 * copy, 2 * copy + 1].map(|index| index * self.cache_stride)
    }
}

impl Buffers {
    /// Queues the step on the K and V that start at these elements.
    fn launch(&mut self, plan: &Plan, stream: &Stream, starts: [usize; 2]) -> fmha::Result<()> {
        let [k, v] = starts.map(|start| self.caches.view().offset(start));
        let mut tensors =
            Tensors::new(&self.q, k, v, &mut self.out).lse(&mut self.lse).kv_lens(&self.lengths);
        if let Some(page_table) = &self.page_table {
            tensors = tensors.page_table(page_table);
        }
        plan.run(stream, tensors, &mut self.workspace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::exit::WrongResult;

    fn workload(copies: usize) -> Workload {
        let shape = r#"{"name": "s", "lens": [150, 0, 33], "batch": 3, "heads": 6, "kv_heads": 2,
            "dim": 64}"#;
        let device = Device::emulator(fmha::EmulatorOptions::default()).unwrap();
        Workload::new(&device, &serde_json::from_str(shape).unwrap(), copies).unwrap()
    }

    #[test]
    fn a_graph_over_rotated_caches_ends_with_the_verified_bits() {
        let mut workload = workload(3);
        assert_eq!(workload.verify(Coverage::Sample).unwrap().rows, 6);
        let verified = workload.buffers.out.to_vec().unwrap();
        workload.time_on_device().unwrap();
        workload.time_reading_alone().unwrap();
        assert_eq!(workload.buffers.out.to_vec().unwrap(), verified);
    }

    #[test]
    fn reading_one_wrong_page_fails_even_the_sampled_check() {
        let mut workload = workload(1);
        let spare_page = workload.page_table[15];
        workload.buffers.page_table.as_mut().unwrap().write_at(4, &[spare_page]).unwrap();
        let error = workload.verify(Coverage::Sample).unwrap_err();
        assert!(error.is::<WrongResult>());
        assert!(error.to_string().starts_with("wrong result in sequence 0"), "{error}");
    }
}
