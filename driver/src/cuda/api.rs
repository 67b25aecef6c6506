//! Opens the driver library at run time, so that nothing links against CUDA.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr;
use std::sync::LazyLock;

use libloading::Library;

use super::sys::*;
use crate::{DriverError, OpenError, Result, TensorMap};

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// CUDA 12.4: the first with `cuCtxGetDevResource`.
const MIN_VERSION: u32 = 12_040;

/// Declares the driver's functions by their exported names. Where `cuda.h` 12.0 maps a name to a
/// `_v2`, that is the one here: the plain symbol is an older function with other arguments.
macro_rules! functions {
    ($($name:ident($($argument:ty),*);)*) => {
        /// The driver's entry points.
        #[allow(non_snake_case)]
        pub struct Functions {
            $(pub $name: unsafe extern "system" fn($($argument),*) -> CUresult,)*
        }

        impl Functions {
            /// # Safety
            /// `library` is the CUDA driver, and outlives the result.
            unsafe fn find(library: &Library) -> std::result::Result<Self, libloading::Error> {
                // SAFETY: each signature is the one in `cuda.h`.
                unsafe {
                    Ok(Self { $($name: *library.get(stringify!($name).as_bytes())?,)* })
                }
            }
        }
    };
}

functions! {
    cuInit(c_uint);
    cuGetErrorName(CUresult, *mut *const c_char);
    cuGetErrorString(CUresult, *mut *const c_char);

    cuDeviceGetCount(*mut c_int);
    cuDeviceGet(*mut CUdevice, c_int);
    cuDeviceGetName(*mut c_char, c_int, CUdevice);
    cuDeviceGetAttribute(*mut c_int, c_uint, CUdevice);
    cuDeviceTotalMem_v2(*mut usize, CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);

    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuCtxGetDevResource(CUcontext, *mut CUdevResource, c_uint);
    cuCtxSynchronize();

    cuMemAlloc_v2(*mut CUdeviceptr, usize);
    cuMemFree_v2(CUdeviceptr);
    cuMemcpyHtoD_v2(CUdeviceptr, *const c_void, usize);
    cuMemcpyDtoH_v2(*mut c_void, CUdeviceptr, usize);
    cuMemcpyDtoD_v2(CUdeviceptr, CUdeviceptr, usize);
    cuMemsetD8_v2(CUdeviceptr, u8, usize);
    cuMemsetD8Async(CUdeviceptr, u8, usize, CUstream);
    cuPointerGetAttributes(c_uint, *mut c_uint, *mut *mut c_void, CUdeviceptr);

    cuModuleLoadDataEx(*mut CUmodule, *const c_void, c_uint, *mut c_uint, *mut *mut c_void);
    cuModuleUnload(CUmodule);
    cuModuleGetFunction(*mut CUfunction, CUmodule, *const c_char);
    cuFuncGetAttribute(*mut c_int, c_uint, CUfunction);
    cuFuncSetAttribute(CUfunction, c_uint, c_int);
    cuOccupancyMaxPotentialClusterSize(*mut c_int, CUfunction, *const CUlaunchConfig);
    cuLaunchKernelEx(*const CUlaunchConfig, CUfunction, *mut *mut c_void, *mut *mut c_void);
    cuTensorMapEncodeTiled(
        *mut TensorMap, c_uint, u32, *mut c_void, *const u64, *const u64, *const u32, *const u32,
        c_uint, c_uint, c_uint, c_uint
    );

    cuStreamCreate(*mut CUstream, c_uint);
    cuStreamDestroy_v2(CUstream);
    cuStreamSynchronize(CUstream);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamGetId(CUstream, *mut u64);
    cuStreamIsCapturing(CUstream, *mut c_uint);
    cuStreamWaitEvent(CUstream, CUevent, c_uint);
    cuStreamBeginCapture_v2(CUstream, c_uint);
    cuStreamEndCapture(CUstream, *mut CUgraph);
    cuStreamGetCaptureInfo_v2(CUstream, *mut c_uint, *mut u64, *mut CUgraph, *mut *const c_void, *mut usize);
    cuThreadExchangeStreamCaptureMode(*mut c_uint);

    cuGraphInstantiateWithFlags(*mut CUgraphExec, CUgraph, u64);
    cuGraphLaunch(CUgraphExec, CUstream);
    cuGraphDestroy(CUgraph);
    cuGraphExecDestroy(CUgraphExec);
    cuUserObjectCreate(*mut CUuserObject, *mut c_void, CUhostFn, c_uint, c_uint);
    cuGraphRetainUserObject(CUgraph, CUuserObject, c_uint, c_uint);

    cuEventCreate(*mut CUevent, c_uint);
    cuEventRecord(CUevent, CUstream);
    cuEventSynchronize(CUevent);
    cuEventElapsedTime(*mut f32, CUevent, CUevent);
    cuEventDestroy_v2(CUevent);
}

/// Calls a driver function, and turns its status into a `Result` that names it.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        $api.check(stringify!($name), ($api.functions.$name)($($argument),*))
    };
}
pub(super) use call;

/// The driver, opened and initialised.
pub struct Api {
    pub functions: Functions,
    /// As 1000 * major + 10 * minor.
    pub version: u32,
    pub device_count: usize,
    /// Keeps the functions mapped.
    _library: Library,
}

impl Api {
    /// The process's driver. It is opened once, and never closed.
    pub fn get() -> std::result::Result<&'static Self, OpenError> {
        static API: LazyLock<std::result::Result<Api, OpenError>> = LazyLock::new(Api::open);
        API.as_ref().map_err(Clone::clone)
    }

    fn open() -> std::result::Result<Self, OpenError> {
        let missing = |error: libloading::Error| OpenError::NoDriver(error.to_string());
        // SAFETY: the driver's initialisers have no preconditions.
        let library = unsafe { Library::new(LIBRARY) }.map_err(missing)?;

        // The version comes first: an old driver lacks some of the other symbols.
        let mut version: c_int = 0;
        // SAFETY: this is the signature in `cuda.h`, and the function needs no `cuInit`.
        let status = unsafe {
            type GetVersion = unsafe extern "system" fn(*mut c_int) -> CUresult;
            library.get::<GetVersion>(b"cuDriverGetVersion\0").map_err(missing)?(&mut version)
        };
        if status != CUDA_SUCCESS {
            let reason = format!("{LIBRARY} gives no version, so it may be a stub: error {status}");
            return Err(OpenError::NoDriver(reason));
        }
        let version = version as u32;
        if version < MIN_VERSION {
            return Err(OpenError::OldDriver(version));
        }

        // SAFETY: this is the driver, and it is stored beside its functions.
        let functions = unsafe { Functions::find(&library) }.map_err(missing)?;
        let mut api = Self { functions, version, device_count: 0, _library: library };
        // SAFETY: the flags must be zero, and are.
        let status = unsafe { (api.functions.cuInit)(0) };
        if status != CUDA_ERROR_NO_DEVICE {
            api.check("cuInit", status).map_err(|error| OpenError::NoDriver(error.to_string()))?;
            let mut count = 0;
            // SAFETY: it writes one integer.
            unsafe { call!(api, cuDeviceGetCount(&mut count)) }?;
            api.device_count = count as usize;
        }
        Ok(api)
    }

    pub fn check(&self, call: &'static str, status: CUresult) -> Result<()> {
        if status == CUDA_SUCCESS {
            Ok(())
        } else {
            Err(DriverError::Call { call, message: self.describe(status) })
        }
    }

    #[cold]
    pub fn describe(&self, status: CUresult) -> String {
        let (mut name, mut text) = (ptr::null(), ptr::null());
        // SAFETY: each call writes null, or a pointer to a static C string.
        unsafe {
            (self.functions.cuGetErrorName)(status, &mut name);
            (self.functions.cuGetErrorString)(status, &mut text);
            if name.is_null() || text.is_null() {
                return format!("CUDA error {status}");
            }
            let (name, text) = (CStr::from_ptr(name), CStr::from_ptr(text));
            format!("{} ({})", text.to_string_lossy(), name.to_string_lossy())
        }
    }
}
