//! Which factor an element of an 8-bit tensor is multiplied by.

use crate::problem::{Checked, ScaleLayout};

/// One of the three tensors that have factors. Its value is its place in [`Checked::scales`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Scaled {
    Q,
    K,
    V,
}

impl Scaled {
    /// Where the factor on a row is, if the tensor has factors that go by sequence. `head` is one of this tensor's own,
    /// and `token` counts from the start of the sequence.
    pub(super) fn index(
        self,
        problem: &Checked,
        sequence: usize,
        head: usize,
        token: usize,
    ) -> Option<usize> {
        let tensor = self as usize;
        let heads = if self == Self::Q { problem.shape.heads } else { problem.shape.kv_heads };
        let kv_head = head / (heads / problem.shape.kv_heads);
        match problem.scales()[tensor] {
            ScaleLayout::Absent | ScaleLayout::PerSlot => None,
            ScaleLayout::PerTensor => Some(0),
            ScaleLayout::PerKvHead => Some(kv_head),
            ScaleLayout::PerSequenceAndKvHead => Some(sequence * problem.shape.kv_heads + kv_head),
            ScaleLayout::PerBlock(blocks) => {
                Some((sequence * heads + head) * blocks.count + token / blocks.tokens)
            }
        }
    }
}
