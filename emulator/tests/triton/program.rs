//! Gives a compiled program its inputs, and works out what it should make of them.

use std::fs::File;
use std::io::read_to_string;

use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use flate2::read::GzDecoder;
use fmha_driver::{DevicePtr, Driver, Launch, Result, Stream};
use fmha_emulator::{Chip, Config, Emulator};
use half::{bf16, f16};

use crate::forms::{Form, Major};

const LAUNCH: Launch = Launch {
    blocks: 1,
    cluster: 1,
    threads: 128,
    shared_bytes: 1 << 17,
    pdl: fmha_driver::Pdl::Off,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Element {
    F16,
    Bf16,
}

pub struct Program {
    pub ptx: String,
    pub form: Form,
    pub depth: usize,
}

/// Small integers, so that every sum is exact, with no period that a wrong stride could hide in.
fn noise(index: usize) -> f32 {
    let mixed = (index as u32).wrapping_mul(0x9e37_79b9);
    ((mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 28) as f32 - 8.0
}

fn a(row: usize, k: usize) -> f32 {
    noise(row << 8 | k)
}

fn b(k: usize, column: usize) -> f32 {
    noise(1 << 20 | column << 8 | k)
}

fn row_major<T>(rows: usize, columns: usize, value: impl Fn(usize, usize) -> T) -> Vec<T> {
    (0..rows * columns).map(|at| value(at / columns, at % columns)).collect()
}

impl Program {
    pub fn read(name: &str, form: Form, depth: usize) -> Self {
        let path = format!("{}/triton/ptx/{name}.ptx.gz", env!("CARGO_MANIFEST_DIR"));
        Self {
            ptx: read_to_string(GzDecoder::new(File::open(path).unwrap())).unwrap(),
            form,
            depth,
        }
    }

    /// The name of its function in `programs.py`.
    fn entry(&self) -> &str {
        self.ptx.split_once(".entry ").and_then(|(_, rest)| rest.split('(').next()).unwrap()
    }

    pub fn expected(&self) -> Vec<f32> {
        let rescales = self.entry().starts_with("rescaled");
        row_major(self.form.m, self.form.n, |row, column| {
            let product: f32 = (0..self.depth).map(|k| a(row, k) * b(k, column)).sum();
            if rescales { product * (2 + column) as f32 } else { product }
        })
    }

    pub fn run(&self, seed: u64) -> Result<Vec<f32>> {
        let Form { ctas, m, n, .. } = self.form;
        let launch = Launch { blocks: ctas, cluster: ctas, ..LAUNCH };
        let device = Emulator::new(Config { chip: Chip::Sm100, seed, ..Config::default() });
        let kernel = device.load(&self.ptx, self.entry())?;
        let left = self.upload(&device, &row_major(m, self.depth, a))?;
        let right = match self.form.b {
            Major::K => row_major(n, self.depth, |column, k| b(k, column)),
            Major::Mn => row_major(self.depth, n, b),
        };
        let right = self.upload(&device, &right)?;
        let mut results = vec![0.0; m * n];
        let out = device.alloc(size_of_val(&results[..]))?;
        // Triton adds two pointers to scratch space, which these programs do not use.
        let params = [left, right, out, 0, 0];
        // SAFETY: the emulator checks every access.
        unsafe {
            device.launch(kernel, &launch, Stream::default(), &params.each_ref().map(bytes_of))?;
            device.read(out, cast_slice_mut(&mut results))?;
        }
        Ok(results)
    }

    fn upload(&self, device: &Emulator, values: &[f32]) -> Result<DevicePtr> {
        let narrow = |&value: &f32| match self.form.element {
            Element::F16 => f16::from_f32(value).to_bits(),
            Element::Bf16 => bf16::from_f32(value).to_bits(),
        };
        let bits: Vec<u16> = values.iter().map(narrow).collect();
        let address = device.alloc(size_of_val(&bits[..]))?;
        // SAFETY: the emulator checks every access.
        unsafe { device.write(address, cast_slice(&bits))? };
        Ok(address)
    }
}
