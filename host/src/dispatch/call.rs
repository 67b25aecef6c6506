//! One launch of an attention kernel, and of the auxiliary kernel that may go with it.

use bytemuck::bytes_of;
use fmha_abi::{BoundMaskParams, Params, WORKSPACE_HEADER_BYTES};
use fmha_driver::{Driver, Kernel, Launch, Stream};

use super::access::Access;
use super::params;
use crate::{Pointers, Result};
use fmha_abi::KernelSpec;

pub(super) struct Call {
    pub(super) kernel: &'static KernelSpec,
    pub(super) launch: Launch,
    /// With no addresses yet.
    pub(super) params: Params,
    pub(super) access: Access,
    pub(super) workspace_bytes: usize,
    pub(super) helper: Option<Helper>,
}

pub(super) struct Helper {
    pub(super) kernel: &'static KernelSpec,
    pub(super) launch: Launch,
    pub(super) task: Task,
}

pub(super) enum Task {
    /// Before prefill: bounds the rows of the mask, behind the workspace's header.
    BoundMask(BoundMaskParams),
    /// After stream-K: combines partial rows `dim` wide, so many `vectors` to a thread, by the table at this
    /// offset in the workspace.
    Combine { dim: u32, vectors: u32, split_table: usize },
}

impl Call {
    /// `source_pages` is the caller's page table, also where `pointers` name a dense copy of the cache.
    ///
    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and these are this call's kernels.
    pub(super) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        (kernel, helper_kernel): (Kernel, Option<Kernel>),
        stream: Stream,
        pointers: &Pointers,
        source_pages: u64,
    ) -> Result<()> {
        let mut params = params::with_addresses(self.params, pointers);
        params.source_paging.table = source_pages;
        let maps = self.access.tensor_maps(driver, &mut params)?;
        let attend = |params: &Params| {
            let [k, v, pool, q] = maps.each_ref().map(bytes_of);
            let arguments = [k, v, pool, q, bytes_of(params)];
            // SAFETY: every attention kernel takes these, and the caller vouches for memory.
            unsafe { driver.launch(kernel, &self.launch, stream, &arguments) }
        };
        let Some((helper_kernel, helper)) = helper_kernel.zip(self.helper.as_ref()) else {
            return Ok(attend(&params)?);
        };
        // SAFETY: each task below gives its kernel's arguments, over the same memory.
        let help = |arguments: &[&[u8]]| unsafe {
            driver.launch(helper_kernel, &helper.launch, stream, arguments)
        };
        match helper.task {
            Task::BoundMask(mut task) => {
                task.mask.address = pointers.mask;
                task.bounds.address = pointers.workspace + WORKSPACE_HEADER_BYTES as u64;
                params.mask_bounds = task.bounds;
                help(&[bytes_of(&task)])?;
                Ok(attend(&params)?)
            }
            Task::Combine { dim, vectors, split_table } => {
                params.split_table = pointers.workspace + split_table as u64;
                attend(&params)?;
                Ok(help(&[bytes_of(&params), bytes_of(&dim), bytes_of(&vectors)])?)
            }
        }
    }
}
