//! One launch of an attention kernel, and of the join kernel that may follow it.

use bytemuck::bytes_of;
use fmha_abi::Params;
use fmha_driver::{Driver, Kernel, Launch, Stream};

use super::cache::CacheAccess;
use super::params;
use crate::kernels::Embedded;
use crate::{Pointers, Result};

pub(super) struct Call {
    pub(super) kernel: &'static Embedded,
    pub(super) launch: Launch,
    /// With no addresses yet.
    pub(super) params: Params,
    pub(super) caches: [CacheAccess; 2],
    pub(super) workspace_bytes: usize,
    pub(super) join: Option<Join>,
}

pub(super) struct Join {
    pub(super) kernel: &'static Embedded,
    pub(super) launch: Launch,
    /// The width of the partial rows.
    pub(super) dim: u32,
    /// Where in the workspace the split table lies.
    pub(super) split_table: usize,
}

impl Call {
    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and these are this call's kernels.
    pub(super) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        (kernel, join_kernel): (Kernel, Option<Kernel>),
        stream: Stream,
        pointers: &Pointers,
    ) -> Result<()> {
        let mut params = params::with_addresses(self.params, pointers);
        params.split_table =
            self.join.as_ref().map_or(0, |join| pointers.workspace + join.split_table as u64);
        let k_map = self.caches[0].tensor_map(driver, &mut params.k)?;
        let v_map = self.caches[1].tensor_map(driver, &mut params.v)?;
        let arguments = [bytes_of(&k_map), bytes_of(&v_map), bytes_of(&params)];
        // SAFETY: every attention kernel takes these arguments, and the caller vouches for memory.
        unsafe { driver.launch(kernel, &self.launch, stream, &arguments) }?;
        if let Some((kernel, join)) = join_kernel.zip(self.join.as_ref()) {
            let arguments = [bytes_of(&params), bytes_of(&join.dim)];
            // SAFETY: these are the arguments of a join kernel, and its decode kernel went before.
            unsafe { driver.launch(kernel, &join.launch, stream, &arguments) }?;
        }
        Ok(())
    }
}
