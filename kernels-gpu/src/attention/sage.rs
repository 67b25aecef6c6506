//! What SageAttention has for each row of int8 queries.

use fmha_abi::{Params, Tensor};

use super::rows::Row;
use super::scales;
use crate::ptx::{global, math};

/// The factor on a row of Q.
#[inline(always)]
pub fn query_scale(p: &Params, row: Row) -> f32 {
    scales::of_token(&p.q_scale, true, [row.sequence, row.token, row.head])
}

/// The term that K's mean would have added to each `q.k` of a row.
#[inline(always)]
pub fn score_offset(p: &Params, row: Row) -> f32 {
    let offsets = math::opaque_address(p.score_offsets);
    let address = row.address(&Tensor { address: offsets, ..p.lse });
    // SAFETY: each row has one.
    f32::from_bits(unsafe { global::load_if::<32>(offsets != 0, address) })
}
