//! Replaces a file all at once or not at all.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use tempfile::NamedTempFile;

/// Where a result will go.
pub struct OutputFile {
    path: PathBuf,
    /// A device or a pipe, such as `/dev/stdout`: it must be written to, never replaced.
    is_stream: bool,
}

impl OutputFile {
    /// Finds out whether `path` can be written, before the work that fills it. Changes nothing.
    pub fn prepare(path: &Path, input: &Path) -> Result<Self> {
        let path = match fs::metadata(path) {
            Ok(status) if status.is_file() => fs::canonicalize(path)?,
            Ok(status) => {
                ensure!(!status.is_dir(), "it is a directory");
                return Ok(Self { path: path.to_owned(), is_stream: true });
            }
            Err(_) => std::path::absolute(path)?,
        };
        ensure!(fs::canonicalize(input).ok().as_ref() != Some(&path), "it is the input file");
        let output = Self { path, is_stream: false };
        output.temporary()?;
        Ok(output)
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        if self.is_stream {
            return Ok(fs::write(&self.path, bytes)?);
        }
        let mut temporary = self.temporary()?;
        temporary.write_all(bytes)?;
        if let Ok(replaced) = fs::metadata(&self.path) {
            temporary.as_file().set_permissions(replaced.permissions())?;
        }
        temporary.persist(&self.path).map_err(|failure| failure.error)?;
        Ok(())
    }

    /// A file beside the target, since a rename cannot cross file systems.
    fn temporary(&self) -> Result<NamedTempFile> {
        let directory = self.path.parent().unwrap_or(&self.path);
        ensure!(directory.is_dir(), "there is no directory {}", directory.display());
        // Opened by hand to get the usual permissions: tempfile's own are for the owner alone.
        let create = |path: &Path| fs::File::create_new(path);
        Ok(tempfile::Builder::new().prefix(".fmha").make_in(directory, create)?)
    }
}
