//! What several parts of the dispatcher ask of a problem.

use crate::problem::Checked;

/// Query heads on each KV head.
pub(super) fn group(problem: &Checked) -> usize {
    problem.heads / problem.kv_heads
}

/// Then nothing runs, and the problem's other extents may be of any size.
pub(super) fn has_no_rows(problem: &Checked) -> bool {
    problem.sizes.out == 0 || problem.batch == 0 || problem.q_len == 0
}

/// Whether scores are anything but `scale * q.k`.
pub(super) fn has_options(problem: &Checked) -> bool {
    problem.device_scale
        || problem.softcap.is_some()
        || problem.bias.is_some()
        || problem.alibi_slopes.is_some()
        || problem.mask.is_some()
}

/// Whether the scale is one that a single multiply-add can apply together with the maximum.
pub(super) fn has_tame_scale(problem: &Checked) -> bool {
    (1e-30..1e30).contains(&problem.scale)
}

/// Whether a row's maximum may be kept until it proves too low. ALiBi raises it with every tile.
pub(super) fn may_be_lazy(problem: &Checked) -> bool {
    problem.alibi_slopes.is_none() && has_tame_scale(problem)
}

/// Query tokens times the heads that share a KV head.
pub(super) fn rows(problem: &Checked, tokens: u32) -> u32 {
    // Only an empty batch may have more, and then nothing runs.
    (tokens as usize).saturating_mul(group(problem)).clamp(1, 1 << 31) as u32
}
