//! Copies within a cache.

use anyhow::{Result, ensure};
use fastrand::Rng;
use fmha::{Cache, Copies, DType, Layout, Problem, Strides};
use proptest::prelude::*;

use super::invalid::expect_refused;
use crate::SetIfSome;
use crate::harness::Harness;
use crate::sample::widen;

checks! { "copy":
    copies_in_order_and_nothing_else,
    copies_rows_of_e4m3_and_of_one_pool,
    bad_arguments_are_refused_by_name,
}

/// A NaN in bf16, as the expected cache holds any.
const NAN: u16 = u16::MAX;

/// Within a run, the pairs chain, so that their order shows.
fn copies_in_order_and_nothing_else(harness: &Harness) -> Result<()> {
    let cache = (1..7usize, 1..12usize, 1..4usize, [1..=20usize, 1..=20usize], 1..4usize);
    let inputs = (cache, any::<[bool; 4]>(), 0..12usize, any::<u64>().no_shrink());
    harness.for_all(inputs, |&((pages, page_size, heads, eighths, layers), flags, count, seed)| {
        let ([by_head, are_pages, are_i64, has_runs], dims) =
            (flags, eighths.map(|eighths| 8 * eighths));
        let problem = Problem::new(DType::Bf16, heads, dims[0], Cache::paged(pages, page_size, 1))
            .with_value_dim(dims[1])
            .with_layout(if by_head { Layout::Bhsd } else { Layout::Bshd });
        let (sizes, mut rng) = (problem.sizes()?, Rng::with_seed(seed));
        let (layer, unit) = (sizes.k.max(sizes.v) + 8, if are_pages { page_size } else { 1 });
        let units = (pages * page_size / unit) as i64;
        // Two runs, of which one has the even units and the other the odd ones.
        let run_len = has_runs.then(|| count.div_ceil(2).max(1));
        let outside = [-1, units, if are_i64 { 1 << 32 } else { i32::MAX.into() }];
        let entry = |index: usize| match (rng.u8(..8), run_len) {
            (0, _) => outside[rng.usize(..3)],
            (_, Some(len)) => rng.i64(0..units) & !1 | (index / 2 / len) as i64,
            (_, None) => rng.i64(0..units),
        };
        let pairs: Vec<_> = (0..2 * count).map(entry).collect();
        let mut expected =
            [0; 2].map(|_| (0..layers * layer).map(|_| rng.u16(..0x7f00)).collect::<Vec<_>>());

        let device = harness.device_for(seed);
        let (mut k, mut v) = (device.upload(&expected[0])?, device.upload(&expected[1])?);
        let (long, short) = (
            device.upload(&pairs)?,
            device.upload(&pairs.iter().map(|&it| it as i32).collect::<Vec<_>>())?,
        );
        let view = if are_i64 { long.view() } else { short.view() };
        let copies =
            if are_pages { Copies::of_pages(count, view) } else { Copies::of_slots(count, view) };
        let copies = copies.set(run_len, Copies::in_runs_of).k(&mut k).v(&mut v);
        device.copier(&problem)?.with_layers(layers, layer)?.run(&device.stream()?, copies)?;

        let all_strides = [Some(problem.k_strides()), problem.v_strides()].into_iter().flatten();
        for (((strides, dim), expected), cache) in
            all_strides.zip(dims).zip(&mut expected).zip([k, v])
        {
            for &pair in pairs.as_chunks::<2>().0 {
                for row in 0..layers * unit * heads {
                    let start = |index: i64| {
                        let slot = (0..units)
                            .contains(&index)
                            .then(|| index as usize * unit + row / heads % unit)?;
                        Some(
                            row / heads / unit * layer
                                + strides.offset(slot / page_size, slot % page_size, row % heads),
                        )
                    };
                    match pair.map(start) {
                        [Some(from), Some(to)] => expected.copy_within(from..from + dim, to),
                        [None, Some(to)] => expected[to..][..dim].fill(NAN),
                        [_, None] => {}
                    }
                }
            }
            let found = cache
                .to_vec()?
                .into_iter()
                .map(|bits| if widen(DType::Bf16, bits).is_nan() { NAN } else { bits });
            ensure!(found.eq(expected.iter().copied()), "the cache differs after {pairs:?}");
        }
        Ok(())
    })
}

/// Each page has its keys and then its values, as in FlashInfer.
fn copies_rows_of_e4m3_and_of_one_pool(harness: &Harness) -> Result<()> {
    const HALF: usize = 4 * 16;
    let strides = Strides::new(2 * HALF, 16, 16);
    let problem = Problem::new(DType::F16, 1, 16, Cache::csr(2, 4, 2))
        .with_cache_dtype(DType::E4m3)
        .with_k_strides(strides)
        .with_v_strides(strides);
    let (device, mut expected) = (harness.device(), (0..=u8::MAX).collect::<Vec<_>>());
    let (mut pool, pairs) = (device.upload(&expected)?, device.upload(&[1u32, 6])?);
    device
        .copier(&problem)?
        .run(&device.stream()?, Copies::of_slots(1, &pairs).pool(&mut pool, HALF))?;
    for side in [0, HALF] {
        expected.copy_within(side + 16..side + 32, side + 2 * HALF + 32);
    }
    ensure!(pool.to_vec()? == expected, "the pool differs");
    Ok(())
}

fn bad_arguments_are_refused_by_name(harness: &Harness) -> Result<()> {
    let (device, problem) = (harness.device(), Problem::new(DType::F16, 2, 8, Cache::dense(4)));
    expect_refused(device.copier(&problem)?.with_layers(2, 56), "layer_stride")?;
    let (stream, copier) = (device.stream()?, device.copier(&problem)?);
    let (pairs, floats) = (device.zeros::<i32>(4)?, device.zeros::<f32>(4)?);
    let (mut k, mut v) = (device.zeros::<u16>(128)?, device.zeros::<u16>(64)?);
    let refused =
        |copies: Copies<'_>, argument| expect_refused(copier.run(&stream, copies), argument);
    refused(Copies::of_slots(3, &pairs).k(&mut k).v(&mut v), "pairs")?;
    refused(Copies::of_slots(2, &floats).k(&mut k).v(&mut v), "pairs")?;
    refused(Copies::of_slots(2, &pairs).k(&mut k), "v")?;
    refused(Copies::of_slots(2, &pairs).pool(&mut k, 16), "v_offset")?;
    refused(Copies::of_slots(2, &pairs).in_runs_of(0).pool(&mut k, 64), "run_len")?;
    let layered = device.copier(&problem)?.with_layers(2, 64)?;
    expect_refused(layered.run(&stream, Copies::of_slots(2, &pairs).k(&mut k).v(&mut v)), "v")
}
