//! The one table of what each chip has.

use crate::{KernelSpec, SM90_KERNELS, SM100_KERNELS};

/// A family of GPUs that runs the same PTX.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chip {
    /// Hopper.
    Sm90,
    /// Blackwell, in data centres.
    Sm100,
}

/// A row of the table.
#[derive(Clone, Copy, Debug)]
pub struct ChipSpec {
    /// The compute capabilities in the family.
    pub capabilities: &'static [(u32, u32)],
    /// The oldest PTX version that has all that its kernels use.
    pub ptx_version: (u32, u32),
    /// The first CUDA version that runs them as designed.
    pub first_cuda: (u32, u32),
    /// The driver of that version.
    pub first_driver: u32,
    /// Whether they have been run on such a GPU, and not only assembled and emulated.
    pub has_run_on_hardware: bool,
    /// Its kernels.
    pub kernels: &'static [KernelSpec],
}

impl Chip {
    /// Every chip that has kernels.
    pub const ALL: [Self; 2] = [Self::Sm90, Self::Sm100];

    /// What it has.
    pub const fn spec(self) -> ChipSpec {
        match self {
            Self::Sm90 => ChipSpec {
                capabilities: &[(9, 0)],
                ptx_version: (8, 1),
                // Older compilers serialise the MLA kernels' wgmma, and before 12.3 graphs have no PDL.
                first_cuda: (12, 4),
                first_driver: 550,
                has_run_on_hardware: true,
                kernels: SM90_KERNELS,
            },
            Self::Sm100 => ChipSpec {
                capabilities: &[(10, 0), (10, 3)],
                ptx_version: (8, 8),
                first_cuda: (12, 9),
                first_driver: 575,
                has_run_on_hardware: false,
                kernels: SM100_KERNELS,
            },
        }
    }

    /// The one whose kernels run on a GPU with this compute capability.
    pub fn of(capability: (u32, u32)) -> Option<Self> {
        Self::ALL.into_iter().find(|chip| chip.spec().capabilities.contains(&capability))
    }
}

/// Every kernel that ships.
pub fn kernels() -> impl Iterator<Item = &'static KernelSpec> {
    Chip::ALL.into_iter().flat_map(|chip| chip.spec().kernels)
}
