//! What 8-bit types, Sage and Skip-Softmax refuse.

use anyhow::Result;
use fmha::{Cache, Chip, Compressed, DType, Problem, Sage, Scale, Splits, Strides};

use super::problems;
use super::tensors::{self, Defect, cut, cut_rows};
use crate::buffers::{DeviceTensor, Rows};
use crate::case::{Blocks, Case};
use crate::harness::{Harness, chip, is_portable, with_skipping};
use crate::sample::Sample;

pub fn bad_modes_are_refused_by_name(harness: &Harness) -> Result<()> {
    let of = |dtype, dim| Problem::new(dtype, 8, dim, Cache::dense(100));
    let (exact, e4m3) = (|| of(DType::Bf16, 64), || of(DType::E4m3, 64));
    let cache = || exact().with_cache_dtype(DType::E4m3);
    let (sage, blocks) = (
        || exact().with_sage(Sage::new()),
        |q, k, v| exact().with_sage(Sage::new().with_blocks(q, k, v)),
    );
    let eight_elements = Strides::new(1 << 20, 1032, 64);
    let problems = [
        ("cache_dtype", exact().with_cache_dtype(DType::F16)),
        ("cache_dtype", exact().with_cache_dtype(DType::Int8)),
        ("cache_dtype", e4m3().with_cache_dtype(DType::Bf16)),
        ("head_dim", of(DType::F16, 72).with_cache_dtype(DType::E4m3)),
        ("value_dim", cache().with_value_dim(24)),
        ("q_strides", e4m3().with_q_strides(eight_elements)),
        ("k_strides", cache().with_k_strides(eight_elements)),
        ("v_strides", cache().with_v_strides(eight_elements)),
        ("v_transposed", cache().with_v_transposed(true)),
        ("q_scale", cache().with_q_scale(Scale::PerTensor)),
        ("k_scale", exact().with_k_scale(Scale::PerHead)),
        ("v_scale", cache().with_values_in_keys().with_v_scale(Scale::PerHead)),
        ("sage", of(DType::Int8, 64)),
        ("sage_blocks", blocks(3, 16, 128)),
        ("sage_blocks", blocks(1, 8, 128)),
        ("sage_blocks", blocks(1, 16, 1 << 17)),
        ("dtype", e4m3().with_sage(Sage::new())),
        ("cache_dtype", cache().with_sage(Sage::new())),
        ("head_dim", of(DType::Bf16, 272).with_sage(Sage::new())),
        ("value_dim", sage().with_value_dim(72)),
        ("v_scale", of(DType::Int8, 64).with_sage(Sage::new()).with_v_scale(Scale::PerHead)),
        ("indices", sage().with_indices(4)),
        (
            "compressed",
            sage().with_values_in_keys().with_compressed(Compressed::new(Cache::dense(25), 4)),
        ),
        ("values_in_keys", sage().with_values_in_keys()),
        ("v_transposed", sage().with_v_transposed(true)),
        ("splits", sage().with_splits(Splits::Fixed(2))),
        ("skip_softmax", sage().with_skip_softmax(1.0)),
        ("skip_softmax", exact().with_skip_softmax(-1.0)),
        ("skip_softmax", exact().with_skip_softmax(f32::NAN)),
        ("skip_softmax", exact().with_skip_softmax(f32::INFINITY)),
        ("v_transposed", exact().with_skip_softmax(1.0).with_v_transposed(true)),
    ];
    let good = if is_portable(harness.device()) { cache() } else { cache().with_skip_softmax(1.0) };
    problems::expect_each_refused(harness.device(), &good, problems)
}

pub fn bad_tensors_of_modes_are_refused_by_name(harness: &Harness) -> Result<()> {
    let refuse = |case: Case, defects: &[Defect]| {
        tensors::expect_each_refused(harness, &Sample::new(&Case { kv_heads: 2, ..case })?, defects)
    };
    let of_8_bit_queries: &[Defect] = &[
        ("q", |all| cut_rows([&mut all.q])),
        ("v", |all| cut_rows(&mut all.v)),
        ("k", |all| {
            let halves = all.out.buffer.device().zeros(1 << 16).expect("a small buffer fits");
            all.k = Rows::Of16(DeviceTensor { buffer: halves, lead: 0 });
        }),
        ("q_scale", |all| cut(&mut all.scales[0], 1)),
        ("k_scale", |all| cut(&mut all.scales[1], 1)),
        ("v_scale", |all| cut(&mut all.scales[2], 1)),
        ("q_scale", |all| all.scales[0] = None),
        ("k_scale", |all| all.scales[1] = None),
        ("v_scale", |all| all.scales[2] = None),
    ];
    let undeclared: &[Defect] = &[
        ("q_scale", |all| all.scales[0] = all.out.buffer.device().zeros(1000).ok()),
        ("score_offsets", |all| all.score_offsets = all.out.buffer.device().zeros(8).ok()),
        ("skip_counts", |all| all.skip_counts = all.out.buffer.device().zeros(2).ok()),
    ];
    refuse(Case::default().in_e4m3(), of_8_bit_queries)?;
    refuse(Case::default().with_e4m3_cache(), undeclared)?;
    if let Some(skipping) = with_skipping(harness.widest_device(), &Case::default(), 1.0) {
        refuse(skipping, &[("skip_counts", |all| cut(&mut all.skip_counts, 1))])?;
    }
    if chip(harness.widest_device()) == Chip::Sm90 {
        let given =
            Case::default().with_sage(DType::Int8, Blocks { has_offsets: true, sizes: None });
        refuse(given.clone(), of_8_bit_queries)?;
        refuse(given, &[("score_offsets", |all| cut(&mut all.score_offsets, 1))])?;
        refuse(Case::default().with_sage(DType::Bf16, Blocks::default()), undeclared)?;
    }
    Ok(())
}
