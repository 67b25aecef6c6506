//! What is fixed when a kernel is compiled.

use fmha_abi::Tiling;

use crate::attention::element::Element;
use crate::pipeline::tile::Tile;

/// One line of the kernel list, as a type.
pub trait Variant {
    /// The type of Q, K, V and the output.
    type Element: Element;
    /// The sizes of tiles.
    const TILING: Tiling;
    /// Whether V is stored with keys along its rows.
    const V_TRANSPOSED: bool;

    /// The Q tile at `address`.
    #[inline(always)]
    fn queries(address: u32) -> Tile {
        Tile { address, rows: Self::TILING.query_rows(), columns: Self::TILING.dim }
    }

    /// The K tile at `address`.
    #[inline(always)]
    fn keys(address: u32) -> Tile {
        Tile { address, rows: Self::TILING.keys, columns: Self::TILING.dim }
    }

    /// The V tile at `address`.
    #[inline(always)]
    fn values(address: u32) -> Tile {
        let keys = Self::keys(address);
        if Self::V_TRANSPOSED {
            Tile { address, rows: keys.columns, columns: keys.rows }
        } else {
            keys
        }
    }
}
