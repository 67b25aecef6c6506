//! Hopper, as measured on an H200.

use super::Tuning;

pub(super) const TUNING: Tuning = Tuning {
    // Three tiles of K and V cover the latency of DRAM. With more in flight it serves them worse.
    decode_stages: 6,
    cluster_saving_in_tiles: 3,
    split_cost_in_bytes: 64 << 10,
    rows_to_combine_alone: 192,
    decode_cost: 1.6,
    small_cta_cost: 1.2,
    least_ctas_per_sm: 1.0,
    softmax_cost_in_columns: 96.0,
    splitting_cost_in_tiles: 8,
    planning_cost_in_keys: 100.0,
    work_tile_cost_in_keys: 220.0,
    combine_cost_in_keys: 900.0,
    rows_at_memory_speed: 180.0,
    sms_that_fill_memory: 0.6,
};
