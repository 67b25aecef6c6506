//! Writing a step's new keys and values into the cache.

use std::ffi::c_void;

use fmha::{AppendPointers, Appender, Rope};

use crate::arguments::{address, borrow, create, destroy};
use crate::choices::flag;
use crate::growable::Growable;
use crate::status::{Failure, Result, guard};
use crate::{fmha_device, fmha_problem, fmha_status, fmha_strides};

/// Writes new keys and values into a cache.
pub struct fmha_appender(Appender);

/// The device memory of an append. Keys and values are aligned to 16 bytes. New ones have the type of
/// Q: for an e4m3 cache under 16-bit queries they are divided by their factors, held within 448 and
/// rounded to the nearest, and otherwise they are copied.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_append {
    /// `sizeof(fmha_append)`.
    pub size: usize,
    /// The number of new tokens.
    pub tokens: usize,
    /// `[tokens, kv_heads, head_dim]`.
    pub new_k: *const c_void,
    /// `[tokens, kv_heads, value_dim]`. NULL with `values_in_keys`.
    pub new_v: *const c_void,
    /// Where each token goes: `page * page_size + offset`, `sequence * max_len + position` in a dense
    /// cache, or the index in a packed one. A slot outside the cache, such as -1, is skipped. With neither these
    /// nor `slots_64`, each sequence's tokens become its last keys, by the lengths and the page table.
    pub slots: *const i32,
    /// The cache's keys.
    pub k: *mut c_void,
    /// The cache's values. NULL with `values_in_keys`.
    pub v: *mut c_void,
    /// The strides of `new_k`, which is a packed tensor, if it has gaps.
    pub new_k_strides: fmha_strides,
    /// Likewise for `new_v`.
    pub new_v_strides: fmha_strides,
    /// The factors on K, if the problem declares them and `new_k` has 16 bits.
    pub k_scale: *const f32,
    /// Likewise on V.
    pub v_scale: *const f32,
    /// In place of `slots`, the same in 64 bits.
    pub slots_64: *const i64,
    /// The queries as a plan reads them, or their `q_pe` if that is apart, to be rotated in place. A
    /// token that cannot be placed gets NaN here.
    pub q: *mut c_void,
    /// RoPE's cosines, `[positions, dim / 2]`, if the appender has RoPE.
    pub cos: *const c_void,
    /// Its sines.
    pub sin: *const c_void,
    /// Each token's position for RoPE, if not its place among its sequence's keys.
    pub positions: *const i32,
    /// As for attention. These five are read only to find slots or positions.
    pub kv_lens: *const i32,
    /// As for attention.
    pub page_table: *const i32,
    /// As for attention.
    pub page_offsets: *const i32,
    /// As for attention.
    pub last_page_lens: *const i32,
    /// As for attention.
    pub cu_seqlens_q: *const i32,
    /// The last 64 columns of the cache's keys, if they are apart.
    pub k_pe: *mut c_void,
    /// With `FMHA_SCALE_PER_TOKEN_AND_HEAD`, what a plan reads as `k_scale`.
    pub k_token_scales: *mut f32,
    /// Likewise `v_scale`.
    pub v_token_scales: *mut f32,
    /// The last 64 columns of the new keys, if `new_k` lacks them.
    pub new_k_pe: *const c_void,
    /// Their strides, if they have gaps.
    pub new_k_pe_strides: fmha_strides,
}

/// Rotary position embedding. Pair `i` of a row goes from `(x, y)` to `(x * c - y * s, x * s + y * c)`, with `c` and `s`
/// from column `i` of the tables.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct fmha_rope {
    /// `sizeof(fmha_rope)`.
    pub size: usize,
    /// The columns that turn: a multiple of 16.
    pub dim: usize,
    /// The rows of the tables.
    pub positions: usize,
    /// The first column that turns: a multiple of 16.
    pub first_column: usize,
    /// The elements from one row of a table to the next: a multiple of 8. 0 is `dim / 2`.
    pub table_stride: usize,
    /// Flag: pairs are neighbours. Otherwise column `i` is paired with column `i + dim / 2`.
    pub interleaved: u32,
    /// Flag: the tables are float. Otherwise they have the type of Q.
    pub f32_tables: u32,
}

// SAFETY: it begins with its size, and the rest is numbers with no padding.
unsafe impl Growable for fmha_rope {}

impl fmha_rope {
    fn rope(&self) -> Result<Rope> {
        let pairing =
            if flag("interleaved", self.interleaved)? { Rope::interleaved } else { Rope::halves };
        let rope = pairing(self.dim, self.positions).with_first_column(self.first_column);
        let rope =
            if self.table_stride == 0 { rope } else { rope.with_table_stride(self.table_stride) };
        Ok(if flag("f32_tables", self.f32_tables)? { rope.with_f32_tables() } else { rope })
    }
}

// SAFETY: it begins with its size, and the rest is addresses and numbers with no padding.
unsafe impl Growable for fmha_append {}

impl fmha_append {
    fn pointers(&self) -> Result<AppendPointers> {
        if !self.slots.is_null() && !self.slots_64.is_null() {
            return Err(Failure::invalid("slots_64", "given", "NULL beside slots"));
        }
        let mut pointers = AppendPointers::new(
            self.tokens,
            address(self.new_k),
            address(self.new_v),
            address(self.slots) | address(self.slots_64),
            address(self.k),
            address(self.v),
        );
        pointers.new_k_strides = self.new_k_strides.get("new_k_strides")?;
        pointers.new_v_strides = self.new_v_strides.get("new_v_strides")?;
        pointers.k_scale = address(self.k_scale);
        pointers.v_scale = address(self.v_scale);
        pointers.slots_are_i64 = !self.slots_64.is_null();
        pointers.q = address(self.q);
        pointers.cos = address(self.cos);
        pointers.sin = address(self.sin);
        pointers.positions = address(self.positions);
        pointers.kv_lens = address(self.kv_lens);
        pointers.page_table = address(self.page_table);
        pointers.page_offsets = address(self.page_offsets);
        pointers.last_page_lens = address(self.last_page_lens);
        pointers.cu_seqlens_q = address(self.cu_seqlens_q);
        pointers.k_pe = address(self.k_pe);
        pointers.k_token_scales = address(self.k_token_scales);
        pointers.v_token_scales = address(self.v_token_scales);
        pointers.new_k_pe = address(self.new_k_pe);
        pointers.new_k_pe_strides = self.new_k_pe_strides.get("new_k_pe_strides")?;
        Ok(pointers)
    }
}

/// Loads the kernel that writes the cache that a problem reads, unless its V is transposed or its
/// queries are int8. Do so before capturing a graph.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_appender_create(
    device: *const fmha_device,
    problem: *const fmha_problem,
    appender: *mut *mut fmha_appender,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("appender", appender, || {
            let device = &borrow("device", device)?.0;
            Ok(fmha_appender(device.appender(&fmha_problem::parse(problem)?)?))
        })
    })
}

/// The same for an appender that also applies RoPE to the new keys, and to the queries if a run gives those.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_appender_create_with_rope(
    device: *const fmha_device,
    problem: *const fmha_problem,
    rope: *const fmha_rope,
    appender: *mut *mut fmha_appender,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        create("appender", appender, || {
            let plain = borrow("device", device)?.0.appender(&fmha_problem::parse(problem)?)?;
            Ok(fmha_appender(plain.with_rope(fmha_rope::read("rope", rope)?.rope()?)?))
        })
    })
}

/// Queues the append on a stream. It only launches a kernel, so a graph can capture it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_appender_run(
    appender: *const fmha_appender,
    stream: *mut c_void,
    append: *const fmha_append,
) -> fmha_status {
    // SAFETY: the crate's contract.
    guard(|| unsafe {
        let appender = &borrow("appender", appender)?.0;
        Ok(appender.run_raw(stream, &fmha_append::read("append", append)?.pointers()?)?)
    })
}

/// Releases an appender, or does nothing with NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fmha_appender_destroy(appender: *mut fmha_appender) {
    // SAFETY: the crate's contract.
    guard(|| unsafe { destroy(appender) });
}
