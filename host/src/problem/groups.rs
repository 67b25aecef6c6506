//! The groups of options that a [`Problem`](super::Problem) and its checked form both hold.

use super::{Align, BiasType, HeadValues, POSITION_BITS, ScoreStrides};

/// The extents that do not depend on the sequences' lengths.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Shape {
    pub(crate) batch: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    /// The query tokens of the whole batch, if they lie end to end.
    pub(crate) packed_queries: Option<usize>,
    pub(crate) zeroed_padding: bool,
}

impl Shape {
    /// The query heads that share a KV head.
    pub(crate) fn group_size(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// The rows that GQA packing makes of so many query `tokens`, for one KV head.
    pub(crate) fn gqa_rows(&self, tokens: u32) -> u32 {
        // Only an empty batch may have more, and then nothing runs.
        (tokens as usize).saturating_mul(self.group_size()).clamp(1, 1 << 31) as u32
    }
}

/// How `kv_lens` differs from the number of a sequence's keys.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Counting {
    /// The keys that it leaves out.
    pub(crate) appended_keys: usize,
    /// Whether it includes padding.
    pub(crate) left_padding: bool,
}

/// The rules that hide keys by their position.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct MaskRules {
    pub(crate) causal: bool,
    pub(crate) align: Align,
    pub(crate) window_left: Option<usize>,
    pub(crate) window_right: Option<usize>,
    pub(crate) chunk: Option<usize>,
    pub(crate) prefix: usize,
    /// For each sequence.
    pub(crate) ranges: usize,
}

impl MaskRules {
    /// The same rules for at most so many `keys`, with every number at most 2^30. A window as wide as
    /// that hides nothing, and becomes `None`.
    pub(super) fn clamped(self, keys: usize) -> Self {
        let binding = |reach: Option<usize>| reach.filter(|&reach| reach < 1 << POSITION_BITS);
        Self {
            window_left: binding(self.window_left),
            window_right: binding(self.window_right),
            chunk: self.chunk.map(|chunk| chunk.min(1 << POSITION_BITS)),
            prefix: self.prefix.min(keys),
            ..self
        }
    }

    /// How far past its own position a query in no range sees, if that is bounded.
    pub(crate) fn right_edge(&self) -> Option<usize> {
        if self.causal { Some(0) } else { self.window_right }
    }

    /// The position of a query in a sequence of `q_len` queries and `kv_len` keys. It may be negative.
    pub(crate) fn position(&self, query: usize, q_len: usize, kv_len: usize) -> i64 {
        match self.align {
            Align::BottomRight => query as i64 + kv_len as i64 - q_len as i64,
            Align::TopLeft => query as i64,
        }
    }
}

/// All that makes a score anything but a constant times `q.k`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ScoreMods {
    pub(crate) device_scale: bool,
    pub(crate) softcap: Option<f32>,
    pub(crate) bias: Option<(BiasType, ScoreStrides)>,
    pub(crate) mask: Option<ScoreStrides>,
    /// The keys that it covers.
    pub(crate) tail_mask: usize,
    pub(crate) alibi_slopes: Option<HeadValues>,
}

impl ScoreMods {
    /// Whether none is set. Kernels for plain scores ignore them all, so this names every field: a new
    /// one does not compile until it is accounted for.
    pub(crate) fn are_plain(&self) -> bool {
        self.softcap.is_none() && self.are_at_most_capped()
    }

    /// Whether nothing but a soft cap changes them.
    pub(crate) fn are_at_most_capped(&self) -> bool {
        let Self { device_scale, softcap: _, bias, mask, tail_mask, alibi_slopes } = self;
        !device_scale
            && bias.is_none()
            && mask.is_none()
            && *tail_mask == 0
            && alibi_slopes.is_none()
    }

    /// The words in a row of the tail mask.
    pub(crate) fn tail_words(&self) -> usize {
        self.tail_mask.div_ceil(u32::BITS as usize)
    }

    /// Whether a tensor has an entry for each score.
    pub(crate) fn has_bias_or_mask(&self) -> bool {
        self.bias.is_some() || self.mask.is_some()
    }
}
