//! What to emulate.

/// A GPU architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chip {
    /// Hopper.
    #[default]
    Sm90,
}

impl Chip {
    pub(crate) fn capability(self) -> (u32, u32) {
        match self {
            Self::Sm90 => (9, 0),
        }
    }

    pub(crate) fn runs_target(self, target: &str) -> bool {
        match self {
            Self::Sm90 => matches!(target, "sm_90" | "sm_90a"),
        }
    }
}

/// The emulated device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// The architecture, which decides the PTX target that loads.
    pub chip: Chip,
    /// The SM count that the device reports. Planning follows it; execution does not.
    pub sm_count: u32,
    /// Decides the order of blocks and warps, and when asynchronous work is done.
    pub seed: u64,
}

impl Default for Config {
    fn default() -> Self {
        Self { chip: Chip::Sm90, sm_count: 4, seed: 0 }
    }
}
