//! Running cargo on the kernel crate, once for each chip.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;
use fmha_abi::{Chip, ChipSpec};

use crate::{process, root, rustc_wrapper, tools};

/// rustc's name for NVIDIA GPUs.
pub const TARGET: &str = "nvptx64-nvidia-cuda";

/// Loops over accumulators must unroll, or the accumulators go to local memory.
const UNROLL_THRESHOLD: u32 = 20_000;

/// How the kernels of one chip are compiled.
pub struct ChipBuild {
    /// The chip.
    pub chip: Chip,
    /// The targets that ptxas must assemble its kernels for. They are compiled for the first.
    pub architectures: &'static [&'static str],
    /// The folders and files that it compiles and some other chip does not.
    pub own_sources: &'static [&'static str],
}

/// What the builds for Ampere and Ada compile.
const AMPERE_SOURCES: &[&str] = &[
    "abi/src/sm80.rs",
    "kernels-gpu/src/arch/mma_sync.rs",
    "kernels-gpu/src/kv/load/by_cta.rs",
    "kernels-gpu/src/mma_sync",
    "kernels-gpu/src/mma_sync/prefill",
    "kernels-gpu/src/producer/cooperative.rs",
];

/// Every chip that has kernels of its own.
pub const CHIP_BUILDS: &[ChipBuild] = &[
    ChipBuild {
        chip: Chip::Sm90,
        architectures: &["sm_90a"],
        own_sources: &[
            "abi/src/sm90.rs",
            "kernels-gpu/src/arch/mma_sync.rs",
            "kernels-gpu/src/arch/wgmma.rs",
            "kernels-gpu/src/auxiliary/quantise",
            "kernels-gpu/src/mma_sync",
            "kernels-gpu/src/mma_sync/mla.rs",
            "kernels-gpu/src/producer/by_pair.rs",
            "kernels-gpu/src/wgmma",
        ],
    },
    ChipBuild {
        chip: Chip::Sm100,
        architectures: &["sm_100f"],
        own_sources: &[
            "abi/src/sm100.rs",
            "abi/src/sm90.rs",
            "kernels-gpu/src/arch/mma_sync.rs",
            "kernels-gpu/src/arch/tcgen05.rs",
            "kernels-gpu/src/mma_sync",
            "kernels-gpu/src/mma_sync/mla.rs",
            "kernels-gpu/src/producer/by_half.rs",
            "kernels-gpu/src/tcgen05",
        ],
    },
    ChipBuild {
        chip: Chip::Sm80,
        architectures: &["sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "sm_121"],
        own_sources: AMPERE_SOURCES,
    },
    ChipBuild {
        chip: Chip::Sm89,
        architectures: &["sm_89", "sm_90", "sm_120", "sm_121"],
        own_sources: AMPERE_SOURCES,
    },
];

impl ChipBuild {
    /// Compiles the chip's kernels of these `names`, and returns their PTX. The others are left empty.
    pub fn compile(&self, locked: bool, names: &[&str]) -> Result<String> {
        let ptx = self.target_dir().join("all.ptx");
        let mut cargo = self.cargo("rustc")?;
        cargo.env("FMHA_KERNELS_TO_BUILD", names.join(",") + ",").arg("--quiet");
        if locked {
            cargo.arg("--locked");
        }
        // Every function is inlined. Without the second flag, LLVM meets some too late to free their locals.
        cargo.args([
            "--",
            "-Awarnings",
            "-Cllvm-args=-force-attribute=alwaysinline",
            "-Zcross-crate-inline-threshold=always",
        ]);
        process::capture(cargo.arg(format!("--emit=asm={}", ptx.display())))?;
        Ok(fs::read_to_string(ptx)?)
    }

    fn target_dir(&self) -> PathBuf {
        root().join("target/kernels").join(self.chip.name())
    }

    /// A cargo `subcommand` on the kernel crate, for this chip.
    pub fn cargo(&self, subcommand: &str) -> Result<Command> {
        let (major, minor) = ChipSpec::of(self.chip).ptx_version;
        let flags = [
            format!("-Ctarget-cpu={}", self.architectures[0]),
            format!("-Ctarget-feature=+ptx{major}{minor}"),
            format!("-Cllvm-args=-unroll-threshold={UNROLL_THRESHOLD}"),
            // A copy of a loop for its first or last round doubles the code, and saves a few instructions.
            "-Cllvm-args=-unroll-peel-max-count=0".to_owned(),
            // It lifts tests that several roles make to the top of the kernel, and their answers spill.
            "-Cllvm-args=-disable-machine-cse".to_owned(),
            // A few comparisons are quicker than an indirect branch.
            format!("-Cllvm-args=-min-jump-table-entries={}", u32::MAX),
        ];
        let mut cargo = cargo_in_kernel_crate(subcommand);
        cargo
            .args(["--release", "-Zbuild-std=core", "--target", TARGET])
            .args(["--no-default-features", "--features", self.chip.name()])
            .arg("--target-dir")
            .arg(self.target_dir())
            // Lets the pinned stable compiler build `core` and call LLVM's intrinsics.
            .env("RUSTC_BOOTSTRAP", "1")
            // Cargo has no other way to take `rust-src` from outside the sysroot.
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", tools::rust_library_source()?)
            // This form outranks any flags in the caller's environment or configuration.
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
            .env("CARGO_INCREMENTAL", "0");
        rustc_wrapper::install(&mut cargo)?;
        Ok(cargo)
    }
}

/// A cargo `subcommand` on the kernel crate.
pub fn cargo_in_kernel_crate(subcommand: &str) -> Command {
    let mut cargo = Command::new("cargo");
    cargo.arg(subcommand).current_dir(root().join("kernels-gpu"));
    cargo
}
