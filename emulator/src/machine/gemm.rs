//! The arithmetic of a wgmma, done straight on the registers.
//!
//! Of a warp's 16 rows, lane `l` holds rows `l / 4` and `l / 4 + 8`. Of each 8 columns, it holds
//! `2 * (l % 4)` and the one after. Four registers in a row are those two columns of the upper row,
//! then of the lower. A register of A holds two such columns as a pair.

use super::warp::Warp;
use crate::memory::{CHUNK_BYTES, SharedMemory, swizzle};
use crate::numeric::Half;
use crate::program::{Mma, MmaInput};
use crate::registers::{ALL_LANES, LANES, Registers, Row, per_lane};
use crate::simd::vectorized;

type Result<T> = std::result::Result<T, String>;

const DEPTH: usize = 16;

/// Eight rows of A or columns of B, by depth. Even ones come before odd ones, so that each half is
/// what four adjacent lanes need of B.
type Strip = [[[f32; 4]; 2]; DEPTH];

/// What the warps had in their scalar operands when they issued a wgmma.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Operands {
    pub a_descriptor: u64,
    pub b_descriptor: u64,
    pub accumulate: bool,
}

/// Room for the operands as f32.
#[derive(Default)]
pub struct Gemm {
    b: Vec<Strip>,
    /// For each depth, the value in each lane's row.
    a: [[f32; LANES]; DEPTH],
}

impl Gemm {
    pub fn run(
        &mut self,
        mma: &Mma,
        operands: Operands,
        shared: &SharedMemory,
        warps: &mut [Warp],
    ) -> Result<()> {
        // Once for each format, so that no loop has to ask.
        match mma.format {
            Half::F16 => vectorized(
                #[inline(always)]
                || self.multiply(Half::F16, mma, operands, shared, warps),
            ),
            Half::Bf16 => vectorized(
                #[inline(always)]
                || self.multiply(Half::Bf16, mma, operands, shared, warps),
            ),
        }
    }

    #[inline(always)]
    fn multiply(
        &mut self,
        format: Half,
        mma: &Mma,
        operands: Operands,
        shared: &SharedMemory,
        warps: &mut [Warp],
    ) -> Result<()> {
        let b = Matrix::new(operands.b_descriptor, mma.b.transposed)?;
        self.b.resize(mma.accumulators.len() / 4, Strip::default());
        for (index, strip) in self.b.iter_mut().enumerate() {
            b.read_strip(format, shared, index, strip)?;
        }
        for strip_of_a in 0..2 * warps.len() {
            let (registers, lower) = (&mut warps[strip_of_a / 2].registers, strip_of_a % 2);
            match mma.a {
                MmaInput::Registers(rows) => {
                    self.spread_registers(format, registers, [rows[lower], rows[lower + 2]]);
                }
                MmaInput::Shared(a) => {
                    let mut strip = Strip::default();
                    let a = Matrix::new(operands.a_descriptor, a.transposed)?;
                    a.read_strip(format, shared, strip_of_a, &mut strip)?;
                    self.spread_strip(&strip);
                }
            }
            for (b, rows) in self.b.iter().zip(mma.accumulators.chunks_exact(4)) {
                let rows = [rows[2 * lower], rows[2 * lower + 1]];
                accumulate(&self.a, b, registers, rows, operands.accumulate);
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn spread_strip(&mut self, strip: &Strip) {
        for (spread, rows) in self.a.iter_mut().zip(strip) {
            for (row, lanes) in spread.chunks_exact_mut(4).enumerate() {
                lanes.fill(rows[row % 2][row / 2]);
            }
        }
    }

    #[inline(always)]
    fn spread_registers(&mut self, format: Half, registers: &Registers, rows: [Row; 2]) {
        for (spread, row) in self.a.chunks_exact_mut(DEPTH / 2).zip(rows) {
            let pairs = registers.words(row);
            for odd in 0..2 {
                let values = per_lane(|lane| format.widen(pairs[lane] >> (16 * odd)));
                for holder in 0..4 {
                    spread[2 * holder + odd] = per_lane(|lane| values[lane & !3 | holder]);
                }
            }
        }
    }
}

/// Updates two registers: an even and an odd column in each lane.
#[inline(always)]
fn accumulate(
    a: &[[f32; LANES]; DEPTH],
    b: &Strip,
    registers: &mut Registers,
    [even_row, odd_row]: [Row; 2],
    keep: bool,
) {
    let (mut even, mut odd) = ([0f32; LANES], [0f32; LANES]);
    if keep {
        (even, odd) = (registers.read(even_row), registers.read(odd_row));
    }
    for (a, [b_even, b_odd]) in a.iter().zip(b) {
        for lane in 0..LANES {
            even[lane] = a[lane].mul_add(b_even[lane % 4], even[lane]);
            odd[lane] = a[lane].mul_add(b_odd[lane % 4], odd[lane]);
        }
    }
    registers.write(even_row, even, ALL_LANES);
    registers.write(odd_row, odd, ALL_LANES);
}

/// An operand in shared memory. It is made of 8 x 8 cores, each of eight chunks a line apart.
struct Matrix {
    start: usize,
    leading_offset: usize,
    stride_offset: usize,
    /// The width of a line and of the swizzle.
    line_bytes: usize,
    transposed: bool,
}

impl Matrix {
    fn new(descriptor: u64, transposed: bool) -> Result<Self> {
        if descriptor >> 49 & 7 != 0 {
            return Err("a descriptor with a base offset is not emulated".into());
        }
        let field = |shift: u32| (descriptor >> shift & 0x3fff) as usize * CHUNK_BYTES;
        Ok(Self {
            start: field(0),
            leading_offset: field(16),
            stride_offset: field(32),
            line_bytes: [CHUNK_BYTES, 128, 64, 32][(descriptor >> 62) as usize],
            transposed,
        })
    }

    /// Where the core starts that has the first or second half of a strip's depth.
    #[inline(always)]
    fn core(&self, strip: usize, half: usize) -> usize {
        let Self { start, leading_offset, stride_offset, line_bytes, transposed } = *self;
        if line_bytes == CHUNK_BYTES {
            start + strip * stride_offset + half * leading_offset
        } else if transposed {
            let along = strip * CHUNK_BYTES;
            let (panel, within) = (along >> line_bytes.trailing_zeros(), along & (line_bytes - 1));
            start + panel * leading_offset + within + half * stride_offset
        } else {
            start + strip * stride_offset + half * CHUNK_BYTES
        }
    }

    #[inline(always)]
    fn read_strip(
        &self,
        format: Half,
        shared: &SharedMemory,
        index: usize,
        strip: &mut Strip,
    ) -> Result<()> {
        for (half, depths) in strip.as_chunks_mut::<8>().0.iter_mut().enumerate() {
            let core = self.core(index, half);
            let mut chunks = [[0; 4]; 8];
            for (line, chunk) in chunks.iter_mut().enumerate() {
                *chunk =
                    shared.async_read(swizzle(core + line * self.line_bytes, self.line_bytes))?;
            }
            if !self.transposed {
                chunks = transpose(&chunks);
            }
            for ([even, odd], pairs) in depths.iter_mut().zip(&chunks) {
                for at in 0..4 {
                    (even[at], odd[at]) = (format.widen(pairs[at]), format.widen(pairs[at] >> 16));
                }
            }
        }
        Ok(())
    }
}

/// Transposes a core, whose 16-bit elements are packed in pairs.
#[inline(always)]
fn transpose(core: &[[u32; 4]; 8]) -> [[u32; 4]; 8] {
    let mut transposed = [[0; 4]; 8];
    for down in 0..4 {
        for across in 0..4 {
            let (upper, lower) = (core[2 * down][across], core[2 * down + 1][across]);
            transposed[2 * across][down] = upper & 0xffff | lower << 16;
            transposed[2 * across + 1][down] = upper >> 16 | lower & 0xffff_0000;
        }
    }
    transposed
}
