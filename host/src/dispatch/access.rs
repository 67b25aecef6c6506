//! How the kernel reads Q, K and V: by TMA where a tensor map can describe them, else by gathering.

use bytemuck::Zeroable;
use fmha_abi::{CacheFormat, ChipSpec, Config, Loaders, MIN_BOX_KEYS, PANEL_BYTES, Params};
use fmha_driver::{Driver, Swizzle, TensorMap, TensorMapSpec};

use super::Target;
use super::layout::tensor;
use crate::problem::{Checked, PE_DIM, Shape, Values};
use crate::{Cache, Result, Strides};

/// TMA's alignment for addresses and strides.
const ALIGNMENT: u64 = 16;

/// A tensor map counts 16-bit columns, whatever they hold.
const PANEL_COLUMNS: u32 = PANEL_BYTES / 2;

/// The unit in which L2 is read.
const SECTOR_BYTES: usize = 32;

/// TMA's strides are below this.
const STRIDE_LIMIT: u64 = 1 << 40;

/// The tensors that come in tiles, without their addresses.
pub(super) struct Access {
    /// K, V, and the pool or else the last part of K.
    pub(super) caches: [CacheAccess; 3],
    pub(super) q_box_heads: u32,
    q_map: Option<TensorMapSpec>,
    has_tma: bool,
    config: Config,
}

impl Access {
    pub(super) fn new(target: Target<'_>, problem: &Checked, config: Config) -> Self {
        Self::with_tma_if(ChipSpec::of(target.chip).has_hopper_instructions(), problem, config)
    }

    /// The same for the tensors of a smaller `step`.
    pub(super) fn in_step(&self, step: &Checked) -> Self {
        Self::with_tma_if(self.has_tma, step, self.config)
    }

    fn with_tma_if(has_tma: bool, problem: &Checked, config: Config) -> Self {
        let (mut caches, q_map) = (CacheAccess::all(problem, config), query_map(problem, config));
        if problem.strides.k_pe.is_some() && !has_tma {
            // Only TMA takes a box from two tensors.
            caches[0].params.box_keys = 0;
        }
        Self {
            caches,
            q_box_heads: q_map.map_or(0, |map| map.box_extents[1]),
            q_map,
            has_tma,
            config,
        }
    }

    /// The maps in the order of a kernel's parameters, for the addresses in `params`. Where one is missing,
    /// tells the kernel to gather. A chip without TMA has none, and copies its boxes by `cp.async`.
    pub(super) fn tensor_maps(
        &self,
        driver: &dyn Driver,
        params: &mut Params,
    ) -> Result<Option<[TensorMap; 4]>> {
        if !self.has_tma {
            return Ok(None);
        }
        let encode = |map: Option<TensorMapSpec>, address: u64, box_size: &mut u32| match map {
            Some(map) if address.is_multiple_of(ALIGNMENT) => {
                driver.encode_tensor_map(&TensorMapSpec { address, ..map })
            }
            _ => {
                *box_size = 0;
                Ok(TensorMap::zeroed())
            }
        };
        let of_cache = |index: usize, cache: &mut fmha_abi::Cache| {
            cache.box_keys = self.caches[index].params.box_keys;
            encode(self.caches[index].map, cache.tensor.address, &mut cache.box_keys)
        };
        Ok(Some([
            of_cache(0, &mut params.k)?,
            of_cache(1, &mut params.v)?,
            match params.cache_format == CacheFormat::TwoParts as u32 {
                true => encode(self.caches[2].map, params.k_side.address, &mut params.k.box_keys)?,
                false => of_cache(2, &mut params.compressed.cache)?,
            },
            encode(self.q_map, params.q.address, &mut params.q_box_heads)?,
        ]))
    }
}

/// A box is a panel of a Q tile: whole groups of heads, token by token, or a part of one group.
fn query_map(problem: &Checked, config: Config) -> Option<TensorMapSpec> {
    let rows = config.q_tile_rows;
    let heads = problem.shape.group_size().min(rows as usize) as u32;
    let is_plain = !problem.dtype.is_8_bit() && problem.strides.q_pe.is_none();
    if !config.q_by_tma || !is_plain || !rows.is_multiple_of(heads) {
        return None;
    }
    let (tokens, batch) = problem
        .shape
        .packed_queries
        .map_or((problem.q_len, problem.shape.batch), |tokens| (tokens, 1));
    let q = tensor(problem.strides.q, problem.dtype.bytes());
    let extents = [problem.shape.head_dim, problem.shape.heads, tokens, batch];
    describe(extents, [q.head, q.row, q.outer], [PANEL_COLUMNS, heads, rows / heads])
}

/// The map over 16-bit columns with these `extents`, from the contiguous axis out, if TMA can have one.
fn describe(extents: [usize; 4], strides: [u64; 3], in_box: [u32; 3]) -> Option<TensorMapSpec> {
    let [a, b, c, d] = extents.map(|extent| extent as u64);
    // The stride of an axis with one element means nothing, but the driver checks it.
    let stride = |axis: usize| if extents[axis + 1] == 1 { ALIGNMENT } else { strides[axis] };
    let is_allowed =
        |stride: u64| (1..STRIDE_LIMIT).contains(&stride) && stride.is_multiple_of(ALIGNMENT);
    (!extents.contains(&0) && (0..3).map(stride).all(is_allowed)).then(|| TensorMapSpec {
        address: 0,
        element_bytes: 2,
        rank: 4,
        extents: [a, b, c, d, 1],
        strides: [stride(0), stride(1), stride(2), 0],
        box_extents: [in_box[0], in_box[1], in_box[2], 1, 1],
        swizzle: if in_box[0] == PANEL_COLUMNS { Swizzle::Bytes128 } else { Swizzle::Bytes64 },
    })
}

/// K, V or the compressed pool, without its address.
pub(super) struct CacheAccess {
    pub(super) params: fmha_abi::Cache,
    map: Option<TensorMapSpec>,
}

/// A tensor with a row for each key.
struct Rows {
    cache: Cache,
    strides: Strides,
    dim: usize,
    is_listed: bool,
}

impl CacheAccess {
    fn all(problem: &Checked, config: Config) -> [Self; 3] {
        let (cache, Shape { head_dim, value_dim, .. }) = (problem.cache, problem.shape);
        let k_strides = problem.strides.k;
        let dim = head_dim - problem.strides.k_pe.map_or(0, |_| PE_DIM);
        let keys = Rows { cache, strides: k_strides, dim, is_listed: problem.indices.is_some() };
        let values = match problem.strides.v {
            Values::InKeys => Self::rows(problem, config, Rows { dim: value_dim, ..keys }),
            Values::Rows(strides) => {
                Self::rows(problem, config, Rows { strides, dim: value_dim, ..keys })
            }
            Values::Transposed(strides) => {
                let strides = Strides::new(strides.batch, strides.dim, strides.head);
                let extents =
                    [problem.limits.keys, value_dim, problem.shape.kv_heads, problem.shape.batch];
                let panel = [PANEL_COLUMNS, config.value_dim / config.slabs()];
                let box_keys = if config.v_transposed { PANEL_COLUMNS } else { 0 };
                Self::new(problem, strides, 2 * value_dim, extents, panel, box_keys)
            }
        };
        let pool = problem.compressed.map(|pool| Rows {
            cache: pool.cache,
            strides: pool.strides,
            dim: head_dim,
            is_listed: pool.indices.is_some(),
        });
        let third =
            pool.or(problem.strides.k_pe.map(|strides| Rows { strides, dim: PE_DIM, ..keys }));
        let absent = Self { params: Zeroable::zeroed(), map: None };
        let third = third.map_or(absent, |rows| Self::rows(problem, config, rows));
        [Self::rows(problem, config, keys), values, third]
    }

    fn rows(
        problem: &Checked,
        config: Config,
        Rows { cache, strides, dim, is_listed }: Rows,
    ) -> Self {
        let row_bytes = dim * problem.format.element_bytes();
        let is_dequantised = problem.format.is_8_bit() && config.format.is_none();
        // A box crosses neither a page nor a tile, of which a pair's CTAs each load half.
        let tile_keys = config.keys / config.tile_holders();
        let box_keys = match cache {
            _ if is_listed || is_dequantised || config.gathers => 1,
            Cache::Slots { .. } => 1,
            // TMA takes twice as long over rows that end within a sector, which decode cannot hide.
            _ if config.loaders == Loaders::Interleaved
                && !row_bytes.is_multiple_of(SECTOR_BYTES) =>
            {
                1
            }
            Cache::Dense { .. } | Cache::Packed { .. } => tile_keys,
            // Padding moves the tiles off the pages' edges.
            Cache::Paged { table_width: 2.., .. } if problem.counting.left_padding => 1,
            Cache::Paged { page_size, .. } | Cache::Csr { page_size, .. } => {
                1 << (page_size | tile_keys as usize).trailing_zeros()
            }
        };
        let (outer, tokens) = cache.extents(problem.shape.batch);
        Self::new(
            problem,
            strides,
            row_bytes,
            [row_bytes / 2, tokens, problem.shape.kv_heads, outer],
            [config.loaded_row_bytes(config.head_dim).min(PANEL_BYTES) / 2, box_keys],
            box_keys,
        )
    }

    /// `extents` run from the contiguous axis out, and a box is a panel of so many `columns` and `rows`.
    fn new(
        problem: &Checked,
        strides: Strides,
        row_bytes: usize,
        extents: [usize; 4],
        [columns, rows]: [u32; 2],
        box_keys: u32,
    ) -> Self {
        let tensor = tensor(strides, problem.format.element_bytes());
        let box_keys = if box_keys >= MIN_BOX_KEYS { box_keys } else { 0 };
        let map = describe(extents, [tensor.row, tensor.head, tensor.outer], [columns, rows, 1])
            .filter(|_| box_keys != 0);
        Self { params: fmha_abi::Cache { tensor, row_bytes: row_bytes as u32, box_keys }, map }
    }
}
