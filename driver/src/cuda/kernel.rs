//! Compiling PTX, encoding tensor maps and launching.

use std::ffi::{CString, c_int, c_void};
use std::ptr;

use bytemuck::Zeroable;

use super::api::call;
use super::context::{Context, text_before_nul};
use super::sys::*;
use super::{from_handle, to_handle};
use crate::{
    DeviceInfo, DriverError, Kernel, Launch, Pdl, Result, Stream, Swizzle, TensorMap, TensorMapSpec,
};

const ERROR_LOG_BYTES: usize = 8192;

/// The list of parameters lives on the stack, since a launch must not allocate.
const MAX_PARAMS: usize = 16;

/// Earlier GPUs are not asked about clusters.
const FIRST_WITH_CLUSTERS: (u32, u32) = (9, 0);

/// A `CUmodule`.
pub struct Module(usize);

impl Context {
    pub fn compile(&self, ptx: &str) -> Result<Module> {
        const CALL: &str = "cuModuleLoadDataEx";
        let ptx = c_string(CALL, ptx)?;
        let mut log = vec![0u8; ERROR_LOG_BYTES];
        let mut options = [CU_JIT_ERROR_LOG_BUFFER, CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES];
        // An integer option is passed in place of a pointer, not behind one.
        let mut values = [log.as_mut_ptr().cast(), ptr::without_provenance_mut(log.len())];
        let mut module = ptr::null_mut();

        let _current = self.enter()?;
        // SAFETY: the text ends in a NUL, there is a value for each option, and the log is as long
        // as they say.
        let status = unsafe {
            (self.api.functions.cuModuleLoadDataEx)(
                &mut module,
                ptx.as_ptr().cast(),
                options.len() as u32,
                options.as_mut_ptr(),
                values.as_mut_ptr(),
            )
        };
        if status == CUDA_SUCCESS {
            return Ok(Module(to_handle(module)));
        }
        let mut message = self.api.describe(status);
        for line in text_before_nul(&log).lines() {
            message.push_str("; ");
            message.push_str(line);
        }
        Err(DriverError::Call { call: CALL, message })
    }

    /// Finds a kernel, and lets it have all the shared memory that the `device` gives a block.
    pub fn kernel(&self, module: &Module, entry: &str, device: &DeviceInfo) -> Result<Kernel> {
        let entry = c_string("cuModuleGetFunction", entry)?;
        let _current = self.enter()?;
        let (module, mut function) = (from_handle(module.0), ptr::null_mut());
        // SAFETY: the module is loaded, and the name ends in a NUL.
        unsafe { call!(self.api, cuModuleGetFunction(&mut function, module, entry.as_ptr())) }?;

        let get = |attribute| {
            let mut value = 0;
            // SAFETY: the function is loaded, and the call writes one integer.
            unsafe { call!(self.api, cuFuncGetAttribute(&mut value, attribute, function)) }
                .map(|()| value)
        };
        // SAFETY: the function is loaded.
        let set = |attribute, value| unsafe {
            call!(self.api, cuFuncSetAttribute(function, attribute, value))
        };
        let dynamic_bytes =
            device.max_shared_bytes as c_int - get(CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES)?;
        set(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic_bytes)?;
        set(CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, CU_SHAREDMEM_CARVEOUT_MAX_SHARED)?;

        // The largest blocks that it can have. Some green contexts have no room for large clusters.
        let config = CUlaunchConfig {
            grid_dim: [1; 3],
            block_dim: [get(CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK)? as u32, 1, 1],
            shared_mem_bytes: dynamic_bytes as u32,
            stream: ptr::null_mut(),
            attrs: ptr::null_mut(),
            num_attrs: 0,
        };
        let mut max_cluster = 0;
        if device.capability >= FIRST_WITH_CLUSTERS {
            // SAFETY: the function is loaded, and the call writes one integer.
            unsafe {
                call!(
                    self.api,
                    cuOccupancyMaxPotentialClusterSize(&mut max_cluster, function, &config)
                )
            }?;
        }
        Ok(Kernel {
            max_cluster: max_cluster.max(1) as u32,
            handle: to_handle(function),
            registers: get(CU_FUNC_ATTRIBUTE_NUM_REGS)? as u32,
            local_bytes: get(CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES)? as u32,
        })
    }

    /// # Safety
    /// None of the module's kernels is launched again.
    pub unsafe fn unload(&self, module: Module) -> Result<()> {
        // SAFETY: its kernels have ended, and the caller launches no more.
        self.when_idle(|| unsafe { call!(self.api, cuModuleUnload(from_handle(module.0))) })
    }

    pub fn encode_tensor_map(&self, spec: &TensorMapSpec) -> Result<TensorMap> {
        let refuse = |message| Err(DriverError::Call { call: "cuTensorMapEncodeTiled", message });
        let data_type = match spec.element_bytes {
            1 => CU_TENSOR_MAP_DATA_TYPE_UINT8,
            2 => CU_TENSOR_MAP_DATA_TYPE_UINT16,
            4 => CU_TENSOR_MAP_DATA_TYPE_UINT32,
            other => return refuse(format!("elements have {other} bytes, not 1, 2 or 4")),
        };
        if !(1..=spec.extents.len()).contains(&spec.rank) {
            return refuse(format!("the rank is {}, not 1 to 5", spec.rank));
        }
        let swizzle = match spec.swizzle {
            Swizzle::None => CU_TENSOR_MAP_SWIZZLE_NONE,
            Swizzle::Bytes32 => CU_TENSOR_MAP_SWIZZLE_32B,
            Swizzle::Bytes64 => CU_TENSOR_MAP_SWIZZLE_64B,
            Swizzle::Bytes128 => CU_TENSOR_MAP_SWIZZLE_128B,
        };
        let element_steps = [1; 5];
        let mut map = TensorMap::zeroed();

        // Encoding touches no device, but the driver still wants a current context.
        let _current = self.enter()?;
        // SAFETY: the map is aligned to 64, and each array has at least as many entries as the rank
        // calls for. The address is only recorded.
        let status = unsafe {
            (self.api.functions.cuTensorMapEncodeTiled)(
                &mut map,
                data_type,
                spec.rank as u32,
                ptr::without_provenance_mut(spec.address as usize),
                spec.extents.as_ptr(),
                spec.strides.as_ptr(),
                spec.box_extents.as_ptr(),
                element_steps.as_ptr(),
                CU_TENSOR_MAP_INTERLEAVE_NONE,
                swizzle,
                CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        };
        if status != CUDA_SUCCESS {
            return refuse(format!("{} for {spec:?}", self.api.describe(status)));
        }
        Ok(map)
    }

    /// # Safety
    /// As for [`Driver::launch`](crate::Driver::launch).
    pub unsafe fn launch(
        &self,
        kernel: Kernel,
        launch: &Launch,
        stream: Stream,
        params: &[&[u8]],
    ) -> Result<()> {
        if params.len() > MAX_PARAMS {
            let message = format!("{} parameters are more than {MAX_PARAMS}", params.len());
            return Err(DriverError::Call { call: "cuLaunchKernelEx", message });
        }
        let mut pointers = [ptr::null_mut::<c_void>(); MAX_PARAMS];
        for (pointer, param) in pointers.iter_mut().zip(params) {
            *pointer = param.as_ptr().cast_mut().cast();
        }

        let mut attributes = [CUlaunchAttribute::default(); 2];
        let mut count = 0;
        let mut add = |id, value: &[u32]| {
            attributes[count].id = id;
            attributes[count].value[..value.len()].copy_from_slice(value);
            count += 1;
        };
        if launch.cluster > 1 {
            add(CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION, &[launch.cluster, 1, 1]);
        }
        if launch.pdl != Pdl::Off {
            add(CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, &[1]);
        }
        let config = CUlaunchConfig {
            grid_dim: [launch.blocks, 1, 1],
            block_dim: [launch.threads, 1, 1],
            shared_mem_bytes: launch.shared_bytes,
            stream: from_handle(stream.0),
            attrs: if count == 0 { ptr::null_mut() } else { attributes.as_mut_ptr() },
            num_attrs: count as u32,
        };

        let _current = self.enter()?;
        let (function, extra) = (from_handle(kernel.handle), ptr::null_mut());
        // SAFETY: the driver only copies the parameters, and the caller vouches for them.
        unsafe {
            call!(self.api, cuLaunchKernelEx(&config, function, pointers.as_mut_ptr(), extra))
        }
    }
}

fn c_string(call: &'static str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|error| DriverError::Call { call, message: error.to_string() })
}
