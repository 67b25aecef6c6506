//! Chooses a kernel for a problem, and launches it.

mod cache;
mod grid;
mod memory;
mod params;
#[cfg(test)]
mod tests;

use bytemuck::bytes_of;
use fmha_abi::{DecodeParams, Element, JOIN_THREADS, READ_BLOCKS_PER_SM, READ_THREADS, Tiling};
use fmha_driver::{DeviceInfo, Driver, Kernel, Launch, Stream};

use self::cache::CacheAccess;
use self::grid::{Grid, Work};
use self::memory::{SharedMemory, WorkspaceLayout};
use crate::kernels::Embedded;
use crate::problem::{Checked, ValueStrides};
use crate::{DType, Error, Pointers, Result};

/// The kernels for a problem and how to launch them. Only addresses are left to fill in.
pub(crate) struct Decode {
    main: (&'static Embedded, Launch),
    join: Option<(&'static Embedded, Launch)>,
    tiling: Tiling,
    params: DecodeParams,
    k: CacheAccess,
    v: CacheAccess,
    workspace: WorkspaceLayout,
}

/// The kernels of a [`Decode`], on a device.
pub(crate) struct Loaded {
    main: Kernel,
    join: Option<Kernel>,
}

impl Decode {
    pub(crate) fn choose(device: &DeviceInfo, problem: &Checked) -> Result<Self> {
        let element = match problem.dtype {
            DType::Bf16 => Element::Bf16,
            DType::F16 => Element::F16,
        };
        let (dim, rows) =
            (problem.head_dim.max(problem.value_dim) as u32, Work::rows_per_kv_head(problem));
        let v_transposed = matches!(problem.v_strides, ValueStrides::Transposed(_));
        let (kernel, tiling) =
            Embedded::decode(device.capability, element, dim, rows, v_transposed)
                .ok_or_else(|| Error::unsupported("head_dim", dim, "only narrower heads"))?;

        let work = Work::of(problem, tiling);
        let grid = Grid::choose(device.sm_count, work, tiling, problem.splits)?;
        let shared = SharedMemory::lay_out(device.max_shared_bytes, tiling, work, &grid);
        let (k, v) = (CacheAccess::keys(problem, tiling), CacheAccess::values(problem, tiling));
        let main = Launch {
            blocks: grid.blocks(),
            cluster: grid.cluster(),
            threads: kernel.spec.threads,
            shared_bytes: shared.bytes,
            early_start: true,
        };
        let join =
            Embedded::join(kernel.spec.chip, element).filter(|_| grid.joined_later).map(|join| {
                let quartets = work.all_units * work.block_rows * tiling.dim / 4;
                (join, plain_launch(quartets.div_ceil(JOIN_THREADS), JOIN_THREADS))
            });
        Ok(Self {
            main: (kernel, main),
            join,
            tiling,
            params: params::without_addresses(problem, work, &grid, &shared, [k.params, v.params]),
            k,
            v,
            workspace: WorkspaceLayout::lay_out(tiling, work, &grid),
        })
    }

    pub(crate) fn kernel_name(&self) -> &'static str {
        self.main.0.spec.name
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        self.workspace.bytes
    }

    pub(crate) fn set_early_start(&mut self, allowed: bool) {
        self.main.1.early_start = allowed;
    }

    pub(crate) fn load(&self, load: impl Fn(&Embedded) -> Result<Kernel>) -> Result<Loaded> {
        Ok(Loaded {
            main: load(self.main.0)?,
            join: self.join.map(|(join, _)| load(join)).transpose()?,
        })
    }

    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and `kernels` came from [`Self::load`].
    pub(crate) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        kernels: &Loaded,
        stream: Stream,
        pointers: &Pointers,
    ) -> Result<()> {
        let mut params = params::with_addresses(self.params, pointers, self.workspace);
        let k_map = self.k.tensor_map(driver, &mut params.k)?;
        let v_map = self.v.tensor_map(driver, &mut params.v)?;
        let arguments = [bytes_of(&k_map), bytes_of(&v_map), bytes_of(&params)];
        // SAFETY: these are the arguments of every decode kernel, and the caller vouches for memory.
        unsafe { driver.launch(kernels.main, &self.main.1, stream, &arguments) }?;
        if let Some((kernel, (_, launch))) = kernels.join.zip(self.join) {
            // SAFETY: these are the arguments of a join kernel, and its decode kernel went before.
            unsafe {
                driver.launch(
                    kernel,
                    &launch,
                    stream,
                    &[bytes_of(&params), bytes_of(&self.tiling.dim)],
                )
            }?;
        }
        Ok(())
    }
}

fn plain_launch(blocks: u32, threads: u32) -> Launch {
    Launch { blocks, cluster: 1, threads, shared_bytes: 0, early_start: true }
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
    let launch = plain_launch(driver.info().sm_count * READ_BLOCKS_PER_SM, READ_THREADS);
    let bytes = bytes as u64;
    // SAFETY: these are the kernel's arguments, and the caller vouches for the range.
    Ok(unsafe { driver.launch(kernel, &launch, stream, &[bytes_of(&address), bytes_of(&bytes)]) }?)
}
