//! What the driver allows a launch.

use std::ops::RangeInclusive;

use fmha_driver::Launch;

use crate::program::Program;

pub const MAX_SHARED_BYTES: u32 = 232_448;
pub const MAX_THREADS: u64 = 1024;
const MAX_BLOCKS: u64 = i32::MAX as u64;
/// Larger clusters are not portable, and need an attribute that `Launch` cannot set.
pub const MAX_CLUSTER: u32 = 8;

pub fn check_launch(program: &Program, launch: &Launch, params: &[&[u8]]) -> Result<(), String> {
    within("the thread count", launch.threads.into(), program.threads.clone())?;
    within("the block count", launch.blocks.into(), 1..=MAX_BLOCKS)?;
    within("the cluster size", launch.cluster.into(), 1..=MAX_CLUSTER.into())?;
    multiple_of("the block count", launch.blocks.into(), launch.cluster.into())?;
    within("the shared memory size", launch.shared_bytes.into(), 0..=MAX_SHARED_BYTES.into())?;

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
