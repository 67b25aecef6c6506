//! What dispatch assumes about each chip's speed.

mod sm100;
mod sm90;

use fmha_abi::Chip;

/// The figures for one chip.
pub(super) struct Tuning {
    /// The stages that decode's pipeline of K and V should have, if there is room.
    pub(super) decode_stages: u32,
    /// Combining within a cluster, and not through the workspace, saves as long as this many KV tiles take.
    pub(super) cluster_saving_in_tiles: u32,
    /// One CTA can combine this many partial rows in the time that a second launch would cost.
    pub(super) rows_to_combine_alone: u32,
    /// A row costs about this much more in a decode kernel than in prefill.
    pub(super) decode_cost: f64,
    /// Combining splits takes as long as a CTA of prefill does for this many keys.
    pub(super) combine_cost_in_keys: f64,
    /// Prefill computes about so many rows for each key in the time that decode takes to read one.
    pub(super) rows_at_memory_speed: f64,
    /// Decode needs this share of the SMs to keep memory busy.
    pub(super) sms_that_fill_memory: f64,
}

impl Tuning {
    pub(super) fn of(chip: Chip) -> &'static Self {
        match chip {
            Chip::Sm90 => &sm90::TUNING,
            Chip::Sm100 => &sm100::TUNING,
        }
    }
}
