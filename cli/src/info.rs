//! `fmha info`: the devices, the kernels and what they support.

use std::io::{self, Write};

use anyhow::Result;
use fmha::{Chip, Device};

use crate::device::{self, Choice};
use crate::support;

pub fn main() -> Result<()> {
    let out = &mut io::stdout();
    writeln!(out, "fmha {}\n\ndevices", env!("CARGO_PKG_VERSION"))?;
    for (name, description) in devices()? {
        writeln!(out, "  {name:9}  {description}")?;
    }
    writeln!(out, "  {:9}  picks {}", "auto", Choice::Auto.open()?.name)?;

    writeln!(out, "\nkernels")?;
    let kernels: Vec<_> = fmha::KernelInfo::all().collect();
    let width = kernels.iter().map(|kernel| kernel.name.len()).fold(0, usize::max);
    for fmha::KernelInfo { name, summary, .. } in &kernels {
        writeln!(out, "  {name:width$}  {summary}")?;
    }
    if kernels.iter().any(|kernel| !kernel.has_run_on_hardware) {
        writeln!(out, "\nnote: {}", device::NOT_RUN_ON_HARDWARE)?;
    }
    writeln!(
        out,
        "\nthe kernels that serve each feature, and the features that exclude each other\n"
    )?;
    Ok(write!(out, "{}", support::tables()?)?)
}

/// Each device's name for `--device`, and a line about it.
fn devices() -> Result<Vec<(String, String)>> {
    let gpu = |ordinal| match Device::cuda(ordinal) {
        Ok(gpu) => match device::check_usable(&gpu) {
            Ok(()) => device::describe(&gpu),
            Err(why) => format!("{}: unusable: {why}", device::describe(&gpu)),
        },
        Err(error) => error.to_string(),
    };
    let mut devices = match Device::cuda_count() {
        Ok(0) => vec![("cuda".to_owned(), "none: the driver sees no GPU".to_owned())],
        Ok(count) => (0..count).map(|ordinal| (format!("cuda:{ordinal}"), gpu(ordinal))).collect(),
        Err(error) => vec![("cuda".to_owned(), format!("none: {error}"))],
    };
    for chip in Chip::ALL {
        let description = match Choice::Emulator(chip).open() {
            Ok(emulator) => {
                format!("{}: its kernels on the CPU", device::describe(&emulator.device))
            }
            Err(error) => error.to_string(),
        };
        devices.push((format!("emu-{}", chip.name()), description));
    }
    devices.push(("reference".to_owned(), "f64 on the CPU, for `fmha run`".to_owned()));
    Ok(devices)
}
