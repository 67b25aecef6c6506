//! `cargo xtask lint-kernels`.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};
use regex_lite::Regex;

use crate::kernel_crate::{CHIP_BUILDS, cargo_in_kernel_crate};
use crate::{process, root};

/// The modules of the kernel crate. Each may import only from those before it.
const LAYERS: [&str; 14] = [
    "arch",
    "kernel",
    "tile",
    "pipeline",
    "attention",
    "kv",
    "scheduler",
    "combine",
    "producer",
    "mma_sync",
    "wgmma",
    "tcgen05",
    "auxiliary",
    "entry",
];

/// Runs every check.
pub fn run() -> Result<()> {
    process::run(cargo_in_kernel_crate("fmt").arg("--check"))?;
    for build in CHIP_BUILDS {
        process::run(build.cargo("clippy")?.args(["--", "-D", "warnings"]))?;
    }
    for (index, layer) in LAYERS.iter().enumerate() {
        let module = root().join("kernels-gpu/src").join(layer);
        check_imports(
            &if module.is_dir() { module } else { module.with_extension("rs") },
            &LAYERS[index + 1..],
        )?;
    }
    check_misuse()
}

fn check_imports(path: &Path, later: &[&str]) -> Result<()> {
    if path.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| check_imports(&entry?.path(), later));
    }
    let text = fs::read_to_string(path)?;
    let upward = later.iter().find(|layer| text.contains(&format!("crate::{layer}")));
    ensure!(upward.is_none(), "{} imports {upward:?}, which is a later layer", path.display());
    Ok(())
}

/// The compile-fail tests. The crate builds only for a GPU, where the usual harnesses cannot go.
fn check_misuse() -> Result<()> {
    let source = fs::read_to_string(root().join("kernels-gpu/tests/misuse.rs"))?;
    let marked = (1..)
        .zip(source.lines())
        .filter_map(|(line, text)| Some((line, text.split_once("//~ ")?.1)));
    let expected: BTreeSet<_> = marked.map(|(line, code)| format!("{line} {code}")).collect();

    let output = CHIP_BUILDS[0]
        .cargo("check")?
        .args(["--features=misuse", "--message-format=short"])
        .output()?;
    let messages = String::from_utf8_lossy(&output.stderr);
    let error = Regex::new(r"misuse\.rs:(\d+):\d+: error\[(\w+)\]")?;
    let found: BTreeSet<_> =
        error.captures_iter(&messages).map(|it| format!("{} {}", &it[1], &it[2])).collect();
    ensure!(
        found == expected,
        "misuse.rs should give the errors {expected:?}, but gave:\n{messages}"
    );
    println!("all {} misuses fail to compile", expected.len());
    Ok(())
}
