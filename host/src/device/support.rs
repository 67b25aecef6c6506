//! Whether a GPU and its driver can run the kernels.

use fmha_abi::{Chip, ChipSpec};

use super::DeviceInfo;
use crate::{Error, Result};

/// The chip whose kernels a GPU runs, unless another's were `chosen`. Refuses a GPU that has none, and a
/// driver that cannot load them.
pub(super) fn chip(info: &DeviceInfo, chosen: Option<Chip>) -> Result<Chip> {
    let Some(chip) = chosen.or_else(|| Chip::of(info.capability)) else {
        let (name, capability) = (info.name.clone(), info.capability);
        return Err(Error::UnsupportedGpu { name, capability, needed: "8.0 or later".to_owned() });
    };
    match info.cuda_version {
        Some(version) if version < ChipSpec::of(chip).first_cuda => {
            Err(Error::old_driver(version, chip))
        }
        _ => Ok(chip),
    }
}

/// The chip that an `argument` names, if its kernels run on this GPU.
pub(super) fn choose(argument: &'static str, name: &str, info: &DeviceInfo) -> Result<Chip> {
    let runs = |chip: &Chip| chip.runs_on(info.capability);
    Chip::named(name).filter(runs).ok_or_else(|| {
        let names = Vec::from_iter(Chip::ALL.into_iter().filter(runs).map(Chip::name));
        let names = if names.is_empty() { "none does".to_owned() } else { names.join(", ") };
        Error::invalid(
            argument,
            name,
            format_args!("a chip whose kernels run on {}: {names}", info.name),
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn gpu(capability: (u32, u32), cuda_version: Option<(u32, u32)>) -> DeviceInfo {
        DeviceInfo {
            name: "the GPU".to_owned(),
            capability,
            supported: true,
            sm_count: 1,
            l2_bytes: 0,
            memory_bytes: 0,
            memory_bandwidth: None,
            cuda_version,
        }
    }

    fn check_gpu(capability: (u32, u32), cuda_version: Option<(u32, u32)>) -> Result<()> {
        chip(&gpu(capability, cuda_version), None).map(drop)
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
            check_gpu((7, 5), Some((13, 0))).unwrap_err().to_string(),
            "the GPU has compute capability 7.5; fmha needs 8.0 or later"
        );
    }

    #[test]
    fn every_gpu_from_ampere_on_has_kernels() {
        use Chip::*;
        let known = [(80, Sm80), (86, Sm86), (89, Sm89), (90, Sm90), (103, Sm100), (121, Sm120)];
        let unknown = [(88, Sm86), (101, Sm120), (110, Sm120), (130, Sm120)];
        for (number, expected) in known.into_iter().chain(unknown) {
            assert_eq!(chip(&gpu((number / 10, number % 10), None), None), Ok(expected));
        }
    }

    #[test]
    fn only_kernels_that_run_on_a_gpu_can_be_chosen() {
        let on = |capability, name| choose("FMHA_KERNELS", name, &gpu(capability, None));
        assert_eq!(on((9, 0), "sm120"), Ok(Chip::Sm120));
        assert_eq!(on((10, 0), "sm80"), Ok(Chip::Sm80));
        for name in ["sm89", "sm90", "ada"] {
            assert_eq!(
                on((8, 6), name).unwrap_err().to_string(),
                format!(
                    "FMHA_KERNELS is {name}, but must be a chip whose kernels run on the GPU: sm80, sm86"
                )
            );
        }
    }
}
