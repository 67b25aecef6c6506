//! Blackwell's kernels, and their families. A CTA on tcgen05 takes all of tensor memory, so each has its own SM.
//!
//! Decode over an 8-bit cache is Hopper's: tcgen05 cannot take an operand that was dequantised in registers.

use crate::*;

/// Hands Blackwell's kernels to the macro `$then`. See [`expand_kernels`].
#[macro_export]
macro_rules! sm100_kernels {
    ($then:ident) => {
        $crate::expand_kernels! {
            $then, Sm100,
            for each element {
                "decode_sm100" "_d64_r16": Tcgen05Decode { dim: 64, rows: 16 };
                "decode_sm100" "_d128_r16": Tcgen05Decode { dim: 128, rows: 16 };
                "decode_sm100" "_d64_r64": Tcgen05Decode { dim: 64, rows: 64 };
                "decode_sm100" "_d128_r64": Tcgen05Decode { dim: 128, rows: 64 };
                "decode_sm100" "_d192_r64": Tcgen05Decode { dim: 192, rows: 64 };
                "decode_sm100" "_d256_r64": Tcgen05Decode { dim: 256, rows: 64 };
                "decode_sm100" "_d64_r16_vt": Tcgen05Decode { dim: 64, rows: 16, v_transposed: true };
                "decode_sm100" "_d128_r16_vt": Tcgen05Decode { dim: 128, rows: 16, v_transposed: true };
                "decode_sm100" "_d64_r64_vt": Tcgen05Decode { dim: 64, rows: 64, v_transposed: true };
                "decode_sm100" "_d128_r64_vt": Tcgen05Decode { dim: 128, rows: 64, v_transposed: true };
                "decode_sm100" "_d192_r64_vt": Tcgen05Decode { dim: 192, rows: 64, v_transposed: true };
                "decode_sm100" "_d256_r64_vt": Tcgen05Decode { dim: 256, rows: 64, v_transposed: true };
                "decode_sm100" "_d128_r64_sparse": Tcgen05Decode { dim: 128, rows: 64, sparse: true };
                "decode_sm100" "_d256_r64_sparse": Tcgen05Decode { dim: 256, rows: 64, sparse: true };
                "decode_sm100" "_d64_r16_e4m3": MmaSyncDecode { dim: 64, format: E4m3 };
                "decode_sm100" "_d128_r16_e4m3": MmaSyncDecode { dim: 128, format: E4m3 };
                "decode_sm100" "_d256_r16_e4m3": MmaSyncDecode { dim: 256, format: E4m3 };
                "decode_sm100" "_d64_r16_scaled": MmaSyncDecode { dim: 64, format: BlockScaled };
                "decode_sm100" "_d128_r16_scaled": MmaSyncDecode { dim: 128, format: BlockScaled };
                "decode_sm100" "_d256_r16_scaled": MmaSyncDecode { dim: 256, format: BlockScaled };
                "decode_sm100" "_d512_r16_e4m3": MmaSyncMla { dim: 512 };
                "decode_sm100" "_d576_r16_e4m3": MmaSyncMla { dim: 576 };
                "prefill_sm100" "_d64": Tcgen05Prefill { dim: 64, keys: 128 };
                "prefill_sm100" "_d128": Tcgen05Prefill { dim: 128, keys: 128 };
                "prefill_sm100" "_d192v128": Tcgen05Prefill { dim: 192, value_dim: Some(128) };
                "prefill_sm100" "_d256": Tcgen05Prefill { dim: 256, rows: 128 };
                "prefill_sm100" "_d64_full": Tcgen05Prefill { dim: 64, scores: Full };
                "prefill_sm100" "_d128_full": Tcgen05Prefill { dim: 128, scores: Full };
                "prefill_sm100" "_d256_full": Tcgen05Prefill { dim: 256, rows: 128, scores: Full };
                "prefill_sm100" "_d64_widening": Tcgen05Widening { dim: 64 };
                "prefill_sm100" "_d128_widening": Tcgen05Widening { dim: 128 };
                "prefill_sm100" "_d256_widening": Tcgen05Widening { dim: 256, rows: 128, loaded_stages: 1 };
                "prefill_sm100" "_d64_scaled": Tcgen05Widening { dim: 64, format: BlockScaled };
                "prefill_sm100" "_d128_scaled": Tcgen05Widening { dim: 128, format: BlockScaled };
                "prefill_sm100" "_d256_scaled": Tcgen05Widening { dim: 256, rows: 128, loaded_stages: 1, format: BlockScaled };
                "mla_sm100" "_d512": Tcgen05Mla { dim: 512 };
                "mla_sm100" "_d576": Tcgen05Mla { dim: 576 };
                "mla_sm100" "_d512_r128": Tcgen05MlaPair { dim: 512 };
                "mla_sm100" "_d576_r128": Tcgen05MlaPair { dim: 576 };
                "mla_sm100" "_d512_gather": Tcgen05Mla { dim: 512, gathers: true };
                "mla_sm100" "_d576_gather": Tcgen05Mla { dim: 576, gathers: true };
                "mla_sm100" "_d512_r128_gather": Tcgen05MlaPair { dim: 512, gathers: true };
                "mla_sm100" "_d576_r128_gather": Tcgen05MlaPair { dim: 576, gathers: true };
                "mla_sm100" "_d512_vt": Tcgen05Mla { dim: 512, v_transposed: true };
                "combine_sm100" "": Combine {};
                "combine_sm100" "_prefill": CombineQueue {};
                "merge_sm100" "": Merge {};
            }
            once {
                "append_sm100": Append {};
                "copy_sm100": CopySlots {};
                "pack_mask_sm100": PackMask {};
                "list_tiles_sm100": ListTiles {};
            }
        }
    };
}

pub(crate) const SM100_KERNELS: &[KernelSpec] = sm100_kernels!(specs);

/// Rows of the largest MMA: one in each lane of tensor memory.
const TMEM_ROWS: u32 = 128;

/// What follows P in the scratch of a pair's CTA: two places for two floats, for each softmax thread.
pub const PAIR_EXCHANGE_BYTES: u32 = 2 * 256 * 8;

family! {
    /// Decode for 16 or 64 rows.
    Tcgen05Decode { dim: u32 = 0, rows: u32 = 0, v_transposed: bool = false, sparse: bool = false }
    |Self { dim, rows, v_transposed, sparse }, element| {
        let dense = Config {
            keys: if dim <= if rows == WARP_ROWS { 64 } else { 128 } { 128 } else { 64 },
            v_transposed,
            // A warp of the third warpgroup issues the MMAs.
            threads: 3 * 128,
            q_by_tma: sparse,
            ..Config::decode(Mma::Tcgen05, element, dim, rows)
        };
        if sparse { dense.with_lists() } else { dense }
    }
}

family! {
    /// Decode and prefill for heads past 256 columns.
    Tcgen05Mla { dim: u32 = 0, v_transposed: bool = false, gathers: bool = false }
    |Self { dim, v_transposed, gathers }, element| {
        let config = Config { v_transposed, q_by_tma: true, ..Config::mla(Mma::Tcgen05, element, dim) };
        if gathers { config.with_gatherers() } else { config }
    }
}

family! {
    /// The same for 128 rows, on a pair of CTAs.
    Tcgen05MlaPair { dim: u32 = 0, gathers: bool = false }
    |Self { dim, gathers }, element| {
        let config = Config {
            rows: TMEM_ROWS,
            is_pair: true,
            // All rows of an MMA would have to vote, in both CTAs.
            skips: false,
            reads_v_in_k: false,
            consumer_groups: 2,
            warp_layout: WarpLayout::TmemPair,
            loaders: Loaders::ByHalf,
            q_by_tma: true,
            min_stages: Stages { q: 1, k: 2, v: 2 },
            scratch_bytes: WARPGROUP_ROWS * PANEL_BYTES + PAIR_EXCHANGE_BYTES,
            ..Config::mla(Mma::Tcgen05, element, dim)
        };
        if gathers { config.with_gatherers() } else { config }
    }
}

family! {
    /// Prefill. With full scores it also dequantises.
    Tcgen05Prefill {
        dim: u32 = 0, value_dim: Option<u32> = None, rows: u32 = 256, keys: u32 = 64,
        scores: Scores = Scores::Plain
    }
    |Self { dim, value_dim, rows, keys, scores }, element| Config {
        head_dim: dim,
        value_dim: if let Some(value_dim) = value_dim { value_dim } else { dim },
        keys,
        scores,
        format: if matches!(scores, Scores::Full) { None } else { Some(CacheFormat::Half) },
        warp_layout: WarpLayout::TmemQuarters,
        // The softmax warps have no register for a stage's number.
        work_stages: 1,
        ..Config::prefill(Mma::Tcgen05, element, rows, TMEM_ROWS)
    }
}

family! {
    /// Prefill over an 8-bit cache. Its tiles are short, since a further warpgroup leaves the softmax fewer registers.
    Tcgen05Widening { dim: u32 = 0, rows: u32 = 256, loaded_stages: u32 = 2, format: CacheFormat = CacheFormat::E4m3 }
    |Self { dim, rows, loaded_stages, format }, element| {
        Tcgen05Prefill { dim, rows, ..Tcgen05Prefill::DEFAULT }.config(element).with_wideners(format, loaded_stages)
    }
}
