//! Writing new rows into an e4m3 cache.

use anyhow::{Result, ensure};
use fastrand::Rng;
use fmha::{Append, Cache, DType, Layout, Problem, Scale, Strides, Tensors, f16};
use proptest::prelude::*;
use proptest::sample::select;

use crate::SetIfSome;
use crate::case::{Scaling, normal};
use crate::checks::append::some_slots;
use crate::checks::invalid::expect_refused;
use crate::harness::Harness;
use crate::sample::{e4m3, narrow, widen};

checks! { "e4m3_append":
    rounds_every_16_bit_value,
    writes_its_slots_and_nothing_else,
    copies_e4m3_rows,
    feeds_decode_in_a_graph_that_follows_its_scales: Capture,
    bad_arguments_are_refused_by_name,
}

fn over_e4m3(dtype: DType, heads: usize, dim: usize, cache: Cache) -> Problem {
    Problem::new(dtype, heads, dim, cache).with_cache_dtype(DType::E4m3)
}

/// Ties, saturation, subnormals and infinities are all among them. Dividing by 7 or 41 gives ties that
/// multiplying by a reciprocal misses.
fn rounds_every_16_bit_value(harness: &Harness) -> Result<()> {
    const DIM: usize = 256;
    const TOKENS: usize = (1 << 16) / DIM;
    let (values, slots): (Vec<_>, Vec<_>) =
        ((0..=u16::MAX).collect(), (0..TOKENS as i32).collect());
    let problem = |dtype| over_e4m3(dtype, 1, DIM, Cache::dense(TOKENS));
    for (dtype, scales) in
        [(DType::Bf16, [41.0, 1.0]), (DType::F16, [7.0, 0.003]), (DType::Bf16, [1e-30, 3e36])]
    {
        let problem = problem(dtype).with_k_scale(Scale::PerTensor).with_v_scale(Scale::PerHead);
        let device = harness.device();
        let (stream, new, slots) =
            (device.stream()?, device.upload(&values)?, device.upload(&slots)?);
        let (mut k, mut v) = (device.zeros::<u8>(values.len())?, device.zeros::<u8>(values.len())?);
        let (k_scale, v_scale) = (device.upload(&scales[..1])?, device.upload(&scales[1..])?);
        let append = Append::new(TOKENS, &new, &new, &slots, &mut k, &mut v);
        device.appender(&problem)?.run(&stream, append.k_scale(&k_scale).v_scale(&v_scale))?;

        for (cache, scale) in [k, v].into_iter().zip(scales) {
            for (&bits, found) in values.iter().zip(cache.to_vec()?) {
                let value = widen(dtype, bits);
                let wanted = e4m3::narrow(value / scale);
                let is_right = found == wanted || (value.is_nan() && e4m3::widen(found).is_nan());
                ensure!(
                    is_right,
                    "{dtype} {value:e} / {scale:e} gave {found:#04x}, not {wanted:#04x}"
                );
            }
        }
    }
    Ok(())
}

/// With any scales, with V apart or in K, and from one stacked tensor.
fn writes_its_slots_and_nothing_else(harness: &Harness) -> Result<()> {
    let dim = |most: usize| (1..=most / 16).prop_map(|sixteenths| 16 * sixteenths);
    let scaling = || select(&[None, Scaling::PER_TENSOR, Scaling::PER_HEAD][..]);
    let form = (select(&[DType::Bf16, DType::F16][..]), any::<bool>(), prop::bool::weighted(0.2));
    let shape = (1..4usize, 1..9usize, 1..4usize, [dim(576), dim(512)], 0..20usize);
    let inputs = (form, shape, [scaling(), scaling()], any::<u64>().no_shrink());
    harness.for_some(inputs, |&((dtype, by_head, in_keys), shape, [k_scaling, v_scaling], seed)| {
        let (pages, page_size, heads, dims, tokens) = shape;
        let scalings = [k_scaling, v_scaling.filter(|_| !in_keys)];
        let problem = over_e4m3(dtype, heads, dims[0], Cache::paged(pages, page_size, 1))
            .with_value_dim(if in_keys { 16 } else { dims[1] })
            .with_layout(if by_head { Layout::Bhsd } else { Layout::Bshd })
            .set(in_keys.then_some(()), |problem, ()| problem.with_values_in_keys())
            .set(scalings[0].map(Scaling::shape), Problem::with_k_scale)
            .set(scalings[1].map(Scaling::shape), Problem::with_v_scale);
        let (sizes, mut rng) = (problem.sizes()?, Rng::with_seed(seed));
        let slots = some_slots(&mut rng, pages * page_size, tokens);
        let scales =
            scalings.map(|scaling| scaling.map(|scaling| scaling.values([1, heads], &mut rng)));
        let (width, starts) = (heads * (dims[0] + dims[1]), [0, heads * dims[0]]);
        let stacked: Vec<_> =
            (0..tokens * width).map(|_| narrow(dtype, normal(&mut rng))).collect();
        let mut expected =
            [sizes.k, sizes.v].map(|len| (0..len).map(|_| rng.u8(..)).collect::<Vec<_>>());

        let device = harness.device_for(seed);
        let (stream, new) = (device.stream()?, device.upload(&stacked)?);
        let (mut k, mut v) = (device.upload(&expected[0])?, device.upload(&expected[1])?);
        let upload = |side: usize| scales[side].as_ref().map(|scales| device.upload(scales));
        let (k_scale, v_scale) = (upload(0).transpose()?, upload(1).transpose()?);
        let (slot_buffer, new_v) = (device.upload(&slots)?, new.view().offset(starts[1]));
        let append = match in_keys {
            true => Append::without_v(tokens, &new, &slot_buffer, &mut k),
            false => Append::new(tokens, &new, new_v, &slot_buffer, &mut k, &mut v)
                .new_v_strides(Strides::new(0, width, dims[1])),
        };
        let append = (append.new_k_strides(Strides::new(0, width, dims[0])))
            .set(k_scale.as_ref(), Append::k_scale)
            .set(v_scale.as_ref(), Append::v_scale);
        device.appender(&problem)?.run(&stream, append)?;

        let all_strides = [Some(problem.k_strides()), problem.v_strides().filter(|_| !in_keys)];
        let slots = slots.iter().map(|&slot| slot as usize).enumerate();
        let slots = slots.filter(|&(_, slot)| slot < pages * page_size);
        for (side, (strides, cache)) in all_strides.into_iter().flatten().zip([k, v]).enumerate() {
            let (dim, scales) = (dims[side], scales[side].as_deref().unwrap_or(&[1.0]));
            for (token, slot) in slots.clone() {
                for head in 0..heads {
                    let row = &stacked[token * width + starts[side] + head * dim..][..dim];
                    let to = strides.offset(slot / page_size, slot % page_size, head);
                    for (code, &bits) in expected[side][to..].iter_mut().zip(row) {
                        *code = e4m3::narrow(widen(dtype, bits) / scales[head % scales.len()]);
                    }
                }
            }
            ensure!(cache.to_vec()? == expected[side], "{} differs", ["K", "V"][side]);
        }
        Ok(())
    })
}

/// Every code arrives as it is, whatever scale attention will give it.
fn copies_e4m3_rows(harness: &Harness) -> Result<()> {
    const WIDTH: usize = 3 * 48;
    let problem =
        Problem::new(DType::E4m3, 3, 48, Cache::paged(2, 2, 2)).with_k_scale(Scale::PerHead);
    let (device, rows) =
        (harness.device(), (0..=u8::MAX).cycle().take(3 * WIDTH).collect::<Vec<_>>());
    let (stream, new, slots) =
        (device.stream()?, device.upload(&rows)?, device.upload(&[3, 0, -1])?);
    let (mut k, mut v) = (device.zeros::<u8>(4 * WIDTH)?, device.zeros::<u8>(4 * WIDTH)?);
    device.appender(&problem)?.run(&stream, Append::new(3, &new, &new, &slots, &mut k, &mut v))?;
    let expected = [&rows[WIDTH..2 * WIDTH], &[0; 2 * WIDTH], &rows[..WIDTH]].concat();
    ensure!(k.to_vec()? == expected && v.to_vec()? == expected, "the cache differs");
    Ok(())
}

/// The one key's value saturates at 448 times the scale.
fn feeds_decode_in_a_graph_that_follows_its_scales(harness: &Harness) -> Result<()> {
    const DIM: usize = 64;
    let device = harness.device();
    let problem = over_e4m3(DType::F16, 1, DIM, Cache::dense(1)).with_v_scale(Scale::PerTensor);
    let (stream, plan, appender) =
        (device.stream()?, device.plan(&problem)?, device.appender(&problem)?);
    let mut workspace = device.workspace(plan.workspace_bytes())?;
    let (mut k, mut v) = (device.upload(&[e4m3::NAN; DIM])?, device.upload(&[e4m3::NAN; DIM])?);
    let (new, mut out) = (device.upload(&[f16::from_f32(100.0); DIM])?, device.zeros::<f16>(DIM)?);
    let (slot, mut scale) = (device.zeros::<i32>(1)?, device.zeros::<f32>(1)?);
    let graph = stream.capture(|| {
        appender.run(&stream, Append::new(1, &new, &new, &slot, &mut k, &mut v).v_scale(&scale))?;
        plan.run(&stream, Tensors::new(&new, &k, &v, &mut out).v_scale(&scale), &mut workspace)
    })?;
    for (factor, wanted) in [(1.0, 96.0), (0.125, 56.0), (12.5, 100.0)] {
        scale.write(&[factor])?;
        // SAFETY: all that the graph uses is still alive.
        unsafe { graph.replay(&stream) }?;
        let found = out.to_vec()?;
        ensure!(
            found == [f16::from_f32(wanted); DIM],
            "scale {factor} gave {found:?}, not {wanted}"
        );
    }
    Ok(())
}

fn bad_arguments_are_refused_by_name(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let int8 = Problem::new(DType::Int8, 2, 16, Cache::dense(4)).with_sage(fmha::Sage::new());
    expect_refused(device.appender(&int8), "dtype")?;

    let problem = over_e4m3(DType::F16, 2, 16, Cache::dense(4)).with_k_scale(Scale::PerHead);
    let (stream, appender) = (device.stream()?, device.appender(&problem)?);
    let (new, codes, slots) =
        (device.zeros::<u16>(32)?, device.zeros::<u8>(64)?, device.zeros::<i32>(1)?);
    let (mut k, mut v) = (device.zeros::<u8>(128)?, device.zeros::<u8>(128)?);
    let (one, two, mut wide) =
        (device.upload(&[1f32])?, device.upload(&[1f32; 2])?, device.zeros::<u16>(128)?);
    let refused =
        |append: Append<'_>, argument| expect_refused(appender.run(&stream, append), argument);
    refused(Append::new(1, &new, &new, &slots, &mut k, &mut v), "k_scale")?;
    refused(Append::new(1, &new, &new, &slots, &mut k, &mut v).k_scale(&one), "k_scale")?;
    refused(
        Append::new(1, &new, &new, &slots, &mut k, &mut v).k_scale(&two).v_scale(&two),
        "v_scale",
    )?;
    refused(Append::new(1, &codes, &new, &slots, &mut k, &mut v).k_scale(&two), "new_k")?;
    refused(Append::new(1, &new, &new, &slots, &mut k, &mut wide).k_scale(&two), "v")
}
