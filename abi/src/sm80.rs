//! The kernels on `mma.sync` and `cp.async`, which run on Ampere and on every later chip, and their families.
//!
//! All fit in 99 KB of shared memory, except those that have a twin with shorter KV tiles.

use crate::*;

/// Hands Ampere's kernels to the macro `$then`. See [`expand_kernels`].
#[macro_export]
macro_rules! sm80_kernels {
    ($then:ident) => {
        $crate::expand_kernels! {
            $then, Sm80,
            for each element {
                "decode_sm80" "_d64_r16": AmpereDecode { dim: 64 };
                "decode_sm80" "_d128_r16": AmpereDecode { dim: 128 };
                "decode_sm80" "_d256_r16": AmpereDecode { dim: 256 };
                "decode_sm80" "_d64_r64": AmpereDecode { dim: 64, rows: 64 };
                "decode_sm80" "_d128_r64": AmpereDecode { dim: 128, rows: 64 };
                "decode_sm80" "_d256_r64": AmpereDecode { dim: 256, rows: 64 };
                "decode_sm80" "_d128_r16_sparse": AmpereDecode { dim: 128, sparse: true };
                "decode_sm80" "_d256_r16_sparse": AmpereDecode { dim: 256, sparse: true };
                "decode_sm80" "_d64_r16_e4m3": AmpereDecode { dim: 64, e4m3: true };
                "decode_sm80" "_d128_r16_e4m3": AmpereDecode { dim: 128, e4m3: true };
                "decode_sm80" "_d256_r16_e4m3": AmpereDecode { dim: 256, e4m3: true };
                "mla_sm80" "_d576": AmpereDecode { dim: 576, sparse: true };
                "prefill_sm80" "_d64": AmperePrefill { dim: 64, keys: 64 };
                "prefill_sm80" "_d80": AmperePrefill { dim: 80, q_steps_held: 5 };
                "prefill_sm80" "_d96": AmperePrefill { dim: 96, q_steps_held: 4 };
                "prefill_sm80" "_d128": AmperePrefill { dim: 128 };
                "prefill_sm80" "_d256k64": AmperePrefill { dim: 256, warps: 8, keys: 64 };
                "prefill_sm80" "_d192v128": AmperePrefill { dim: 192, value_dim: Some(128), warps: 8, keys: 64, q_steps_held: 12 };
                "prefill_sm80" "_d256": AmperePrefill { dim: 256, warps: 8, q_steps_held: 4 };
                "prefill_sm80" "_d32_r64": AmperePrefill { dim: 32, rows: 64, keys: 64, q_steps_held: 2 };
                "prefill_sm80" "_d64_r64": AmperePrefill { dim: 64, rows: 64, keys: 64, q_steps_held: 4 };
                "prefill_sm80" "_d128_r64": AmperePrefill { dim: 128, rows: 64, keys: 64, q_steps_held: 8 };
                "prefill_sm80" "_d128_general": AmperePrefill { dim: 128, rows: 64, keys: 64, is_general: true };
                "prefill_sm80" "_d256_general": AmperePrefill { dim: 256, warps: 8, is_general: true };
                "prefill_sm80" "_d512_general": AmperePrefill { dim: 512, rows: 64, warps: 8, keys: 16, is_general: true };
                "prefill_sm80" "_d576_general": AmperePrefill { dim: 576, value_dim: Some(512), rows: 32, keys: 16, is_general: true };
                "combine_sm80" "": Combine {};
                "combine_sm80" "_prefill": CombineQueue {};
                "merge_sm80" "": Merge {};
            }
            once {
                "append_sm80": Append {};
                "copy_sm80": CopySlots {};
                "pack_mask_sm80": PackMask {};
                "list_tiles_sm80": ListTiles {};
            }
        }
    };
}

/// Likewise for those that Ada builds anew, because it converts e4m3 in one instruction.
#[macro_export]
macro_rules! sm89_kernels {
    ($then:ident) => {
        $crate::expand_kernels! {
            $then, Sm89,
            for each element {
                "decode_sm89" "_d64_r16_e4m3": AmpereDecode { dim: 64, e4m3: true };
                "decode_sm89" "_d128_r16_e4m3": AmpereDecode { dim: 128, e4m3: true };
                "decode_sm89" "_d256_r16_e4m3": AmpereDecode { dim: 256, e4m3: true };
            }
            once {
                "append_sm89": Append {};
            }
        }
    };
}

pub(crate) const SM80_KERNELS: &[KernelSpec] = sm80_kernels!(specs);
pub(crate) const SM89_KERNELS: &[KernelSpec] = sm89_kernels!(specs);

family! {
    /// Decode for 16 or 64 rows. A sparse kernel also takes any format and a transposed V.
    AmpereDecode { dim: u32 = 0, rows: u32 = WARP_ROWS, sparse: bool = false, e4m3: bool = false }
    |Self { dim, rows, sparse, e4m3 }, element| {
        let (is_wide, row_bytes) = (dim > SLAB_COLUMNS, if e4m3 { dim } else { 2 * dim });
        let format = if e4m3 { CacheFormat::E4m3 } else { CacheFormat::Half };
        let shares_sm = rows > WARP_ROWS && dim <= 64;
        let most_keys = if shares_sm { 32 } else if rows > WARP_ROWS || sparse { 64 } else { 128 };
        Config {
            value_dim: if is_wide { 2 * SLAB_COLUMNS } else { dim },
            // Tiles of about 16 KB leave room for four or five stages.
            keys: match (16 << 10) / row_bytes {
                ..16 => 16,
                keys if keys > most_keys => most_keys,
                keys => keys,
            },
            // Past dim 128 there is no room for every warp's partial rows, and each computes all of S.
            warp_layout: match rows {
                WARP_ROWS if dim <= 128 => WarpLayout::SplitKeys,
                WARP_ROWS => WarpLayout::SplitColumns,
                _ => WarpLayout::Stacked,
            },
            ctas_per_sm: if shares_sm { 2 } else { 1 },
            sparse,
            transposes_v: sparse,
            reads_v_in_k: is_wide,
            format: if sparse { None } else { Some(format) },
            p_exponent: format.operand(element).eager_p_exponent(),
            q_tile_rows: rows,
            // compute-sanitizer's race checker takes copies that an mbarrier tracks for unfinished.
            gather: Gather { warps: 1, row_lanes: 8, batch_rows: 32, fences: true },
            min_stages: Stages { q: 1, k: LOAD_WARPS, v: 0 },
            ..Config::decode(Mma::MmaSync, element, dim, rows)
        }
    }
}

family! {
    /// Prefill, in which all `warps` load and compute. A general kernel takes any scores, any format and a
    /// transposed V.
    AmperePrefill {
        dim: u32 = 0, value_dim: Option<u32> = None, rows: u32 = 128, keys: u32 = 32, warps: u32 = 4,
        q_steps_held: u32 = 0, is_general: bool = false
    }
    |Self { dim, value_dim, rows, keys, warps, q_steps_held, is_general }, element| {
        let (is_wide, is_small) = (dim > SLAB_COLUMNS, rows < 128 && !is_general);
        let row_warps = if is_wide { warps / 2 } else { warps };
        Config {
            head_dim: dim,
            value_dim: if let Some(value_dim) = value_dim { value_dim } else { dim },
            keys,
            scores: if is_general { Scores::Full } else { Scores::Plain },
            format: if is_general { None } else { Some(CacheFormat::Half) },
            transposes_v: is_general,
            is_small,
            splits_in_queue: !is_small,
            threads: 32 * warps,
            // An SM has registers for eight warps that take the most.
            ctas_per_sm: if is_wide { 1 } else if is_small && dim <= 64 { 3 } else { 8 / warps },
            consumer_groups: warps / WARPGROUP_WARPS,
            warp_layout: if is_wide { WarpLayout::SplitSlabs } else { WarpLayout::Stacked },
            warp_rows: rows / row_warps,
            q_steps_held,
            loaders: Loaders::Cooperative,
            // A warp dequantises what it has gathered, eight rows at a time.
            gather: Gather { warps, row_lanes: 8, batch_rows: if is_general { 8 } else { 32 }, fences: false },
            q_by_tma: false,
            // Its tiles are short, and nothing overlaps the change from one work tile to the next.
            overhead_in_tiles: 3,
            min_stages: Stages { q: 1, k: 1, v: 1 },
            ..Config::prefill(Mma::MmaSync, element, rows, rows)
        }
    }
}
