//! Chooses a kernel for a problem, and launches it.

mod cache;
mod grid;
mod params;

use bytemuck::bytes_of;
use fmha_abi::{DecodeParams, Element};
use fmha_driver::{DeviceInfo, Driver, Kernel, Launch, Stream};

use self::cache::CacheAccess;
use self::grid::Grid;
use crate::kernels::Embedded;
use crate::problem::{Checked, ValueStrides};
use crate::{DType, Error, Pointers, Result};

pub(crate) fn tune(key: &str) -> Option<u32> {
    let all = std::env::var("FMHA_TUNE").ok()?;
    all.split(',').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

/// A decode kernel and how to launch it. Only addresses are left to fill in.
pub(crate) struct Decode {
    kernel: &'static Embedded,
    launch: Launch,
    params: DecodeParams,
    k: CacheAccess,
    v: CacheAccess,
    workspace_bytes: usize,
}

impl Decode {
    pub(crate) fn choose(device: &DeviceInfo, problem: &Checked) -> Result<Self> {
        let element = match problem.dtype {
            DType::Bf16 => Element::Bf16,
            DType::F16 => Element::F16,
        };
        let dim = problem.head_dim.max(problem.value_dim) as u32;
        let v_transposed = matches!(problem.v_strides, ValueStrides::Transposed(_));
        let rows = (problem.q_len * (problem.heads / problem.kv_heads)).clamp(1, 1 << 31) as u32;
 let (kernel, tiling) = Embedded::decode(device.capability, element, dim, tune("rows").unwrap_or(rows), v_transposed)
            .ok_or_else(|| Error::unsupported("head_dim", dim, "only narrower heads"))?;

        
        let grid = Grid::choose(device, problem, tiling, rows)?;
        let (k, v) = (CacheAccess::keys(problem, tiling), CacheAccess::values(problem, tiling));
        let params = params::without_addresses(problem, &grid, &k, &v);
        Ok(Self { kernel, launch: grid.launch, params, k, v, workspace_bytes: grid.workspace_bytes })
    }

    pub(crate) fn kernel(&self) -> &'static Embedded {
        self.kernel
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        self.workspace_bytes
    }

    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and `kernel` is [`Self::kernel`], loaded.
    pub(crate) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        kernel: Kernel,
        stream: Stream,
        pointers: &Pointers,
    ) -> Result<()> {
        let mut params = params::with_addresses(self.params, pointers);
        let k_map = self.k.tensor_map(driver, &mut params.k)?;
        let v_map = self.v.tensor_map(driver, &mut params.v)?;
        let arguments = [bytes_of(&k_map), bytes_of(&v_map), bytes_of(&params)];
        // SAFETY: these are the arguments of every decode kernel, and the caller vouches for memory.
        Ok(unsafe { driver.launch(kernel, &self.launch, stream, &arguments) }?)
    }
}

/// Launches the kernel that only reads.
///
/// # Safety
/// The stream is live, and the range is memory of its context.
pub(crate) unsafe fn read_only(
    driver: &dyn Driver,
    kernel: Kernel,
    stream: Stream,
    address: u64,
    bytes: usize,
) -> Result<()> {
    let spec = fmha_abi::READ;
    let blocks = driver.info().sm_count * spec.blocks_per_sm;
    let launch = Launch { blocks, cluster: 1, threads: spec.threads, shared_bytes: 0, early_start: true };
    let bytes = bytes as u64;
    // SAFETY: these are the kernel's arguments, and the caller vouches for the range.
    Ok(unsafe { driver.launch(kernel, &launch, stream, &[bytes_of(&address), bytes_of(&bytes)]) }?)
}
