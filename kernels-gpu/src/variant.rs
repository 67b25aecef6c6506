//! What is fixed when a kernel is compiled.

use fmha_abi::{Family, Scores, Storage, Tiling};

use crate::attention::element::Element;
use crate::attention::fragment::STEP_COLUMNS;
use crate::pipeline::tile::Tile;

/// One line of the kernel list, as a type.
pub trait Variant {
    /// The type of the output, and of Q, K and V unless they have 8 bits.
    type Element: Element;
    /// The whole line.
    const SPEC: fmha_abi::Variant;
    /// The sizes of tiles.
    const TILING: Tiling = Self::SPEC.tiling;
    /// Whether V is stored with keys along its rows.
    const V_TRANSPOSED: bool = Self::SPEC.v_transposed;
    /// Which scores it computes.
    const SCORES: Scores = Self::SPEC.scores;
    /// Steps in a row of sums. Generic code cannot size an array by it, so kernels are given it too.
    const VALUE_STEPS: usize = (Self::TILING.value_dim / STEP_COLUMNS) as usize;
    /// Steps in a warp's part of a tile's keys, likewise.
    const KEY_STEPS: usize = (Self::TILING.keys / Self::TILING.parts() / STEP_COLUMNS) as usize;

    /// The weight of a row's maximum is 2 to this power while a piece is summed: as much as the type
    /// of the weights holds, less the headroom of a lazy maximum.
    const WEIGHT_EXPONENT: u32 =
        match (Self::TILING.family, Self::TILING.storage, Self::SPEC.element) {
            (Family::EightBit, ..) => 8,
            (_, Storage::Bytes, _) | (Family::Decode, _, fmha_abi::Element::F16) => 15,
            _ => Self::Element::WEIGHT_EXPONENT,
        };

    /// The Q tile at `address`.
    #[inline(always)]
    fn queries(address: u32) -> Tile {
        Tile { address, rows: Self::TILING.query_rows(), columns: Self::TILING.query_words() }
    }

    /// Slab `slab` of K, at `address`. Only a wide head has more than one.
    #[inline(always)]
    fn keys(address: u32, slab: u32) -> Tile {
        Tile { address, rows: Self::TILING.keys, columns: Self::TILING.slab_columns(slab) }
    }

    /// The slab of V at `address`.
    #[inline(always)]
    fn values(address: u32) -> Tile {
        let (keys, value_dim) =
            (Self::TILING.keys, Self::TILING.words(Self::TILING.value_dim) / Self::TILING.slabs());
        let (rows, columns) =
            if Self::V_TRANSPOSED { (value_dim, keys) } else { (keys, value_dim) };
        Tile { address, rows, columns }
    }
}
