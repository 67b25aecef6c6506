//! The native half of the Python package `fmha`: it checks PyTorch's tensors and launches kernels.
//!
//! Tensors are read through their Python attributes, so one wheel serves every version of PyTorch.

mod append;
mod arguments;
mod attention;
mod compressed;
mod error;
mod formats;
mod gpu;
mod lists;
mod mask;
mod memory;
mod merge;
mod options;
mod scales;
mod tensor;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::append::append;
    #[pymodule_export]
    use crate::attention::attention;
    #[pymodule_export]
    use crate::gpu::Gpu;
    #[pymodule_export]
    use crate::mask::pack_mask;
    #[pymodule_export]
    use crate::merge::merge;
}
