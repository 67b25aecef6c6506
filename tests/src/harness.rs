//! What a check runs with: devices, seeds and the search for a failing case.

use std::cell::{Cell, OnceCell};
use std::env;
use std::fmt::Debug;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, bail, ensure};
use fmha::{Chip, DType, Device, EmulatorOptions, Error};
use fmha_emulator::Emulator;
use proptest::strategy::Strategy;
use proptest::test_runner::{Config, RngSeed, TestCaseError, TestError, TestRunner};

use crate::case::{Case, Scores, Values};
use crate::outputs::Outputs;
use crate::run::Run;
use crate::sample::Sample;

const CASES_ON_GPU: u32 = 100;
/// Few enough that the suite takes minutes on two cores.
const CASES_EMULATED: u32 = 12;
/// Long queries cost so much more that their checks try one case for this many of the others'.
const LONG_CASE_COST: u32 = 3;
/// The same for wide heads, lists and pools on the emulator.
const HEAVY_CASE_COST: u32 = 16;
const MAX_SHRINK_STEPS: u32 = 400;
/// A batch of thousands of lengths would bury the rest of a message.
const MAX_CASE_CHARS: usize = 2000;

/// The error with which a check says that it cannot run here.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Skip(pub String);

pub fn is_emulated(device: &Device) -> bool {
    device.info().cuda_version.is_none()
}

/// The chip whose kernels a device runs.
pub fn chip(device: &Device) -> Chip {
    device.chip().expect("a device under test has kernels")
}

/// Whether those are the kernels on `mma.sync` alone, which have neither TMA, clusters, PDL nor Skip-Softmax.
pub fn is_portable(device: &Device) -> bool {
    !matches!(chip(device), Chip::Sm90 | Chip::Sm100)
}

/// The case with Skip-Softmax, if the device has that.
pub fn with_skipping(device: &Device, case: &Case, factor: f32) -> Option<Case> {
    (!is_portable(device)).then(|| Case { skip_softmax: Some(factor), ..case.clone() })
}

/// A new emulator that runs the same kernels as `device`.
pub fn emulator_like(device: &Device, sm_count: u32) -> Result<Device> {
    let options = EmulatorOptions::default().with_chip(chip(device)).with_sm_count(sm_count);
    Ok(Device::emulator(options)?)
}

/// The same as the emulator's own settings.
pub fn config_like(device: &Device, sm_count: u32) -> fmha_emulator::Config {
    let chip = fmha_emulator::Chip::named(chip(device).name()).expect("every chip is emulated");
    fmha_emulator::Config { chip, sm_count, ..Default::default() }
}

/// Checks that a plan for the case has a prefill kernel. Blackwell skips tiles in its sparse ones.
pub fn expect_prefill(device: &Device, case: &Case) -> Result<()> {
    let names = device.plan(&case.problem())?.kernel_names();
    let may_be_sparse = chip(device) == Chip::Sm100 && case.skip_softmax.is_some();
    let serves =
        |name: &&str| name.starts_with("prefill") || (may_be_sparse && name.ends_with("sparse"));
    ensure!(names.iter().any(serves), "only {names:?} would run {}", describe(case));
    Ok(())
}

/// From a single SM, through counts that divide nothing evenly, to a whole H100 or B200.
fn sm_counts(chip: Chip) -> [u32; 6] {
    [1, 2, 3, 7, 20, if chip == Chip::Sm100 { 148 } else { 132 }]
}

/// The surroundings of one check.
pub struct Harness {
    /// The GPU under test, or else emulators that no other check reseeds.
    devices: Vec<Device>,
    /// Those behind the devices, or none.
    emulators: Vec<Arc<Emulator>>,
    /// `FMHA_SEED`.
    seed: u64,
    /// Sets this check's cases apart from those of the others.
    salt: u64,
    cases: u32,
    /// Counts the calls of [`Harness::device`].
    turn: Cell<u64>,
}

impl Harness {
    pub fn new(device: &Device, check: &str) -> Result<Self> {
        let (mut devices, mut emulators) = (vec![device.clone()], Vec::new());
        if is_emulated(device) {
            let emulator = |sm_count| Arc::new(Emulator::new(config_like(device, sm_count)));
            emulators = sm_counts(chip(device)).map(emulator).to_vec();
            // SAFETY: the emulator is a driver of this project, and checks every access.
            let open = |emulator: &Arc<Emulator>| unsafe { Device::from_driver(emulator.clone()) };
            devices = emulators.iter().map(open).collect::<Result<_, _>>()?;
        }
        let cases = if is_emulated(device) { CASES_EMULATED } else { CASES_ON_GPU };
        Ok(Self {
            devices,
            emulators,
            seed: setting("FMHA_SEED")?.unwrap_or(0),
            salt: check.bytes().fold(0, |salt, byte| salt.rotate_left(7) ^ u64::from(byte)),
            cases: setting("FMHA_CASES")?.map_or(cases, std::num::NonZero::get),
            turn: Cell::new(0),
        })
    }

    /// Picks a size: the emulator is many thousands of times slower than a GPU.
    pub fn sized<T>(&self, emulated: T, on_gpu: T) -> T {
        if is_emulated(&self.devices[0]) { emulated } else { on_gpu }
    }

    /// The GPU, or an emulator whose SM count and thread order follow from `seed`.
    pub fn device_for(&self, seed: u64) -> &Device {
        self.device_ordered_by(seed, seed)
    }

    /// The device for `seed`. If it is an emulator, its threads now run in an order that follows from `order`.
    pub fn device_ordered_by(&self, seed: u64, order: u64) -> &Device {
        let index = (seed % self.devices.len() as u64) as usize;
        if let Some(emulator) = self.emulators.get(index) {
            emulator.set_seed(order);
        }
        &self.devices[index]
    }

    /// The GPU, or at each call the next emulator.
    pub fn device(&self) -> &Device {
        let count = self.turn.replace(self.turn.get() + 1);
        self.device_for((self.seed ^ self.salt).wrapping_add(count))
    }

    /// The GPU, or at each call the next of the emulators that have up to three SMs.
    pub fn narrow_device(&self) -> &Device {
        loop {
            let device = self.device();
            if !is_emulated(device) || device.info().sm_count <= 3 {
                return device;
            }
        }
    }

    /// The GPU, or the emulator with the most SMs.
    pub fn widest_device(&self) -> &Device {
        &self.devices[self.devices.len() - 1]
    }

    /// Runs a fixed case, holds it to the accuracy rule, and returns what it gave.
    pub fn verify(&self, case: &Case) -> Result<Outputs> {
        let sample = Sample::new(case)?;
        Run::verified(self.device(), &sample).with_context(|| describe(case))
    }

    /// Holds several fixed cases to the accuracy rule.
    pub fn verify_each(&self, cases: impl IntoIterator<Item = Case>) -> Result<()> {
        cases.into_iter().try_for_each(|case| self.verify(&case).map(drop))
    }

    /// Runs a case with scores of zero and `V[j] = j`. Each row must give the mean of the keys that
    /// `seen_by` names for its sequence and query.
    pub fn verify_means(
        &self,
        case: &Case,
        seen_by: impl Fn(usize, usize) -> Vec<usize>,
    ) -> Result<()> {
        let case = Case {
            dtype: DType::F16,
            scores: Scores::Equal,
            values: Values::Index,
            ..case.clone()
        };
        let outputs = self.verify(&case)?;
        let mut rows = outputs.rows();
        rows.try_for_each(|row| outputs.expect_mean(row, seen_by(row.at[0], row.at[1])))
            .with_context(|| describe(&case))
    }

    /// Like [`Harness::verify`], for a case that must launch a prefill kernel.
    pub fn verify_prefill(&self, case: &Case) -> Result<Outputs> {
        expect_prefill(self.widest_device(), case)?;
        self.verify(case)
    }

    /// Holds a random case to the accuracy rule, on the device that its seed picks.
    pub fn verify_drawn(&self, case: &Case) -> Result<()> {
        Run::verified(self.device_for(case.seed), &Sample::new(case)?).map(drop)
    }

    /// Holds random cases to the accuracy rule.
    pub fn verify_all(&self, cases: impl Strategy<Value = Case>) -> Result<()> {
        self.for_all(cases, |case| self.verify_drawn(case))
    }

    /// The same for cases with wide heads, lists or a pool.
    pub fn verify_all_heavy(&self, cases: impl Strategy<Value = Case>) -> Result<()> {
        self.for_heavy(cases, |case| self.verify_drawn(case))
    }

    /// The same for cases that must launch a prefill kernel.
    pub fn verify_all_prefills(&self, cases: impl Strategy<Value = Case>) -> Result<()> {
        self.for_some(cases, |case| {
            expect_prefill(self.device_for(case.seed), case)?;
            self.verify_drawn(case)
        })
    }

    /// Tests a property on random inputs, and shrinks the first that fails.
    pub fn for_all<T: Debug>(
        &self,
        inputs: impl Strategy<Value = T>,
        property: impl Fn(&T) -> Result<()>,
    ) -> Result<()> {
        self.search(self.cases, inputs, property)
    }

    /// The same on fewer inputs, for those with long queries.
    pub fn for_some<T: Debug>(
        &self,
        inputs: impl Strategy<Value = T>,
        property: impl Fn(&T) -> Result<()>,
    ) -> Result<()> {
        self.search(self.cases.div_ceil(LONG_CASE_COST), inputs, property)
    }

    /// The same for inputs with wide heads, lists or a pool, of which the emulator tries few.
    pub fn for_heavy<T: Debug>(
        &self,
        inputs: impl Strategy<Value = T>,
        property: impl Fn(&T) -> Result<()>,
    ) -> Result<()> {
        self.search(self.cases.div_ceil(self.sized(HEAVY_CASE_COST, 1)), inputs, property)
    }

    fn search<T: Debug>(
        &self,
        cases: u32,
        inputs: impl Strategy<Value = T>,
        property: impl Fn(&T) -> Result<()>,
    ) -> Result<()> {
        let mut runner = TestRunner::new(Config {
            cases,
            max_shrink_iters: MAX_SHRINK_STEPS,
            rng_seed: RngSeed::Fixed(self.seed ^ self.salt),
            failure_persistence: None,
            ..Config::default()
        });
        // A fault on a GPU breaks the context. Every later input would fail, however innocent.
        let fatal = OnceCell::new();
        let result = runner.run(&inputs, |input| {
            if fatal.get().is_some() {
                return Ok(());
            }
            property(&input).map_err(|error| {
                if matches!(error.downcast_ref(), Some(Error::Driver { .. })) {
                    fatal.get_or_init(|| format!("{error:#}\ninput: {}", describe(&input)));
                }
                TestCaseError::fail(format!("{error:#}"))
            })
        });
        let account = match (fatal.into_inner(), result) {
            (None, Ok(())) => return Ok(()),
            (Some(account), _) => account,
            (None, Err(TestError::Abort(why))) => why.to_string(),
            (None, Err(TestError::Fail(why, input))) => {
                format!("{why}\nminimal input: {}", describe(&input))
            }
        };
        bail!("{account}\nto repeat: FMHA_SEED={} FMHA_CASES={}", self.seed, self.cases)
    }
}

/// An input, for a failure message.
pub fn describe(input: &impl Debug) -> String {
    format!("{input:?}").chars().take(MAX_CASE_CHARS).collect()
}

fn setting<T: FromStr<Err: std::fmt::Display>>(variable: &str) -> Result<Option<T>> {
    let Some(text) = env::var_os(variable) else { return Ok(None) };
    let text = text.to_string_lossy();
    text.parse().map(Some).map_err(|error| anyhow!("{variable} is {text}: {error}"))
}
