//! One `tcgen05.mma`: where its operands lie, and its arithmetic.
//!
//! A row of D or A is a lane. With 128 rows it is the lane of that number. With 64, each quarter of
//! the lanes has 16 rows, in its first half or its second. A column holds two elements of A.
//!
//! In a pair, each block has 64 rows of A and D, and half of B's columns. The first 64 lanes of its D have
//! the columns from the first block's B, and the other 64 those from the second's.

use super::descriptor::{Form, shared_matrix};
use super::history::{BAND_LANES, Region};
use crate::machine::matrix::Matrix;
use crate::memory::{SharedMemory, TENSOR_LANES, TensorMemory, TensorPlace};
use crate::numeric::Half;
use crate::program::{TensorMma, TensorMmaInput};
use crate::registers::{LANES, Registers};
use crate::simd::{DEPTH, vectorized};

type Result<T> = std::result::Result<T, String>;

/// A row of A, as pairs of elements.
type Pairs = [u32; DEPTH / 2];
/// Eight columns of B, depth by depth.
type Strip = [[f32; 8]; DEPTH];

pub struct Product {
    /// That of one block's A and B.
    form: Form,
    is_pair: bool,
    d: TensorPlace,
    a: Input,
    b: Matrix,
    accumulate: bool,
}

enum Input {
    Tensor { column: usize },
    Shared(Matrix),
}

impl Product {
    /// Reads the operands that one thread gives.
    pub fn new(mma: &TensorMma, registers: &Registers, lane: usize, blocks: usize) -> Result<Self> {
        let is_pair = blocks > 1;
        let form = Form::decode(registers.words(mma.instruction_descriptor)[lane], is_pair)?;
        let matrix = |row, transposed| shared_matrix(registers.read::<u64>(row)[lane], transposed);
        let d = TensorPlace::from(mma.d.in_lane(registers, lane));
        if d.lane != 0 && (d.lane, form.rows) != (BAND_LANES, 64) {
            return Err(format!("misaligned access: D cannot start at lane {}", d.lane));
        }
        let a = match mma.a {
            TensorMmaInput::Shared { descriptor } => {
                Input::Shared(matrix(descriptor, form.a_transposed)?)
            }
            TensorMmaInput::Tensor(_) if is_pair => {
                return Err("A in tensor memory is not emulated for a pair".into());
            }
            TensorMmaInput::Tensor(_) if form.a_transposed => {
                return Err("A cannot be transposed in tensor memory".into());
            }
            TensorMmaInput::Tensor(address) => {
                let TensorPlace { lane, column } = address.in_lane(registers, lane).into();
                if lane != d.lane {
                    return Err(format!("A starts at lane {lane}, but D at lane {}", d.lane));
                }
                Input::Tensor { column }
            }
        };
        let b = matrix(mma.b_descriptor, form.b_transposed)?;
        let form = Form { rows: form.rows / blocks, columns: form.columns / blocks, ..form };
        Ok(Self { form, is_pair, d, a, b, accumulate: registers.words(mma.accumulate)[lane] != 0 })
    }

    pub fn d_region(&self) -> Region {
        self.region(self.d.column, self.form.columns)
    }

    pub fn a_region(&self) -> Option<Region> {
        let Input::Tensor { column } = self.a else { return None };
        Some(self.region(column, DEPTH / 2))
    }

    fn region(&self, first: usize, columns: usize) -> Region {
        let rows = (0..self.form.rows).step_by(BAND_LANES);
        let bands = match self.is_pair {
            true => u16::MAX,
            false => rows.fold(0, |bands, row| bands | 1 << (self.lane_of(row) / BAND_LANES)),
        };
        Region { bands, columns: first..first + columns }
    }

    #[inline(always)]
    fn lane_of(&self, row: usize) -> usize {
        if self.is_pair || self.form.rows == TENSOR_LANES {
            return row;
        }
        self.d.lane + row / BAND_LANES * LANES + row % BAND_LANES
    }

    /// On the memories of each block of the group.
    pub fn run(&self, shared: &[SharedMemory], memories: &mut [TensorMemory]) -> Result<()> {
        for (own, memory) in shared.iter().zip(memories) {
            let a = self.read_a(own, memory)?;
            for (member, with_b) in shared.iter().enumerate() {
                let first_lane = member * self.form.rows;
                // Once for each format, so that no loop has to ask.
                match self.form.format {
                    Half::F16 => vectorized(
                        #[inline(always)]
                        || self.multiply(Half::F16, &a, with_b, memory, first_lane),
                    ),
                    Half::Bf16 => vectorized(
                        #[inline(always)]
                        || self.multiply(Half::Bf16, &a, with_b, memory, first_lane),
                    ),
                }?;
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn multiply(
        &self,
        format: Half,
        a: &[Pairs],
        shared: &SharedMemory,
        memory: &mut TensorMemory,
        first_lane: usize,
    ) -> Result<()> {
        let mut b = vec![Strip::default(); self.form.columns / 8];
        for (index, strip) in b.iter_mut().enumerate() {
            let cores = self.b.read_strip(shared, index, true)?;
            widen(format, cores.as_flattened().as_flattened(), strip.as_flattened_mut());
        }

        let d = memory.holding(&self.d_region().columns)?;
        // The last row's sums. A decode kernel pads a few rows to 64, so most rows repeat the one
        // before and need no arithmetic.
        let (mut before, mut after) = (vec![0; self.form.columns], vec![0; self.form.columns]);
        for (row, pairs) in a.iter().enumerate() {
            let sums =
                &mut d.lane(first_lane + self.lane_of(row), self.d.column)[..self.form.columns];
            if !self.accumulate {
                sums.fill(0);
            }
            if row == 0 || *pairs != a[row - 1] || *sums != *before {
                before.copy_from_slice(sums);
                after.copy_from_slice(sums);
                let mut factors = [0.0; DEPTH];
                widen(format, pairs, &mut factors);
                add_products(&factors, &b, bytemuck::cast_slice_mut(&mut after));
            }
            sums.copy_from_slice(&after);
        }
        Ok(())
    }

    #[inline(always)]
    fn read_a(&self, shared: &SharedMemory, memory: &mut TensorMemory) -> Result<Vec<Pairs>> {
        let mut rows = vec![Pairs::default(); self.form.rows];
        match &self.a {
            &Input::Tensor { column } => {
                let a = memory.holding(&(column..column + DEPTH / 2))?;
                for (row, pairs) in rows.iter_mut().enumerate() {
                    pairs.copy_from_slice(&a.lane(self.lane_of(row), column)[..DEPTH / 2]);
                }
            }
            Input::Shared(a) => {
                for (strip, rows) in rows.chunks_exact_mut(8).enumerate() {
                    let [left, right] = a.read_strip(shared, strip, false)?;
                    for (line, pairs) in rows.iter_mut().enumerate() {
                        *pairs = bytemuck::must_cast([left[line], right[line]]);
                    }
                }
            }
        }
        Ok(rows)
    }
}

#[inline(always)]
fn widen(format: Half, pairs: &[u32], values: &mut [f32]) {
    for (value, &bits) in values.iter_mut().zip(bytemuck::cast_slice::<_, u16>(pairs)) {
        *value = format.widen(bits.into());
    }
}

/// Adds in order of depth, as the other products do.
#[inline(always)]
fn add_products(a: &[f32; DEPTH], b: &[Strip], sums: &mut [[f32; 8]]) {
    for (sums, strip) in sums.iter_mut().zip(b) {
        let mut running = *sums;
        for (a, b) in a.iter().zip(strip) {
            for column in 0..8 {
                running[column] = a.mul_add(b[column], running[column]);
            }
        }
        *sums = running;
    }
}
