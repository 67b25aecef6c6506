//! `bias` and `mask`: the tensors with an element for each score.

use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use fmha::{BiasType, Problem, ScoreStrides};
use safetensors::Dtype;

use super::entries::Entries;
use super::input_file::Entry;
use crate::limits;
use crate::tensors::Elements;

const KEYS_PER_WORD: usize = u32::BITS as usize;

/// Adds the bias and the mask to a problem whose bounds are its longest sequences.
pub fn add_bias_and_mask(entries: &Entries<'_>, mut problem: Problem) -> Result<Problem> {
    if let Some(bias) = &entries.bias {
        bias.check_floats()?;
        check_shape(bias, entries, &problem)?;
        let bias_type = if is_half(bias, &problem) { BiasType::Output } else { BiasType::F32 };
        let strides = strides(held_extents(bias, &problem));
        problem = problem.with_bias(bias_type, strides);
    }
    if let Some(mask) = &entries.mask {
        let expected = "bool; a mask that is added to the scores is a `bias`";
        ensure!(mask.dtype() == Dtype::BOOL, mask.wrong_type(expected));
        check_shape(mask, entries, &problem)?;
        let strides = strides(in_words(held_extents(mask, &problem)));
        problem = problem.with_mask(strides);
    }
    Ok(problem)
}

/// The size of what [`read_bias`] gives.
pub fn bias_bytes(bias: &Entry<'_>, problem: &Problem) -> usize {
    let element = if is_half(bias, problem) { size_of::<u16>() } else { size_of::<f32>() };
    limits::product(&held_extents(bias, problem)).saturating_mul(element)
}

/// The size of what [`read_packed_mask`] gives.
pub fn packed_mask_bytes(mask: &Entry<'_>, problem: &Problem) -> usize {
    limits::product(&in_words(held_extents(mask, problem))).saturating_mul(size_of::<u32>())
}

pub fn read_bias(bias: &Entry<'_>, problem: &Problem) -> Result<Elements> {
    let len = limits::product(&held_extents(bias, problem));
    Ok(if is_half(bias, problem) {
        Elements::Halves(spread(bias.read()?, len)?)
    } else {
        Elements::Floats(spread(bias.read_floats()?, len)?)
    })
}

/// Reads a mask as the library takes it: key `j` is bit `j % 32` of word `j / 32` of its row.
pub fn read_packed_mask(mask: &Entry<'_>, problem: &Problem) -> Result<Vec<i32>> {
    let ([.., keys], bools) = (extents(mask), mask.read::<u8>()?);
    let len = packed_mask_bytes(mask, problem) / size_of::<u32>();
    if keys <= 1 {
        let word = |visible: u8| if visible == 0 { 0 } else { !0 };
        return spread(limits::collect(bools.into_iter().map(word))?, len);
    }
    let mut words = limits::zeroed(len)?;
    let groups = bools.chunks(keys).flat_map(|row| row.chunks(KEYS_PER_WORD));
    for (word, group) in words.iter_mut().zip(groups) {
        *word = group.iter().rfold(0, |word, &visible| word << 1 | i32::from(visible != 0));
    }
    Ok(words)
}

fn is_half(bias: &Entry<'_>, problem: &Problem) -> bool {
    bias.dtype() == super::out_type(problem)
}

fn check_shape(tensor: &Entry<'_>, entries: &Entries<'_>, problem: &Problem) -> Result<()> {
    let (rank, is_padded) = (tensor.shape().len(), entries.is_packed_or_paged());
    ensure!(rank <= 4, tensor.wrong_shape("[B,H,Sq,Sk], or its last axes"));
    let found @ [_, _, queries, _] = extents(tensor);
    let keys = if is_padded { problem.max_kv_len() } else { problem.cache().max_len() };
    let wanted = [problem.batch(), problem.heads(), problem.q_len(), keys];

    // A tokeniser's mask is [B,Sk]. Read as padded queries, its first row would serve every sequence.
    if rank == 2 && queries == problem.batch() && ![1, problem.q_len()].contains(&queries) {
        bail!(
            tensor.wrong_shape(
                "[B,1,1,Sk] for a row per sequence, or [1,1,Sq,Sk] for a row per query"
            )
        );
    }
    for (index, axis) in ["B", "H", "Sq", "Sk"].into_iter().enumerate() {
        let (found, wanted, may_be_longer) = (found[index], wanted[index], is_padded && index >= 2);
        if found == 1 || found == wanted || may_be_longer && found > wanted {
            continue;
        }
        let rule = match wanted {
            _ if may_be_longer => format!(">= {wanted}, the longest sequence, or 1"),
            1 => "= 1".to_owned(),
            _ => format!("= {wanted} or 1"),
        };
        bail!(tensor.wrong_shape(&format!("[B,H,Sq,Sk] with {axis} {rule}")));
    }
    Ok(())
}

/// As in PyTorch, the axes that are missing are the first.
fn extents(tensor: &Entry<'_>) -> [usize; 4] {
    let mut extents = [1; 4];
    extents[4 - tensor.shape().len()..].copy_from_slice(tensor.shape());
    extents
}

/// The library has no stride for keys, so a single column is held once for each.
fn held_extents(tensor: &Entry<'_>, problem: &Problem) -> [usize; 4] {
    match extents(tensor) {
        [batch, heads, queries, 1] => [batch, heads, queries, problem.max_kv_len().max(1)],
        whole => whole,
    }
}

/// Repeats each of `values` in place, so that there are `len`.
fn spread<T: Pod>(values: Vec<T>, len: usize) -> Result<Vec<T>> {
    if values.len() == len {
        return Ok(values);
    }
    let times = len / values.len();
    limits::collect((0..len).map(|index| values[index / times]))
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
