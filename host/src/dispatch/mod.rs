//! Chooses the kernels for a problem, and launches them.

mod access;
mod call;
mod cost;
mod decode;
mod layout;
mod params;
mod prefill;
mod questions;
mod route;
mod sage;
mod shared_memory;
mod small;
mod sparse;
#[cfg(test)]
mod tests;

use fmha_driver::{DeviceInfo, Driver, Kernel, Stream};

use self::call::Call;
use self::questions::has_no_rows;
use self::route::Route;
use self::sage::Quantising;
pub(crate) use self::small::{append, merge, pack_mask, read_only};
use crate::kernels::Embedded;
use crate::problem::Checked;
use crate::{Pointers, Result};

/// The kernels for a problem and how to launch them. Only addresses are left to fill in.
pub(crate) struct Dispatch {
    /// One, or one for the short sequences of a packed batch and one for the long.
    calls: Vec<Call>,
    /// What comes first, if Sage is given 16-bit tensors.
    quantising: Option<Quantising>,
    is_empty: bool,
}

/// The kernels of a [`Dispatch`] on a device: each call's own, and its helper's; and the one that quantises.
pub(crate) struct Loaded(Vec<(Kernel, Option<Kernel>)>, Option<Kernel>);

impl Dispatch {
    pub(crate) fn choose(device: &DeviceInfo, problem: &Checked) -> Result<Self> {
        if problem.sage.is_some() && !problem.dtype.is_8_bit() {
            let attention = Self::choose(device, &sage::int8_problem(problem)?)?;
            let quantising = Quantising::new(device, problem, attention.workspace_bytes())?;
            return Ok(Self { quantising: Some(quantising), ..attention });
        }
        let routes = route::choose(device, problem)?;
        let decode_sms = cost::decode_sms_beside_prefill(device, problem, &routes);
        let call = |route: Route| {
            let mut call = if route.is_queued {
                prefill::call(device, problem, route)?
            } else {
                decode::call(device, decode_sms.unwrap_or(device.sm_count), problem, route)?
            };
            call.params.side_by_side = decode_sms.is_some().into();
            Ok(call)
        };
        let calls = routes.into_iter().map(call).collect::<Result<_>>()?;
        Ok(Self { calls, quantising: None, is_empty: has_no_rows(problem) })
    }

    /// The attention kernels, in the order of their launches.
    pub(crate) fn kernel_names(&self) -> Vec<&'static str> {
        self.calls.iter().map(|call| call.kernel.spec.name).collect()
    }

    pub(crate) fn workspace_bytes(&self) -> usize {
        let quantised = self.quantising.as_ref().map_or(0, Quantising::workspace_end);
        self.calls.iter().map(|call| call.workspace_bytes).fold(quantised, usize::max)
    }

    pub(crate) fn set_early_start(&mut self, allowed: bool) {
        match &mut self.quantising {
            Some(quantising) => quantising.early_start = allowed,
            None => self.calls[0].launch.early_start = allowed,
        }
    }

    pub(crate) fn load(&self, load: impl Fn(&Embedded) -> Result<Kernel>) -> Result<Loaded> {
        let both = |call: &Call| {
            Ok((
                load(call.kernel)?,
                call.helper.as_ref().map(|helper| load(helper.kernel)).transpose()?,
            ))
        };
        let quantiser = self.quantising.as_ref().map(|it| load(it.kernel)).transpose()?;
        Ok(Loaded(self.calls.iter().map(both).collect::<Result<_>>()?, quantiser))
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
        if self.is_empty {
            return Ok(());
        }
        let pointers = match self.quantising.as_ref().zip(kernels.1) {
            Some((quantising, kernel)) => {
                // SAFETY: the caller's promises.
                &unsafe { quantising.launch(driver, kernel, stream, pointers) }?
            }
            None => pointers,
        };
        self.calls.iter().zip(&kernels.0).try_for_each(|(call, &kernels)| {
            // SAFETY: the caller's promises.
            unsafe { call.launch(driver, kernels, stream, pointers) }
        })
    }
}
