//! The scales of 8-bit tensors, and Sage's score offsets. Those that no row needs are not finite.

use fastrand::Rng;
use fmha::DType;

use super::rows::{Position, positions};
use super::{POISON_F32, Sample, e4m3};
use crate::case::{Case, Part, normal};

/// The largest magnitude that a code of an 8-bit type has.
pub(super) fn largest_code(dtype: DType) -> f32 {
    if dtype == DType::Int8 { i8::MAX.into() } else { e4m3::MAX }
}

/// The blocks that the plan's bounds give a sequence in one head, and the heads.
fn block_counts(case: &Case, part: Part) -> Option<[usize; 2]> {
    let size = case.sage.filter(|_| case.dtype == DType::Int8)?.size(part);
    Some(match part {
        Part::Q => [case.q_len.div_ceil(size), case.heads()],
        _ => [case.max_kv_len().div_ceil(size), case.kv_heads],
    })
}

/// The place of a row's scale, in a case over int8.
pub(super) fn block_of(case: &Case, part: Part, at: Position) -> Option<usize> {
    let ([blocks, heads], [sequence, token, head]) = (block_counts(case, part)?, at);
    Some((sequence * heads + head) * blocks + token / case.sage?.size(part))
}

/// A scale of NaN for each block.
pub(super) fn poisoned_blocks(case: &Case, part: Part) -> Option<Vec<f32>> {
    let [blocks, heads] = block_counts(case, part)?;
    Some(vec![POISON_F32; case.lengths.len() * heads * blocks])
}

/// It does not depend on the sequence's place in the batch.
fn rng_at(case: &Case, salt: usize, [sequence, token, head]: Position) -> Rng {
    let mix = |seed: u64, part: usize| Rng::with_seed(seed ^ part as u64).u64(..);
    Rng::with_seed([salt, case.lengths[sequence], token, head].into_iter().fold(case.seed, mix))
}

/// A block's scale leaves up to two bits of its codes unused, so that a neighbour's would not do.
pub(super) fn draw(case: &Case, part: Part) -> Option<Vec<f32>> {
    let Some(mut scales) = poisoned_blocks(case, part) else {
        let mut rng = Rng::with_seed(case.seed.wrapping_add(1 + part as u64)).fork();
        return Some(
            case.scales[part as usize]?.values([case.lengths.len(), case.kv_heads], &mut rng),
        );
    };
    // A maximum drops NaN, but not infinity.
    scales.iter_mut().skip(1).step_by(2).for_each(|scale| *scale = f32::INFINITY);
    for at @ [sequence, token, head] in positions(case, part) {
        let mut rng = rng_at(case, part as usize, [sequence, token / case.sage?.size(part), head]);
        let least = case.largest(part, sequence) / largest_code(case.dtype_of(part));
        scales[block_of(case, part, at)?] = least * (2.0 * rng.f32()).exp2();
    }
    Some(scales)
}

impl Sample {
    /// What the elements of a row are multiplied by.
    pub(super) fn scale_of(&self, case: &Case, part: Part, at: Position) -> f32 {
        let part = if part == Part::V && self.problem.values_in_keys() { Part::K } else { part };
        let kv_head = if part == Part::Q { at[2] / case.group } else { at[2] };
        let Some(scales) = &self.scales[part as usize] else { return 1.0 };
        scales[block_of(case, part, at).unwrap_or((at[0] * case.kv_heads + kv_head) % scales.len())]
    }

    pub(super) fn draw_score_offsets(&mut self, case: &Case) -> fmha::Result<()> {
        if !case.sage.is_some_and(|blocks| blocks.has_offsets) {
            return Ok(());
        }
        self.set_score_offsets(case, |at| 16.0 * normal(&mut rng_at(case, Part::ALL.len(), at)))
    }

    pub(super) fn set_score_offsets(
        &mut self,
        case: &Case,
        offset: impl Fn(Position) -> f32,
    ) -> fmha::Result<()> {
        let mut offsets = vec![POISON_F32; self.problem.sizes()?.lse];
        for at @ [sequence, query, head] in positions(case, Part::Q) {
            let (outer, token) = self.query_slot(sequence, query);
            offsets[self.problem.lse_strides().offset(outer, token, head)] = offset(at);
        }
        self.score_offsets = Some(offsets);
        Ok(())
    }
}
