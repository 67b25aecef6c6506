//! How many stages each pipeline gets, and so the size of a CTA's shared memory.

use fmha_abi::{
    Config, Loaders, MAX_KV_STAGES, MAX_Q_STAGES, SharedLayout, Stages, partial_row_bytes,
};

use super::Target;

/// In prefill, four tiles of K and of V cover any latency.
const PREFILL_STAGES: u32 = 4;

const _: () = assert!(2 * PREFILL_STAGES <= MAX_KV_STAGES);

/// Shared memory that the system takes for each CTA.
const RESERVED_BYTES: u32 = 1024;

/// A CTA's shared memory.
#[derive(Clone, Copy, Debug)]
pub(super) struct SharedMemory {
    pub(super) layout: SharedLayout,
    pub(super) bytes: u32,
}

impl SharedMemory {
    /// With so many `stages`, and behind them the family's scratch and then `more` bytes.
    fn new(config: Config, stages: Stages, more: u32) -> Self {
        let scratch = config.shared_bytes(stages);
        let layout = SharedLayout { stages, scratch, cluster_partials: 0 };
        Self { layout, bytes: scratch + config.scratch_bytes + more }
    }

    /// Whether a kernel has room for full row blocks, and in prefill for all the CTAs that should share an SM.
    pub(super) fn fits(target: Target<'_>, config: Config) -> bool {
        match config.is_prefill() {
            true => {
                Self::for_prefill(target, config, 0).bytes
                    <= share_of_an_sm(target, config.ctas_per_sm)
            }
            false => {
                Self::for_decode(target, config, config.rows, 1, true).bytes
                    <= target.shared_bytes()
            }
        }
    }

    /// For row blocks of `rows` in clusters of `cluster` CTAs, which may be `exclusive` of their SM.
    pub(super) fn for_decode(
        target: Target<'_>,
        config: Config,
        rows: u32,
        cluster: u32,
        exclusive: bool,
    ) -> Self {
        if matches!(config.loaders, Loaders::BySlab | Loaders::ByHalf) {
            return Self::new(config, config.min_stages, 0);
        }
        let row_bytes = partial_row_bytes(config.value_dim);
        let warp_bytes =
            if config.key_splits() > 1 { rows * config.key_splits() * row_bytes } else { 0 };
        let cluster_bytes =
            if cluster > 1 { rows.next_multiple_of(cluster) * row_bytes } else { 0 };
        let with = |k| Self::new(config, Stages { q: 1, k, v: 0 }, warp_bytes + cluster_bytes);

        let (max_bytes, half_an_sm) = (target.shared_bytes(), share_of_an_sm(target, 2));
        let room = if exclusive { max_bytes } else { half_an_sm }.saturating_sub(with(0).bytes);
        let least = config.min_stages.k;
        let most = if config.spares_v() { least } else { target.tuning().decode_stages };
        let mut memory = with((room / config.k_bytes()).clamp(least, most));
        memory.layout.cluster_partials = memory.layout.scratch + warp_bytes;
        if exclusive {
            memory.bytes = memory.bytes.max(half_an_sm + RESERVED_BYTES);
        }
        memory
    }

    /// Starts from the least that works, and adds stages in the order of their use while there is room.
    pub(super) fn for_prefill(target: Target<'_>, config: Config, bias_element_bytes: u32) -> Self {
        let with = |stages| {
            Self::new(config, stages, config.rows * config.bias_row_bytes(bias_element_bytes))
        };
        if config.loaders == Loaders::Cooperative {
            return with(config.min_stages);
        }
        let room = share_of_an_sm(target, config.ctas_per_sm);
        let or_more = |stages, more| if with(more).bytes <= room { more } else { stages };
        let mut stages = config.min_stages;
        stages = or_more(stages, Stages { q: (2 * stages.q).min(MAX_Q_STAGES), ..stages });
        for count in 3..=PREFILL_STAGES {
            stages = or_more(stages, Stages { k: count, ..stages });
            // A V that is transposed in shared memory passes through two pipelines.
            stages = or_more(
                stages,
                Stages { v: if config.v_scratch_bytes > 0 { 3 } else { count }, ..stages },
            );
        }
        with(stages)
    }
}

/// The most that each of so many `ctas` on an SM may have.
fn share_of_an_sm(target: Target<'_>, ctas: u32) -> u32 {
    (target.shared_bytes() + RESERVED_BYTES) / ctas - RESERVED_BYTES
}
