//! Packing a mask of bytes into words of bits.

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use proptest::prelude::*;

use super::invalid::expect_refused;
use crate::buffers::GUARD;
use crate::case::{Case, Mask, MaskPattern, ScoreLayout};
use crate::harness::{Harness, describe};
use crate::run::Run;
use crate::sample::Sample;

checks! { "mask_packing":
    any_rows_at_any_address,
    serves_the_run_behind_it: Capture,
    bad_arguments_are_refused_by_name,
}

const WORD_BITS: usize = u32::BITS as usize;
const UNWRITTEN: u32 = 0xa5a5_a5a5;

fn word_of(bools: &[u8]) -> u32 {
    bools.iter().rev().fold(0, |word, &byte| word << 1 | u32::from(byte != 0))
}

/// Any byte but zero is visible, and the spare bits of a row's last word are zero.
fn any_rows_at_any_address(harness: &Harness) -> Result<()> {
    let keys =
        prop_oneof![0..70usize, (1..20usize).prop_map(|words| words * WORD_BITS), 70..1500usize];
    let inputs = (0..40usize, keys, 0..17usize, any::<u64>().no_shrink());
    harness.for_all(inputs, |&(rows, keys, lead, seed)| {
        let mut rng = Rng::with_seed(seed);
        let byte = |_| if rng.bool() { 0 } else { 1 << rng.u8(..8) };
        let bools: Vec<u8> = (0..lead + rows * keys).map(byte).collect();
        let row = |row: usize| bools[lead + row * keys..][..keys].chunks(WORD_BITS).map(word_of);
        let expected: Vec<_> = (0..rows).flat_map(row).chain([UNWRITTEN; GUARD]).collect();

        let device = harness.device_for(seed);
        let (stream, bools) = (device.stream()?, device.upload(&bools)?);
        let mut words = device.upload(&vec![UNWRITTEN; expected.len()])?;
        device.mask_packer()?.run(&stream, bools.view().offset(lead), &mut words, rows, keys)?;
        stream.synchronize()?;
        for (index, (found, expected)) in words.to_vec()?.into_iter().zip(expected).enumerate() {
            ensure!(found == expected, "word {index} is {found:#010x}, not {expected:#010x}");
        }
        Ok(())
    })
}

/// Until the packer has run, the mask hides every key.
fn serves_the_run_behind_it(harness: &Harness) -> Result<()> {
    const KEYS: usize = 150;
    let layout = ScoreLayout { skew: Some(0), ..ScoreLayout::ANY_HEAD };
    let mask = Some(Mask { pattern: MaskPattern::DraftTree, layout });
    for case in [Case { q_len: 7, ..Case::default() }, Case::prefill(70, 0)] {
        let case = Case { mask, lengths: vec![KEYS, 90], ..case };
        let (device, sample) = (harness.device(), Sample::new(&case)?);
        let rows = sample.mask.iter().flat_map(|mask| mask.buffer.chunks(KEYS.div_ceil(WORD_BITS)));
        let bit = |row: &[u32], key: usize| (row[key / WORD_BITS] >> (key % WORD_BITS) & 1) as u8;
        let bools: Vec<_> = rows.flat_map(|row| (0..KEYS).map(move |key| bit(row, key))).collect();

        let (bools, packer) = (device.upload(&bools)?, device.mask_packer()?);
        let mut run = Run::new(device, &sample)?;
        let mut words = run.buffers.mask.take().context("the case has no mask")?.buffer;
        words.fill(.., 0)?;
        let stream = Rc::clone(&run.stream);
        let graph = stream.capture(|| {
            packer.run(&*stream, &bools, &mut words, bools.len() / KEYS, KEYS)?;
            run.plan.run(&*stream, run.buffers.tensors().mask(&words), &mut run.workspace)
        })?;
        // SAFETY: `run`, `bools` and `words` own all that the graph uses.
        unsafe { graph.replay(&*stream) }?;
        run.finish()?.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}

fn bad_arguments_are_refused_by_name(harness: &Harness) -> Result<()> {
    let device = harness.device();
    let (stream, packer) = (device.stream()?, device.mask_packer()?);
    let (bools, mut words) = (device.zeros::<u8>(99)?, device.zeros::<u32>(5)?);
    expect_refused(packer.run(&stream, &bools, &mut words, 2, 50), "bools")?;
    expect_refused(packer.run(&stream, &bools, &mut words, 3, 33), "words")?;
    expect_refused(packer.run(&stream, &device.zeros::<f32>(99)?, &mut words, 1, 1), "bools")
}
