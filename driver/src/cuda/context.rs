//! A context, and making it current for the length of a call.

use std::ffi::{CStr, c_int, c_void};
use std::marker::PhantomData;
use std::ptr;

use super::api::{Api, call};
use super::sys::*;
use super::turns::{self, Activity};
use crate::{DeviceInfo, OpenError, Result};

pub struct Context {
    pub api: &'static Api,
    pub raw: CUcontext,
    pub device: CUdevice,
    /// Whether this holds a reference to the device's primary context.
    retained: bool,
}

// SAFETY: the driver lets any number of threads use one context at once.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

/// Keeps a context current on this thread, and then restores the one before.
pub struct Current {
    /// `None` if the context was current already.
    pushed_on: Option<&'static Api>,
    same_thread: PhantomData<*mut c_void>,
}

impl Context {
    pub fn primary(ordinal: usize) -> std::result::Result<Self, OpenError> {
        let api = Api::get()?;
        if ordinal >= api.device_count {
            return Err(OpenError::NoDevice { ordinal, count: api.device_count });
        }
        let (mut device, mut raw) = (0, ptr::null_mut());
        // SAFETY: each call writes one value of the type given.
        unsafe {
            call!(api, cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(api, cuDevicePrimaryCtxRetain(&mut raw, device))?;
        }
        Ok(Self { api, raw, device, retained: true })
    }

    /// # Safety
    /// `raw` is a context that outlives the result.
    pub unsafe fn borrowed(raw: CUcontext) -> std::result::Result<Self, OpenError> {
        let mut context = Self { api: Api::get()?, raw, device: 0, retained: false };
        let _current = context.enter()?;
        // SAFETY: it writes one device.
        unsafe { call!(context.api, cuCtxGetDevice(&mut context.device)) }?;
        Ok(context)
    }

    pub fn enter(&self) -> Result<Current> {
        let mut current = ptr::null_mut();
        // SAFETY: it writes one context.
        unsafe { call!(self.api, cuCtxGetCurrent(&mut current)) }?;
        if current == self.raw {
            return Ok(Current { pushed_on: None, same_thread: PhantomData });
        }
        // SAFETY: the context lives as long as `self`.
        unsafe { call!(self.api, cuCtxPushCurrent_v2(self.raw)) }?;
        Ok(Current { pushed_on: Some(self.api), same_thread: PhantomData })
    }

    /// Waits for all the context's streams, then makes `driver_calls` with the context current.
    pub fn when_idle(&self, driver_calls: impl FnOnce() -> Result<()>) -> Result<()> {
        let _current = self.enter()?;
        turns::begin(self.raw.addr(), Activity::Wait);
        // SAFETY: it has no arguments.
        let result = unsafe { call!(self.api, cuCtxSynchronize()) }.and_then(|()| driver_calls());
        turns::end(self.raw.addr(), Activity::Wait);
        result
    }

    pub fn describe(&self) -> Result<DeviceInfo> {
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(self.api, cuDeviceGetAttribute(&mut value, attribute, self.device)) }
                .map(|()| value as u32)
        };
        let (mut name, mut memory_bytes) = ([0u8; 256], 0);
        // SAFETY: the first writes at most the length given, and the second one size.
        unsafe {
            let capacity = name.len() as c_int;
            call!(self.api, cuDeviceGetName(name.as_mut_ptr().cast(), capacity, self.device))?;
            call!(self.api, cuDeviceTotalMem_v2(&mut memory_bytes, self.device))?;
        }
        // A green context has only some of the device's multiprocessors.
        let mut resource = CUdevResource::default();
        // SAFETY: it writes one resource.
        unsafe {
            call!(self.api, cuCtxGetDevResource(self.raw, &mut resource, CU_DEV_RESOURCE_TYPE_SM))
        }?;
        let kilohertz = attribute(CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE).unwrap_or(0);
        let bus_bits = attribute(CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH).unwrap_or(0);
        // Memory transfers on both edges of its clock.
        let bandwidth = 2 * 1000 * u64::from(kilohertz) * u64::from(bus_bits) / 8;
        Ok(DeviceInfo {
            name: text_before_nul(&name),
            capability: (
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            sm_count: resource.sm_count,
            max_shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)? as usize,
            memory_bytes,
            memory_bandwidth: (bandwidth > 0).then_some(bandwidth),
            driver_version: Some(self.api.version),
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.retained {
            // SAFETY: this balances the one retain.
            unsafe { (self.api.functions.cuDevicePrimaryCtxRelease_v2)(self.device) };
        }
    }
}

impl Drop for Current {
    fn drop(&mut self) {
        if let Some(api) = self.pushed_on {
            let mut popped = ptr::null_mut();
            // SAFETY: this balances the push, on the same thread.
            unsafe { (api.functions.cuCtxPopCurrent_v2)(&mut popped) };
        }
    }
}

/// What the driver wrote into a zeroed buffer.
pub fn text_before_nul(buffer: &[u8]) -> String {
    let text = CStr::from_bytes_until_nul(buffer).map_or(buffer, CStr::to_bytes);
    String::from_utf8_lossy(text).into_owned()
}
