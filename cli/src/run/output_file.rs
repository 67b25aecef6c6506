//! Replaces a file all at once or not at all, and never replaces a stream.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{self, Path, PathBuf};

use anyhow::{Result, ensure};
use atomic_write_file::AtomicWriteFile;
use same_file::{Handle, is_same_file};

/// Names for what the shell has opened, which may be a log that is being added to.
const DESCRIPTORS: [&str; 3] = ["/dev/stderr", "/dev/fd", "/proc/self/fd"];

/// Where a result will go.
pub enum OutputFile {
    /// Written through the descriptor that we were given, to share its position in a file.
    Stdout,
    /// A device, a pipe or another descriptor.
    Stream(PathBuf),
    /// With links resolved, so that they are kept.
    Replaced(PathBuf),
}

impl OutputFile {
    /// Finds out whether `path` can be written, before the work that fills it. Changes nothing.
    pub fn prepare(path: &Path, input: &Path) -> Result<Self> {
        let path = if path.try_exists()? {
            let status = fs::metadata(path)?;
            ensure!(!status.is_dir(), "it is a directory");
            if !status.is_file() {
                return Ok(Self::Stream(path.to_owned()));
            }
            ensure!(!is_same_file(path, input)?, "it is the input file");
            if Handle::from_path(path)? == Handle::stdout()? {
                return Ok(Self::Stdout);
            }
            // A rename asks only the directory. The mode is asked too, since root may open anything.
            ensure!(!status.permissions().readonly(), "it is read-only");
            open_to_append(path)?;
            if DESCRIPTORS.iter().any(|name| path.starts_with(name)) {
                return Ok(Self::Stream(path.to_owned()));
            }
            fs::canonicalize(path)?
        } else {
            ensure!(!path.is_symlink(), "it is a link to a file that does not exist");
            ensure!(!path.to_string_lossy().ends_with(path::is_separator), "it names a directory");
            path::absolute(path)?
        };
        let directory = path.parent().unwrap_or(&path);
        ensure!(directory.is_dir(), "there is no directory {}", directory.display());
        AtomicWriteFile::open(&path)?.discard()?;
        Ok(Self::Replaced(path))
    }

    pub fn write(&self, bytes: &[u8]) -> Result<()> {
        match self {
            Self::Stdout => io::stdout().write_all(bytes).and_then(|()| io::stdout().flush())?,
            Self::Stream(path) => open_to_append(path)?.write_all(bytes)?,
            Self::Replaced(path) => {
                let mut file = AtomicWriteFile::open(path)?;
                file.write_all(bytes)?;
                file.commit()?;
            }
        }
        Ok(())
    }
}

fn open_to_append(path: &Path) -> io::Result<File> {
    File::options().append(true).open(path)
}
