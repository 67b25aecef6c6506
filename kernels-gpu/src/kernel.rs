//! What an attention kernel is given: a [`Kernel`] when it is compiled, and [`Params`] when it is launched.

use core::ops::Deref;

use fmha_abi::Config;

use crate::arch::element::Element;
use crate::arch::tma::TensorMap;

/// One line of a chip's list of kernels, as a type. A test of its `CONFIG` costs nothing.
pub trait Kernel: Copy + 'static {
    /// The type of the output, and of Q, K and V unless they have 8 bits.
    type Element: Element;
    /// All else that is fixed.
    const CONFIG: Config;
}

/// Parameters that the host has checked. Every address that a safe function reads or writes comes from
/// one of these, so it cannot be made up.
pub struct Params(fmha_abi::Params);

impl Params {
    /// # Safety
    /// Each address is zero, or live memory as large as the sizes and strides beside it say.
    pub unsafe fn new(params: fmha_abi::Params) -> Self {
        Self(params)
    }

    /// Whether the queries or the keys have offsets.
    pub fn is_packed(&self) -> bool {
        self.queries.offsets | self.keys.offsets != 0
    }

    /// The same where the queries have none, in a form that lets the compiler see so.
    pub fn with_even_queries(&self) -> Self {
        assert!(self.queries.offsets == 0);
        Self(fmha_abi::Params {
            queries: fmha_abi::Lengths { offsets: 0, ..self.queries },
            ..self.0
        })
    }
}

impl Deref for Params {
    type Target = fmha_abi::Params;

    fn deref(&self) -> &fmha_abi::Params {
        &self.0
    }
}

/// The tensor maps that go with the [`Params`]. One is encoded only if its tensor has a box size there.
#[derive(Clone, Copy)]
pub struct TensorMaps {
    /// Over column, token, head and page.
    pub k: TensorMap,
    /// Likewise; if V is transposed, over token, column, head and sequence.
    pub v: TensorMap,
    /// As for K. If that has two parts there is no pool, and this is the map of its last.
    pub compressed: TensorMap,
    /// Over column, head, token and sequence.
    pub q: TensorMap,
}

#[cfg(not(feature = "tma"))]
impl TensorMaps {
    /// For a chip without TMA.
    pub const NONE: Self = Self {
        k: TensorMap::NONE,
        v: TensorMap::NONE,
        compressed: TensorMap::NONE,
        q: TensorMap::NONE,
    };
}
