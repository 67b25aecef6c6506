//! `cargo xtask build-ptx` and `check-ptx`: from the kernels' source to the PTX that ships.

use std::fs;
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use fmha_abi::KernelSpec;
use rayon::prelude::*;

use crate::archives::{self, Archive};
use crate::assemble::Assembler;
use crate::kernel_crate::{CHIP_BUILDS, ChipBuild};
use crate::ptx::CompiledPtx;
use crate::record::Record;
use crate::{root, sass, shipped, sources, tools};

/// One mistake in shared code fails dozens of kernels alike, each perhaps at many lines.
const MAX_FAULTS_SHOWN: usize = 30;
const MAX_LINES_OF_A_FAULT: usize = 4;

/// The arguments of `build-ptx`.
#[derive(clap::Args)]
pub struct Options {
    /// Ship nothing, and fail if the shipped PTX is not what the source builds.
    #[arg(long)]
    check: bool,
    /// Check only one archive of each family and chip, and assemble only its first kernel.
    #[arg(long, requires = "check")]
    sample: bool,
    /// Write each kernel's SASS beside its PTX, in target/ptx.
    #[arg(long)]
    sass: bool,
    /// Build only the archives that hold a kernel whose name ends with one of these. By default, all
    /// that are stale.
    filters: Vec<String>,
}

impl Options {
    fn selects(&self, archive: &Archive, is_stale: bool) -> bool {
        let is_named =
            |filter: &String| archive.kernels.iter().any(|kernel| kernel.name.ends_with(filter));
        match self.filters[..] {
            [] => is_stale || self.check || self.sass,
            _ => self.filters.iter().any(is_named),
        }
    }
}

/// What the builds of one chip's archives share.
struct Builder<'a> {
    chip: &'a ChipBuild,
    assembler: &'a Assembler,
    options: &'a Options,
    /// Taken first, so that an edit during the build leaves the kernels stale.
    sources: String,
    /// Runs of the compiler share their folder.
    compiler: Mutex<()>,
}

/// Builds every selected archive, even after one has failed.
pub fn run(options: &Options) -> Result<()> {
    let (all, mut record, assembler) = (archives::all(), Record::read()?, &Assembler::locate()?);
    // Installed now, so that the chips do not race to do it.
    tools::rust_library_source()?;
    let builder = |chip| {
        Ok(Builder {
            chip,
            assembler,
            options,
            sources: sources::of_chip(chip)?,
            compiler: Mutex::default(),
        })
    };
    let builders = CHIP_BUILDS.iter().map(builder).collect::<Result<Vec<_>>>()?;

    let candidates = if options.sample { archives::sample() } else { archives::all() };
    let mut selected = Vec::new();
    for archive in &candidates {
        let builder = builders
            .iter()
            .find(|it| it.chip.chip == archive.chip)
            .context("a chip has no build")?;
        let fault =
            record.fault(&archive.name, &builder.sources, shipped::read(archive).as_deref());
        selected.extend(options.selects(archive, fault.is_some()).then_some((archive, builder)));
    }
    ensure!(!selected.is_empty() || options.filters.is_empty(), "no kernel's name ends so");

    println!("{:<44} {:>9} {:>12} {:>9}", "kernel", "registers", "shared bytes", "lines");
    let outcomes: Vec<_> = selected
        .par_iter()
        .with_max_len(1)
        .map(|(archive, builder)| builder.build(archive))
        .collect();
    let mut faults = Vec::new();
    for ((archive, builder), outcome) in selected.into_iter().zip(outcomes) {
        match outcome {
            Ok(()) => record.insert(
                &archive.name,
                &builder.sources,
                &shipped::read(archive).unwrap_or_default(),
            ),
            Err(more) => faults.extend(more),
        }
    }
    if !options.check {
        shipped::orphans(&all)?.into_iter().try_for_each(fs::remove_file)?;
        fs::write(shipped::index_path(), shipped::index(&all))?;
        record.write(&all)?;
    }
    ensure!(faults.is_empty(), "the kernels are not fit to ship\n{}", abridge(&faults));
    Ok(())
}

/// Checks by the record that every shipped archive is current and unedited. It builds nothing.
pub fn check_record() -> Result<()> {
    let (all, record, mut faults) = (archives::all(), Record::read()?, Vec::new());
    for build in CHIP_BUILDS {
        let sources = sources::of_chip(build)?;
        for archive in all.iter().filter(|archive| archive.chip == build.chip) {
            let fault = record.fault(&archive.name, &sources, shipped::read(archive).as_deref());
            faults.extend(fault.map(|fault| format!("{}: {fault}", archive.name)));
        }
    }
    faults.extend(
        shipped::orphans(&all)?
            .iter()
            .map(|file| format!("{} holds no kernel of the list", file.display())),
    );
    if fs::read_to_string(shipped::index_path())? != shipped::index(&all) {
        faults.push("the index names other archives".to_owned());
    }
    ensure!(
        faults.is_empty(),
        "the shipped PTX is out of date: run `cargo xtask build-ptx`\n{}",
        abridge(&faults)
    );
    println!("all {} kernels are current", fmha_abi::kernels().count());
    Ok(())
}

/// Prints the PTX that ships for a kernel.
pub fn show(kernel: &str) -> Result<()> {
    let mut holders =
        archives::all().into_iter().filter(|it| it.kernels.iter().any(|own| own.name == kernel));
    let ptx = holders.find_map(|archive| shipped::unpack(&shipped::read(&archive)?, kernel));
    print!("{}", ptx.context("no kernel of that name ships")?);
    Ok(())
}

/// The first lines of the first faults, and a count of the rest.
fn abridge(faults: &[String]) -> String {
    let (shown, rest) = faults.split_at(faults.len().min(MAX_FAULTS_SHOWN));
    let lines = shown.iter().flat_map(|fault| fault.lines().take(MAX_LINES_OF_A_FAULT));
    let more = (!rest.is_empty()).then(|| format!("and {} more", rest.len()));
    lines.chain(more.as_deref()).collect::<Vec<_>>().join("\n")
}

impl Builder<'_> {
    /// Compiles an archive, checks each of its kernels, and ships it if it has changed.
    fn build(&self, archive: &Archive) -> Result<(), Vec<String>> {
        let blame = |name: &str, fault: anyhow::Error| format!("{name}: {fault:#}");
        let modules = self.compile(archive).map_err(|fault| vec![blame(&archive.name, fault)])?;
        let bytes = shipped::read(archive).unwrap_or_default();
        let (mut faults, mut is_shipped) = (Vec::new(), true);
        for (index, (kernel, ptx)) in archive.kernels.iter().zip(&modules).enumerate() {
            let is_same = shipped::unpack(&bytes, kernel.name).as_ref() == Some(ptx);
            is_shipped &= is_same;
            // Assembling takes most of the time, and what ships has been through it.
            let Options { check, sample, sass, .. } = *self.options;
            if !is_same || sass || (check && (index == 0 || !sample)) {
                faults.extend(
                    self.assemble(kernel, ptx).err().map(|fault| blame(kernel.name, fault)),
                );
            }
        }
        if !is_shipped && self.options.check {
            faults
                .push(format!("{}: it is out of date: run `cargo xtask build-ptx`", archive.name));
        } else if !is_shipped && faults.is_empty() {
            faults.extend(
                shipped::write(archive, &modules).err().map(|fault| blame(&archive.name, fault)),
            );
        }
        if faults.is_empty() { Ok(()) } else { Err(faults) }
    }

    /// The PTX of each of its kernels.
    fn compile(&self, archive: &Archive) -> Result<Vec<String>> {
        let names: Vec<_> = archive.kernels.iter().map(|kernel| kernel.name).collect();
        let text = {
            let _turn = self.compiler.lock().unwrap_or_else(PoisonError::into_inner);
            self.chip.compile(self.options.check, &names)?
        };
        let compiled = CompiledPtx::parse(&text);
        ensure!(compiled.strays.is_empty(), "not inlined: {}", compiled.strays.join(", "));
        let module = |kernel: &&KernelSpec| {
            compiled.module(kernel).with_context(|| format!("{} was not compiled", kernel.name))
        };
        archive.kernels.iter().map(module).collect()
    }

    /// Refuses a kernel that ptxas would make slow.
    fn assemble(&self, kernel: &KernelSpec, ptx: &str) -> Result<()> {
        let (name, folder) = (kernel.name, root().join("target/ptx"));
        let file = folder.join(format!("{name}.ptx"));
        fs::create_dir_all(folder)?;
        fs::write(&file, ptx)?;

        let (own, later) = self.chip.architectures.split_first().context("a chip has no target")?;
        for architecture in later {
            let faults = self.assembler.assemble(&file, architecture)?.faults;
            ensure!(faults.is_empty(), "for {architecture}: {}", faults.join("; "));
        }
        let report = self.assembler.assemble(&file, own)?;
        let shared_bytes = report.static_shared_bytes + kernel.shared_bytes;
        println!(
            "{name:<44} {:>9} {shared_bytes:>12} {:>9}",
            report.registers,
            ptx.lines().count()
        );
        if self.options.check || self.options.sass {
            let sass = self.assembler.disassemble(&file)?;
            fs::write(file.with_extension("sass"), &sass)?;
            let missing = sass::missing(&sass, sass::required_opcodes(kernel));
            ensure!(missing.is_empty(), "its SASS has no {}", missing.join(" and no "));
        }
        ensure!(report.faults.is_empty(), "{}", report.faults.join("; "));
        Ok(())
    }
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
