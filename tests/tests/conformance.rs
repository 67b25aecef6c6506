//! Each conformance check as a test, on the device that `FMHA_DEVICE` names: `emu-sm90` (the
//! default), `emu-sm100`, `cuda` or `cuda:N`.

use std::env;
use std::process::ExitCode;

use anyhow::{Result, bail};
use fmha::{Chip, Device, EmulatorOptions};
use fmha_conformance::{Check, Outcome, checks};
use libtest_mimic::{Arguments, Completion, Trial};

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let device = open_device()?;
    let trials = checks().into_iter().map(|check| trial(check, device.clone())).collect();
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// A GPU that was asked for and is missing is an error, never a quiet change of device.
fn open_device() -> Result<Device> {
    let name = env::var("FMHA_DEVICE").unwrap_or_else(|_| "emu-sm90".to_owned());
    let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
    Ok(match (name.as_str(), ordinal) {
        ("emu-sm90", _) => Device::emulator(EmulatorOptions::default())?,
        ("emu-sm100", _) => Device::emulator(EmulatorOptions::default().with_chip(Chip::Sm100))?,
        ("cuda", _) => Device::cuda(0)?,
        (_, Some(ordinal)) => Device::cuda(ordinal)?,
        _ => bail!("FMHA_DEVICE is {name}, but must be emu-sm90, emu-sm100, cuda or cuda:N"),
    })
}

fn trial(check: Check, device: Device) -> Trial {
    let ignored = check.skip_reason(&device).is_some();
    Trial::ignorable_test(check.name, move || match check.run(&device) {
        Outcome::Passed => Ok(Completion::Completed),
        Outcome::Skipped(why) => Ok(Completion::ignored_with(why)),
        Outcome::Failed(why) => Err(why.into()),
    })
    .with_ignored_flag(ignored)
}
