//! Reads back what kernels take from the device and cannot refuse, so that the host can check it.

use bytemuck::Pod;
use fmha_driver::Driver;

use super::Pointers;
use super::index_input::Indices;
use super::scale_input::{Scales, bad_entry};
use crate::fallible::try_filled;
use crate::problem::Checked;
use crate::{Error, Result};

/// Reads the indices and the scales back, and checks them.
///
/// # Safety
/// Each of those, unless its address is zero, is as large as the problem needs.
pub(super) unsafe fn check(
    driver: &dyn Driver,
    problem: &Checked,
    pointers: &Pointers,
) -> Result<()> {
    let sizes = &problem.sizes;
    // SAFETY: the caller's promise.
    let indices = |address, len| unsafe { download::<i32>(driver, address, len) };
    // SAFETY: the caller's promise.
    let floats = |address, len| unsafe { download::<f32>(driver, address, len) };
    let on_host = Indices {
        kv_lens: &indices(pointers.kv_lens, sizes.kv_lens)?,
        page_table: &indices(pointers.page_table, sizes.page_table)?,
        cu_seqlens_q: &indices(pointers.cu_seqlens_q, sizes.cu_seqlens_q)?,
        cu_seqlens_k: &indices(pointers.cu_seqlens_k, sizes.cu_seqlens_k)?,
        indices: &indices(pointers.indices, sizes.indices)?,
        compressed_page_table: &indices(
            pointers.compressed_page_table,
            sizes.compressed_page_table,
        )?,
        compressed_indices: &indices(pointers.compressed_indices, sizes.compressed_indices)?,
    };
    on_host.check(problem)?;
    Scales {
        factors: [
            &floats(pointers.q_scale, sizes.q_scale)?,
            &floats(pointers.k_scale, sizes.k_scale)?,
            &floats(pointers.v_scale, sizes.v_scale)?,
        ],
        score_offsets: &floats(pointers.score_offsets, sizes.score_offsets)?,
    }
    .check(problem, (0..problem.shape.batch).flat_map(|index| on_host.sequence(problem, index)))?;
    let sinks = floats(pointers.sinks, sizes.sinks)?;
    check_each("sinks", &sinks, |sink| sink < f32::INFINITY, "finite or -inf")?;
    let slopes = floats(pointers.alibi_slopes, sizes.alibi_slopes)?;
    check_each("alibi_slopes", &slopes, f32::is_finite, "finite")?;
    match floats(pointers.scale, sizes.scale)?[..] {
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
unsafe fn download<T: Pod>(driver: &dyn Driver, address: u64, len: usize) -> Result<Vec<T>> {
    if address == 0 || len == 0 {
        return Ok(Vec::new());
    }
    let mut values = try_filled(T::zeroed(), len)?;
    // SAFETY: the caller's promise.
    unsafe { driver.read(address, bytemuck::cast_slice_mut(&mut values)) }?;
    Ok(values)
}
