//! Plans, and running them.

use std::ffi::c_void;

use fmha::{Plan, Pointers, Workspace};

use crate::arguments::{address, borrow, create, destroy, store};
use crate::growable::Growable;
use crate::status::guard;
use crate::{fmha_device, fmha_problem, fmha_status};

/// A checked problem with its kernels loaded. Threads may share it, each with its own workspace.
pub struct fmha_plan(Plan);

/// The device memory of a run. NULL is absent. Each tensor has at least as many elements as
/// `fmha_problem_sizes` gives, and the outputs and the workspace overlap nothing else.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_tensors {
    /// `sizeof(fmha_tensors)`.
    pub size: usize,
    /// The queries, aligned to 16 bytes.
    pub q: *const c_void,
    /// The keys, aligned to 16 bytes.
    pub k: *const c_void,
    /// The values, aligned to 16 bytes, or to 2 if transposed. NULL with `values_in_keys`.
    pub v: *const c_void,
    /// The output, aligned to 16 bytes.
    pub out: *mut c_void,
    /// The log-sum-exp of each row, if wanted.
    pub lse: *mut f32,
    /// The largest score of each row, if wanted.
    pub row_max: *mut f32,
    /// The sum of each row's `exp(score - row_max)`, if wanted.
    pub row_sum: *mut f32,
    /// The keys in each sequence, `[batch]`: for a paged cache, and optional for a dense one.
    pub kv_lens: *const i32,
    /// The page ids of a paged cache, `[batch, table_width]`.
    pub page_table: *const i32,
    /// The offsets of packed queries, `[batch + 1]`.
    pub cu_seqlens_q: *const i32,
    /// The offsets of packed keys, `[batch + 1]`.
    pub cu_seqlens_k: *const i32,
    /// The bias, if the problem declares one.
    pub bias: *const c_void,
    /// The mask, if the problem declares one.
    pub mask: *const u32,
    /// The scale, if the problem has `device_scale`.
    pub scale: *const f32,
    /// The sinks, if the problem declares them. They have its `sink_type`.
    pub sinks: *const f32,
    /// The ALiBi slopes, if the problem declares them.
    pub alibi_slopes: *const f32,
    /// Scratch memory, aligned to 256 bytes, that one run uses at a time. Zero it before its first run.
    pub workspace: *mut c_void,
    /// Its size, at least `fmha_plan_workspace_bytes`.
    pub workspace_bytes: usize,
    /// The keys that each query reads: `[batch, q_len, indices]` under either layout, or
    /// `[packed_queries, indices]`. Each is a position in the sequence, before paging, or with `FMHA_CACHE_SLOTS` a slot. A
    /// duplicate counts twice, and -1 or any other entry out of range is no key.
    pub indices: *const i32,
    /// The compressed pool, with the type, heads and layout of K, and aligned to 16 bytes.
    pub compressed_k: *const c_void,
    /// The page ids of a paged pool, `[batch, compressed_table_width]`.
    pub compressed_page_table: *const i32,
    /// The entries of the pool that each query reads, shaped and read as `indices` is.
    pub compressed_indices: *const i32,
    /// The positive factors on Q, if the problem declares them. With int8 queries,
    /// `[batch, heads, ceil(q_len / sage_q_block)]`, by position within the sequence.
    pub q_scale: *const f32,
    /// Likewise on K. With int8 queries, `[batch, kv_heads, ceil(max_kv_len / sage_k_block)]`.
    pub k_scale: *const f32,
    /// Likewise on V, by `sage_v_block`.
    pub v_scale: *const f32,
    /// Optional with int8 queries: what is added to each row's `q.k`, laid out as the LSE. Where K's
    /// mean was subtracted before quantising, this is `q . mean`.
    pub score_offsets: *const f32,
    /// Optional with `skip_softmax`: the tiles skipped and the tiles seen, which each run adds to.
    pub skip_counts: *mut u32,
    /// The offsets into a CSR page table, `[batch + 1]`.
    pub page_offsets: *const i32,
    /// With those and in place of `kv_lens`, the keys in each sequence's last page.
    pub last_page_lens: *const i32,
    /// `[batch, q_len, words]` or `[packed_queries, words]`, with `ceil(tail_mask / 32)` words. It keeps key
    /// `kv_len - tail_mask + j` if bit `j % 32` of word `j / 32` is set.
    pub tail_mask: *const u32,
    /// `[batch, ranges, 2]`: each a start, and an end that is not included.
    pub ranges: *const i32,
    /// The last 64 columns of the queries, if they are apart. Aligned to 16 bytes.
    pub q_pe: *const c_void,
    /// Likewise of the keys.
    pub k_pe: *const c_void,
    /// How many of the first entries count in each list of keys, if the problem declares so.
    pub index_lens: *const i32,
    /// Likewise in each list of the pool.
    pub compressed_index_lens: *const i32,
}

// SAFETY: it begins with its size, and the rest is addresses and a number with no padding.
unsafe impl Growable for fmha_tensors {}

impl fmha_tensors {
    fn pointers(&self) -> Pointers {
        let mut pointers =
            Pointers::new(address(self.q), address(self.k), address(self.v), address(self.out));
        pointers.lse = address(self.lse);
        pointers.row_max = address(self.row_max);
        pointers.row_sum = address(self.row_sum);
        pointers.kv_lens = address(self.kv_lens);
        pointers.page_table = address(self.page_table);
        pointers.cu_seqlens_q = address(self.cu_seqlens_q);
        pointers.cu_seqlens_k = address(self.cu_seqlens_k);
        pointers.bias = address(self.bias);
        pointers.mask = address(self.mask);
        pointers.scale = address(self.scale);
        pointers.sinks = address(self.sinks);
        pointers.alibi_slopes = address(self.alibi_slopes);
        pointers.indices = address(self.indices);
        pointers.compressed_k = address(self.compressed_k);
        pointers.compressed_page_table = address(self.compressed_page_table);
        pointers.compressed_indices = address(self.compressed_indices);
        pointers.q_scale = address(self.q_scale);
        pointers.k_scale = address(self.k_scale);
        pointers.v_scale = address(self.v_scale);
        pointers.score_offsets = address(self.score_offsets);
        pointers.skip_counts = address(self.skip_counts);
        pointers.page_offsets = address(self.page_offsets);
        pointers.last_page_lens = address(self.last_page_lens);
        pointers.tail_mask = address(self.tail_mask);
        pointers.ranges = address(self.ranges);
        pointers.q_pe = address(self.q_pe);
        pointers.k_pe = address(self.k_pe);
        pointers.index_lens = address(self.index_lens);
        pointers.compressed_index_lens = address(self.compressed_index_lens);
        pointers.workspace = address(self.workspace);
        pointers.workspace_bytes = self.workspace_bytes;
        pointers
    }
}

/// Checks a problem, picks its kernels and loads them. The first use of a kernel waits while the
/// driver compiles it, so plan before capturing a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_plan_create(
    device: *const fmha_device,
    problem: *const fmha_problem,
    plan: *mut *mut fmha_plan,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("plan", plan, || {
            Ok(fmha_plan(borrow("device", device)?.0.plan(&fmha_problem::parse(problem)?)?))
        })
    })
}

/// Gives the size of the smallest workspace that a run accepts. Plans may share a workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_plan_workspace_bytes(
    plan: *const fmha_plan,
    bytes: *mut usize,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe { store("bytes", bytes, borrow("plan", plan)?.0.workspace_bytes()) })
}

/// How many bytes at the start of a workspace must be zero before its first run, if it has so many.
/// Every run leaves them zero, and the rest may hold anything.
#[unsafe(no_mangle)]
pub extern "C" fn fmha_workspace_header_bytes() -> usize {
    Workspace::HEADER_BYTES
}

/// Queues attention on a stream. It only launches kernels, so a graph can capture it. It checks which
/// tensors are present and how they are aligned, but cannot check their sizes or their device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_plan_run(
    plan: *const fmha_plan,
    stream: *mut c_void,
    tensors: *const fmha_tensors,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let plan = &borrow("plan", plan)?.0;
        Ok(plan.run_raw(stream, &fmha_tensors::read("tensors", tensors)?.pointers())?)
    })
}

/// Waits for the device, reads back the lengths, offsets, page tables and scales, and names the first
/// bad entry. It needs no workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_plan_check(
    plan: *const fmha_plan,
    tensors: *const fmha_tensors,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let plan = &borrow("plan", plan)?.0;
        Ok(plan.check_raw(&fmha_tensors::read("tensors", tensors)?.pointers())?)
    })
}

/// Releases a plan, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_plan_destroy(plan: *mut fmha_plan) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(plan) });
}
