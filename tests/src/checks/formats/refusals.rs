//! What the formats exclude.

use anyhow::Result;
use fmha::{Append, Cache, Compressed, DType, ListLens, Problem, Rope, RowFormat, Scale, Strides};

use crate::checks::invalid::expect_refused;
use crate::harness::Harness;
use crate::sample::Format;

fn latent(head_dim: usize, cache: Cache) -> Problem {
    Problem::new(DType::Bf16, 2, head_dim, cache)
        .with_kv_heads(1)
        .with_value_dim(512)
        .with_values_in_keys()
}

pub(super) fn bad_formats_are_refused_by_name(harness: &Harness) -> Result<()> {
    let (paged, slots) = (Cache::paged(2, 4, 1), Cache::slots(2, 4));
    let mla = || latent(576, paged);
    let v32 = || Format::DeepSeekV32.declare(mla());
    let v4 = |cache| latent(512, cache).with_row_format(RowFormat::DeepSeekV4);
    let per_token = |dtype| Format::PerToken.declare(Problem::new(dtype, 2, 64, paged));
    let listed = || latent(576, slots).with_indices(3);
    for (problem, argument) in [
        (Format::DeepSeekV4.declare(mla()), "head_dim"),
        (
            Format::DeepSeekV32
                .declare(Problem::new(DType::F16, 2, 576, paged).with_value_dim(512)),
            "dtype",
        ),
        (v32().with_value_dim(256), "value_dim"),
        (v32().with_cache_dtype(DType::Bf16), "cache_dtype"),
        (v32().with_k_scale(Scale::PerTensor), "k_scale"),
        (v32().with_k_pe_apart(true), "cache_dtype"),
        (v4(paged).with_kv_heads(2), "kv_heads"),
        (v4(Cache::packed(8)), "cache"),
        (v4(paged).with_k_strides(Strides::new(4 * 576, 0, 0)), "k_strides"),
        (latent(512, paged).with_q_pe_apart(true), "head_dim"),
        (mla().with_q_pe_strides(Strides::new(64, 64, 60)), "q_pe_strides"),
        (mla().with_k_pe_apart(true).with_compressed(Compressed::new(paged, 4)), "compressed"),
        (per_token(DType::Bf16).with_v_scale(Scale::PerHead), "v_scale"),
        (per_token(DType::Bf16).with_k_scale(Scale::PerHead), "k_scale"),
        (per_token(DType::E4m3), "dtype"),
        (per_token(DType::E4m3).with_q_scale(Scale::PerTokenAndHead), "q_scale"),
        (Format::PerToken.declare(mla()), "head_dim"),
        (latent(576, slots), "indices"),
        (listed().with_causal(true), "causal"),
        (listed().with_window(Some(3), None), "window"),
        (listed().with_compressed(Compressed::new(paged, 4)), "compressed_cache"),
        (latent(576, Cache::slots(1 << 20, 1 << 10)).with_indices(3), "pages * page_size"),
        (mla().with_compressed(Compressed::new(slots, 1)), "compressed_indices"),
        (mla().with_index_lens(ListLens::PerQuery), "index_lens"),
    ] {
        expect_refused(harness.device().plan(&problem), argument)?;
    }
    Ok(())
}

pub(super) fn bad_writes_are_refused_by_name(harness: &Harness) -> Result<()> {
    let (device, paged) = (harness.device(), Cache::paged(2, 4, 1));
    let (stream, slots) = (device.stream()?, device.upload(&[0])?);
    let (new, mut k) = (device.zeros::<u16>(576)?, device.zeros::<u8>(8 * 656)?);
    let per_token = Format::PerToken.declare(latent(512, paged));
    let (appender, scale) = (device.appender(&per_token)?, device.upload(&[1f32; 8])?);
    expect_refused(
        appender.run(&stream, Append::without_v(1, &new, &slots, &mut k)),
        "k_token_scales",
    )?;
    expect_refused(
        appender.run(&stream, Append::without_v(1, &new, &slots, &mut k).k_scale(&scale)),
        "k_scale",
    )?;
    expect_refused(
        appender.run(&stream, Append::without_v(1, &new, &slots, &mut k).new_k_pe(&new)),
        "new_k_pe",
    )?;
    expect_refused(device.copier(&per_token)?.with_layers(2, 1 << 20), "layers")?;

    let appender = device
        .appender(&Format::DeepSeekV32.declare(latent(576, paged)))?
        .with_rope(Rope::halves(64, 1))?;
    let append = Append::without_v(1, &new, &slots, &mut k).positions(&slots).cos(&new).sin(&new);
    expect_refused(appender.run(&stream, append), "rope_first_column")?;
    let copier = device.copier(&Format::DeepSeekV4.declare(latent(512, paged)))?;
    expect_refused(copier.with_layers(2, 4 * 576), "layer_stride")
}
