//! The tensors that say what 8-bit values stand for: the three scales, and `score_offsets`.

use anyhow::{Context, Result, bail, ensure};
use fmha::{DType, Problem, Scale};
use safetensors::Dtype;

use super::entries::Entries;
use super::input_file::Entry;
use crate::limits;

const NAMES: [&str; 3] = ["q_scale", "k_scale", "v_scale"];

/// Checks them all, and declares those of e4m3 tensors. The problem's bounds are its longest
/// sequences.
pub fn add(entries: &Entries<'_>, mut problem: Problem) -> Result<Problem> {
    for tensor in entries.scales().iter().chain([&entries.score_offsets]).flatten() {
        tensor.check_floats()?;
    }
    if let Some(blocks) = blocks(&problem) {
        check_blocks(entries, &problem, blocks)?;
        return Ok(problem);
    }
    ensure!(entries.score_offsets.is_none(), "tensor `score_offsets` needs a `q` of type i8");

    let declare = [Problem::with_q_scale, Problem::with_k_scale, Problem::with_v_scale];
    let scaled = [Some(entries.q), Some(entries.k), entries.v];
    for ((scale, scaled), declare) in entries.scales().iter().zip(scaled).zip(declare) {
        let Some(scale) = scale else { continue };
        let scaled =
            scaled.context("tensor `v_scale` needs `v`: `k_scale` serves values in keys")?;
        ensure!(
            scaled.dtype() == Dtype::F8_E4M3,
            scaled.wrong_type(&format!("e4m3, since there is a `{}`", scale.name))
        );
        let (kv_heads, rows) = (problem.kv_heads(), &scaled.shape()[..scaled.shape().len() - 1]);
        let shape = match *scale.shape() {
            [] | [1] => Scale::PerTensor,
            [heads] if heads == kv_heads => Scale::PerHead,
            _ if scale.shape() == rows && scaled.name != "q" => Scale::PerTokenAndHead,
            _ if scaled.name == "q" => {
                bail!(scale.wrong_shape(&format!("[1] or [Hkv] = [{kv_heads}]")))
            }
            _ => bail!(
                scale
                    .wrong_shape(&format!("[1] or [Hkv] = [{kv_heads}], or {rows:?} for each row"))
            ),
        };
        problem = declare(problem, shape);
    }
    Ok(problem)
}

/// Reads the scales of Q, K and V as the library takes them. [`add`] has passed them.
pub fn read(entries: &Entries<'_>, problem: &Problem) -> Result<[Option<Vec<f32>>; 3]> {
    let read_one = |index: usize, scale: Entry<'_>| match blocks(problem) {
        Some(blocks) => read_blocks(&scale, longest(problem)[index].div_ceil(blocks[index])),
        // Slots that hold no key may have any.
        None if scale.shape().len() > 1 => scale.read_floats(),
        None => scale.read_floats_that_are("positive and finite", |x| x > 0.0 && x.is_finite()),
    };
    let [q, k, v] = [0, 1, 2]
        .map(|index| entries.scales()[index].map(|scale| read_one(index, scale)).transpose());
    Ok([q?, k?, v?])
}

/// The tokens to a scale in Q, K and V, if the file has block scales.
fn blocks(problem: &Problem) -> Option<[usize; 3]> {
    Some(problem.sage().filter(|_| problem.dtype() == DType::Int8)?.blocks())
}

/// The most tokens that a sequence has in Q, K and V.
fn longest(problem: &Problem) -> [usize; 3] {
    [problem.q_len(), problem.max_kv_len(), problem.max_kv_len()]
}

/// Blocks are padded as a bias is: they cover a dense tensor exactly, and else at least the longest
/// sequence.
fn check_blocks(entries: &Entries<'_>, problem: &Problem, blocks: [usize; 3]) -> Result<()> {
    let (is_padded, keys) = (entries.is_packed_or_paged(), problem.cache().max_len());
    let tokens = if is_padded { longest(problem) } else { [problem.q_len(), keys, keys] };
    let heads = [problem.heads(), problem.kv_heads(), problem.kv_heads()];
    for (index, name) in NAMES.into_iter().enumerate() {
        let scale = (entries.scales()[index]).with_context(|| {
            format!("tensor `{name}` is missing, and a `q` of type i8 needs it")
        })?;
        let (outer, block) = ([problem.batch(), heads[index]], blocks[index]);
        let count = tokens[index].div_ceil(block);
        let fits = match scale.shape().strip_prefix(&outer) {
            Some(&[found]) => found == count || is_padded && found > count,
            _ => false,
        };
        let ([batch, heads], or_more) = (outer, if is_padded { " or more" } else { "" });
        let expected = format!("[{batch}, {heads}, {count}{or_more}], for blocks of {block}");
        ensure!(fits, scale.wrong_shape(&expected));
    }
    if let Some(offsets) = &entries.score_offsets {
        let rows = entries.row_shape();
        ensure!(offsets.shape() == rows, offsets.wrong_shape(&format!("{rows:?}, as `lse` is")));
    }
    Ok(())
}

/// The first `count` scales of each head of each sequence.
fn read_blocks(scale: &Entry<'_>, count: usize) -> Result<Vec<f32>> {
    let [batch, heads, padded] = scale.extents("[B,H,blocks]")?;
    let all = scale.read_floats()?;
    limits::collect((0..batch * heads * count).map(|at| all[at / count * padded + at % count]))
}
