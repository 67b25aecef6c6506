//! Chooses the kernels for a problem, and launches them.

mod access;
mod auxiliary;
mod cache;
mod call;
mod cost;
mod helper;
mod layout;
mod params;
mod persistent;
mod route;
mod sage;
mod shared_memory;
mod sparse;
mod stream_k;
#[cfg(test)]
mod tests;
mod tile_lists;
mod tuning;

use fmha_driver::{DeviceInfo, Driver, Kernel, Pdl, Stream};

pub(crate) use self::auxiliary::{merge, pack_mask};
pub(crate) use self::cache::{append, copy};
use self::call::Call;
use self::route::{Route, Scheduler};
use self::sage::Quantising;
use self::tuning::Tuning;
use crate::problem::{Checked, Limits};
use crate::{Pointers, Result};
use fmha_abi::{Chip, ChipSpec, KernelSpec};

/// The kernels for a problem and how to launch them. Only addresses are left to fill in.
pub(crate) struct Dispatch {
    /// One, or one for the short sequences of a packed batch and one for the long.
    calls: Vec<Call>,
    /// What comes first, if Sage is given 16-bit tensors.
    quantising: Option<Quantising>,
    is_empty: bool,
}

/// The kernels of a [`Dispatch`] on a device: each call's own, and its helpers'; and the one that quantises.
pub(crate) struct Loaded(Vec<(Kernel, Vec<Kernel>)>, Option<Kernel>);

impl Loaded {
    /// The largest cluster that all its attention kernels may have.
    pub(crate) fn max_cluster(&self) -> u32 {
        self.0.iter().map(|(kernel, _)| kernel.max_cluster).min().unwrap_or(1)
    }
}

/// A GPU, and what launches on it may use.
#[derive(Clone, Copy)]
pub(crate) struct Target<'a> {
    pub(crate) device: &'a DeviceInfo,
    pub(crate) chip: Chip,
    /// The multiprocessors to plan for.
    pub(crate) sms: u32,
    pub(crate) pdl: bool,
    pub(crate) max_cluster: u32,
}

impl<'a> Target<'a> {
    /// With the largest cluster that CUDA calls portable, if the chip has clusters.
    pub(crate) fn new(device: &'a DeviceInfo, chip: Chip, pdl: bool) -> Self {
        let is_hopper = ChipSpec::of(chip).has_hopper_instructions();
        Self {
            device,
            chip,
            sms: device.sm_count,
            pdl: pdl && is_hopper,
            max_cluster: if is_hopper { 8 } else { 1 },
        }
    }

    /// The most shared memory that a CTA may have.
    fn shared_bytes(self) -> u32 {
        self.device.max_shared_bytes.min(ChipSpec::of(self.chip).shared_bytes)
    }

    fn tuning(self) -> &'static Tuning {
        Tuning::of(self.chip)
    }
}

impl Dispatch {
    /// Serves all that the buffers hold. Where the kernels could not count so much work, it serves only
    /// up to the problem's bounds.
    pub(crate) fn choose(target: Target<'_>, problem: &Checked) -> Result<Self> {
        let within = |limits| Self::within_limits(target, &Checked { limits, ..problem.clone() });
        Self::within_limits(target, problem)
            .or_else(|_| within(Limits { queries: problem.q_len, ..problem.limits }))
            .or_else(|_| within(Limits { queries: problem.q_len, keys: problem.max_len }))
    }

    fn within_limits(target: Target<'_>, problem: &Checked) -> Result<Self> {
        let Target { sms, pdl, .. } = target;
        if problem.is_sage() && !problem.dtype.is_8_bit() {
            let mut attention = Self::within_limits(target, &sage::int8_problem(problem)?)?;
            attention.calls[0].params.source_paging = layout::main_paging(problem);
            let quantising = Quantising::new(target, problem, attention.workspace_bytes())?;
            return Ok(Self { quantising: Some(quantising), ..attention });
        }
        let routes = route::choose(target, problem)?;
        let decode_sms = cost::decode_sms_beside_prefill(target, problem, &routes).filter(|_| pdl);
        let mut taken = 0;
        let call = |route: Route| {
            let mut call = if route.scheduler == Scheduler::Persistent {
                persistent::call(target, problem, route, taken)?
            } else {
                stream_k::call(target, decode_sms.unwrap_or(sms), problem, route)?
            };
            call.params.side_by_side = decode_sms.is_some().into();
            call.launch.pdl = match (decode_sms, route.scheduler) {
                (None, _) => Pdl::dependent_if(pdl),
                (Some(_), Scheduler::StreamK) => Pdl::Off,
                (Some(_), Scheduler::Persistent) => Pdl::Independent,
            };
            // The next launch may run beside this one.
            taken = if decode_sms.is_some() { call.workspace_bytes } else { 0 };
            call.helpers.iter_mut().for_each(|helper| helper.launch.pdl = Pdl::dependent_if(pdl));
            Ok(call)
        };
        let calls = routes.into_iter().map(call).collect::<Result<_>>()?;
        Ok(Self { calls, quantising: None, is_empty: problem.is_empty() })
    }

    pub(crate) fn largest_cluster(&self) -> u32 {
        self.calls.iter().map(|call| call.launch.cluster).max().unwrap_or(1)
    }

    /// The attention kernels, in the order of their launches.
    pub(crate) fn kernel_names(&self) -> Vec<&'static str> {
        self.calls.iter().map(|call| call.kernel.name).collect()
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        let quantised = self.quantising.as_ref().map_or(0, Quantising::workspace_end);
        self.calls.iter().map(|call| call.workspace_bytes).fold(quantised, usize::max)
    }

    pub(crate) fn load(&self, load: impl Fn(&KernelSpec) -> Result<Kernel>) -> Result<Loaded> {
        let both = |call: &Call| {
            Ok((
                load(call.kernel)?,
                call.helpers.iter().map(|helper| load(helper.kernel)).collect::<Result<_>>()?,
            ))
        };
        let quantiser = self.quantising.as_ref().map(|it| load(it.kernel)).transpose()?;
        Ok(Loaded(self.calls.iter().map(both).collect::<Result<_>>()?, quantiser))
    }

    /// `step` is the problem as it is in this run, if that is smaller than was planned.
    ///
    /// # Safety
    /// As for [`Plan::run_raw`](crate::Plan::run_raw), and `kernels` came from [`Self::load`].
    pub(crate) unsafe fn launch(
        &self,
        driver: &dyn Driver,
        kernels: &Loaded,
        stream: Stream,
        step: Option<&Checked>,
        pointers: &Pointers,
    ) -> Result<()> {
        if self.is_empty || step.is_some_and(Checked::is_empty) {
            return Ok(());
        }
        // With Sage a step is as large as its plan, and the calls are those of another problem.
        let (step, page_table) = (step.filter(|step| !step.is_sage()), pointers.page_table);
        let pointers = match self.quantising.as_ref().zip(kernels.1) {
            Some((quantising, kernel)) => {
                // SAFETY: the caller's promises.
                &unsafe { quantising.launch(driver, kernel, stream, pointers) }?
            }
            None => pointers,
        };
        self.calls.iter().zip(&kernels.0).try_for_each(|(call, kernels)| {
            // SAFETY: the caller's promises.
            unsafe { call.launch(driver, kernels, stream, step, pointers, page_table) }
        })
    }
}
