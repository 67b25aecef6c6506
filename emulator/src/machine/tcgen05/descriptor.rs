//! The descriptors of `tcgen05.mma`. Each bit is either given its meaning or required to be zero.

use std::ops::Range;

use crate::machine::matrix::Matrix;
use crate::numeric::Half;

type Result<T> = std::result::Result<T, String>;

/// What an instruction descriptor of `.kind::f16` says.
#[derive(Clone, Copy)]
pub struct Form {
    pub format: Half,
    pub rows: usize,
    pub columns: usize,
    /// M or N runs along memory, instead of K.
    pub a_transposed: bool,
    pub b_transposed: bool,
}

/// A field of which one value is emulated.
type Fixed = (Range<u32>, u64, &'static str);

const FIXED_IN_INSTRUCTION: [Fixed; 8] = [
    (0..3, 0, "sparsity"),
    (3..4, 0, "saturation"),
    (4..6, 1, "type of D"),
    (6..7, 0, "reserved"),
    (13..15, 0, "negation"),
    (23..24, 0, "reserved"),
    (29..30, 0, "reserved"),
    (30..32, 0, "shift of B"),
];

const FIXED_IN_MATRIX: [Fixed; 7] = [
    (14..16, 0, "reserved"),
    (30..32, 0, "reserved"),
    (46..49, 1, "version"),
    (49..52, 0, "base offset"),
    (52..53, 0, "absolute leading address"),
    (53..61, 0, "reserved"),
    (61..62, 0, "swizzle of 32-byte atoms"),
];

fn field(descriptor: u64, bits: &Range<u32>) -> u64 {
    descriptor >> bits.start & ((1 << bits.len()) - 1)
}

fn require_fixed(name: &str, descriptor: u64, fields: &[Fixed]) -> Result<()> {
    match fields.iter().find(|(bits, value, _)| field(descriptor, bits) != *value) {
        Some((bits, value, meaning)) => Err(format!(
            "{name} descriptor {descriptor:#x}: bits {bits:?} ({meaning}) must be {value}"
        )),
        None => Ok(()),
    }
}

impl Form {
    pub fn decode(descriptor: u32, is_pair: bool) -> Result<Self> {
        require_fixed("instruction", descriptor.into(), &FIXED_IN_INSTRUCTION)?;
        let field = |bits| field(descriptor.into(), &bits) as usize;
        let refuse = |why: String| Err(format!("instruction descriptor {descriptor:#x}: {why}"));
        let format = match (field(7..10), field(10..13)) {
            (0, 0) => Half::F16,
            (1, 1) => Half::Bf16,
            _ => return refuse("A and B must both be f16 or both be bf16".into()),
        };
        let (rows, columns) = (field(24..29) * 16, field(17..23) * 8);
        match (rows, columns) {
            (128, 32..=256) if is_pair && columns.is_multiple_of(32) => {}
            _ if is_pair => {
                return refuse(format!("M = {rows} and N = {columns} are not emulated for a pair"));
            }
            (64, 8..=256) => {}
            (128, 16..=256) if columns.is_multiple_of(16) => {}
            _ => return refuse(format!("there is no shape with M = {rows} and N = {columns}")),
        }
        let (a_transposed, b_transposed) = (field(15..16) == 1, field(16..17) == 1);
        Ok(Self { format, rows, columns, a_transposed, b_transposed })
    }
}

/// Apart from the fixed fields, this is the descriptor of wgmma.
pub fn shared_matrix(descriptor: u64, transposed: bool) -> Result<Matrix> {
    require_fixed("matrix", descriptor, &FIXED_IN_MATRIX)?;
    Matrix::new(descriptor, transposed)
}
