//! The one table of what each chip has.

use crate::{KernelSpec, SM80_KERNELS, SM89_KERNELS, SM90_KERNELS, SM100_KERNELS};

/// A family of GPUs that have the same kernels and the same limits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Chip {
    /// Ampere in data centres, such as the A100.
    Sm80,
    /// Other Ampere, such as the A10 and the RTX 3090.
    Sm86,
    /// Ada, such as the L40S and the RTX 4090.
    Sm89,
    /// Hopper.
    #[default]
    Sm90,
    /// Blackwell in data centres.
    Sm100,
    /// RTX Blackwell, such as the RTX 5090.
    Sm120,
}

/// The instructions that a chip's kernels use, apart from their MMA. Each level has those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Instructions {
    /// `cp.async`, `ldmatrix`, and mbarriers that are polled.
    Ampere,
    /// Conversions of e4m3.
    Ada,
    /// TMA, clusters, PDL, `elect`, `try_wait` and `setmaxnreg`.
    Hopper,
}

/// A row of the table.
#[derive(Clone, Copy, Debug)]
pub struct ChipSpec {
    /// As in the names of its kernels.
    pub name: &'static str,
    /// The compute capabilities in the family.
    pub capabilities: &'static [(u32, u32)],
    /// The most shared memory that a CTA may have.
    pub shared_bytes: u32,
    /// What its kernels may use.
    pub instructions: Instructions,
    /// The oldest PTX version that has all that they use.
    pub ptx_version: (u32, u32),
    /// The first CUDA version that runs them as designed.
    pub first_cuda: (u32, u32),
    /// The driver of that version.
    pub first_driver: u32,
    /// Whether they have been run on a GPU, and not only assembled and emulated.
    pub has_run_on_hardware: bool,
    /// The kernels that are built for it.
    pub own_kernels: &'static [KernelSpec],
    /// An earlier chip whose kernels do the jobs that none of those does.
    pub base: Option<Chip>,
}

impl ChipSpec {
    /// What a chip has.
    pub const fn of(chip: Chip) -> Self {
        match chip {
            Chip::Sm80 => Self {
                name: "sm80",
                capabilities: &[(8, 0), (8, 7)],
                shared_bytes: 163 << 10,
                instructions: Instructions::Ampere,
                own_kernels: SM80_KERNELS,
                ..Self::of(Chip::Sm90)
            },
            Chip::Sm86 => Self {
                name: "sm86",
                capabilities: &[(8, 6)],
                shared_bytes: 99 << 10,
                own_kernels: &[],
                base: Some(Chip::Sm80),
                ..Self::of(Chip::Sm80)
            },
            Chip::Sm89 => Self {
                name: "sm89",
                capabilities: &[(8, 9)],
                instructions: Instructions::Ada,
                own_kernels: SM89_KERNELS,
                ..Self::of(Chip::Sm86)
            },
            Chip::Sm90 => Self {
                name: "sm90",
                capabilities: &[(9, 0)],
                shared_bytes: 227 << 10,
                instructions: Instructions::Hopper,
                ptx_version: (8, 1),
                // Older compilers serialise the MLA kernels' wgmma, and before 12.3 graphs have no PDL.
                first_cuda: (12, 4),
                first_driver: 550,
                has_run_on_hardware: true,
                own_kernels: SM90_KERNELS,
                base: None,
            },
            Chip::Sm100 => Self {
                name: "sm100",
                capabilities: &[(10, 0), (10, 3)],
                ptx_version: (8, 8),
                first_cuda: (12, 9),
                first_driver: 575,
                has_run_on_hardware: false,
                own_kernels: SM100_KERNELS,
                ..Self::of(Chip::Sm90)
            },
            // It has TMA and PDL too, but then its PTX would be a further set.
            Chip::Sm120 => Self {
                name: "sm120",
                capabilities: &[(12, 0), (12, 1)],
                own_kernels: &[],
                base: Some(Chip::Sm89),
                ..Self::of(Chip::Sm89)
            },
        }
    }

    /// Whether its kernels have [`Instructions::Hopper`].
    pub const fn has_hopper_instructions(&self) -> bool {
        matches!(self.instructions, Instructions::Hopper)
    }
}

impl Chip {
    /// Every chip that has kernels.
    pub const ALL: [Self; 6] =
        [Self::Sm80, Self::Sm86, Self::Sm89, Self::Sm90, Self::Sm100, Self::Sm120];

    /// Its name in kernels' names and in `FMHA_KERNELS`, such as `sm89`.
    pub const fn name(self) -> &'static str {
        ChipSpec::of(self).name
    }

    /// The one with this [name](Self::name).
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|chip| chip.name() == name)
    }

    /// The one whose kernels a GPU with this compute capability gets. One that is not known gets the
    /// latest that run on it.
    pub fn of(capability: (u32, u32)) -> Option<Self> {
        let known =
            Self::ALL.into_iter().find(|it| ChipSpec::of(*it).capabilities.contains(&capability));
        known.or(Self::ALL.into_iter().rfind(|chip| chip.runs_on(capability)))
    }

    /// Whether its kernels run on a GPU with this compute capability. Those on `mma.sync` alone run on
    /// every later GPU.
    pub fn runs_on(self, capability: (u32, u32)) -> bool {
        match ChipSpec::of(self).instructions {
            Instructions::Ampere => capability >= (8, 0),
            Instructions::Ada => capability >= (8, 9),
            Instructions::Hopper => ChipSpec::of(self).capabilities.contains(&capability),
        }
    }
}

/// A chip's own kernels, and then those of its base that they do not replace and that fit.
pub fn kernels_of(chip: Chip) -> impl Iterator<Item = &'static KernelSpec> {
    let chips = move || core::iter::successors(Some(chip), |&chip| ChipSpec::of(chip).base);
    let own = |chip| ChipSpec::of(chip).own_kernels;
    chips().flat_map(own).filter(move |kernel| {
        let later = chips().take_while(|&chip| chip != kernel.chip);
        kernel.shared_bytes <= ChipSpec::of(chip).shared_bytes
            && later.flat_map(own).all(|other| other.job != kernel.job)
    })
}

/// Every kernel that ships.
pub fn kernels() -> impl Iterator<Item = &'static KernelSpec> {
    Chip::ALL.into_iter().flat_map(|chip| ChipSpec::of(chip).own_kernels)
}
