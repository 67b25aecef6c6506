//! Each conformance check as a test, on the device that `FMHA_DEVICE` names: `emu-sm90`,
//! `emu-sm100`, `cuda` or `cuda:N`. Without it, each is a test on both emulated chips.

use std::env;
use std::process::ExitCode;

use anyhow::{Result, bail};
use fmha::{Chip, Device, EmulatorOptions};
use fmha_conformance::{Check, Outcome, checks};
use libtest_mimic::{Arguments, Completion, Trial};

const DEFAULT_DEVICES: [&str; 2] = ["emu-sm90", "emu-sm100"];

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let chosen = env::var("FMHA_DEVICE").ok();
    let mut trials = Vec::new();
    for name in chosen.as_deref().map_or(DEFAULT_DEVICES.to_vec(), |name| vec![name]) {
        let device = open_device(name)?;
        trials.extend(checks().into_iter().map(|check| trial(check, name, device.clone())));
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// A GPU that was asked for and is missing is an error, never a quiet change of device.
fn open_device(name: &str) -> Result<Device> {
    let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
    Ok(match (name, ordinal) {
        ("emu-sm90", _) => Device::emulator(EmulatorOptions::default())?,
        ("emu-sm100", _) => Device::emulator(EmulatorOptions::default().with_chip(Chip::Sm100))?,
        ("cuda", _) => Device::cuda(0)?,
        (_, Some(ordinal)) => Device::cuda(ordinal)?,
        _ => bail!("FMHA_DEVICE is {name}, but must be emu-sm90, emu-sm100, cuda or cuda:N"),
    })
}

fn trial(check: Check, device_name: &str, device: Device) -> Trial {
    let ignored = check.skip_reason(&device).is_some();
    let name = format!("{device_name}::{}", check.name);
    Trial::ignorable_test(name, move || match check.run(&device) {
        Outcome::Passed => Ok(Completion::Completed),
        Outcome::Skipped(why) => Ok(Completion::ignored_with(why)),
        Outcome::Failed(why) => Err(why.into()),
        Outcome::ContextLost(why) => Err(format!("the context is lost: {why}").into()),
    })
    .with_ignored_flag(ignored)
}
