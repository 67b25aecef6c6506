//! How large each tensor of a problem is.

use crate::growable::Growable;
use crate::status::guard;
use crate::{fmha_problem, fmha_status};

/// The fewest elements that each tensor may have, gaps included. 0 for one that the problem lacks.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
#[allow(missing_docs, reason = "each field is named for its tensor")]
pub struct fmha_sizes {
    /// `sizeof(fmha_sizes)`, set by the caller.
    pub size: usize,
    pub q: usize,
    pub k: usize,
    pub v: usize,
    pub out: usize,
    /// Also that of `row_max` and of `row_sum`.
    pub lse: usize,
    pub kv_lens: usize,
    pub page_table: usize,
    pub cu_seqlens_q: usize,
    pub cu_seqlens_k: usize,
    pub bias: usize,
    pub mask: usize,
    pub scale: usize,
    pub sinks: usize,
    pub alibi_slopes: usize,
    pub indices: usize,
    pub compressed_k: usize,
    pub compressed_page_table: usize,
    pub compressed_indices: usize,
    pub q_scale: usize,
    pub k_scale: usize,
    pub v_scale: usize,
    pub score_offsets: usize,
    pub skip_counts: usize,
    pub page_offsets: usize,
    pub last_page_lens: usize,
    pub tail_mask: usize,
    pub ranges: usize,
    pub q_pe: usize,
    pub k_pe: usize,
    pub index_lens: usize,
    pub compressed_index_lens: usize,
}

// SAFETY: it begins with its size, and the rest is numbers with no padding.
unsafe impl Growable for fmha_sizes {}

/// Checks a problem, and says how many elements each tensor needs. It needs no device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_problem_sizes(
    problem: *const fmha_problem,
    sizes: *mut fmha_sizes,
) -> fmha_status {
    guard(|| {
        // SAFETY: the crate's contract.
        let needed = unsafe { fmha_problem::parse(problem) }?.sizes()?;
        let needed = fmha_sizes {
            size: size_of::<fmha_sizes>(),
            q: needed.q,
            k: needed.k,
            v: needed.v,
            out: needed.out,
            lse: needed.lse,
            kv_lens: needed.kv_lens,
            page_table: needed.page_table,
            cu_seqlens_q: needed.cu_seqlens_q,
            cu_seqlens_k: needed.cu_seqlens_k,
            bias: needed.bias,
            mask: needed.mask,
            scale: needed.scale,
            sinks: needed.sinks,
            alibi_slopes: needed.alibi_slopes,
            indices: needed.indices,
            compressed_k: needed.compressed_k,
            compressed_page_table: needed.compressed_page_table,
            compressed_indices: needed.compressed_indices,
            q_scale: needed.q_scale,
            k_scale: needed.k_scale,
            v_scale: needed.v_scale,
            score_offsets: needed.score_offsets,
            skip_counts: needed.skip_counts,
            page_offsets: needed.page_offsets,
            last_page_lens: needed.last_page_lens,
            tail_mask: needed.tail_mask,
            ranges: needed.ranges,
            q_pe: needed.q_pe,
            k_pe: needed.k_pe,
            index_lens: needed.index_lens,
            compressed_index_lens: needed.compressed_index_lens,
        };
        // SAFETY: the crate's contract.
        unsafe { needed.write("sizes", sizes) }
    })
}
