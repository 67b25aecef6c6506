use candle_core::{Device, IndexOp, Result, Tensor};

use super::plain::Plain;
use super::*;
use crate::*;

on_each_device!(each_sequence_attends_alone, rows_of_no_sequence_are_zero);

fn rows_of_no_sequence_are_zero(device: &Device) -> Result<()> {
    let (q, k) = (&random(1, (64, HEADS, DIM), device)?, &random(2, (64, KV_HEADS, DIM), device)?);
    let offsets = &at_an_offset(&[0u32, 9, 40], device)?;
    let padding = flash_attn_varlen(q, k, k, offsets, offsets, 31, 31, SCALE, true)?.i(40..)?;
    let values =
        padding.to_device(&Device::Cpu)?.to_dtype(candle_core::DType::F32)?.flatten_all()?;
    assert_eq!(values.to_vec1::<f32>()?, [0.0; 24 * HEADS * DIM]);
    Ok(())
}

fn each_sequence_attends_alone(device: &Device) -> Result<()> {
    let (q_offsets, k_offsets) = ([0u32, 1, 41, 46], [0u32, 30, 80, 83]);
    let q = &random(1, (46, HEADS + 1, DIM), device)?.i((.., 1..))?;
    let kv = random(2, (83, 2, KV_HEADS, DIM), device)?;
    let (k, v) = (&kv.i((.., 0))?, &kv.i((.., 1))?);
    let (sq, sk) = (&at_an_offset(&q_offsets, device)?, &at_an_offset(&k_offsets, device)?);
    let slopes = &at_an_offset(&SLOPES, device)?;

    let (left, right, window) = (Some(9), Some(2), Plain::window(Some(9), Some(2)));
    for (out, plain) in [
        (flash_attn_varlen(q, k, v, sq, sk, 40, 50, SCALE, false), Plain::default()),
        // The bounds may be loose, even past the size of the tensors.
        (flash_attn_varlen(q, k, v, sq, sk, 4096, 4096, SCALE, true), Plain::causal()),
        // They are only hints.
        (flash_attn_varlen(q, k, v, sq, sk, 39, 4, SCALE, true), Plain::causal()),
        (flash_attn_varlen_windowed(q, k, v, sq, sk, 40, 50, SCALE, left, right), window),
        (
            flash_attn_varlen_alibi(q, k, v, slopes, sq, sk, 40, 50, SCALE, true),
            Plain::causal().with_alibi(),
        ),
        (
            flash_attn_varlen_alibi_windowed(q, k, v, slopes, sq, sk, 40, 50, SCALE, left, right),
            window.with_alibi(),
        ),
        (
            flash_attn_varlen_alibi_windowed_softcap(
                q,
                k,
                v,
                Some(slopes),
                sq,
                sk,
                40,
                50,
                SCALE,
                left,
                right,
                1.5,
            ),
            window.with_alibi().with_softcap(1.5),
        ),
    ] {
        let sequences = q_offsets.windows(2).zip(k_offsets.windows(2)).map(|(queries, keys)| {
            plain.sequence([&rows(q, queries)?, &rows(k, keys)?, &rows(v, keys)?])
        });
        assert_close(&out?, &Tensor::cat(&sequences.collect::<Result<Vec<_>>>()?, 0)?)?;
    }
    Ok(())
}

/// The tokens between a pair of offsets.
pub(super) fn rows(tensor: &Tensor, offsets: &[u32]) -> Result<Tensor> {
    tensor.i(offsets[0] as usize..offsets[1] as usize)
}
