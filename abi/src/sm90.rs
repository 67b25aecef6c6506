//! Hopper's kernels, and their families.

use crate::*;

/// Hands Hopper's kernels to the macro `$then`. See [`expand_kernels`].
#[macro_export]
macro_rules! sm90_kernels {
    ($then:ident) => {
        $crate::expand_kernels! {
            $then, Sm90,
            for each element {
                "decode_sm90" "_d64_r16": MmaSyncDecode { dim: 64 };
                "decode_sm90" "_d128_r16": MmaSyncDecode { dim: 128 };
                "decode_sm90" "_d192_r16": MmaSyncDecode { dim: 192 };
                "decode_sm90" "_d256_r16": MmaSyncDecode { dim: 256 };
                "decode_sm90" "_d64_r64": WgmmaDecode { dim: 64 };
                "decode_sm90" "_d128_r64": WgmmaDecode { dim: 128 };
                "decode_sm90" "_d192_r64": WgmmaDecode { dim: 192 };
                "decode_sm90" "_d256_r64": WgmmaDecode { dim: 256 };
                "decode_sm90" "_d64_r16_vt": MmaSyncDecode { dim: 64, v_transposed: true };
                "decode_sm90" "_d128_r16_vt": MmaSyncDecode { dim: 128, v_transposed: true };
                "decode_sm90" "_d192_r16_vt": MmaSyncDecode { dim: 192, v_transposed: true };
                "decode_sm90" "_d256_r16_vt": MmaSyncDecode { dim: 256, v_transposed: true };
                "decode_sm90" "_d64_r64_vt": WgmmaDecode { dim: 64, v_transposed: true };
                "decode_sm90" "_d128_r64_vt": WgmmaDecode { dim: 128, v_transposed: true };
                "decode_sm90" "_d192_r64_vt": WgmmaDecode { dim: 192, v_transposed: true };
                "decode_sm90" "_d256_r64_vt": WgmmaDecode { dim: 256, v_transposed: true };
                "decode_sm90" "_d128_r16_sparse": MmaSyncDecode { dim: 128, sparse: true };
                "decode_sm90" "_d256_r16_sparse": MmaSyncDecode { dim: 256, sparse: true };
                "decode_sm90" "_d64_r16_skip": MmaSyncDecode { dim: 64, skips: true };
                "decode_sm90" "_d128_r16_skip": MmaSyncDecode { dim: 128, skips: true };
                "decode_sm90" "_d256_r16_skip": MmaSyncDecode { dim: 256, skips: true };
                "decode_sm90" "_d64_r16_e4m3": MmaSyncDecode { dim: 64, format: E4m3 };
                "decode_sm90" "_d128_r16_e4m3": MmaSyncDecode { dim: 128, format: E4m3 };
                "decode_sm90" "_d256_r16_e4m3": MmaSyncDecode { dim: 256, format: E4m3 };
                "decode_sm90" "_d64_r16_scaled": MmaSyncDecode { dim: 64, format: BlockScaled };
                "decode_sm90" "_d128_r16_scaled": MmaSyncDecode { dim: 128, format: BlockScaled };
                "decode_sm90" "_d256_r16_scaled": MmaSyncDecode { dim: 256, format: BlockScaled };
                "decode_sm90" "_d512_r16_e4m3": MmaSyncMla { dim: 512 };
                "decode_sm90" "_d576_r16_e4m3": MmaSyncMla { dim: 576 };
                "prefill_sm90" "_d32": WgmmaPrefill { dim: 32, rows: 192 };
                "prefill_sm90" "_d48": WgmmaPrefill { dim: 48, rows: 192 };
                "prefill_sm90" "_d64": WgmmaPrefill { dim: 64, rows: 192 };
                "prefill_sm90" "_d80": WgmmaPrefill { dim: 80, rows: 192, keys: 112 };
                "prefill_sm90" "_d96": WgmmaPrefill { dim: 96, rows: 192, keys: 96 };
                "prefill_sm90" "_d112": WgmmaPrefill { dim: 112, rows: 192, keys: 96 };
                "prefill_sm90" "_d128": WgmmaPrefill { dim: 128 };
                "prefill_sm90" "_d192v128": WgmmaPrefill { dim: 192, value_dim: Some(128) };
                "prefill_sm90" "_d192": WgmmaPrefill { dim: 192, keys: 112 };
                "prefill_sm90" "_d256": WgmmaPrefill { dim: 256, keys: 80 };
                "prefill_sm90" "_d128_capped": WgmmaPrefill { dim: 128, scores: Capped };
                "prefill_sm90" "_d256_capped": WgmmaPrefill { dim: 256, keys: 80, scores: Capped };
                "prefill_sm90" "_d32_r64": WgmmaPrefill { dim: 32, rows: 64, keys: 64, ctas_per_sm: 3 };
                "prefill_sm90" "_d64_r64": WgmmaPrefill { dim: 64, rows: 64, keys: 80, ctas_per_sm: 3 };
                "prefill_sm90" "_d128_r64": WgmmaPrefill { dim: 128, rows: 64, keys: 64, ctas_per_sm: 2 };
                "prefill_sm90" "_d64_full": WgmmaPrefill { dim: 64, scores: Full };
                "prefill_sm90" "_d128_full": WgmmaPrefill { dim: 128, keys: 96, scores: Full };
                "prefill_sm90" "_d192_full": WgmmaPrefill { dim: 192, keys: 64, scores: Full };
                "prefill_sm90" "_d256_full": WgmmaPrefill { dim: 256, keys: 64, scores: Full };
                "prefill_sm90" "_d64_skip": WgmmaPrefill { dim: 64, rows: 192, skips: true };
                "prefill_sm90" "_d128_skip": WgmmaPrefill { dim: 128, skips: true };
                "prefill_sm90" "_d256_skip": WgmmaPrefill { dim: 256, keys: 80, skips: true };
                "prefill_sm90" "_d128_general": WgmmaPrefill { dim: 128, keys: 96, scores: Full, skips: true, dequantises: true };
                "prefill_sm90" "_d256_general": WgmmaPrefill { dim: 256, keys: 64, scores: Full, skips: true, dequantises: true };
                "prefill_sm90" "_d64_widening": WgmmaWidening { dim: 64 };
                "prefill_sm90" "_d128_widening": WgmmaWidening { dim: 128 };
                "prefill_sm90" "_d256_widening": WgmmaWidening { dim: 256, keys: 64, loaded_stages: 1 };
                "prefill_sm90" "_d64_scaled": WgmmaWidening { dim: 64, format: BlockScaled };
                "prefill_sm90" "_d128_scaled": WgmmaWidening { dim: 128, format: BlockScaled };
                "prefill_sm90" "_d256_scaled": WgmmaWidening { dim: 256, keys: 64, loaded_stages: 1, format: BlockScaled };
                "prefill_sm90" "_d128_sage": WgmmaFp8 { dim: 128, rows: 192, sage: true };
                "prefill_sm90" "_d256_sage": WgmmaFp8 { dim: 256, sage: true };
                "prefill_sm90" "_d128_sage_full": WgmmaFp8 { dim: 128, keys: 64, scores: Full, sage: true };
                "prefill_sm90" "_d256_sage_full": WgmmaFp8 { dim: 256, keys: 64, scores: Full, sage: true };
                "mla_sm90" "_d512": WgmmaMla { dim: 512 };
                "mla_sm90" "_d576": WgmmaMla { dim: 576 };
                "mla_sm90" "_d512_gather": WgmmaMla { dim: 512, gathers: true };
                "mla_sm90" "_d576_gather": WgmmaMla { dim: 576, gathers: true };
                "mla_sm90" "_d512_r128_gather": WgmmaMla { dim: 512, rows: 128, gathers: true };
                "mla_sm90" "_d576_r128_gather": WgmmaMla { dim: 576, rows: 128, gathers: true };
                "mla_sm90" "_d512_plain": WgmmaSeesaw { dim: 512 };
                "mla_sm90" "_d576_plain": WgmmaSeesaw { dim: 576 };
                "mla_sm90" "_d512_vt": WgmmaMla { dim: 512, v_transposed: true };
                "combine_sm90" "": Combine {};
                "combine_sm90" "_prefill": CombineQueue {};
                "merge_sm90" "": Merge {};
                "quantise_sm90" "_d64": Quantise { dim: 64 };
                "quantise_sm90" "_d128": Quantise { dim: 128 };
                "quantise_sm90" "_d256": Quantise { dim: 256 };
            }
            once {
                "prefill_sm90_e4m3_d128": WgmmaFp8 { dim: 128, rows: 192 };
                "prefill_sm90_e4m3_d256": WgmmaFp8 { dim: 256 };
                "append_sm90": Append {};
                "copy_sm90": CopySlots {};
                "pack_mask_sm90": PackMask {};
                "list_tiles_sm90": ListTiles {};
            }
        }
    };
}

pub(crate) const SM90_KERNELS: &[KernelSpec] = sm90_kernels!(specs);

family! {
    /// Decode for up to 16 rows. At these widths, a row with scales of its own has only one.
    MmaSyncDecode {
        dim: u32 = 0, v_transposed: bool = false, sparse: bool = false, skips: bool = false,
        format: CacheFormat = CacheFormat::Half
    }
    |Self { dim, v_transposed, sparse, skips, format }, element| {
        // Up to the first width, a longer tile spreads the fixed cost of a softmax step. Past the second, O or Q takes
        // most of the registers that two CTAs would get.
        let (with_long_tiles, with_two_ctas) = match format {
            CacheFormat::E4m3 => (128, 64),
            CacheFormat::BlockScaled => (128, 128),
            _ => (64, 128),
        };
        let dense = Config {
            keys: if dim <= with_long_tiles && !skips { 128 } else { 64 },
            ctas_per_sm: if dim <= with_two_ctas { 2 } else { 1 },
            v_transposed,
            format: Some(format),
            p_exponent: format.operand(element).eager_p_exponent(),
            q_tile_rows: WARP_ROWS,
            min_stages: Stages { q: 1, k: LOAD_WARPS, v: 0 },
            ..Config::decode(Mma::MmaSync, element, dim, WARP_ROWS)
        };
        // A warp then holds the scores of a tile for each stage.
        let min_stages = Stages { k: if dim <= 128 { MAX_HELD_TILES } else { 4 }, ..dense.min_stages };
        match (sparse, skips) {
            (true, _) => dense.with_lists(),
            (_, true) => Config { skips, scores: Scores::Plain, ctas_per_sm: 1, min_stages, ..dense },
            _ => dense,
        }
    }
}

family! {
    /// MLA decode for up to 16 rows, over an e4m3 cache.
    MmaSyncMla { dim: u32 = 0 }
    |Self { dim }, element| Config {
        value_dim: 2 * SLAB_COLUMNS,
        threads: 3 * 128,
        reads_v_in_k: true,
        warp_layout: WarpLayout::SplitColumns,
        // Two stages of S.
        scratch_bytes: 2 * WARP_ROWS * 64 * 4,
        ..MmaSyncDecode { dim, format: CacheFormat::E4m3, ..MmaSyncDecode::DEFAULT }.config(element)
    }
}

family! {
    /// Decode for up to 64 rows.
    WgmmaDecode { dim: u32 = 0, v_transposed: bool = false }
    |Self { dim, v_transposed }, element| Config {
        ctas_per_sm: if dim <= 128 { 2 } else { 1 },
        v_transposed,
        ..Config::decode(Mma::Wgmma, element, dim, WARPGROUP_ROWS)
    }
}

family! {
    /// Decode and prefill for heads past 256 columns. With 128 rows, two CTAs share the gathering.
    WgmmaMla { dim: u32 = 0, rows: u32 = WARPGROUP_ROWS, v_transposed: bool = false, gathers: bool = false }
    |Self { dim, rows, v_transposed, gathers }, element| {
        let general = Config {
            rows,
            is_pair: rows > WARPGROUP_ROWS,
            v_transposed,
            consumer_groups: 2,
            warp_layout: WarpLayout::SplitSlabs,
            q_by_tma: true,
            // A tile's P, and a factor for each row.
            scratch_bytes: WARPGROUP_ROWS * (64 * 2 + 4),
            ..Config::mla(Mma::Wgmma, element, dim)
        };
        // Only plain scores leave a fourth warpgroup its registers.
        if gathers { Config { scores: Scores::Plain, skips: false, ..general.with_gatherers() } } else { general }
    }
}

family! {
    /// The same for plain scores over a 16-bit cache whose values lie in its keys.
    WgmmaSeesaw { dim: u32 = 0 }
    |Self { dim }, element| Config {
        alternates: true,
        sparse: false,
        scores: Scores::Plain,
        skips: false,
        ..WgmmaMla { dim, ..WgmmaMla::DEFAULT }.config(element)
    }
}

family! {
    /// 16-bit prefill.
    WgmmaPrefill {
        dim: u32 = 0, value_dim: Option<u32> = None, rows: u32 = 128, keys: u32 = 128, ctas_per_sm: u32 = 1,
        scores: Scores = Scores::Plain, skips: bool = false, dequantises: bool = false
    }
    |Self { dim, value_dim, rows, keys, ctas_per_sm, scores, skips, dequantises }, element| Config {
        ctas_per_sm,
        is_small: ctas_per_sm > 1,
        head_dim: dim,
        value_dim: if let Some(value_dim) = value_dim { value_dim } else { dim },
        keys,
        scores,
        skips,
        format: if dequantises { None } else { Some(CacheFormat::Half) },
        stages_bias: true,
        // Skip-Softmax follows a row through all its keys, and a small CTA is for few keys.
        splits_in_queue: (!skips || dequantises) && ctas_per_sm == 1,
        ..Config::prefill(Mma::Wgmma, element, rows, WARPGROUP_ROWS)
    }
}

family! {
    /// 16-bit prefill over an 8-bit cache.
    WgmmaWidening { dim: u32 = 0, keys: u32 = 128, loaded_stages: u32 = 2, format: CacheFormat = CacheFormat::E4m3 }
    |Self { dim, keys, loaded_stages, format }, element| {
        let plain = Config { head_dim: dim, value_dim: dim, keys, ..Config::prefill(Mma::Wgmma, element, 128, WARPGROUP_ROWS) };
        plain.with_wideners(format, loaded_stages)
    }
}

family! {
    /// Prefill on the 8-bit tensor cores.
    WgmmaFp8 {
        dim: u32 = 0, rows: u32 = 128, keys: u32 = 128, scores: Scores = Scores::Plain, sage: bool = false
    }
    |Self { dim, rows, keys, scores, sage }, element| Config {
        head_dim: dim,
        value_dim: dim,
        keys,
        scores,
        sage,
        format: Some(CacheFormat::E4m3),
        has_8_bit_mma: true,
        p_exponent: 8,
        // One warp serves three pipelines, and has registers for only half a batch.
        gather: Gather { warps: 1, row_lanes: 4, batch_rows: 16, fences: true },
        q_by_tma: false,
        splits_in_queue: false,
        v_scratch_bytes: dim * PANEL_BYTES,
        ..Config::prefill(Mma::Wgmma, element, rows, WARPGROUP_ROWS)
    }
}
