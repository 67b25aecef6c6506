//! The kernels that ship in this crate, as compressed PTX.

use std::io::Read;

use flate2::read::GzDecoder;
use fmha_abi::{Chip, DecodeVariant, Element, KernelSpec, Tiling};

/// One kernel's PTX.
#[derive(Debug)]
pub(crate) struct Embedded {
    /// The name of its entry point.
    pub(crate) name: &'static str,
    /// The compute capability that it runs on.
    pub(crate) capability: (u32, u32),
    /// What it computes, in a line.
    pub(crate) summary: &'static str,
    decode: Option<DecodeVariant>,
    gzip: &'static [u8],
}

impl Embedded {
    const fn new(spec: &KernelSpec, summary: &'static str, gzip: &'static [u8]) -> Self {
        let capability = match spec.chip {
            Chip::Sm90 => (9, 0),
        };
        Self { name: spec.name, capability, summary, decode: spec.decode, gzip }
    }

    /// The narrowest decode kernel that serves heads of `dim` columns, with the fewest rows that hold
    /// `rows` or else the most.
    pub(crate) fn decode(
        capability: (u32, u32),
        element: Element,
        dim: u32,
        rows: u32,
        v_transposed: bool,
    ) -> Option<(&'static Self, Tiling)> {
        ALL.iter()
            .filter(|kernel| kernel.capability == capability)
            .filter_map(|&kernel| Some((kernel, kernel.decode?)))
            .filter(|(_, is)| is.element == element && is.v_transposed == v_transposed)
            .map(|(kernel, is)| (kernel, is.tiling))
            .filter(|(_, tiling)| tiling.dim >= dim)
            .min_by_key(|(_, tiling)| (tiling.dim, rows.div_ceil(tiling.rows), tiling.rows))
    }

    pub(crate) fn ptx(&self) -> String {
        let mut text = String::new();
        GzDecoder::new(self.gzip).read_to_string(&mut text).expect("the embedded PTX is intact");
        text
    }
}

macro_rules! summary {
    (Bf16) => { "bf16" };
    (F16) => { "f16" };
    (false) => { "dense or paged cache" };
    (true) => { "dense cache with transposed V" };
}

macro_rules! embed {
    ($($name:ident: $chip:ident, $element:ident, $dim:literal, $rows:literal, $v_transposed:tt;)*) => {
        &[
            $(&Embedded::new(
                &KernelSpec::decode(stringify!($name), Chip::$chip, Element::$element, $dim, $rows, $v_transposed),
                concat!("decode, ", summary!($element), ", dims to ", $dim, ", ", $rows, " rows a block, ", summary!($v_transposed)),
                include_bytes!(concat!("../ptx/", stringify!($name), ".ptx.gz")),
            ),)*
            &READ,
        ]
    };
}

/// Reads memory and does nothing else, to measure bandwidth.
pub(crate) static READ: Embedded = Embedded::new(
    &fmha_abi::READ,
    "reads memory, as a yardstick",
    include_bytes!("../ptx/read_sm90.ptx.gz"),
);

/// Every kernel.
pub(crate) static ALL: &[&Embedded] = fmha_abi::with_decode_kernels!(embed);
