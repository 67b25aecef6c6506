//! What to emulate.

/// The newest PTX that loads.
const LATEST_VERSION: (u32, u32) = (8, 8);

/// A GPU architecture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Chip {
    /// Ampere, as in data centres.
    Sm80,
    /// Other Ampere.
    Sm86,
    /// Ada.
    Sm89,
    /// Hopper.
    #[default]
    Sm90,
    /// Blackwell, as in data centres.
    Sm100,
    /// RTX Blackwell.
    Sm120,
}

impl Chip {
    /// The one with a name such as `sm89`.
    pub fn named(name: &str) -> Option<Self> {
        let all = [Self::Sm80, Self::Sm86, Self::Sm89, Self::Sm90, Self::Sm100, Self::Sm120];
        all.into_iter().find(|chip| format!("sm{}", chip.number()) == name)
    }

    /// As in the name of its target.
    pub(crate) fn number(self) -> u32 {
        match self {
            Self::Sm80 => 80,
            Self::Sm86 => 86,
            Self::Sm89 => 89,
            Self::Sm90 => 90,
            Self::Sm100 => 100,
            Self::Sm120 => 120,
        }
    }

    /// The most shared memory that a block may ask for.
    pub(crate) fn max_shared_bytes(self) -> u32 {
        match self {
            Self::Sm80 => 163 << 10,
            Self::Sm86 | Self::Sm89 | Self::Sm120 => 99 << 10,
            Self::Sm90 | Self::Sm100 => 227 << 10,
        }
    }

    /// Whether it has clusters, PDL and tensor maps.
    pub(crate) fn is_hopper_or_later(self) -> bool {
        self.number() >= 90
    }

    /// The chip whose instructions a module with this `.target` and `.version` may use. The error says why
    /// it does not load.
    pub(crate) fn accepts(self, target: &str, version: (u32, u32)) -> Result<Self, String> {
        let (chip, earliest) = match (self, target) {
            (_, "sm_80") => (Self::Sm80, (7, 0)),
            (_, "sm_89") if self.number() >= 89 => (Self::Sm89, (7, 8)),
            (Self::Sm90, "sm_90") => (self, (7, 8)),
            (Self::Sm90, "sm_90a") => (self, (8, 0)),
            (Self::Sm100, "sm_100a") => (self, (8, 6)),
            (Self::Sm100, "sm_100f") => (self, (8, 8)),
            _ => return Err(format!("the target `{target}` does not run on {self:?}")),
        };
        if (earliest..=LATEST_VERSION).contains(&version) {
            return Ok(chip);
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
