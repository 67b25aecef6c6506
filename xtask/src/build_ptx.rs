//! `cargo xtask build-ptx`: from the kernels' source to the PTX that ships.

use std::fs;

use anyhow::{Context, Result, ensure};
use fmha_abi::{KERNELS, KernelSpec};
use rayon::prelude::*;

use crate::assemble::Assembler;
use crate::kernel_crate::{CHIP_BUILDS, ChipBuild};
use crate::ptx::CompiledPtx;
use crate::{root, sass, shipped};

/// One mistake in shared code fails dozens of kernels alike, each perhaps at many lines.
const MAX_FAULTS_SHOWN: usize = 6;
const MAX_LINES_OF_A_FAULT: usize = 4;

/// The arguments of `build-ptx`.
#[derive(clap::Args)]
pub struct Options {
    /// Ship nothing, and fail if the shipped PTX is not what the source builds.
    #[arg(long)]
    check: bool,
    /// Write each kernel's SASS beside its PTX, in target/ptx.
    #[arg(long)]
    sass: bool,
    /// Build and ship only the kernels whose names contain this.
    filter: Option<String>,
}

impl Options {
    fn selects(&self, kernel: &KernelSpec) -> bool {
        self.filter.as_ref().is_none_or(|filter| kernel.name.contains(filter))
    }
}

/// Builds every selected kernel, even after one has failed.
pub fn run(options: &Options) -> Result<()> {
    ensure!(KERNELS.iter().any(|kernel| options.selects(kernel)), "no kernel matches the filter");
    let assembler = Assembler::locate()?;
    let mut faults = Vec::new();
    for build in CHIP_BUILDS {
        faults.extend(build_chip(build, &assembler, options)?);
    }
    for file in shipped::stale_files()? {
        if options.check {
            faults.push(format!("{} belongs to no kernel", file.display()));
        } else {
            fs::remove_file(file)?;
        }
    }
    ensure!(faults.is_empty(), "the kernels are not fit to ship\n{}", abridge(&faults));
    Ok(())
}

/// The first lines of the first faults, and a count of the rest.
fn abridge(faults: &[String]) -> String {
    let (shown, rest) = faults.split_at(faults.len().min(MAX_FAULTS_SHOWN));
    let lines = shown.iter().flat_map(|fault| fault.lines().take(MAX_LINES_OF_A_FAULT));
    let more = (!rest.is_empty()).then(|| format!("and {} more", rest.len()));
    lines.chain(more.as_deref()).collect::<Vec<_>>().join("\n")
}

/// Builds the selected kernels of one chip, and returns their faults.
fn build_chip(build: &ChipBuild, assembler: &Assembler, options: &Options) -> Result<Vec<String>> {
    let listed: Vec<_> = KERNELS.iter().filter(|kernel| kernel.chip == build.chip).collect();
    let selected: Vec<_> = listed.iter().filter(|kernel| options.selects(kernel)).collect();
    if selected.is_empty() {
        return Ok(Vec::new());
    }
    let file = build.compile(options.check, options.filter.as_deref().unwrap_or(""))?;
    let text = fs::read_to_string(&file).with_context(|| format!("reading {}", file.display()))?;
    let compiled = CompiledPtx::parse(&text);

    let strays =
        compiled.strays.iter().map(|item| format!("{}: not inlined: {item}", file.display()));
    let unlisted = compiled
        .entry_names()
        .filter(|&name| listed.iter().all(|kernel| kernel.name != name))
        .map(|name| format!("{name}: compiled, but not in fmha_abi::KERNELS"));
    let mut faults: Vec<_> = strays.chain(unlisted).collect();

    println!("{:<44} {:>9} {:>12} {:>9}", build.architecture, "registers", "shared bytes", "lines");
    faults.par_extend(selected.par_iter().filter_map(|kernel| {
        let built = build_kernel(kernel, &compiled, build, assembler, options);
        built.err().map(|fault| format!("{}: {fault:#}", kernel.name))
    }));
    Ok(faults)
}

fn build_kernel(
    kernel: &KernelSpec,
    compiled: &CompiledPtx,
    build: &ChipBuild,
    assembler: &Assembler,
    options: &Options,
) -> Result<()> {
    let name = kernel.name;
    let ptx = compiled.module(kernel).context("in fmha_abi::KERNELS, but not compiled")?;
    let folder = root().join("target/ptx");
    let file = folder.join(format!("{name}.ptx"));
    fs::create_dir_all(folder)?;
    fs::write(&file, &ptx)?;

    let report = assembler.assemble(&file, build.architecture)?;
    let shared_bytes = report.static_shared_bytes + kernel.shared_bytes;
    println!("{name:<44} {:>9} {shared_bytes:>12} {:>9}", report.registers, ptx.lines().count());
    let sass = assembler.disassemble(&file)?;
    if options.sass {
        fs::write(file.with_extension("sass"), &sass)?;
    }
    ensure!(report.faults.is_empty(), "{}", report.faults.join("\n    "));
    let missing = sass::missing(&sass, sass::required_opcodes(kernel));
    ensure!(missing.is_empty(), "its SASS has no {}", missing.join(" and no "));

    if shipped::is_current(name, &ptx) {
        return Ok(());
    }
    ensure!(!options.check, "the shipped PTX is out of date: run `cargo xtask build-ptx`");
    shipped::write(name, &ptx)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_long_faults_are_abridged() {
        assert_eq!(abridge(&["a\nb".to_owned(), "c".to_owned()]), "a\nb\nc");
        let text = abridge(&vec!["line\n".repeat(100); MAX_FAULTS_SHOWN + 50]);
        assert_eq!(text.lines().count(), MAX_FAULTS_SHOWN * MAX_LINES_OF_A_FAULT + 1);
        assert!(text.ends_with("and 50 more"), "{text}");
    }
}
