//! The types and constants of `cuda.h` that this crate uses, under their names there.

#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_uint, c_void};

pub type CUresult = c_uint;
pub type CUdevice = c_int;
pub type CUdeviceptr = u64;
pub type CUcontext = *mut c_void;
pub type CUevent = *mut c_void;
pub type CUfunction = *mut c_void;
pub type CUgraph = *mut c_void;
pub type CUgraphExec = *mut c_void;
pub type CUuserObject = *mut c_void;
pub type CUhostFn = unsafe extern "system" fn(*mut c_void);
pub type CUmodule = *mut c_void;
pub type CUstream = *mut c_void;

pub const CUDA_SUCCESS: CUresult = 0;
pub const CUDA_ERROR_OUT_OF_MEMORY: CUresult = 2;
pub const CUDA_ERROR_NO_DEVICE: CUresult = 100;

pub const CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: c_uint = 36;
pub const CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: c_uint = 37;
pub const CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: c_uint = 38;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: c_uint = 75;
pub const CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: c_uint = 76;
pub const CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: c_uint = 97;

pub const CU_DEV_RESOURCE_TYPE_SM: c_uint = 1;

pub const CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: c_uint = 0;
pub const CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: c_uint = 1;
pub const CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: c_uint = 3;
pub const CU_FUNC_ATTRIBUTE_NUM_REGS: c_uint = 4;
pub const CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: c_uint = 8;
pub const CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT: c_uint = 9;
pub const CU_SHAREDMEM_CARVEOUT_MAX_SHARED: c_int = 100;

pub const CU_JIT_ERROR_LOG_BUFFER: c_uint = 5;
pub const CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES: c_uint = 6;

pub const CU_POINTER_ATTRIBUTE_CONTEXT: c_uint = 1;
pub const CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: c_uint = 9;

pub const CU_EVENT_DEFAULT: c_uint = 0;
pub const CU_STREAM_NON_BLOCKING: c_uint = 1;
pub const CU_STREAM_CAPTURE_STATUS_NONE: c_uint = 0;
pub const CU_STREAM_CAPTURE_STATUS_ACTIVE: c_uint = 1;
pub const CU_STREAM_CAPTURE_MODE_THREAD_LOCAL: c_uint = 1;
pub const CU_STREAM_CAPTURE_MODE_RELAXED: c_uint = 2;
pub const CU_USER_OBJECT_NO_DESTRUCTOR_SYNC: c_uint = 1;
pub const CU_GRAPH_USER_OBJECT_MOVE: c_uint = 1;

pub const CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION: c_uint = 4;
pub const CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION: c_uint = 6;

pub const CU_TENSOR_MAP_DATA_TYPE_UINT8: c_uint = 0;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT16: c_uint = 1;
pub const CU_TENSOR_MAP_DATA_TYPE_UINT32: c_uint = 2;
pub const CU_TENSOR_MAP_INTERLEAVE_NONE: c_uint = 0;
pub const CU_TENSOR_MAP_SWIZZLE_NONE: c_uint = 0;
pub const CU_TENSOR_MAP_SWIZZLE_32B: c_uint = 1;
pub const CU_TENSOR_MAP_SWIZZLE_64B: c_uint = 2;
pub const CU_TENSOR_MAP_SWIZZLE_128B: c_uint = 3;
pub const CU_TENSOR_MAP_L2_PROMOTION_L2_128B: c_uint = 2;
pub const CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE: c_uint = 0;

/// The value is a union of 64 bytes. The members that this crate sets are runs of 32-bit integers.
#[derive(Clone, Copy, Default)]
#[repr(C, align(8))]
pub struct CUlaunchAttribute {
    pub id: c_uint,
    pub pad: [u8; 4],
    pub value: [c_uint; 16],
}

#[repr(C)]
pub struct CUlaunchConfig {
    pub grid_dim: [c_uint; 3],
    pub block_dim: [c_uint; 3],
    pub shared_mem_bytes: c_uint,
    pub stream: CUstream,
    pub attrs: *mut CUlaunchAttribute,
    pub num_attrs: c_uint,
}

/// With the union as `CUdevSmResource`, of which only the first member is read.
#[derive(Default)]
#[repr(C, align(8))]
pub struct CUdevResource {
    pub kind: c_uint,
    pub internal_padding: [c_uint; 23],
    pub sm_count: c_uint,
    pub rest: [c_uint; 11],
}

const _: () = assert!(size_of::<CUdevResource>() == 144);
const _: () = assert!(size_of::<CUlaunchAttribute>() == 72);
const _: () = assert!(size_of::<CUlaunchConfig>() == 56);
const _: () = assert!(std::mem::offset_of!(CUlaunchConfig, stream) == 32);
