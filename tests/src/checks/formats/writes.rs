//! Appends and copies. Each is held to the bytes that the format's definition gives.

use anyhow::{Context, Result, ensure};
use fmha::{Append, Copies, DType, Device, Rope, ViewMut};

use super::uneven;
use crate::SetIfSome;
use crate::buffers::{Buffers, DeviceTensor, Rows};
use crate::case::{Case, Part, Storage};
use crate::harness::Harness;
use crate::sample::{Format, POISON, Sample};

/// Each format, in a case that leaves some slots empty.
fn formats() -> [(Format, Case); 7] {
    let paged = |case: Case| Case { storage: Storage::paged(5), lengths: vec![7, 13], ..case };
    [
        (Format::DeepSeekV32, paged(Case { kv_heads: 2, ..Case::mla(1) })),
        (Format::DeepSeekV4, paged(Case::mla(2).with_dim(512))),
        (Format::Apart([true; 2]), paged(Case { kv_heads: 2, ..Case::mla(1) })),
        (Format::Apart([false; 2]), paged(Case::mla(2))),
        (Format::PerToken, paged(Case { kv_heads: 3, value_dim: 48, ..Case::of_dim(128) })),
        (Format::PerToken, paged(Case { dtype: DType::F16, kv_heads: 5, ..Case::of_dim(16) })),
        (Format::PerToken, paged(Case::mla(1).with_dim(512))),
    ]
}

/// K, V, `k_pe` and the scales of each token, for writing.
fn cache(buffers: &mut Buffers) -> (ViewMut<'_>, [Option<ViewMut<'_>>; 4]) {
    let [_, k_scales, v_scales] =
        buffers.scales.each_mut().map(|it| it.as_mut().map(|it| it.view_mut()));
    let k_pe = buffers.pe[1].as_mut().map(|it| it.buffer.view_mut());
    (buffers.k.view_mut(), [buffers.v.as_mut().map(Rows::view_mut), k_pe, k_scales, v_scales])
}

fn into_cache<'a>(append: Append<'a>, buffers: &'a mut Buffers) -> Append<'a> {
    let (k, [v, k_pe, k_scales, v_scales]) = cache(buffers);
    let append = append.k(k).set(v, Append::v).set(k_pe, Append::k_pe);
    append.set(k_scales, Append::k_token_scales).set(v_scales, Append::v_token_scales)
}

/// Checks that `found` holds the cache of `expected`, bit for bit.
fn expect_cache(device: &Device, found: &Buffers, expected: &Sample) -> Result<()> {
    let bits = |buffers: &Buffers| -> Result<Vec<Vec<u32>>> {
        let rows = [Some(&buffers.k), buffers.v.as_ref()].into_iter().flatten().map(Rows::download);
        let rows = rows.chain(buffers.pe[1].iter().map(|it| it.buffer.to_vec()));
        let rows = rows.map(|rows| Ok(rows?.into_iter().map(u32::from).collect()));
        let scales = buffers
            .scales
            .iter()
            .flatten()
            .map(|it| Ok(it.to_vec()?.into_iter().map(f32::to_bits).collect()));
        rows.chain(scales).collect()
    };
    for (tensor, (found, expected)) in
        bits(found)?.iter().zip(bits(&Buffers::new(device, expected)?)?).enumerate()
    {
        let wrong = found.iter().zip(&expected).position(|(found, expected)| found != expected);
        ensure!(wrong.is_none(), "tensor {tensor} of the cache differs at {wrong:?}");
    }
    Ok(())
}

/// A cache in `format` with no row in it yet, and for each slot of the `plain` one its own number or else -1.
fn empty_like(device: &Device, plain: &Sample, format: Format) -> Result<(Buffers, Vec<i32>)> {
    let width = plain.problem.kv_heads() * plain.problem.head_dim();
    let slots = plain
        .k
        .elements()
        .chunks(width)
        .zip(0..)
        .map(|(row, slot)| if row[0] == POISON { -1 } else { slot });
    let mut empty = plain.clone();
    [Some(&mut empty.k), empty.v.as_mut()]
        .into_iter()
        .flatten()
        .for_each(|it| it.buffer.fill(POISON));
    Ok((Buffers::new(device, &empty.recode(format)?)?, slots.collect()))
}

/// The new rows are those of a plain cache, whole or in two parts. One of them is all zeros, and one is tiny.
pub(super) fn append_writes_the_defined_bytes(harness: &Harness) -> Result<()> {
    let device = harness.device();
    for (format, case) in formats() {
        let mut plain = uneven(&case)?;
        plain.change(&case, Part::K, |[_, key, _], _, old| {
            old * [0.0, 1e-3, 300.0, 1.0][key.min(3)]
        });
        let whole = Buffers::new(device, &plain)?;
        let takes_parts = case.head_dim == 576;
        let parts = takes_parts
            .then(|| Buffers::new(device, &plain.clone().recode(Format::Apart([false, true]))?));
        for new in [Some(whole), parts.transpose()?].into_iter().flatten() {
            let (mut found, slots) = empty_like(device, &plain, format)?;
            let (expected, slots) = (plain.clone().recode(format)?, device.upload(&slots)?);
            let append = Append::of(slots.len()).slots(&slots).new_k(new.k.view());
            let append = (append.set(new.v.as_ref().map(Rows::view), Append::new_v))
                .set(new.pe[1].as_ref().map(DeviceTensor::view), Append::new_k_pe);
            device
                .appender(&expected.problem)?
                .run(&device.stream()?, into_cache(append, &mut found))?;
            expect_cache(device, &found, &expected).with_context(|| format!("{format:?}"))?;
        }
    }
    Ok(())
}

/// The append of whole 16-bit rows, which is checked elsewhere, says what RoPE gives.
pub(super) fn append_turns_the_last_part(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let stream = device.stream()?;
    let angles: Vec<_> = (0..30 * 32).map(|angle| angle as f32).collect();
    let [cos, sin] = [f32::cos, f32::sin]
        .map(|of| device.upload(&angles.iter().copied().map(of).collect::<Vec<_>>()));
    let (cos, sin, positions) = (cos?, sin?, device.upload(&(0..30).collect::<Vec<i32>>())?);
    for ((format, case), pairs) in
        formats().into_iter().zip([Rope::interleaved, Rope::halves].into_iter().cycle())
    {
        let Some(first_column) = case.head_dim.checked_sub(64) else { continue };
        let rope = pairs(64, 30).with_first_column(first_column).with_f32_tables();
        // A query for each slot.
        let plain = Sample::new(&Case { q_len: 15, ..case })?;
        let new = Buffers::new(device, &plain)?;
        let turned = |format: Format| -> Result<(Buffers, Vec<u16>)> {
            let (mut found, slots) = empty_like(device, &plain, format)?;
            let (coded, slots) = (plain.clone().recode(format)?, device.upload(&slots)?);
            let mut q = device.upload(coded.pe[0].as_ref().unwrap_or(&coded.q).elements())?;
            let append =
                Append::of(30).slots(&slots).positions(&positions).cos(&cos).sin(&sin).q(&mut q);
            let append =
                append.new_k(new.k.view()).set(new.v.as_ref().map(Rows::view), Append::new_v);
            device
                .appender(&coded.problem)?
                .with_rope(rope)?
                .run(&stream, into_cache(append, &mut found))?;
            Ok((found, q.to_vec()?))
        };
        let ((whole, whole_q), (found, q)) = (turned(Format::Apart([false; 2]))?, turned(format)?);
        let mut expected = plain.clone();
        (expected.q.buffer, expected.k.buffer) = (whole_q, whole.k.download()?);
        let expected = expected.recode(format)?;
        ensure!(
            q == expected.pe[0].as_ref().unwrap_or(&expected.q).buffer,
            "the queries differ in {format:?}"
        );
        expect_cache(device, &found, &expected).with_context(|| format!("{format:?}"))?;
    }
    Ok(())
}

pub(super) fn copies_move_scales_and_parts(harness: &Harness) -> Result<()> {
    let device = harness.device();
    for ((format, case), are_pages) in
        formats().into_iter().flat_map(|it| [(it.clone(), false), (it, true)])
    {
        let (mut plain, pairs) = (uneven(&case)?, [[0, 3], [3, 4], [2, 0], [5, 1], [1, 2]]);
        let coded = plain.clone().recode(format)?;
        let (mut found, on_device) =
            (Buffers::new(device, &coded)?, device.upload(pairs.as_flattened())?);
        let copies = if are_pages {
            Copies::of_pages(5, &on_device)
        } else {
            Copies::of_slots(5, &on_device)
        };
        let (k, [v, k_pe, k_scales, v_scales]) = cache(&mut found);
        let copies = copies.k(k).set(v, Copies::v).set(k_pe, Copies::k_pe);
        let copies =
            copies.set(k_scales, Copies::k_token_scales).set(v_scales, Copies::v_token_scales);
        device.copier(&coded.problem)?.run(&device.stream()?, copies)?;

        for rows in [Some(&mut plain.k), plain.v.as_mut()].into_iter().flatten() {
            let unit = rows.elements().len() / if are_pages { 6 } else { 30 };
            for [from, to] in pairs.map(|pair| pair.map(|index: i32| index as usize * unit)) {
                rows.elements_mut().copy_within(from..from + unit, to);
            }
        }
        expect_cache(device, &found, &plain.recode(format)?)
            .with_context(|| format!("{format:?}"))?;
    }
    Ok(())
}
