//! The values of a generated Q or cache, in their type.

use anyhow::Result;
use fmha::{DType, Device};
use fmha_conformance::narrow;

use super::random::Noise;
use crate::limits;
use crate::tensors::{DeviceElements, Elements};

/// A row's place in a tensor, and what takes the place of the noise in its first element.
#[derive(Clone, Copy)]
pub struct Row {
    pub start: usize,
    pub first: Option<f64>,
}

/// The noise from `offset` on, rounded to a float type.
pub struct Values {
    dtype: DType,
    offset: usize,
    /// E4m3 takes the low byte.
    bits: Noise<u16>,
}

impl Values {
    pub fn new(dtype: DType, offset: usize) -> Self {
        Self { dtype, offset, bits: Noise::new(|value| narrow(dtype, value)) }
    }

    /// The first `dim` elements of each of `rows`, end to end.
    pub fn gather(&self, rows: &[Row], dim: usize) -> Result<Elements> {
        let mut bits = limits::zeroed(rows.len() * dim)?;
        for (elements, row) in bits.chunks_mut(dim).zip(rows) {
            self.bits.read(self.offset + row.start, elements);
            elements[0] = row.first.map_or(elements[0], |first| narrow(self.dtype, first as f32));
        }
        self.elements(bits)
    }

    /// A tensor of `len` elements that is all noise. The device fills it by itself.
    pub fn upload(&self, device: &Device, len: usize) -> Result<DeviceElements> {
        Ok(match self.dtype {
            DType::E4m3 => {
                let bytes = self.bits.map(|bits| bits as u8);
                DeviceElements::Bytes(bytes.upload(device, self.offset, len)?)
            }
            _ => DeviceElements::Halves(self.bits.upload(device, self.offset, len)?),
        })
    }

    /// The same with the first elements of `rows` replaced, which is made on the host.
    pub fn upload_with(
        &self,
        device: &Device,
        len: usize,
        rows: impl Iterator<Item = Row>,
    ) -> Result<DeviceElements> {
        let mut bits = limits::zeroed(len)?;
        self.bits.read(self.offset, &mut bits);
        for Row { start, first } in rows {
            bits[start] = first.map_or(bits[start], |first| narrow(self.dtype, first as f32));
        }
        Ok(self.elements(bits)?.upload(device)?)
    }

    fn elements(&self, bits: Vec<u16>) -> Result<Elements> {
        Ok(match self.dtype {
            DType::E4m3 => Elements::Bytes(limits::collect(bits.iter().map(|&bits| bits as u8))?),
            _ => Elements::Halves(bits),
        })
    }
}
