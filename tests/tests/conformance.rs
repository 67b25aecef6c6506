//! Each conformance check as a test, on the device that `FMHA_DEVICE` names: `cuda`, `cuda:N` or an
//! emulator such as `emu-sm90`. Without it, they run on the emulators of [`DEFAULTS`].

use std::env;
use std::process::ExitCode;

use anyhow::{Result, bail};
use fmha::{Chip, Device, EmulatorOptions};
use fmha_conformance::{Check, Outcome, checks};
use libtest_mimic::{Arguments, Completion, Trial};

/// How the names of checks begin.
type Selection = &'static [&'static str];

const ALL: Selection = &[""];
/// What differs among the chips that share the kernels on `mma.sync`.
const SAMPLE: Selection =
    &["kernels::", "launches::", "prefill::each_kernel", "e4m3_cache::each_code", "e4m3_append::"];

const DEFAULTS: [(&str, Selection); 6] = [
    ("emu-sm90", ALL),
    ("emu-sm100", ALL),
    ("emu-sm86", ALL),
    ("emu-sm80", SAMPLE),
    ("emu-sm89", SAMPLE),
    ("emu-sm120", SAMPLE),
];

fn main() -> Result<ExitCode> {
    let arguments = Arguments::from_args();
    let chosen = env::var("FMHA_DEVICE").ok();
    let mut trials = Vec::new();
    for (name, starts) in chosen.as_deref().map_or(DEFAULTS.to_vec(), |name| vec![(name, ALL)]) {
        let device = open_device(name)?;
        let is_selected = |check: &Check| starts.iter().any(|start| check.name.starts_with(start));
        let selected = checks().into_iter().filter(is_selected);
        trials.extend(selected.map(|check| trial(check, name, device.clone())));
    }
    Ok(libtest_mimic::run(&arguments, trials).exit_code())
}

/// A GPU that was asked for and is missing is an error, never a quiet change of device.
fn open_device(name: &str) -> Result<Device> {
    let ordinal = name.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok());
    Ok(match (name, name.strip_prefix("emu-").and_then(Chip::named), ordinal) {
        (_, Some(chip), _) => Device::emulator(EmulatorOptions::default().with_chip(chip))?,
        ("cuda", ..) => Device::cuda(0)?,
        (.., Some(ordinal)) => Device::cuda(ordinal)?,
        _ => bail!(
            "FMHA_DEVICE is {name}, but must be cuda, cuda:N or an emulator, such as emu-sm90"
        ),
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
