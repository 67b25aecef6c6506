//! Plans for the latest problems, and the devices that hold their kernels.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, PoisonError};

use candle_core::cuda_backend::cudarc::driver::CudaContext;
use candle_core::{Error, Result};
use fmha::{Device, Plan, Problem};

use crate::recent::Recent;

/// Lengths change at every step, so a plan mostly serves the layers of one. Making another is cheap,
/// as its device keeps the kernels.
const KEPT_PLANS: usize = 32;

/// Kept until the process ends. candle uses each GPU's primary context, so there is one for each.
static DEVICES: Mutex<Vec<(Arc<CudaContext>, Device)>> = Mutex::new(Vec::new());

thread_local! {
    /// By the address of the context, and the problem.
    static PLANS: RefCell<Recent<(usize, Problem), Plan, KEPT_PLANS>> =
        const { RefCell::new(Recent::new()) };
}

/// Lends `work` a plan for the problem.
pub(super) fn with(
    context: &Arc<CudaContext>,
    problem: &Problem,
    work: impl FnOnce(&Plan) -> Result<()>,
) -> Result<()> {
    let key = (context.cu_ctx().addr(), problem.clone());
    let plan = match PLANS.with_borrow_mut(|plans| plans.take(&key)) {
        Some(plan) => plan,
        None => device(context).and_then(|device| device.plan(problem)).map_err(Error::wrap)?,
    };
    let result = work(&plan);
    PLANS.with_borrow_mut(|plans| plans.put(key, plan));
    result
}

pub(super) fn device(context: &Arc<CudaContext>) -> fmha::Result<Device> {
    let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some((_, device)) = devices.iter().find(|(held, _)| held == context) {
        return Ok(device.clone());
    }
    // SAFETY: `DEVICES` keeps the context alive for ever.
    let device = unsafe { Device::from_context(context.cu_ctx().cast()) }?;
    devices.push((context.clone(), device.clone()));
    Ok(device)
}
