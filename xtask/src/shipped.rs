//! The compressed PTX that ships inside the host crate.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::PathBuf;

use anyhow::Result;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use fmha_abi::KERNELS;

use crate::root;

/// Whether `ptx` is what ships for the kernel. Texts are compared, since compressors may differ.
pub fn is_current(name: &str, ptx: &str) -> bool {
    let shipped = File::open(path(name)).and_then(|file| io::read_to_string(GzDecoder::new(file)));
    shipped.is_ok_and(|shipped| shipped == ptx)
}

/// Ships `ptx`. The gzip header holds no name or time, so the same text gives the same file.
pub fn write(name: &str, ptx: &str) -> Result<()> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(ptx.as_bytes())?;
    fs::create_dir_all(folder())?;
    Ok(fs::write(path(name), encoder.finish()?)?)
}

/// The shipped modules that belong to no kernel in the list.
pub fn stale_files() -> Result<Vec<PathBuf>> {
    if !folder().exists() {
        return Ok(Vec::new());
    }
    let mut stale = Vec::new();
    for entry in fs::read_dir(folder())? {
        let file = entry?.path();
        let is_module = file.extension().is_some_and(|extension| extension == "gz");
        if is_module && KERNELS.iter().all(|kernel| path(kernel.name) != file) {
            stale.push(file);
        }
    }
    Ok(stale)
}

fn folder() -> PathBuf {
    root().join("host/ptx")
}

fn path(name: &str) -> PathBuf {
    folder().join(format!("{name}.ptx.gz"))
}
