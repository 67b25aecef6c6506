//! `bias` and `mask`: the tensors with an element for each score.

use anyhow::{Result, bail, ensure};
use fmha::{BiasType, Problem, ScoreStrides};
use safetensors::Dtype;

use super::entries::Entries;
use super::input_file::Entry;
use crate::limits;

const KEYS_PER_WORD: usize = u32::BITS as usize;

/// Adds the bias and the mask to a problem whose bounds are its longest sequences.
pub fn add_bias_and_mask(entries: &Entries<'_>, mut problem: Problem) -> Result<Problem> {
    if let Some(bias) = &entries.bias {
        bias.check_floats()?;
        let is_half = bias.dtype() == super::out_type(&problem);
        let bias_type = if is_half { BiasType::Output } else { BiasType::F32 };
        let extents = checked_extents(bias, entries, &problem)?;
        problem = problem.with_bias(bias_type, strides(extents));
    }
    if let Some(mask) = &entries.mask {
        ensure!(mask.dtype() == Dtype::BOOL, mask.wrong_type("bool"));
        let extents = checked_extents(mask, entries, &problem)?;
        problem = problem.with_mask(strides(in_words(extents)));
    }
    Ok(problem)
}

/// The size of what [`read_packed_mask`] gives.
pub fn packed_mask_bytes(mask: &Entry<'_>) -> Result<usize> {
    let words = limits::product(&in_words(mask.extents("[B,H,Sq,Sk]")?));
    Ok(words.saturating_mul(size_of::<u32>()))
}

/// Reads a mask as the library takes it: key `j` is bit `j % 32` of word `j / 32` of its row.
pub fn read_packed_mask(mask: &Entry<'_>) -> Result<Vec<u32>> {
    let [.., keys]: [usize; 4] = mask.extents("[B,H,Sq,Sk]")?;
    if keys == 0 {
        return Ok(Vec::new());
    }
    let bools = mask.read::<u8>()?;
    let mut words = limits::zeroed(packed_mask_bytes(mask)? / size_of::<u32>())?;
    let groups = bools.chunks(keys).flat_map(|row| row.chunks(KEYS_PER_WORD));
    for (word, group) in words.iter_mut().zip(groups) {
        *word = group.iter().rfold(0, |word, &visible| word << 1 | u32::from(visible != 0));
    }
    Ok(words)
}

fn checked_extents(
    tensor: &Entry<'_>,
    entries: &Entries<'_>,
    problem: &Problem,
) -> Result<[usize; 4]> {
    let extents @ [batch, heads, queries, keys] = tensor.extents("[B,H,Sq,Sk]")?;
    let wrong = |rule: String| tensor.wrong_shape(&format!("[B,H,Sq,Sk] with {rule}"));

    for (axis, found, wanted) in [("B", batch, problem.batch()), ("H", heads, problem.heads())] {
        let or_shared = if wanted == 1 { "" } else { " or 1" };
        ensure!(found == wanted || found == 1, wrong(format!("{axis} = {wanted}{or_shared}")));
    }
    if entries.is_packed_or_paged() {
        let axes = [("Sq", queries, problem.q_len()), ("Sk", keys, problem.max_kv_len())];
        for (axis, found, longest) in axes {
            ensure!(found >= longest, wrong(format!("{axis} >= {longest}, the longest sequence")));
        }
    } else {
        let axes = [("Sq", queries, problem.q_len()), ("Sk", keys, problem.cache().max_len())];
        for (axis, found, wanted) in axes {
            ensure!(found == wanted, wrong(format!("{axis} = {wanted}")));
        }
    }
    Ok(extents)
}

fn in_words([batch, heads, queries, keys]: [usize; 4]) -> [usize; 4] {
    [batch, heads, queries, keys.div_ceil(KEYS_PER_WORD)]
}

/// The strides of a contiguous tensor, in which an axis of one element serves every index.
fn strides(extents: [usize; 4]) -> ScoreStrides {
    let stride = |axis: usize| match extents[axis] {
        1 => 0,
        _ => limits::product(&extents[axis + 1..]),
    };
    ScoreStrides::new(stride(0), stride(1), stride(2))
}
