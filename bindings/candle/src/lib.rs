//! The functions of `candle-flash-attn`, on the kernels of [`fmha`], and a [`PagedCache`] for what they lack:
//! appending, CSR tables, sinks and FP8 scales.
//!
//! Each function computes `softmax(softmax_scale * Q K^T) V` on the stream of `q`'s device, and
//! returns a contiguous tensor of `q`'s shape and type. There is no backward pass.
//!
//! | argument | meaning |
//! |---|---|
//! | `q`, `k`, `v` | all f16 or all bf16, or `k` and `v` both f8e4m3. The last axis is contiguous, and a multiple of 8 up to 512. `k` and `v` may have fewer heads, which divide `q`'s |
//! | `causal` | query `i` of `Sq` stands at `p = i + Sk - Sq` among `Sk` keys, and sees keys `j <= p` |
//! | `window_size_left`, `window_size_right` | it sees `p - left <= j <= p + right`; `None` is unbounded |
//! | `alibi_slopes` | f32 `(heads)`; scores lose `slope * abs(p - j)` |
//! | `softcap` | scaled scores become `softcap * tanh(score / softcap)`; 0 or less is no cap |
//! | `seqlens_q`, `seqlens_k` | u32 `(batch + 1)`: cumulative lengths, as in `0, 3, 10` |
//! | `max_seqlen_q`, `max_seqlen_k` | hints of the longest sequence, which is right even if it is longer |
//!
//! A query that sees no key gives zeros.

// The signatures are those of candle-flash-attn.
#![allow(clippy::too_many_arguments)]
// Without CUDA there is nothing to run a call on, except in tests.
#![cfg_attr(not(any(feature = "cuda", test)), allow(dead_code))]

mod append;
mod arguments;
mod call;
#[cfg(feature = "cuda")]
mod cuda;
mod dense;
mod latent;
mod op;
mod options;
mod paged;
mod prefix_mask;
mod recent;
#[cfg(test)]
mod tests;
mod varlen;

pub use dense::{
    flash_attn, flash_attn_alibi, flash_attn_alibi_windowed, flash_attn_alibi_windowed_softcap,
    flash_attn_windowed,
};
pub use latent::{LatentCache, SlotLists};
pub use options::FlashAttn;
pub use paged::{BlockTable, PagedAttn, PagedCache};
pub use varlen::{
    flash_attn_varlen, flash_attn_varlen_alibi, flash_attn_varlen_alibi_windowed,
    flash_attn_varlen_alibi_windowed_softcap, flash_attn_varlen_paged_windowed,
    flash_attn_varlen_windowed,
};
