//! Reads a safetensors file. Opening reads only the header, so that a file can be refused before
//! any memory is spent on its tensors.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use bytemuck::Pod;
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use crate::limits;
use crate::tensors::Elements;

/// The file starts with the header's length, as a little-endian `u64`.
const PREFIX_BYTES: u64 = 8;
const MAX_HEADER_BYTES: u64 = 16 << 20;

/// A safetensors file whose header agrees with its size.
pub struct InputFile {
    file: File,
    header: Metadata,
    data_start: u64,
}

/// One tensor of an [`InputFile`], not yet read.
#[derive(Clone, Copy)]
pub struct Entry<'a> {
    pub name: &'static str,
    info: &'a TensorInfo,
    source: &'a InputFile,
}

impl InputFile {
    pub fn open(path: &Path) -> Result<Self> {
        // Asked before opening, because opening a named pipe waits for its writer.
        let status = fs::metadata(path)?;
        ensure!(status.is_file(), "not a regular file");
        let size = status.len();
        ensure!(size > PREFIX_BYTES, "truncated: {size} bytes are too few for a safetensors file");

        let mut file = File::open(path)?;
        let mut prefix = [0; PREFIX_BYTES as usize];
        file.read_exact(&mut prefix)?;
        let header_bytes = u64::from_le_bytes(prefix);
        ensure!(
            header_bytes <= MAX_HEADER_BYTES,
            "not a safetensors file: its first 8 bytes should give a header length of at most {}",
            limits::size(MAX_HEADER_BYTES as usize)
        );
        let data_start = PREFIX_BYTES + header_bytes;
        ensure!(size >= data_start, "truncated: {size} bytes, and its header takes {data_start}");

        let mut json = vec![0; header_bytes as usize];
        file.read_exact(&mut json)?;
        let header: Metadata = serde_json::from_slice(&json).context("bad safetensors header")?;
        let promised = data_start.saturating_add(header.data_len() as u64);
        ensure!(size >= promised, "truncated: {size} bytes, and its header describes {promised}");
        ensure!(size == promised, "{} stray bytes follow the last tensor", size - promised);
        Ok(Self { file, header, data_start })
    }

    /// The names of all tensors, in alphabetical order.
    pub fn names(&self) -> Vec<String> {
        let mut names = self.header.offset_keys();
        names.sort();
        names
    }

    /// The size of all tensors together.
    pub fn tensor_bytes(&self) -> usize {
        self.header.data_len()
    }

    pub fn get(&self, name: &'static str) -> Option<Entry<'_>> {
        self.header.info(name).map(|info| Entry { name, info, source: self })
    }
}

impl<'a> Entry<'a> {
    pub fn dtype(&self) -> Dtype {
        self.info.dtype
    }

    pub fn shape(&self) -> &'a [usize] {
        &self.info.shape
    }

    pub fn bytes(&self) -> usize {
        let (start, end) = self.info.data_offsets;
        end - start
    }

    /// The shape, which must have `RANK` axes. `axes` names them for the error.
    pub fn extents<const RANK: usize>(&self, axes: &str) -> Result<[usize; RANK]> {
        self.shape().try_into().map_err(|_| self.wrong_shape(axes))
    }

    /// The error for a tensor that should have had the shape `expected`.
    pub fn wrong_shape(&self, expected: &str) -> anyhow::Error {
        anyhow!("`{}` has shape {:?}, and must be {expected}", self.name, self.shape())
    }

    /// The error for a tensor that should have had the type `expected`.
    pub fn wrong_type(&self, expected: &str) -> anyhow::Error {
        anyhow!("`{}` has type {}, and must be {expected}", self.name, self.type_name())
    }

    pub fn type_name(&self) -> String {
        self.dtype().to_string().to_lowercase().replace("f8_", "")
    }

    /// Reads Q, K, V or the pool.
    pub fn read_elements(&self) -> Result<Elements> {
        match self.dtype() {
            Dtype::F8_E4M3 | Dtype::I8 | Dtype::U8 => self.read().map(Elements::Bytes),
            _ => self.read().map(Elements::Halves),
        }
    }

    /// Reads the elements as `T`, which has the size of the tensor's type.
    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        let (start, _) = self.info.data_offsets;
        let mut elements = limits::zeroed(self.bytes() / size_of::<T>())?;
        let mut file = &self.source.file;
        file.seek(SeekFrom::Start(self.source.data_start + start as u64))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut elements))
            .with_context(|| format!("cannot read `{}`", self.name))?;
        Ok(elements)
    }
}
