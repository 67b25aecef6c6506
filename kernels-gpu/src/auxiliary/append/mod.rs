//! All that comes between the QKV projection and attention: RoPE on Q and K, and the writing of the new keys and
//! values into their slots of the cache, in its format.
//!
//! A warp has some rows of one token's Q, K or V, and each lane has one or two *pieces* of a row.

mod rope;
mod token;

use fmha_abi::{AUXILIARY_THREADS, AppendParams, NewRows};

use self::rope::Piece;
use self::token::Token;
use crate::arch::element::{Bf16, Element, F16};
use crate::arch::{cta, global, math, pdl, warp};
use crate::kv::format::{CacheFormat, NewPiece, with_format};
use crate::kv::scale;
use crate::tile::VECTOR_BYTES;

/// The kernel.
pub unsafe fn run(params: &AppendParams) {
    let own_warp = cta::index() * (AUXILIARY_THREADS / warp::LANES) + warp::index();
    let (token, part) = params.warps.div_rem(own_warp);
    pdl::launch_dependents();
    pdl::wait();
    if token >= params.tokens {
        return;
    }
    let (is_q, rows, part) = match part.checked_sub(params.q.warps) {
        None => (true, params.q, part),
        Some(part) if part < params.k.warps => (false, params.k, part),
        Some(part) => (false, params.v, part - params.k.warps),
    };
    // SAFETY: the token exists, and these are its rows.
    unsafe {
        match params.from_f16 {
            0 => write::<Bf16>(params, is_q, &rows, token, part),
            _ => write::<F16>(params, is_q, &rows, token, part),
        }
    }
}

/// The work of warp number `part` of those that have the `rows` of token number `index`.
///
/// # Safety
/// The token exists, and the rows are the parameters' own.
unsafe fn write<E: Element>(
    params: &AppendParams,
    is_q: bool,
    rows: &NewRows,
    index: u32,
    part: u32,
) {
    let thread = part * warp::LANES + warp::lane();
    let (head, lane) = (thread >> rows.lanes_log2, thread & ((1 << rows.lanes_log2) - 1));
    let (outer, query) = params.q_len.div_rem(index);
    let from = if is_q { rows.from.at(outer, query, head) } else { rows.from.at(0, index, head) };
    let exists = |vector: u32| (head < rows.heads) & (vector < rows.vectors);
    let load = |piece: Piece| {
        piece.vectors.map(|vector| {
            let address = from + u64::from(vector * VECTOR_BYTES);
            // SAFETY: the row has that vector.
            unsafe { global::load_u32x4_if::<false>(exists(vector), address) }
        })
    };

    // The first piece is on its way while the token is looked up.
    let piece_at = |number| Piece::new(&params.rope, rows.first_turning, number);
    let (mut number, mut vectors) = (lane, load(piece_at(lane)));
    // SAFETY: the caller's promise.
    let token = unsafe { Token::find(params, index) };
    loop {
        math::keep_rolled();
        let piece = piece_at(number);
        // SAFETY: the tables are among the parameters.
        vectors = unsafe { piece.rotate::<E>(&params.rope, token.position, vectors) };
        let slot = if is_q { Some([outer, query]) } else { token.slot };
        if let Some([page, row]) = slot {
            let own = head.min(rows.heads - 1);
            // SAFETY: the slot is in its tensor, and the sequence and the head exist.
            unsafe {
                let piece = NewPiece {
                    row: rows.to.at(page, row, head),
                    side: rows.side.at(page, row, head),
                    scale: scale::load(&rows.scale, token.sequence, own),
                    lanes: 1 << rows.lanes_log2,
                    vectors: piece.vectors,
                    exists: piece.vectors.map(exists),
                    values: if is_q & token.is_bad { [[rope::NAN; 4]; 2] } else { vectors },
                };
                with_format!(rows.format, [Half, BlockScaled, E4m3], F => F::store::<E>(params, piece));
            }
        }
        number += warp::LANES;
        if 2 * number >= rows.vectors {
            return;
        }
        vectors = load(piece_at(number));
    }
}
