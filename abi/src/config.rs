//! What is fixed when an attention kernel is compiled. Each family of kernels makes a [`Config`] from a
//! few named fields, and the shared layers read only the result.

/// Rows of a warp's MMA. A row is one query token of one head, and the rows of a CTA share a KV head.
pub const WARP_ROWS: u32 = 16;
/// Warps in a warpgroup.
pub const WARPGROUP_WARPS: u32 = 4;
/// Rows that a warpgroup holds.
pub const WARPGROUP_ROWS: u32 = WARPGROUP_WARPS * WARP_ROWS;
/// Warps that load. With the scheduler warp they make the producer warpgroup.
pub const LOAD_WARPS: u32 = 3;
/// Up to so many queries of a sequence are a decode step. Their row blocks all read the same KV tiles.
pub const DECODE_TOKENS: u32 = 16;

/// The width of a panel: the bytes that the swizzle permutes, and so the width of a TMA box.
pub const PANEL_BYTES: u32 = 128;
/// The fewest keys that are worth loading as a box: one period of the swizzle.
pub const MIN_BOX_KEYS: u32 = 8;
/// The most columns of O that one warpgroup, or one MMA, can hold. Wider heads are cut into two slabs.
pub const SLAB_COLUMNS: u32 = 256;

/// The first columns of an MLA head, which are also its values.
pub const LATENT_COLUMNS: u32 = 512;
/// Its last columns, which alone carry its position. They are one panel.
pub const PE_COLUMNS: u32 = 64;

/// Shared memory ahead of the tiles, for barriers and work tiles. The swizzle needs tiles aligned so.
pub const CONTROL_BYTES: u32 = 1024;
/// The most stages for Q.
pub const MAX_Q_STAGES: u32 = 6;
/// The most stages for K and V together.
pub const MAX_KV_STAGES: u32 = 12;

/// The most stages of a kernel that [spares V](Config::spares_v).
pub const MAX_HELD_TILES: u32 = 6;
/// The end of the scratch of a kernel that [gathers](Config::gathers): two addresses for each row of a tile, and 32 bytes.
pub const GATHER_BYTES: u32 = 64 * 16 + 32;

/// A lazy row max may be so low that a thread's P adds up to 2 to this power times that of the true max.
pub const HEADROOM_EXPONENT: u32 = 7;

/// The type of the output, and of Q, K and V unless they have 8 bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    /// bfloat16.
    Bf16,
    /// IEEE half precision.
    F16,
}

impl Element {
    /// [`Config::p_exponent`] where there is room for a lazy row max. All partial results use it.
    pub const fn p_exponent(self) -> u32 {
        match self {
            Self::Bf16 => 0,
            Self::F16 => 15 - HEADROOM_EXPONENT,
        }
    }

    /// The same where the row max is always the true one.
    pub const fn eager_p_exponent(self) -> u32 {
        match self {
            Self::Bf16 => 0,
            Self::F16 => 15,
        }
    }
}

/// How rows of a cache, or of Q, lie in global memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum CacheFormat {
    /// The kernel's [`Element`].
    Half,
    /// e4m3, with a scale for the tensor or for each KV head.
    E4m3,
    /// e4m3, with a scale for each of a row's [`Blocks`](crate::Blocks).
    BlockScaled,
    /// The kernel's [`Element`], with the last [`PE_COLUMNS`] in a tensor of their own.
    TwoParts,
}

impl CacheFormat {
    /// The type that such rows are widened to for a 16-bit MMA. One instruction turns a pair of e4m3 into f16, and bf16
    /// would take four. But a product with a scale is defined in the kernel's `element`.
    pub const fn operand(self, element: Element) -> Element {
        if matches!(self, Self::E4m3) { Element::F16 } else { element }
    }
}

/// Which scores a kernel computes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scores {
    /// Only `scale * q.k`, with a positive scale. That spares two instructions for each score.
    Plain,
    /// Those under a soft cap for which there is a [`CapSeries`](crate::CapSeries).
    Capped,
    /// Any, with every score modifier.
    Full,
}

/// The tensor-core instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mma {
    /// A warp's, on registers.
    MmaSync,
    /// A warpgroup's, asynchronous.
    Wgmma,
    /// One thread's, into tensor memory.
    Tcgen05,
}

/// What the load warps do, and so which pipelines shared memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Loaders {
    /// They take turns at one pipeline, in which K and V alternate.
    Interleaved,
    /// Each slab of a tile has such a pipeline. One warp loads Q.
    BySlab,
    /// K and V have a pipeline each, for the half of every tile that this CTA of a pair holds.
    ByHalf,
    /// Q, K and V have a pipeline each.
    ByOperand,
    /// There are none. All warps load together, into one buffer each for Q, K and V.
    Cooperative,
}

/// Which rows each consumer warp holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WarpLayout {
    /// Its own.
    Stacked,
    /// The same as its counterpart in the other half of the warps, which has the other slab of O.
    SplitSlabs,
    /// All 16 of the CTA, for a quarter of each tile's keys.
    SplitKeys,
    /// All 16 of the CTA, for a quarter of O's columns.
    SplitColumns,
    /// Half of the quarter of tensor memory that it shares with a warp of the next warpgroup.
    TmemQuarters,
    /// Those of a warp in the other half of tensor memory, which has the other half of S and of O. The row block's
    /// other 64 rows are in a second CTA.
    TmemPair,
}

/// How warps gather a tile with `cp.async`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gather {
    /// The warps that share one tile.
    pub warps: u32,
    /// Lanes to a row. Eight ask memory for whole lines, and four take half the shuffles and registers.
    pub row_lanes: u32,
    /// The most rows whose addresses it holds at once: 32, 16 or 8.
    pub batch_rows: u32,
    /// Whether it waits for the copies and fences them for the tensor cores. If the consumer fences
    /// instead, many tiles can be on their way.
    pub fences: bool,
}

/// Stages in the pipelines of Q, K and V. Where K and V alternate in one, they count as K's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
#[expect(missing_docs, reason = "each is named for its tensor")]
pub struct Stages {
    pub q: u32,
    pub k: u32,
    pub v: u32,
}

/// All that sets one attention kernel apart. Every other option is a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Config {
    /// Its tensor-core instruction.
    pub mma: Mma,
    /// The type of the output.
    pub element: Element,
    /// Columns of Q and K. Narrower heads are filled with zeros as they are loaded.
    pub head_dim: u32,
    /// Columns of V and O.
    pub value_dim: u32,
    /// Rows in a row block.
    pub rows: u32,
    /// Keys in a KV tile.
    pub keys: u32,

    /// Which scores it computes.
    pub scores: Scores,
    /// Whether it can do Skip-Softmax. With plain scores it then always does.
    pub skips: bool,
    /// Whether it can split keys under the persistent scheduler.
    pub splits_in_queue: bool,
    /// Starting and ending one of that scheduler's work tiles takes about as long as so many KV tiles.
    pub overhead_in_tiles: u32,
    /// Whether it is a prefill kernel for short sequences, with a twin that has more rows.
    pub is_small: bool,
    /// Whether it reads top-k lists and a compressed pool.
    pub sparse: bool,
    /// Whether V is stored with keys along its rows.
    pub v_transposed: bool,
    /// Whether it can turn such a V round as it loads it.
    pub transposes_v: bool,
    /// Whether a V that lies in K is read from K's tile, and not loaded again.
    pub reads_v_in_k: bool,
    /// Whether Q and K are int8, with a scale for each block of tokens.
    pub sage: bool,
    /// The format that K and V must have, and are loaded in. With none they may have any, as
    /// may Q, and are dequantised on load.
    pub format: Option<CacheFormat>,
    /// Whether its last warpgroup widens each tile of an 8-bit `format`, which has been loaded as it is.
    pub widens: bool,
    /// Whether its last warpgroup gathers and dequantises each tile, and none comes by TMA.
    pub gathers: bool,
    /// Whether its two consumer warpgroups take turns at the tiles' scores. V must then lie in K.
    pub alternates: bool,
    /// Whether the MMAs take 8-bit operands.
    pub has_8_bit_mma: bool,
    /// P is `2^p_exponent` at a row's max. The factor cancels, and keeps small probabilities from
    /// rounding to nothing: a million of them can outweigh the largest.
    pub p_exponent: u32,

    /// Threads in a CTA.
    pub threads: u32,
    /// CTAs that fit on an SM.
    pub ctas_per_sm: u32,
    /// Whether a cluster of two CTAs shares each row block, and the loading of its tiles. Each has half of the rows.
    pub is_pair: bool,
    /// Warpgroups that hold O.
    pub consumer_groups: u32,
    /// Which rows their warps hold.
    pub warp_layout: WarpLayout,
    /// How many each holds. With 32, each operand that it loads serves two MMAs.
    pub warp_rows: u32,
    /// The steps of Q that it keeps in registers, in a kernel that otherwise loads them for each tile.
    pub q_steps_held: u32,
    /// Rows of a Q tile, which are those of one MMA. A row block with fewer repeats its own.
    pub q_tile_rows: u32,

    /// What the load warps do.
    pub loaders: Loaders,
    /// How they gather.
    pub gather: Gather,
    /// Whether Q comes by TMA, where its rows make a box.
    pub q_by_tma: bool,
    /// Stages for work tiles. With one, no CTA takes work long before it is free.
    pub work_stages: u32,
    /// The fewest stages that it works with.
    pub min_stages: Stages,
    /// Shared memory that goes with each stage of V, for its transpose.
    pub v_scratch_bytes: u32,
    /// Shared memory that the family keeps for itself, behind the pipelines.
    pub scratch_bytes: u32,
    /// Whether the bias passes through shared memory.
    pub stages_bias: bool,
}

impl Config {
    /// A decode kernel of one consumer warpgroup, with no special mode. Families start from it.
    pub(crate) const fn decode(mma: Mma, element: Element, dim: u32, rows: u32) -> Self {
        Self {
            mma,
            element,
            head_dim: dim,
            value_dim: dim,
            rows,
            keys: 64,
            scores: Scores::Full,
            skips: false,
            splits_in_queue: false,
            overhead_in_tiles: 1,
            is_small: false,
            sparse: false,
            v_transposed: false,
            transposes_v: false,
            reads_v_in_k: false,
            sage: false,
            format: Some(CacheFormat::Half),
            widens: false,
            gathers: false,
            alternates: false,
            has_8_bit_mma: false,
            p_exponent: element.eager_p_exponent(),
            threads: 2 * 128,
            ctas_per_sm: 1,
            is_pair: false,
            consumer_groups: 1,
            warp_layout: if rows == WARP_ROWS {
                WarpLayout::SplitKeys
            } else {
                WarpLayout::Stacked
            },
            warp_rows: WARP_ROWS,
            q_steps_held: 0,
            q_tile_rows: WARPGROUP_ROWS,
            loaders: Loaders::Interleaved,
            gather: Gather { warps: 1, row_lanes: 8, batch_rows: 32, fences: false },
            q_by_tma: false,
            work_stages: 4,
            // With fewer than one for each load warp, one could get two laps ahead, which a barrier's
            // parity cannot tell from none. A consumer that overlaps two tiles needs two more.
            min_stages: Stages { q: 1, k: LOAD_WARPS + 2, v: 0 },
            v_scratch_bytes: 0,
            scratch_bytes: 0,
            stages_bias: false,
        }
    }

    /// The same with lists, a compressed pool, Skip-Softmax and any format.
    pub(crate) const fn with_lists(self) -> Self {
        Self { sparse: true, skips: true, format: None, keys: 64, ctas_per_sm: 1, ..self }
    }

    /// A kernel for heads past [`SLAB_COLUMNS`]. Shared memory has room for only two of their tiles.
    pub(crate) const fn mla(mma: Mma, element: Element, dim: u32) -> Self {
        Self {
            value_dim: 2 * SLAB_COLUMNS,
            p_exponent: element.p_exponent(),
            threads: 3 * 128,
            reads_v_in_k: true,
            loaders: Loaders::BySlab,
            work_stages: 1,
            min_stages: Stages { q: 1, k: 2, v: 0 },
            ..Self::decode(mma, element, dim, WARPGROUP_ROWS).with_lists()
        }
    }

    /// The same with one more warpgroup, which [gathers](Self::gathers).
    pub(crate) const fn with_gatherers(self) -> Self {
        Self {
            gathers: true,
            threads: self.threads + 128,
            gather: Gather { fences: true, ..self.gather },
            scratch_bytes: self.scratch_bytes + GATHER_BYTES,
            ..self
        }
    }

    /// A prefill kernel with one more warpgroup, which [widens](Self::widens) a `format`. K and V each have so many
    /// stages for tiles as they are loaded.
    pub(crate) const fn with_wideners(self, format: CacheFormat, loaded_stages: u32) -> Self {
        Self {
            widens: true,
            format: Some(format),
            p_exponent: format.operand(self.element).p_exponent(),
            threads: self.threads + 128,
            // The wideners use ordinary loads, which need no fence.
            gather: Gather { batch_rows: 16, fences: false, ..self.gather },
            scratch_bytes: 2 * loaded_stages * self.keys * self.head_dim,
            ..self
        }
    }

    /// A prefill kernel with plain scores, a consumer warpgroup for each 64 rows, and Q tiles so tall.
    pub(crate) const fn prefill(mma: Mma, element: Element, rows: u32, q_tile_rows: u32) -> Self {
        Self {
            scores: Scores::Plain,
            p_exponent: element.p_exponent(),
            threads: (1 + rows / WARPGROUP_ROWS) * 128,
            consumer_groups: rows / WARPGROUP_ROWS,
            q_tile_rows,
            loaders: Loaders::ByOperand,
            gather: Gather { warps: 1, row_lanes: 4, batch_rows: 32, fences: true },
            q_by_tma: true,
            splits_in_queue: true,
            min_stages: Stages { q: rows / q_tile_rows, k: 2, v: 2 },
            ..Self::decode(mma, element, 0, rows)
        }
    }

    /// How many warps hold the same rows, each for a part of every tile's keys.
    pub const fn key_splits(self) -> u32 {
        if matches!(self.warp_layout, WarpLayout::SplitKeys) { WARPGROUP_WARPS } else { 1 }
    }

    /// How many hold the same rows, each for a part of O's columns.
    pub const fn column_splits(self) -> u32 {
        match self.warp_layout {
            WarpLayout::SplitColumns => WARPGROUP_WARPS,
            WarpLayout::SplitSlabs | WarpLayout::TmemPair => 2,
            WarpLayout::Stacked | WarpLayout::SplitKeys | WarpLayout::TmemQuarters => 1,
        }
    }

    /// The CTAs that share a row block.
    pub const fn ctas(self) -> u32 {
        if self.is_pair { 2 } else { 1 }
    }

    /// The CTAs among which each KV tile is divided. A pair that does not share its MMAs has it whole in both.
    pub const fn tile_holders(self) -> u32 {
        if matches!(self.loaders, Loaders::ByHalf) { 2 } else { 1 }
    }

    /// Whether each CTA of a pair dequantises one slab for both. Sending a slab takes longer than loading 16-bit rows.
    pub const fn shares_dequantising(self) -> bool {
        self.is_pair && self.slabs() > 1
    }

    /// The type of the operands of its 16-bit MMAs.
    pub const fn operand(self) -> Element {
        if let Some(format) = self.format { format.operand(self.element) } else { self.element }
    }

    /// Whether it loads e4m3 rows as they are.
    pub const fn loads_8_bits(self) -> bool {
        matches!(self.format, Some(CacheFormat::E4m3 | CacheFormat::BlockScaled))
    }

    /// Whether its consumers apply a scale to each of those.
    pub const fn scales_tokens(self) -> bool {
        matches!(self.format, Some(CacheFormat::BlockScaled))
    }

    /// Whether it serves nothing but prefill, and so has only the persistent scheduler.
    pub const fn is_prefill(self) -> bool {
        matches!(self.loaders, Loaders::ByOperand | Loaders::Cooperative)
    }

    /// The warps that come before the consumers.
    pub const fn producer_warps(self) -> u32 {
        if matches!(self.loaders, Loaders::Cooperative) { 0 } else { WARPGROUP_WARPS }
    }

    /// Whether it loads a tile of V only if Skip-Softmax keeps some of its keys.
    pub const fn spares_v(self) -> bool {
        self.skips && matches!((self.loaders, self.scores), (Loaders::Interleaved, Scores::Plain))
    }

    /// The tiles that stream-K counts on either side of a row block. A wide head takes that long to begin one, and to
    /// end it.
    pub const fn margin_in_tiles(self) -> u32 {
        if self.slabs() > 1 || self.is_pair { 2 } else { 0 }
    }

    /// How many runs of columns a KV tile is cut into.
    pub const fn slabs(self) -> u32 {
        if matches!(self.loaders, Loaders::BySlab) { 2 } else { 1 }
    }

    /// Whether Q and K may each come in [two parts](CacheFormat::TwoParts).
    pub const fn takes_two_parts(self) -> bool {
        self.format.is_none() && self.head_dim == LATENT_COLUMNS + PE_COLUMNS
    }

    /// Q tiles that a CTA has of a row block.
    pub const fn q_tiles(self) -> u32 {
        self.rows.div_ceil(self.q_tile_rows * self.ctas())
    }

    /// The bytes in a row of a Q tile.
    pub const fn q_row_bytes(self) -> u32 {
        let bytes = if self.has_8_bit_mma { self.head_dim } else { 2 * self.head_dim };
        bytes.next_multiple_of(PANEL_BYTES)
    }

    /// The bytes that so many columns of K or V take in a tile that the MMAs read.
    pub const fn kv_row_bytes(self, columns: u32) -> u32 {
        if self.widens { 2 * columns } else { self.loaded_row_bytes(columns) }
    }

    /// The same as they are loaded: whole panels, or half of one.
    pub const fn loaded_row_bytes(self, columns: u32) -> u32 {
        match self.loads_8_bits() {
            true if columns <= PANEL_BYTES / 2 => PANEL_BYTES / 2,
            true => columns.next_multiple_of(PANEL_BYTES),
            false => (2 * columns).next_multiple_of(PANEL_BYTES),
        }
    }

    /// The size of a Q tile.
    pub const fn q_bytes(self) -> u32 {
        self.q_tile_rows * self.q_row_bytes()
    }

    /// The size of a K tile.
    pub const fn k_bytes(self) -> u32 {
        self.keys / self.tile_holders() * self.kv_row_bytes(self.head_dim)
    }

    /// The size of a V tile.
    pub const fn v_bytes(self) -> u32 {
        self.keys * self.kv_row_bytes(self.value_dim / self.tile_holders())
    }

    /// The size of a row of bias in shared memory: whole periods of the swizzle.
    pub const fn bias_row_bytes(self, element_bytes: u32) -> u32 {
        if self.stages_bias { (self.keys * element_bytes).next_multiple_of(PANEL_BYTES) } else { 0 }
    }

    /// Shared memory up to the end of so many stages of Q, K and V, which lie in that order.
    pub const fn shared_bytes(self, Stages { q, k, v }: Stages) -> u32 {
        let values = v * (self.v_bytes() + self.v_scratch_bytes);
        CONTROL_BYTES + q * self.q_bytes() + k * self.k_bytes() + values
    }
}
