//! The tensors that say how long each sequence is.

use std::convert::identity;

use anyhow::{Result, ensure};
use fmha::Problem;

use super::entries::Entries;
use super::input_file::Entry;
use super::numbers::narrow;
use crate::limits;

/// Lengths that fit their tensors.
pub struct Lengths {
    pub cu_seqlens_q: Option<Vec<i32>>,
    pub cu_seqlens_k: Option<Vec<i32>>,
    pub kv_lens: Option<Vec<i32>>,
}

impl Lengths {
    /// The shapes of `entries` have been checked, and gave `problem`.
    pub fn read(entries: &Entries<'_>, problem: &Problem) -> Result<Self> {
        let Entries { q, k, cu_seqlens_q, cu_seqlens_k, kv_lens, .. } = entries;
        let slots = problem.cache().max_len();
        Ok(Self {
            cu_seqlens_q: cu_seqlens_q.map(|edges| read_cu_seqlens(&edges, q)).transpose()?,
            cu_seqlens_k: cu_seqlens_k.map(|edges| read_cu_seqlens(&edges, k)).transpose()?,
            kv_lens: kv_lens.map(|kv_lens| read_kv_lens(&kv_lens, slots)).transpose()?,
        })
    }

    /// Lowers the problem's bounds to the longest sequences, which is all that a bias or a mask
    /// has to cover.
    pub fn bound(&self, mut problem: Problem) -> Problem {
        if let Some(edges) = &self.cu_seqlens_q {
            problem = problem.with_q_len(longest(steps(edges)));
        }
        if let Some(edges) = &self.cu_seqlens_k {
            problem = problem.with_max_kv_len(longest(steps(edges)));
        }
        if let Some(kv_lens) = &self.kv_lens {
            problem = problem.with_max_kv_len(longest(kv_lens.iter().copied()));
        }
        problem
    }
}

/// Stricter than the library, which lets a server leave tokens outside every sequence: in a file,
/// those would be dropped without a word.
fn read_cu_seqlens(entry: &Entry<'_>, packed: &Entry<'_>) -> Result<Vec<i32>> {
    let (name, edges) = (entry.name, entry.read_integers(identity)?);
    ensure!(edges[0] == 0, "{name}[0] is {}, but must be 0", edges[0]);
    for (index, (previous, edge)) in (1usize..).zip(edges.iter().zip(&edges[1..])) {
        ensure!(
            edge >= previous,
            "{name}[{index}] is {edge}, but must be at least the {previous} before it"
        );
    }
    let (last, tokens) = (edges.len() - 1, packed.shape()[0]);
    ensure!(
        usize::try_from(edges[last]) == Ok(tokens),
        "{name}[{last}] is {}, but must be {tokens}, the number of tokens in `{}`",
        edges[last],
        packed.name
    );
    limits::collect(edges.into_iter().map(narrow))
}

fn read_kv_lens(entry: &Entry<'_>, slots: usize) -> Result<Vec<i32>> {
    let kv_lens = entry.read_integers(identity)?;
    for (sequence, &kv_len) in kv_lens.iter().enumerate() {
        ensure!(
            usize::try_from(kv_len).is_ok_and(|kv_len| kv_len <= slots),
            "kv_lens[{sequence}] is {kv_len}, but must be from 0 to {slots}"
        );
    }
    limits::collect(kv_lens.into_iter().map(narrow))
}

fn steps(edges: &[i32]) -> impl Iterator<Item = i32> {
    edges.windows(2).map(|pair| pair[1] - pair[0])
}

fn longest(lengths: impl Iterator<Item = i32>) -> usize {
    lengths.fold(0, i32::max) as usize
}
