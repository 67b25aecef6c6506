//! Finding the tools that a kernel build needs, and installing the missing ones for the user.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use anyhow::{Context, Result, anyhow, ensure};

use crate::process;

/// Where `rust-src` keeps the standard library, under a sysroot or a conda prefix.
const LIBRARY_IN_PREFIX: &str = "lib/rustlib/src/rust/library";
const LIBRARY_VARIABLE: &str = "FMHA_RUST_SRC";

/// A program that NVIDIA publishes in a Python wheel.
pub struct CudaTool {
    program: &'static str,
    /// The environment variable that names a copy to use instead.
    variable: &'static str,
    wheel: &'static str,
    version: &'static str,
}

/// The assembler. It is pinned because register counts and spills change between versions.
pub const PTXAS: CudaTool = CudaTool {
    program: "ptxas",
    variable: "FMHA_PTXAS",
    wheel: "nvidia-cuda-nvcc",
    version: "13.0.88",
};

/// The disassembler.
pub const NVDISASM: CudaTool = CudaTool {
    program: "nvdisasm",
    variable: "FMHA_NVDISASM",
    wheel: "nvidia-cuda-nvdisasm",
    version: "13.5.76",
};

impl CudaTool {
    /// The path of the program, installed first if need be.
    pub fn locate(&self) -> Result<PathBuf> {
        let Self { program, variable, wheel, version } = self;
        if let Some(path) = env::var_os(variable).map(PathBuf::from) {
            ensure!(path.is_file(), "{variable} is {}, which is not a file", path.display());
            return Ok(path);
        }
        let requirement = format!("{wheel}=={version}");
        let folder = cached(&format!("{wheel}-{version}"), |folder| {
            let mut pip = Command::new("python3");
            pip.args(["-m", "pip", "install", "--no-deps", "--only-binary=:all:", &requirement]);
            process::capture(pip.arg("--target").arg(folder)).map(drop)
        })
        .with_context(|| {
            format!("{program} is missing: set {variable} to it, or let pip install {requirement}")
        })?;
        Ok(folder.join("nvidia/cu13/bin").join(program))
    }
}

/// The `library` folder of this compiler's `rust-src`, installed first if need be.
pub fn rust_library_source() -> Result<PathBuf> {
    if let Some(path) = env::var_os(LIBRARY_VARIABLE).map(PathBuf::from) {
        ensure!(has_core(&path), "{LIBRARY_VARIABLE} is {}, which has no `core`", path.display());
        return Ok(path);
    }
    let sysroot = process::stdout(Command::new("rustc").args(["--print", "sysroot"]))?;
    let in_sysroot = Path::new(sysroot.trim()).join(LIBRARY_IN_PREFIX);
    if has_core(&in_sysroot) {
        return Ok(in_sysroot);
    }

    let version = rust_version()?;
    let cache_name = format!("rust-src-{version}");
    let in_cache = cache_root()?.join(&cache_name).join(LIBRARY_IN_PREFIX);
    if has_core(&in_cache) {
        return Ok(in_cache);
    }

    let mut rustup = Command::new("rustup");
    let Err(rustup_error) = process::capture(rustup.args(["component", "add", "rust-src"])) else {
        return Ok(in_sysroot);
    };
    let from_conda = cached(&cache_name, |prefix| {
        let mut micromamba = Command::new("micromamba");
        micromamba.args(["create", "--yes", "--no-deps", "--channel", "conda-forge", "--prefix"]);
        process::capture(micromamba.arg(prefix).arg(format!("rust-src={version}"))).map(drop)
    });
    from_conda.map(|_| in_cache).map_err(|conda_error| {
        anyhow!(
            "rust-src {version} is missing: set {LIBRARY_VARIABLE} to its `library` folder, or \
             make one of these work\n  {rustup_error:#}\n  {conda_error:#}"
        )
    })
}

fn has_core(library: &Path) -> bool {
    library.join("core/src/lib.rs").is_file()
}

fn rust_version() -> Result<String> {
    let banner = process::stdout(Command::new("rustc").arg("--version"))?;
    banner.split_whitespace().nth(1).map(str::to_owned).context("rustc printed no version")
}

/// The cache's folder `name`, which `install` creates if it is not there.
fn cached(name: &str, install: impl FnOnce(&Path) -> Result<()>) -> Result<PathBuf> {
    let cache = cache_root()?;
    let folder = cache.join(name);
    if !folder.exists() {
        eprintln!("installing {name} in {}", cache.display());
        fs::create_dir_all(&cache)?;
        // Staged, so that an interrupted install is not taken for a whole one.
        let staging = tempfile::tempdir_in(&cache)?;
        let staged = staging.path().join(name);
        install(&staged)?;
        fs::rename(staged, &folder)?;
    }
    Ok(folder)
}

fn cache_root() -> Result<PathBuf> {
    let user_cache = env::var_os("XDG_CACHE_HOME")
        .map(PathBuf::from)
        .filter(|path| path.is_absolute())
        .or_else(|| Some(env::home_dir()?.join(".cache")))
        .context("there is nowhere to keep tools: set XDG_CACHE_HOME or HOME")?;
    Ok(user_cache.join("fmha/tools"))
}
