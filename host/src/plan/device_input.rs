//! Reads back what kernels take from the device and cannot refuse, so that the host can check it.

use bytemuck::Pod;
use fmha_driver::Driver;

use super::Pointers;
use super::index_input::Indices;
use super::scale_input::{Scales, bad_entry};
use crate::fallible::try_filled;
use crate::problem::{CacheFormat, Checked, Role};
use crate::reference::Elements;
use crate::{BiasType, Error, Result};

/// Reads the indices and the scales back, and checks them.
///
/// # Safety
/// Each of those, unless its address is zero, is as large as the problem needs.
pub(super) unsafe fn check(
    driver: &dyn Driver,
    problem: &Checked,
    pointers: &Pointers,
) -> Result<()> {
    let place = |role| (pointers.address(role), problem.sizes.get(role));
    // SAFETY: the caller's promise.
    let on_host = Indices::read(|role| Ok(unsafe { download(driver, place(role)) }?.into()))?;
    // SAFETY: the caller's promise.
    let floats = |role| unsafe { download::<f32>(driver, place(role)) };
    on_host.check(problem)?;
    // Those of each token are data, as the rows are.
    let factors =
        |role| if problem.format == CacheFormat::PerToken { Ok(Vec::new()) } else { floats(role) };
    Scales {
        factors: [&floats(Role::QScale)?, &factors(Role::KScale)?, &factors(Role::VScale)?],
        score_offsets: &floats(Role::ScoreOffsets)?,
    }
    .check(problem, (0..problem.shape.batch).flat_map(|index| on_host.sequence(problem, index)))?;
    let sinks = match problem.sink_type {
        BiasType::F32 => floats(Role::Sinks)?,
        BiasType::Output => {
            // SAFETY: the caller's promise.
            let bits = unsafe { download::<u16>(driver, place(Role::Sinks)) }?;
            let sinks = Elements::new(problem.out_dtype, bytemuck::cast_slice(&bits));
            (0..bits.len()).map(|index| sinks.get(index)).collect()
        }
    };
    check_each("sinks", &sinks, |sink| sink < f32::INFINITY, "finite or -inf")?;
    let slopes = floats(Role::AlibiSlopes)?;
    check_each("alibi_slopes", &slopes, f32::is_finite, "finite")?;
    match floats(Role::Scale)?[..] {
        [scale] if !scale.is_finite() => Err(Error::invalid("scale", scale, "finite")),
        _ => Ok(()),
    }
}

fn check_each(
    argument: &'static str,
    values: &[f32],
    is_good: fn(f32) -> bool,
    allowed: &str,
) -> Result<()> {
    match values.iter().position(|&value| !is_good(value)) {
        Some(entry) => Err(bad_entry(argument, values[entry], entry, allowed)),
        None => Ok(()),
    }
}

/// # Safety
/// `address` is zero, or holds `len` elements.
unsafe fn download<T: Pod>(driver: &dyn Driver, (address, len): (u64, usize)) -> Result<Vec<T>> {
    if address == 0 || len == 0 {
        return Ok(Vec::new());
    }
    let mut values = try_filled(T::zeroed(), len)?;
    // SAFETY: the caller's promise.
    unsafe { driver.read(address, bytemuck::cast_slice_mut(&mut values)) }?;
    Ok(values)
}
