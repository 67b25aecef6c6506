use candle_core::{Device, IndexOp, Result, Tensor};

use super::plain::Plain;
use super::varlen::rows;
use super::*;
use crate::flash_attn_varlen_paged_windowed;

on_each_device!(blocks_are_found_through_the_table, prefix_ranges_see_past_the_window);

const BLOCK: usize = 32;
const Q_OFFSETS: [u32; 4] = [0, 1, 41, 46];
const KV_LENS: [usize; 3] = [33, 75, 20];
/// The first column is not part of the table, and blocks past a sequence's end do not exist.
const TABLE: [[u32; 4]; 3] = [[9, 4, 1, 99], [9, 5, 0, 3], [9, 2, 99, 99]];

type Ranges = [[[i32; 2]; 2]; 3];

/// A step with a single token, a long chunk and a short one.
pub(super) struct Step {
    pub(super) q: Tensor,
    pub(super) k: Tensor,
    pub(super) v: Tensor,
    pub(super) seqlens_q: Tensor,
    pub(super) seqlens_k: Tensor,
    pub(super) table: Tensor,
    pub(super) block_size: usize,
    pub(super) ranges: Option<Tensor>,
}

impl Step {
    pub(super) fn new(device: &Device) -> Result<Self> {
        let pool = random(2, (6, 2, BLOCK, KV_HEADS, DIM), device)?;
        Ok(Self {
            q: random(1, (46, HEADS, DIM), device)?,
            k: pool.i((.., 0))?,
            v: pool.i((.., 1))?,
            seqlens_q: at_an_offset(&Q_OFFSETS, device)?,
            seqlens_k: at_an_offset(&[0u32, 33, 108, 128], device)?,
            table: Tensor::new(&TABLE, device)?.i((.., 1..))?,
            block_size: BLOCK,
            ranges: None,
        })
    }

    pub(super) fn attend(&self, plain: Plain<'_>) -> Result<Tensor> {
        let Self { q, k, v, seqlens_q, seqlens_k, table, block_size, ranges } = self;
        let [left, right] = [plain.left, plain.right].map(|side| side.map(|keys| keys as usize));
        let softcap = plain.softcap.map(|cap| cap as f32);
        flash_attn_varlen_paged_windowed(
            q,
            k,
            v,
            seqlens_q,
            seqlens_k,
            table,
            ranges.as_ref(),
            // They are only hints, also where the ranges become a mask.
            39,
            4,
            SCALE,
            left,
            right,
            *block_size,
            softcap,
        )
    }

    pub(super) fn expected(&self, plain: Plain<'_>) -> Result<Tensor> {
        let ranges = self.ranges.as_ref().map(Tensor::to_vec3::<i32>).transpose()?;
        let sequences = KV_LENS.into_iter().enumerate().map(|(index, len)| {
            let blocks = Tensor::new(&TABLE[index][1..=len.div_ceil(BLOCK)], &Device::Cpu)?;
            let gather = |pool| to_host(pool)?.index_select(&blocks, 0)?.flatten_to(1)?.i(..len);
            let own = ranges.iter().flat_map(|ranges| &ranges[index]);
            let ranges = &own.map(|range| [range[0], range[1]]).collect::<Vec<_>>();
            let q = rows(&self.q, &Q_OFFSETS[index..])?;
            Plain { ranges, ..plain }.sequence([&q, &gather(&self.k)?, &gather(&self.v)?])
        });
        Tensor::cat(&sequences.collect::<Result<Vec<_>>>()?, 0)
    }

    fn check(&self, plain: Plain<'_>) -> Result<()> {
        assert_close(&self.attend(plain)?, &self.expected(plain)?)
    }
}

fn blocks_are_found_through_the_table(device: &Device) -> Result<()> {
    let mut step = Step::new(device)?;
    step.check(Plain::causal())?;
    step.check(Plain::window(Some(9), Some(2)).with_softcap(1.5))?;

    let signed = TABLE.map(|row| row.map(u32::cast_signed));
    step.table = Tensor::new(&signed, device)?.i((.., 1..))?;
    step.check(Plain::default())
}

fn prefix_ranges_see_past_the_window(device: &Device) -> Result<()> {
    let around_queries: Ranges = [[[2, 40], [0, 0]], [[30, 67], [70, 73]], [[-5, 17], [19, 4]]];
    let before_queries: Ranges = [[[2, 30], [0, 0]], [[0, 35], [0, 0]], [[0, 0], [0, 0]]];
    let mut step = Step::new(device)?;
    for ranges in [around_queries, before_queries] {
        step.ranges = Some(Tensor::new(&ranges, device)?);
        step.check(Plain::causal())?;
        step.check(Plain::window(Some(5), Some(0)))?;
    }
    Ok(())
}
