//! Sage's own quantising: int8 Q, int8 K less its mean, e4m3 V, and their scales.
//!
//! The mean needs all of a head's keys, so there are two launches. V needs no mean, and keeps memory
//! busy in the first. Keys that the rules hide from their whole sequence are neither read nor written.
//! With a mask or a bias, a launch before those finds what else is hidden, and that is read as zeros.

mod head;
mod live;
mod mean;
mod scale;
mod tile;

use fmha_abi::{QUANTISE_TOKENS, QuantiseParams, QuantiseStep, Quantised};

use self::head::{Head, Role};
use self::tile::{LANE_COLUMNS, LANE_ROWS, Tile};
use crate::arch::element::Element;
use crate::arch::math::{self, max};
use crate::arch::{cta, e4m3, global, int8, pdl};

/// The kernel, for rows of up to `PANELS` panels.
pub unsafe fn run<E: Element, const PANELS: usize>(params: &QuantiseParams) {
    let index = cta::index();
    pdl::launch_dependents();
    pdl::wait();
    // The sums go first because their CTAs take longest, and then K while L2 still has some of it.
    if params.step == QuantiseStep::FindLiveKeys as u32 {
        live::find::<E>(params, index);
    } else if params.step == QuantiseStep::SumKeys as u32 {
        match index.checked_sub(params.summing.count) {
            None => mean::sum_part::<E, PANELS>(params, index),
            Some(index) => quantise::<E, PANELS>(params, Role::Values, &params.v, index),
        }
    } else {
        match index.checked_sub(params.k.ctas.count) {
            None => quantise::<E, PANELS>(params, Role::Keys, &params.k, index),
            Some(index) => quantise::<E, PANELS>(params, Role::Queries, &params.q, index),
        }
    }
}

/// The work of CTA `index` of those for a tensor. It takes a tile at a time, or all the tiles that share
/// a scale, and then reads those twice.
fn quantise<E: Element, const PANELS: usize>(
    params: &QuantiseParams,
    role: Role,
    tensor: &Quantised,
    index: u32,
) {
    let head = Head::new(params, role, tensor, &tensor.ctas, index);
    let run_tokens = 1 << tensor.block_log2.max(QUANTISE_TOKENS.ilog2());
    let (runs, mut run) = (head.wanted.tiles(run_tokens), head.part);
    if run >= runs.count {
        return;
    }
    if role != Role::Values {
        mean::gather(&head);
    }
    while run < runs.count {
        math::keep_rolled();
        let start = runs.position(run) * run_tokens;
        let end = (start + run_tokens).min(head.span.count);
        let (mut in_run, mut first) = (0.0, start);
        while run_tokens > QUANTISE_TOKENS && first < end {
            math::keep_rolled();
            let tile = Tile::<PANELS>::load::<true>(&head, first);
            let [a, b, c, d] = largest::<E, PANELS>(&head, &tile);
            in_run = max(max(max(a, b), max(c, d)), in_run);
            first += QUANTISE_TOKENS;
        }
        first = start;
        while first < end {
            math::keep_rolled();
            let tile = Tile::<PANELS>::load::<false>(&head, first);
            let largest = largest::<E, PANELS>(&head, &tile).map(|own| max(own, in_run));
            let scales = scale::agree(&head, largest);
            let head = head.after(scales[0].to_bits());
            scale::store(&head, first, scales);
            store_rows::<E, PANELS>(&head, &tile.after(scales[0]), scales);
            first += QUANTISE_TOKENS;
        }
        run += tensor.ctas.parts.get();
    }
}

/// The largest magnitude to quantise in this lane's columns of each of its rows.
fn largest<E: Element, const PANELS: usize>(head: &Head, tile: &Tile<PANELS>) -> [f32; LANE_ROWS] {
    let mut largest = [0.0; LANE_ROWS];
    for panel in 0..PANELS {
        let mean = if head.role == Role::Keys { mean::columns(panel) } else { [0.0; _] };
        for row in 0..LANE_ROWS {
            let values = tile.values::<E>(row, panel);
            for at in 0..LANE_COLUMNS {
                largest[row] = max(largest[row], (values[at] - mean[at]).abs());
            }
        }
    }
    // A hidden key reads as zeros, which the mean would move.
    for row in 0..LANE_ROWS {
        largest[row] = if tile.is_live(row) { largest[row] } else { 0.0 };
    }
    largest
}
fn store_offsets(head: &Head, first: u32, mut offsets: [f32; LANE_ROWS]) {
    for offset in &mut offsets {
        *offset = tile::across_row(*offset, math::add);
    }
    let (token, offset) = tile::deal(first, offsets);
    let to = head.row_in(&head.params.offsets, token);
    // SAFETY: every query has an offset.
    unsafe { global::store_f32_if(token < head.span.count, to, offset) };
}

/// Stores the 8-bit rows, and for queries their products with the mean.
fn store_rows<E: Element, const PANELS: usize>(
    head: &Head,
    tile: &Tile<PANELS>,
    scales: [f32; LANE_ROWS],
) {
    let to = &head.tensor.to;
    let first_row = head.row_in(to, tile::token(tile.first, 0));
    let mut offsets = [0.0; LANE_ROWS];
    for panel in 0..PANELS {
        let mean = if head.role == Role::Values { [0.0; _] } else { mean::columns(panel) };
        let column = tile::column(panel);
        for row in 0..LANE_ROWS {
            let (mut values, factor) =
                (tile.values::<E>(row, panel), math::reciprocal(scales[row]));
            for at in 0..LANE_COLUMNS {
                match head.role {
                    Role::Queries => offsets[row] = math::fma(values[at], mean[at], offsets[row]),
                    Role::Keys => values[at] -= mean[at],
                    Role::Values => {}
                }
            }
            let [a, b, c, d, e, f, g, h] = values;
            let words =
                [to_bytes(head, [a, b, c, d], factor), to_bytes(head, [e, f, g, h], factor)];
            let address = first_row + row as u64 * to.row + u64::from(column);
            let chosen = tile.has(row) & (column < head.tensor.dim);
            // SAFETY: every token within the bounds has a row of `dim` bytes.
            unsafe { global::store_u32x2_if(chosen, address, words) };
        }
    }
    if head.role == Role::Queries {
        store_offsets(head, tile.first, offsets);
    }
}
fn to_bytes(head: &Head, [a, b, c, d]: [f32; 4], factor: f32) -> u32 {
    match head.role {
        Role::Values => e4m3::pack([a * factor, b * factor, c * factor, d * factor]),
        Role::Queries | Role::Keys => int8::pack([a, b, c, d], factor),
    }
}
