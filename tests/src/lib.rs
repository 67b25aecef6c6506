//! The conformance suite of `fmha`: one list of checks, for a GPU or the emulator.
//!
//! `fmha check` and `cargo test` both run [`checks()`]. Two environment variables steer them:
//!
//! | variable | sets |
//! |---|---|
//! | `FMHA_SEED` | the seed of the random cases |
//! | `FMHA_CASES` | how many cases each random check tries |
//!
//! `fmha decode` and `fmha bench` hold their results to its accuracy rule, [`Expected`].
//!
//! This crate is a part of `fmha` and changes with it.

mod accuracy;
mod buffers;
mod case;
mod checks;
mod harness;
mod outputs;
mod run;
mod sample;
mod set_if_some;
mod spy;
mod strategies;

use std::panic::{self, AssertUnwindSafe};
use std::sync::{PoisonError, RwLock};

use fmha::{Chip, Device, Error};

pub use accuracy::{Expected, Report, RowReport};
use harness::{Harness, Skip, chip, is_emulated, is_portable};
pub use sample::{narrow, widen};
pub use set_if_some::SetIfSome;
pub use spy::{Edit, Spy};

/// Every check, the simplest first.
pub fn checks() -> Vec<Check> {
    checks::GROUPS.concat()
}

/// One claim about `fmha`, and the means to test it.
#[derive(Clone, Copy, Debug)]
pub struct Check {
    /// Its group and what it claims, as `group::claim`.
    pub name: &'static str,
    needs: &'static [Need],
    body: fn(&Harness) -> anyhow::Result<()>,
}

/// How a [`Check`] ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    /// The claim held.
    Passed,
    /// It cannot be tested on this device, for this reason.
    Skipped(String),
    /// It did not hold. The text gives the case and what differed.
    Failed(String),
    /// It failed, and the GPU now refuses every call, as it does once a kernel has trapped. The
    /// cause may be any check that was running. No other can pass in this process.
    ContextLost(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Need {
    Gpu,
    Emulator,
    /// The kernels of Hopper, which alone has Sage and FP8 MMAs.
    Hopper,
    /// Those of sm100, whose pairs of CTAs alone have score modifiers.
    Blackwell,
    /// Those of Hopper or of sm100, which have clusters, PDL and Skip-Softmax.
    NotPortable,
    /// Either device, but a GPU to itself: a copy or a free on another thread fails a capture.
    Capture,
}

impl Check {
    /// Why this check does not apply to a kind of device, if it does not.
    pub fn skip_reason(&self, device: &Device) -> Option<&'static str> {
        self.needs.iter().find_map(|need| match need {
            Need::Gpu if is_emulated(device) => Some("needs a GPU"),
            Need::Emulator if !is_emulated(device) => Some("needs the emulator"),
            Need::Hopper if chip(device) != Chip::Sm90 => Some("needs Hopper"),
            Need::Blackwell if chip(device) != Chip::Sm100 => Some("needs sm100"),
            Need::NotPortable if is_portable(device) => Some("needs Hopper or sm100"),
            _ => None,
        })
    }

    /// Runs the check. Several threads may run checks at once.
    pub fn run(&self, device: &Device) -> Outcome {
        static GPU: RwLock<()> = RwLock::new(());

        if let Some(reason) = self.skip_reason(device) {
            return Outcome::Skipped(reason.to_owned());
        }
        let alone = self.needs.contains(&Need::Capture) && !is_emulated(device);
        let _exclusive = alone.then(|| GPU.write().unwrap_or_else(PoisonError::into_inner));
        let _shared = (!alone).then(|| GPU.read().unwrap_or_else(PoisonError::into_inner));

        let body = AssertUnwindSafe(|| (self.body)(&Harness::new(device, self.name)?));
        let why = match panic::catch_unwind(body) {
            Ok(Ok(())) => return Outcome::Passed,
            Ok(Err(error)) if error.is::<Skip>() => return Outcome::Skipped(error.to_string()),
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => "panicked; the message is on standard error".to_owned(),
        };
        if has_lost_context(device) { Outcome::ContextLost(why) } else { Outcome::Failed(why) }
    }
}

/// Reading waits for all of the context's work, so it meets any fault that is still on its way.
fn has_lost_context(device: &Device) -> bool {
    let round_trip = device.upload(&[0u8]).and_then(|buffer| buffer.to_vec());
    matches!(round_trip, Err(Error::Driver { .. }))
}
