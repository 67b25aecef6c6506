//! The kernels on `mma.sync`, from timings on an H200. No card that they are for has been timed.

use super::{Tuning, sm90};

pub(super) const TUNING: Tuning = Tuning {
    decode_cost: 1.8,
    small_cta_cost: 1.1,
    // Two CTAs share an SM, and one alone is only a third faster.
    least_ctas_per_sm: 1.5,
    // The MMAs take twice as long as wgmma, and the rest does not.
    softmax_cost_in_columns: 48.0,
    work_tile_cost_in_keys: 190.0,
    combine_cost_in_keys: 450.0,
    // KV tiles are short, and with no PDL a second launch takes longer.
    splitting_cost_in_tiles: 16,
    ..sm90::TUNING
};
