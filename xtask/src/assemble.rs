//! Asking ptxas what a kernel costs, and whether anything would make it slow.

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};
use regex_lite::Regex;

use crate::{process, tools};

/// ptxas and nvdisasm.
pub struct Assembler {
    ptxas: PathBuf,
    nvdisasm: PathBuf,
}

/// What ptxas said of one kernel.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// Registers per thread.
    pub registers: u32,
    /// Statically allocated shared memory.
    pub static_shared_bytes: u32,
    /// The reasons not to ship the kernel.
    pub faults: Vec<String>,
}

impl Assembler {
    /// Finds or installs the tools.
    pub fn locate() -> Result<Self> {
        Ok(Self { ptxas: tools::PTXAS.locate()?, nvdisasm: tools::NVDISASM.locate()? })
    }

    /// Assembles a module, leaving its cubin beside it.
    pub fn assemble(&self, ptx: &Path, architecture: &str) -> Result<Report> {
        let cubin = ptx.with_extension("cubin");
        let mut ptxas = Command::new(&self.ptxas);
        ptxas.args(["--verbose", "--warn-on-local-memory-usage", "--gpu-name", architecture]);
        let log = process::capture(ptxas.arg(ptx).arg("--output-file").arg(&cubin))?.stderr;
        Report::parse(&String::from_utf8_lossy(&log))
    }

    /// The SASS of a module that has been assembled.
    pub fn disassemble(&self, ptx: &Path) -> Result<String> {
        let cubin = ptx.with_extension("cubin");
        process::stdout(Command::new(&self.nvdisasm).arg("--print-code").arg(cubin))
    }
}

impl Report {
    fn parse(log: &str) -> Result<Self> {
        let count = |unit: &str| {
            let pattern = Regex::new(&format!(r"(\d+) {unit}")).expect("the pattern is valid");
            pattern.captures(log).and_then(|found| found[1].parse::<u32>().ok())
        };
        let local_memory =
            ["stack frame", "spill stores", "spill loads", "lmem"].into_iter().filter_map(|kind| {
                let bytes = count(&format!("bytes {kind}")).filter(|&bytes| bytes > 0)?;
                Some(format!("{bytes} bytes {kind}"))
            });
        // The C75xx notes, printed as mere information, say that ptxas serialised wgmma, added a
        // wait or a fence of its own, or ignored setmaxnreg.
        let signs = ["warning", "(C75", "Performance Loss"];
        let complaints = log.lines().filter(|line| signs.iter().any(|sign| line.contains(sign)));
        Ok(Self {
            registers: count("registers").context("ptxas printed no register count")?,
            static_shared_bytes: count("bytes smem").unwrap_or(0),
            faults: local_memory.chain(complaints.map(str::to_owned)).collect(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CLEAN: &str = "\
ptxas info    : Function properties for decode
    0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads
ptxas info    : Used 168 registers, used 16 barriers, 32 bytes smem
";

    #[test]
    fn a_clean_log_gives_costs_and_no_faults() {
        let expected = Report { registers: 168, static_shared_bytes: 32, faults: vec![] };
        assert_eq!(Report::parse(CLEAN).unwrap(), expected);
    }

    #[test]
    fn spills_are_faults() {
        let log = CLEAN.replace("0 bytes spill stores", "40 bytes spill stores");
        assert_eq!(Report::parse(&log).unwrap().faults, ["40 bytes spill stores"]);
    }

    #[test]
    fn serialised_wgmma_and_ignored_setmaxnreg_are_faults() {
        for note in [
            "ptxas info    : (C7514) wgmma.mma_async instructions are serialized",
            "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored",
        ] {
            assert_eq!(Report::parse(&format!("{note}\n{CLEAN}")).unwrap().faults, [note]);
        }
    }
}
