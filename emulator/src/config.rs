//! What to emulate.

/// The newest PTX that loads.
const LATEST_VERSION: (u32, u32) = (8, 8);

/// A GPU architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chip {
    /// Hopper.
    #[default]
    Sm90,
    /// Blackwell, as in data centres.
    Sm100,
}

impl Chip {
    pub(crate) fn capability(self) -> (u32, u32) {
        match self {
            Self::Sm90 => (9, 0),
            Self::Sm100 => (10, 0),
        }
    }

    /// The error says why a module with this `.target` and `.version` does not load.
    pub(crate) fn accepts(self, target: &str, version: (u32, u32)) -> Result<(), String> {
        let earliest = match (self, target) {
            (Self::Sm90, "sm_90") => (7, 8),
            (Self::Sm90, "sm_90a") => (8, 0),
            (Self::Sm100, "sm_100a") => (8, 6),
            (Self::Sm100, "sm_100f") => (8, 8),
            _ => return Err(format!("the target `{target}` does not run on {self:?}")),
        };
        if (earliest..=LATEST_VERSION).contains(&version) {
            return Ok(());
        }
        let [given, earliest, latest] =
            [version, earliest, LATEST_VERSION].map(|(major, minor)| format!("{major}.{minor}"));
        Err(format!("the version is {given}, but `{target}` takes {earliest} to {latest}"))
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
