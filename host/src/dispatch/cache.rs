//! How the kernel reads K and V: by TMA where a tensor map can describe them, else by gathering.

use bytemuck::Zeroable;
use fmha_abi::{MIN_BOX_KEYS, PANEL_COLUMNS, Storage, Tiling};
use fmha_driver::{Driver, Swizzle, TensorMap, TensorMapSpec};

use super::params::tensor;
use crate::problem::{Checked, ValueStrides};
use crate::{Cache, Result, Strides};

/// TMA's alignment for addresses and strides.
const ALIGNMENT: u64 = 16;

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
    /// K, V and the pool.
    pub(super) fn all(problem: &Checked, tiling: Tiling) -> [Self; 3] {
        let &Checked { cache, k_strides, head_dim, value_dim, .. } = problem;
        let keys =
            Rows { cache, strides: k_strides, dim: head_dim, is_listed: problem.indices.is_some() };
        let values = match problem.v_strides {
            ValueStrides::Rows(strides) => {
                Self::rows(problem, tiling, Rows { strides, dim: value_dim, ..keys })
            }
            ValueStrides::Transposed(strides) => {
                let strides = Strides::new(strides.batch, strides.dim, strides.head);
                let extents = [problem.max_len, value_dim, problem.kv_heads, problem.batch];
                let box_rows = tiling.value_dim / tiling.slabs();
                Self::new(problem, strides, value_dim, extents, box_rows, PANEL_COLUMNS)
            }
        };
        let pool =
            problem.compressed.map_or(Self { params: Zeroable::zeroed(), map: None }, |pool| {
                let (cache, strides, is_listed) =
                    (pool.cache, pool.strides, pool.indices.is_some());
                Self::rows(problem, tiling, Rows { cache, strides, dim: head_dim, is_listed })
            });
        [Self::rows(problem, tiling, keys), values, pool]
    }

    fn rows(
        problem: &Checked,
        tiling: Tiling,
        Rows { cache, strides, dim, is_listed }: Rows,
    ) -> Self {
        // The kernel counts 16-bit words, whatever they hold.
        let words = dim * problem.k_dtype.bytes() / 2;
        let is_widened = problem.k_dtype.is_8_bit() && tiling.storage == Storage::Widened;
        // A box crosses neither a page nor a tile.
        let box_keys = match cache {
            _ if is_listed || is_widened => 1,
            Cache::Dense { .. } | Cache::Packed { .. } => tiling.keys,
            Cache::Paged { page_size, .. } => {
                1 << (page_size | tiling.keys as usize).trailing_zeros()
            }
        };
        let (outer, tokens) = cache.extents(problem.batch);
        Self::new(
            problem,
            strides,
            words,
            [words, tokens, problem.kv_heads, outer],
            box_keys,
            box_keys,
        )
    }

    /// `extents` run from the contiguous axis out, and a box is a panel of `box_rows` rows.
    fn new(
        problem: &Checked,
        strides: Strides,
        words: usize,
        extents: [usize; 4],
        box_rows: u32,
        box_keys: u32,
    ) -> Self {
        let tensor = tensor(strides, problem.k_dtype.bytes());
        let [columns, rows, heads, outer] = extents.map(|extent| extent as u64);
        // The stride of an axis with one element means nothing, but the driver checks it.
        let strides = [(rows, tensor.row), (heads, tensor.head), (outer, tensor.outer)]
            .map(|(extent, stride)| if extent == 1 { ALIGNMENT } else { stride });
        let describable = !extents.contains(&0)
            && box_keys >= MIN_BOX_KEYS
            && strides.iter().all(|&stride| stride != 0 && stride.is_multiple_of(ALIGNMENT));
        let map = describable.then_some(TensorMapSpec {
            address: 0,
            element_bytes: 2,
            rank: 4,
            extents: [columns, rows, heads, outer, 1],
            strides: [strides[0], strides[1], strides[2], 0],
            box_extents: [PANEL_COLUMNS, box_rows, 1, 1, 1],
            swizzle: Swizzle::Bytes128,
        });
        Self { params: fmha_abi::Cache { tensor, words: words as u32, box_keys }, map }
    }

    /// The tensor map for `cache`, which has its address. Without one, tells the kernel to gather.
    pub(super) fn tensor_map(
        &self,
        driver: &dyn Driver,
        cache: &mut fmha_abi::Cache,
    ) -> Result<TensorMap> {
        let address = cache.tensor.address;
        match self.map {
            Some(spec) if address.is_multiple_of(ALIGNMENT) => {
                Ok(driver.encode_tensor_map(&TensorMapSpec { address, ..spec })?)
            }
            _ => {
                cache.box_keys = 0;
                Ok(TensorMap::zeroed())
            }
        }
    }
}
