//! The custom masks that a shape can name. All sequences and heads share one.

use std::ops::Range;

use anyhow::Result;
use fmha::ScoreStrides;
use serde::Deserialize;

use super::random::Generator;
use crate::limits;

const WORD_BITS: usize = u32::BITS as usize;
const DOCUMENTS: usize = 4;

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mask {
    /// Each bit is set by a coin toss, so no tile can be skipped.
    Random,
    /// Equal runs of tokens that see only themselves.
    Documents,
}

pub fn strides(keys: usize) -> ScoreStrides {
    ScoreStrides::new(0, 0, keys.div_ceil(WORD_BITS))
}

/// Whether the `words` of a mask over `len` tokens show `key` to `query`.
pub fn is_set(words: &[u32], len: usize, query: usize, key: usize) -> bool {
    words[query * strides(len).query + key / WORD_BITS] >> (key % WORD_BITS) & 1 == 1
}

impl Mask {
    /// The packed rows of the mask over `len` tokens.
    pub fn words(self, len: usize) -> Result<Vec<u32>> {
        let row_words = strides(len).query;
        let mut words = limits::zeroed(len * row_words)?;
        let mut generator = Generator::new();
        for (query, row) in words.chunks_mut(row_words).enumerate() {
            match self {
                Self::Random => row.fill_with(|| generator.word()),
                Self::Documents => document(query, len)
                    .for_each(|key| row[key / WORD_BITS] |= 1 << (key % WORD_BITS)),
            }
        }
        Ok(words)
    }

    /// How many of `keys` it shows to `query`, on average.
    pub fn expected_visible(self, query: usize, keys: Range<usize>, len: usize) -> f64 {
        match self {
            Self::Random => keys.len() as f64 / 2.0,
            Self::Documents => {
                let own = document(query, len);
                (keys.start.max(own.start)..keys.end.min(own.end)).len() as f64
            }
        }
    }
}

/// The document that holds `token`.
fn document(token: usize, len: usize) -> Range<usize> {
    let size = len.div_ceil(DOCUMENTS);
    let start = token - token % size;
    start..len.min(start + size)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn documents_lie_along_the_diagonal() {
        let words = Mask::Documents.words(40).unwrap();
        assert_eq!(words[..2], [0x3ff, 0]);
        assert_eq!(words[2 * 39..], [0xc000_0000, 0xff]);
    }

    #[test]
    fn a_random_mask_shows_each_key_to_about_half_of_the_queries() {
        let words = Mask::Random.words(512).unwrap();
        for key in 0..512 {
            let queries = (0..512).filter(|&query| is_set(&words, 512, query, key)).count();
            assert!((200..312).contains(&queries), "key {key}: {queries}");
        }
    }
}
