//! One launch of an attention kernel, and of the auxiliary kernels that may go with it.

use bytemuck::bytes_of;
use fmha_abi::{KernelSpec, Params, WORKSPACE_HEADER_BYTES};
use fmha_driver::{Driver, Kernel, Launch, Stream};

use super::access::Access;
use super::helper::{Helper, Task};
use super::{params, tile_lists};
use crate::problem::Checked;
use crate::{Pointers, Result};

pub(super) struct Call {
    pub(super) kernel: &'static KernelSpec,
    pub(super) launch: Launch,
    /// With no addresses yet.
    pub(super) params: Params,
    pub(super) access: Access,
    pub(super) workspace_bytes: usize,
    /// At most one for each task.
    pub(super) helpers: Vec<Helper>,
}

impl Call {
    /// `source_pages` is the caller's page table, also where `pointers` name a dense copy of the cache.
    ///
    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and these are this call's kernels.
    pub(super) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        (kernel, helper_kernels): &(Kernel, Vec<Kernel>),
        stream: Stream,
        step: Option<&Checked>,
        pointers: &Pointers,
        source_pages: u64,
    ) -> Result<()> {
        let access = step.map(|step| self.access.in_step(step));
        let params = step.map_or(self.params, |step| params::in_step(self.params, step));
        let mut params = params::with_addresses(params, pointers);
        params.source_paging.table = source_pages;
        let maps = access.as_ref().unwrap_or(&self.access).tensor_maps(driver, &mut params)?;
        let helpers = || self.helpers.iter().zip(helper_kernels);
        // SAFETY: each kernel gets its own arguments below, and the caller vouches for memory.
        let run = |kernel: &Kernel, launch: &Launch, arguments: &[&[u8]]| unsafe {
            driver.launch(*kernel, launch, stream, arguments)
        };
        for (Helper { launch, task, .. }, kernel) in helpers() {
            if let Task::ListTiles(mut task) = *task {
                task.mask.address = pointers.mask;
                task.lists = pointers.workspace + WORKSPACE_HEADER_BYTES as u64;
                params.tile_lists.address = task.lists;
                let launch =
                    step.map_or(*launch, |step| tile_lists::in_step(&mut task, *launch, step));
                run(kernel, &launch, &[bytes_of(&task)])?;
            }
        }
        let params = bytes_of(&params);
        match maps.as_ref().map(|maps| maps.each_ref().map(bytes_of)) {
            Some([k, v, pool, q]) => run(kernel, &self.launch, &[k, v, pool, q, params])?,
            None => run(kernel, &self.launch, &[params])?,
        }
        for (Helper { launch, task, .. }, kernel) in helpers() {
            match task {
                Task::ListTiles(_) => {}
                Task::Combine { dim, vectors, ways_log2 } => run(
                    kernel,
                    launch,
                    &[params, bytes_of(dim), bytes_of(vectors), bytes_of(ways_log2)],
                )?,
                Task::CombineQueue { dim } => run(kernel, launch, &[params, bytes_of(dim)])?,
            }
        }
        Ok(())
    }
}
