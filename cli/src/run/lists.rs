//! `indices` and `compressed_indices`: the tensors with a list for each query.

use anyhow::{Result, bail, ensure};
use fmha::{ListLens, Problem};

use super::entries::Entries;
use super::input_file::Entry;
use super::lengths::Lengths;
use super::numbers::narrow;
use crate::limits;

/// The length of each list. `problem` has the shape of `q`.
pub fn count(lists: &Entry<'_>, entries: &Entries<'_>, problem: &Problem) -> Result<usize> {
    lists.check_integers()?;
    let (batch, q_len) = (problem.batch(), problem.q_len());
    let packed_tokens = entries.cu_seqlens_q.map(|_| entries.q.shape()[0]);
    match (lists.shape(), packed_tokens) {
        (&[sequences, queries, count], None) if [sequences, queries] == [batch, q_len] => Ok(count),
        (_, None) => bail!(lists.wrong_shape(&format!("[B,Sq,n] = [{batch}, {q_len}, n]"))),
        (&[rows, count], Some(tokens)) if rows == tokens => Ok(count),
        (&[sequences, _, count], Some(_)) if sequences == batch => Ok(count),
        (_, Some(tokens)) => {
            bail!(
                lists.wrong_shape(&format!("[T,n] = [{tokens}, n] or [B,Sq,n] = [{batch}, Sq, n]"))
            )
        }
    }
}

/// The shape of a tensor with a length for each list.
pub fn lens_shape(lens: &Entry<'_>, entries: &Entries<'_>, problem: &Problem) -> Result<ListLens> {
    lens.check_integers()?;
    let (batch, q_len) = (problem.batch(), problem.q_len());
    match (lens.shape(), entries.cu_seqlens_q.map(|_| entries.q.shape()[0])) {
        (shape, Some(tokens)) if shape == [tokens] => Ok(ListLens::PerQuery),
        (_, Some(tokens)) => bail!(lens.wrong_shape(&format!("[T] = [{tokens}]"))),
        (shape, None) if shape == [batch] => Ok(ListLens::PerSequence),
        (shape, None) if shape == [batch, q_len] => Ok(ListLens::PerQuery),
        (_, None) => {
            bail!(lens.wrong_shape(&format!("[B] = [{batch}] or [B,Sq] = [{batch}, {q_len}]")))
        }
    }
}

/// Requires padded lists to cover a problem whose bound on queries is its longest sequence.
pub fn check_padding(entries: &Entries<'_>, problem: &Problem) -> Result<()> {
    let longest = problem.q_len();
    for lists in [entries.indices, entries.compressed_indices].into_iter().flatten() {
        if let &[_, queries, _] = lists.shape() {
            let expected = format!("[B,Sq,n] with Sq >= {longest}, the longest sequence");
            ensure!(queries >= longest, lists.wrong_shape(&expected));
        }
    }
    Ok(())
}

/// Reads lists as the library takes them: i32, with none for the padding of packed queries.
pub fn read(lists: &Entry<'_>, lengths: &Lengths) -> Result<Vec<i32>> {
    let values = lists.read_integers(narrow)?;
    let (Some(edges), &[_, queries, count]) = (&lengths.cu_seqlens_q, lists.shape()) else {
        return Ok(values);
    };
    let mut packed = limits::zeroed(edges[edges.len() - 1] as usize * count)?;
    for (sequence, pair) in edges.windows(2).enumerate() {
        let own = &mut packed[pair[0] as usize * count..pair[1] as usize * count];
        own.copy_from_slice(&values[sequence * (queries * count)..][..own.len()]);
    }
    Ok(packed)
}
