//! Combines attention over separate sets of keys.

use super::softmax::Softmax;
use crate::fallible::try_filled;
use crate::{Error, Result};

/// The result of [`merge`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Merged {
    /// The output, `[rows, value_dim]`.
    pub out: Vec<f64>,
    /// The natural log-sum-exp of each row.
    pub lse: Vec<f64>,
}

/// Attention over all the keys, from the `(out, lse)` of each part of them.
///
/// Every part has the same rows, of `value_dim` elements. Where its LSE is `-inf` it counts for
/// nothing, whatever its output holds.
///
/// ```
/// // One key with the value 1, and three with the value 5.
/// let merged = fmha::reference::merge(1, &[(&[1.0], &[0.0]), (&[5.0], &[3f64.ln()])])?;
/// assert!((merged.out[0] - 4.0).abs() < 1e-12 && (merged.lse[0] - 4f64.ln()).abs() < 1e-12);
/// # Ok::<(), fmha::Error>(())
/// ```
pub fn merge(value_dim: usize, parts: &[(&[f64], &[f64])]) -> Result<Merged> {
    let rows = common_rows(value_dim, parts)?;
    let mut merged =
        Merged { out: try_filled(0.0, rows * value_dim)?, lse: try_filled(0.0, rows)? };
    for row in 0..rows {
        // A part weighs as one key would, whose score is its LSE and whose value is its output.
        let scores: Vec<f64> = parts.iter().map(|(_, lse)| lse[row]).collect();
        let softmax = Softmax::of(&scores, f64::NEG_INFINITY);
        merged.lse[row] = softmax.lse();
        let elements = row * value_dim..(row + 1) * value_dim;
        for (out, lse) in parts.iter().filter(|(_, lse)| lse[row] != f64::NEG_INFINITY) {
            let weight = softmax.weight(lse[row]);
            for element in elements.clone() {
                merged.out[element] += weight * out[element];
            }
        }
    }
    Ok(merged)
}

fn common_rows(value_dim: usize, parts: &[(&[f64], &[f64])]) -> Result<usize> {
    let (_, first_lse) =
        parts.first().ok_or_else(|| Error::invalid("parts", "0 long", "at least 1 long"))?;
    let check = |argument, values: &[f64], len: usize| {
        if values.len() == len {
            return Ok(());
        }
        Err(Error::invalid(
            argument,
            format_args!("{} long", values.len()),
            format_args!("{len} long"),
        ))
    };
    let rows = first_lse.len();
    for (out, lse) in parts {
        check("a part's out", out, rows.saturating_mul(value_dim))?;
        check("a part's lse", lse, rows)?;
    }
    Ok(rows)
}
