//! MLA's cache in each of its formats.

use candle_core::{D, DType, Device, IndexOp, Result, Tensor};

use super::errors::assert_refused;
use super::*;
use crate::{BlockTable, LatentCache, PagedAttn, SlotLists};

on_each_device!(
    each_format_by_blocks_and_by_slots,
    two_caches_share_a_softmax,
    bad_tensors_are_named
);

/// The slots of five tokens, in blocks 2, 0 and 1 of two slots each.
const SLOTS: [i64; 5] = [4, 5, 0, 1, 2];

fn empty(width: usize, dtype: DType, device: &Device) -> Result<Tensor> {
    Tensor::zeros((3, 2, 1, width), dtype, device)
}

/// Multiples of 1/8, which scales that are powers of two keep.
fn keys(seed: u32, dim: usize, device: &Device) -> Result<Tensor> {
    ((random(seed, (5, 1, dim), &Device::Cpu)? * 8.0)?.round()? / 8.0)?.to_device(device)
}

/// That of one query token over `(keys, 1, dim)`.
fn expected(q: &Tensor, keys: &Tensor) -> Result<Tensor> {
    let (q, keys) = (to_host(q)?.squeeze(0)?, to_host(keys)?.squeeze(1)?);
    let weights = (q.matmul(&keys.t()?)? * 0.1)?.exp()?;
    weights.broadcast_div(&weights.sum_keepdim(1)?)?.matmul(&keys.narrow(1, 0, 512)?)?.unsqueeze(0)
}

fn lists(slots: [i32; 3], len: Option<i32>, device: &Device) -> Result<SlotLists> {
    Ok(SlotLists {
        slots: Tensor::new(&[slots], device)?,
        lens: len.map(|len| at_an_offset(&[len], device)).transpose()?,
    })
}

/// The whole, or else its first 512 columns and the rest.
fn parts(whole: &Tensor, is_apart: bool) -> Result<(Tensor, Option<Tensor>)> {
    match is_apart {
        true => Ok((whole.narrow(D::Minus1, 0, 512)?, Some(whole.narrow(D::Minus1, 512, 64)?))),
        false => Ok((whole.clone(), None)),
    }
}

fn each_format_by_blocks_and_by_slots(device: &Device) -> Result<()> {
    let two = LatentCache {
        kv: empty(512, DType::BF16, device)?,
        k_pe: Some(empty(64, DType::BF16, device)?),
    };
    let table = BlockTable::Padded {
        block_table: Tensor::new(&[[2u32, 0, 1]], device)?,
        context_lens: Tensor::new(&[5u32], device)?,
    };
    for (cache, dim, is_apart) in [
        (LatentCache::new(empty(576, DType::BF16, device)?), 576, true),
        (two, 576, false),
        (LatentCache::new(empty(656, DType::U8, device)?), 576, true),
        (LatentCache::new(empty(584, DType::U8, device)?), 512, false),
    ] {
        let (keys, q, options) =
            (keys(2, dim, device)?, random(1, (1, HEADS, dim), device)?, PagedAttn::new(0.1));
        let ((new, new_pe), (first, q_pe)) = (parts(&keys, is_apart)?, parts(&q, is_apart)?);
        cache.append(&new, new_pe.as_ref(), &Tensor::new(&SLOTS, device)?)?;
        assert_close(
            &cache.attend(&first, q_pe.as_ref(), &table, &options)?,
            &expected(&q, &keys)?,
        )?;
        let listed = cache.attend_to_slots(
            &first,
            q_pe.as_ref(),
            &lists([5, 0, 4], Some(2), device)?,
            None,
            &options,
        )?;
        assert_close(&listed, &expected(&q, &keys.i(1..3)?)?)?;
    }
    Ok(())
}

fn two_caches_share_a_softmax(device: &Device) -> Result<()> {
    let filled = |seed| -> Result<_> {
        let (cache, keys) =
            (LatentCache::new(empty(584, DType::U8, device)?), keys(seed, 512, device)?);
        cache.append(&keys, None, &Tensor::new(&SLOTS, device)?)?;
        Ok((cache, keys))
    };
    let ((window, recent), (pool, entries), q) =
        (filled(2)?, filled(3)?, random(1, (1, HEADS, 512), device)?);
    let (first, second) = (lists([1, -1, 2], None, device)?, lists([4, 5, 0], Some(1), device)?);
    let out =
        window.attend_to_slots(&q, None, &first, Some((&pool, &second)), &PagedAttn::new(0.1))?;
    assert_close(&out, &expected(&q, &Tensor::cat(&[recent.i(3..)?, entries.i(..1)?], 0)?)?)
}

fn bad_tensors_are_named(device: &Device) -> Result<()> {
    let (q, options, one) =
        (random(1, (1, HEADS, 512), device)?, PagedAttn::new(0.1), lists([0; 3], None, device)?);
    let attend = |kv, options: &PagedAttn| {
        LatentCache::new(kv).attend_to_slots(&q, None, &one, None, options)
    };
    assert_refused(
        attend(empty(576, DType::BF16, device)?, &options),
        "kv has shape [3, 2, 1, 576], but must be [3, 2, 1, 512]",
    );
    assert_refused(
        attend(empty(656, DType::U8, device)?, &options),
        "head_dim is 512, but must be 576",
    );
    let windowed = PagedAttn { window_size_left: Some(3), ..options };
    assert_refused(attend(empty(584, DType::U8, device)?, &windowed), "window is set");
    Ok(())
}
