//! The scales of SageAttention, one for each block of tokens.

use fmha_abi::{Scale, Tensor};

use super::scale::Operand;
use crate::arch::{global, math};
use crate::attention::pack_gqa::{Row, ThreadRows};
use crate::kernel::{Kernel, Params};

/// The factor on a token if it `exists`, and else one.
///
/// # Safety
/// If the token `exists`, so do its sequence and head, and `scale` is among the parameters.
pub unsafe fn load_scale(scale: &Scale, exists: bool, [sequence, token, head]: [u32; 3]) -> f32 {
    let index = sequence * scale.outer + head * scale.head + token.unbounded_shr(scale.block_log2);
    // SAFETY: the caller's promise.
    let bits = unsafe { global::load_if::<32>(exists, scale.address + u64::from(index) * 4) };
    if exists { f32::from_bits(bits) } else { 1.0 }
}

/// The factor on a row of Q.
pub fn query_scale(params: &Params, row: Row) -> f32 {
    // SAFETY: the row exists.
    unsafe { load_scale(&params.q_scale, true, row.place()) }
}

/// The factor on a `key` of K or of V, or one if there is no such key.
pub fn key_scale<K: Kernel>(rows: ThreadRows<K>, of: Operand, key: u32) -> f32 {
    let place = [rows.block().sequence(), key, rows.block().kv_head()];
    // SAFETY: the key is one of the sequence's.
    unsafe { load_scale(of.scales(rows.params()), key < rows.keys(), place) }
}

/// The term that K's mean would have added to each `q.k` of a row.
pub fn score_offset(params: &Params, row: Row) -> f32 {
    let offsets = math::opaque_address(params.score_offsets);
    let address = row.address(&Tensor { address: offsets, ..params.lse });
    // SAFETY: if there are offsets, each row has one.
    f32::from_bits(unsafe { global::load_if::<32>(offsets != 0, address) })
}
