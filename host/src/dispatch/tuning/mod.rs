//! What dispatch assumes about each chip's speed.

mod sm100;
mod sm80;
mod sm90;

use fmha_abi::Chip;

/// The figures for one chip.
pub(super) struct Tuning {
    /// The stages that decode's pipeline of K and V should have, if there is room.
    pub(super) decode_stages: u32,
    /// Combining within a cluster, and not through the workspace, saves as long as this many KV tiles take.
    pub(super) cluster_saving_in_tiles: u32,
    /// Splitting a row block of decode takes as long as an SM does to read so many bytes of K, and as many of V.
    pub(super) split_cost_in_bytes: u32,
    /// One CTA can combine this many partial rows in the time that a second launch would cost.
    pub(super) rows_to_combine_alone: u32,
    /// A row costs about this much more in a decode kernel than in prefill.
    pub(super) decode_cost: f64,
    /// A key costs this much more in a prefill kernel with small CTAs.
    pub(super) small_cta_cost: f64,
    /// Prefill with fewer row blocks than this for each SM takes as long as with this many.
    pub(super) least_ctas_per_sm: f64,
    /// The softmax takes as long as the MMAs of so many columns.
    pub(super) softmax_cost_in_columns: f64,
    /// Planning prefill's splits and combining them takes about as long as this many KV tiles.
    pub(super) splitting_cost_in_tiles: usize,
    /// Prefill plans its splits in the time of this many keys.
    pub(super) planning_cost_in_keys: f64,
    /// Beginning and ending a work tile takes as long as this many keys.
    pub(super) work_tile_cost_in_keys: f64,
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
            _ => &sm80::TUNING,
        }
    }
}
