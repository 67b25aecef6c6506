//! Whether a GPU and its driver can run the kernels.

use fmha_abi::Chip;

use super::DeviceInfo;
use crate::{Error, Result};

/// The chip whose kernels a GPU runs. Refuses a GPU that has none, and a driver that cannot load them.
pub(super) fn chip(info: &DeviceInfo) -> Result<Chip> {
    let Some(chip) = Chip::of(info.capability) else {
        let (name, capability) = (info.name.clone(), info.capability);
        return Err(Error::UnsupportedGpu { name, capability, needed: capabilities() });
    };
    match info.cuda_version {
        Some(version) if version < chip.spec().first_cuda => Err(Error::old_driver(version, chip)),
        _ => Ok(chip),
    }
}

/// The compute capabilities that have kernels, in words.
fn capabilities() -> String {
    let all = Chip::ALL.iter().flat_map(|chip| chip.spec().capabilities);
    let mut names: Vec<_> = all.map(|(major, minor)| format!("{major}.{minor}")).collect();
    let last = names.pop().unwrap_or_default();
    format!("{} or {last}", names.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check_gpu(capability: (u32, u32), cuda_version: Option<(u32, u32)>) -> Result<()> {
        chip(&DeviceInfo {
            name: "the GPU".to_owned(),
            capability,
            supported: true,
            sm_count: 1,
            l2_bytes: 0,
            memory_bytes: 0,
            memory_bandwidth: None,
            cuda_version,
        })
        .map(drop)
    }

    #[test]
    fn blackwell_needs_a_newer_driver_than_hopper() {
        assert_eq!(check_gpu((9, 0), Some((12, 4))), Ok(()));
        assert!(check_gpu((9, 0), Some((12, 3))).unwrap_err().to_string().contains("driver 550"));
        for blackwell in [(10, 0), (10, 3)] {
            let error = check_gpu(blackwell, Some((12, 8))).unwrap_err();
            assert!(matches!(error, Error::OldDriver { version: (12, 8), .. }), "{error:?}");
            assert_eq!(
                error.to_string(),
                "the driver serves CUDA 12.8; fmha needs NVIDIA driver 575 (CUDA 12.9) or later"
            );
            for version in [Some((12, 9)), Some((13, 0)), None] {
                assert_eq!(check_gpu(blackwell, version), Ok(()));
            }
        }
    }

    #[test]
    fn a_gpu_without_kernels_is_told_which_have_them() {
        assert_eq!(
            check_gpu((12, 0), Some((13, 0))).unwrap_err().to_string(),
            "the GPU has compute capability 12.0; fmha needs 9.0, 10.0 or 10.3"
        );
    }
}
