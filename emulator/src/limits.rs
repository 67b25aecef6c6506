//! What the driver allows a launch.

use std::ops::RangeInclusive;

use fmha_driver::{Launch, Pdl};

use crate::Chip;
use crate::program::Program;

pub const MAX_THREADS: u64 = 1024;
const MAX_BLOCKS: u64 = i32::MAX as u64;
/// Larger clusters are not portable, and need an attribute that `Launch` cannot set.
const MAX_CLUSTER: u32 = 8;

pub fn max_cluster(chip: Chip) -> u32 {
    if chip.is_hopper_or_later() { MAX_CLUSTER } else { 1 }
}

pub fn check_launch(
    chip: Chip,
    program: &Program,
    launch: &Launch,
    params: &[&[u8]],
) -> Result<(), String> {
    if launch.pdl != Pdl::Off && !chip.is_hopper_or_later() {
        return Err(format!("{chip:?} does not have PDL"));
    }
    within("the thread count", launch.threads.into(), program.threads.clone())?;
    within("the block count", launch.blocks.into(), 1..=MAX_BLOCKS)?;
    within("the cluster size", launch.cluster.into(), 1..=max_cluster(chip).into())?;
    multiple_of("the block count", launch.blocks.into(), launch.cluster.into())?;
    multiple_of("the cluster size", launch.cluster.into(), program.cta_group as u64)?;
    if let Some(size) = program.required_cluster {
        within("the cluster size", launch.cluster.into(), size..=size)?;
    }
    within(
        "the shared memory size",
        launch.shared_bytes.into(),
        0..=chip.max_shared_bytes().into(),
    )?;

    let given: Vec<_> = params.iter().map(|param| param.len()).collect();
    let declared: Vec<_> = program.params.iter().map(|param| param.len()).collect();
    if given != declared {
        return Err(format!("the kernel takes parameters of {declared:?} bytes, not {given:?}"));
    }
    Ok(())
}

pub fn within(what: &str, value: u64, allowed: RangeInclusive<u64>) -> Result<(), String> {
    if allowed.contains(&value) {
        return Ok(());
    }
    Err(format!("{what} is {value}, but must be from {} to {}", allowed.start(), allowed.end()))
}

pub fn multiple_of(what: &str, value: u64, unit: u64) -> Result<(), String> {
    if value.is_multiple_of(unit) {
        return Ok(());
    }
    Err(format!("{what} is {value}, but must be a multiple of {unit}"))
}
