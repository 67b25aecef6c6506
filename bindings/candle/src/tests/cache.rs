//! A paged cache: appending to it, and attending over it.

use candle_core::{DType, Device, IndexOp, Result, Tensor};

use super::errors::assert_refused;
use super::plain::Plain;
use super::*;
use crate::{BlockTable, PagedAttn, PagedCache};

on_each_device!(
    decode_reads_what_was_appended,
    chunks_over_scaled_e4m3,
    a_scale_for_each_token,
    bad_tensors_are_named
);

const BLOCK: usize = 8;
const KEYS: [usize; 2] = [19, 5];
const BLOCKS: [[u32; 3]; 2] = [[3, 0, 2], [1, 99, 99]];

/// K and V lie in one pool, and each block is stored by head.
fn empty_cache(dtype: DType, device: &Device) -> Result<PagedCache> {
    let pool = Tensor::zeros((4, 2, KV_HEADS, BLOCK, DIM), dtype, device)?.transpose(2, 3)?;
    Ok(PagedCache::new(pool.i((.., 0))?, pool.i((.., 1))?))
}

/// Appends both sequences' tokens and one of padding, from a stacked tensor, and returns their keys and values.
fn fill(cache: &PagedCache, slot_type: DType, new: &Tensor) -> Result<[Tensor; 2]> {
    let slot = |(blocks, key): (&[u32; 3], usize)| {
        i64::from(blocks[key / BLOCK]) * BLOCK as i64 + (key % BLOCK) as i64
    };
    let keys =
        BLOCKS.iter().zip(KEYS).flat_map(|(blocks, keys)| (0..keys).map(move |key| (blocks, key)));
    let slots: Vec<_> = keys.map(slot).chain([-1]).collect();
    let slots = match slot_type {
        DType::I64 => at_an_offset(&slots, new.device()),
        _ => at_an_offset(&slots.iter().map(|&slot| slot as u32).collect::<Vec<_>>(), new.device()),
    };
    let [k, v] = [new.i((.., 0))?, new.i((.., 1))?];
    cache.append(&k, &v, &slots?)?;
    Ok([k, v])
}

fn tables(device: &Device) -> Result<[BlockTable; 2]> {
    let padded = BlockTable::Padded {
        block_table: Tensor::new(&BLOCKS, device)?,
        context_lens: at_an_offset(&KEYS.map(|keys| keys as u32), device)?,
    };
    let list = |entries: &[i32]| at_an_offset(entries, device);
    Ok([
        padded,
        BlockTable::Csr {
            indptr: list(&[0, 3, 4])?,
            indices: list(&[3, 0, 2, 1])?,
            last_page_len: list(&[3, 5])?,
        },
    ])
}

fn expected(
    plain: Plain<'_>,
    q: &Tensor,
    first_queries: usize,
    [k, v]: &[Tensor; 2],
) -> Result<Tensor> {
    let sequences =
        [(0..first_queries, 0..KEYS[0]), (first_queries..q.dim(0)?, KEYS[0]..KEYS[0] + KEYS[1])];
    let outs = sequences
        .map(|(queries, keys)| plain.sequence([&q.i(queries)?, &k.i(keys.clone())?, &v.i(keys)?]));
    Tensor::cat(&outs.into_iter().collect::<Result<Vec<_>>>()?, 0)
}

fn decode_reads_what_was_appended(device: &Device) -> Result<()> {
    let cache = empty_cache(DType::BF16, device)?;
    let rows = fill(&cache, DType::I64, &random(2, (25, 2, KV_HEADS, DIM), device)?)?;
    let q = random(1, (2, HEADS + 1, DIM), device)?.i((.., 1..))?;
    let options = PagedAttn {
        sinks: Some(at_an_offset(&SINKS, device)?),
        window_size_left: Some(11),
        ..PagedAttn::new(SCALE)
    };
    let plain = Plain { sinks: true, ..Plain::window(Some(11), Some(0)) };
    for table in tables(device)? {
        assert_close(&cache.attend(&q, &table, &options)?, &expected(plain, &q, 1, &rows)?)?;
    }
    Ok(())
}

/// The rows are multiples of 1/8 and the scales are powers of two, so quantising loses nothing.
fn chunks_over_scaled_e4m3(device: &Device) -> Result<()> {
    let cache = PagedCache {
        k_scale: Some(at_an_offset(&[0.25f32, 2.0], device)?),
        v_scale: Some(Tensor::new(0.5f32, device)?),
        ..empty_cache(DType::F8E4M3, device)?
    };
    let new = ((random(2, (25, 2, KV_HEADS, DIM), &Device::Cpu)? * 8.0)?.round()? / 8.0)?
        .to_device(device)?;
    let (rows, q) = (fill(&cache, DType::U32, &new)?, random(1, (12, HEADS, DIM), device)?);
    let options = PagedAttn {
        seqlens_q: Some(at_an_offset(&[0u32, 7, 12], device)?),
        ..PagedAttn::new(SCALE)
    };
    for table in tables(device)? {
        assert_close(
            &cache.attend(&q, &table, &options)?,
            &expected(Plain::causal(), &q, 7, &rows)?,
        )?;
    }
    Ok(())
}

/// Each row is a power of two times 0, 1/2 or 1, so its own scale loses nothing.
fn a_scale_for_each_token(device: &Device) -> Result<()> {
    let scales = || Tensor::zeros((4, BLOCK, KV_HEADS), DType::F32, device).map(Some);
    let cache = PagedCache {
        k_scale: scales()?,
        v_scale: scales()?,
        ..empty_cache(DType::F8E4M3, device)?
    };
    let sizes = Tensor::new(&[0.5f32, 0.125], &Device::Cpu)?
        .to_dtype(DType::BF16)?
        .reshape((KV_HEADS, 1))?;
    let new =
        (random(2, (25, 2, KV_HEADS, DIM), &Device::Cpu)? * 2.0)?.round()?.broadcast_mul(&sizes)?;
    let (rows, q) =
        (fill(&cache, DType::I64, &new.to_device(device)?)?, random(1, (2, HEADS, DIM), device)?);
    let [table, _] = tables(device)?;
    assert_close(
        &cache.attend(&q, &table, &PagedAttn::new(SCALE))?,
        &expected(Plain::causal(), &q, 1, &rows)?,
    )
}

fn bad_tensors_are_named(device: &Device) -> Result<()> {
    let (cache, [padded, csr]) = (empty_cache(DType::BF16, device)?, tables(device)?);
    let (q, plain) = (random(1, (3, HEADS, DIM), device)?, PagedAttn::new(SCALE));
    assert_refused(
        cache.attend(&q, &padded, &plain),
        "context_lens has shape [2], but must be [3]",
    );
    assert_refused(cache.attend(&q, &csr, &plain), "indptr has shape [3], but must be [4]");
    let sinks = PagedAttn { sinks: Some(random(1, HEADS, device)?), ..plain };
    assert_refused(cache.attend(&q.i(..2)?, &csr, &sinks), "sinks is bf16, but must be f32");

    let (new, slots) = (random(1, (2, KV_HEADS, DIM), device)?, Tensor::new(&[0i64, 1], device)?);
    let refused = |result: Result<()>, message| assert_refused(result.map(|()| q.clone()), message);
    refused(cache.append(&new, &new, &slots.i(..1)?), "slots has shape [1], but must be [2]");
    refused(
        cache.append(&new, &q.i(..2)?, &slots),
        "new_v has shape [2, 4, 64], but must be [2, 2, 64]",
    );
    let scaled = PagedCache { k_scale: Some(Tensor::new(&SINKS, device)?), ..cache };
    refused(scaled.append(&new, &new, &slots), "k_scale has shape [4], but must be [2]");
    Ok(())
}
