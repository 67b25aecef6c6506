//! What each chip supports, found by asking the planner. `fmha info` prints these tables, and a test
//! holds `docs/support.md` to them.

mod features;
mod table;

use anyhow::Result;
use fmha::{Chip, Device, EmulatorOptions, Error};

use features::{FEATURES, Feature, KEYS};

/// Each family of kernels, with the multiprocessors of an RTX 4090, an H100 or a B200: their number bears on
/// the choice.
const CHIPS: [(&str, Chip, u32); 3] =
    [("Ampere", Chip::Sm89, 128), ("Hopper", Chip::Sm90, 132), ("Blackwell", Chip::Sm100, 148)];
/// Each phase, with its queries in a sequence.
const PHASES: [(&str, usize); 2] = [("decode", 1), ("prefill", KEYS)];

/// One phase on one chip.
struct Column {
    title: String,
    device: Device,
    q_len: usize,
}

/// What the planner makes of a problem.
enum Answer {
    Kernels(Vec<&'static str>),
    RefusedArgument(&'static str),
}

/// The kernels that serve each feature, and then the features that exclude each other, as Markdown.
pub fn tables() -> Result<String> {
    let mut columns = Vec::new();
    for (chip_name, chip, sm_count) in CHIPS {
        let options = EmulatorOptions::default().with_chip(chip).with_sm_count(sm_count);
        let device = Device::emulator(options)?.with_kernels(chip)?;
        columns.extend(PHASES.map(|(phase, q_len)| Column {
            title: format!("{chip_name} {phase}"),
            device: device.clone(),
            q_len,
        }));
    }
    Ok(format!("{}\n{}", kernels(&columns)?, exclusions(&columns)?))
}

fn kernels(columns: &[Column]) -> Result<String> {
    let mut rows = vec![vec!["feature".to_owned()]];
    rows[0].extend(columns.iter().map(|column| column.title.clone()));
    for feature in FEATURES {
        let mut row = vec![feature.name.to_owned()];
        for column in columns {
            row.push(match column.ask(&[feature])? {
                Answer::Kernels(names) => Vec::from_iter(names.into_iter().map(family)).join(" + "),
                Answer::RefusedArgument(argument) => format!("refuses `{argument}`"),
            });
        }
        rows.push(row);
    }
    Ok(table::markdown(&rows))
}

fn exclusions(columns: &[Column]) -> Result<String> {
    let mut rows = vec![["feature", "excludes", "refused argument"].map(str::to_owned).to_vec()];
    for (index, later) in FEATURES.iter().enumerate() {
        for earlier in FEATURES[..index].iter().filter(|it| !it.is_alternative_to(later)) {
            if let Some(refusal) = refusal_of_pair(columns, [earlier, later])? {
                rows.push(vec![later.name.to_owned(), earlier.name.to_owned(), refusal]);
            }
        }
    }
    Ok(table::markdown(&rows))
}

/// The argument for which two features are refused together where each is served alone. It says
/// where, unless that is everywhere.
fn refusal_of_pair(columns: &[Column], pair: [&Feature; 2]) -> Result<Option<String>> {
    let (mut argument, mut refusing, mut is_ever_served) = (None, Vec::new(), false);
    for column in columns {
        match (column.ask(&pair[..1])?, column.ask(&pair[1..])?, column.ask(&pair)?) {
            (.., Answer::Kernels(_)) => is_ever_served = true,
            (Answer::Kernels(_), Answer::Kernels(_), Answer::RefusedArgument(name)) => {
                argument = Some(name);
                refusing.push(column.title.as_str());
            }
            _ => {}
        }
    }
    Ok(argument.map(|argument| match is_ever_served {
        true => format!("`{argument}`, in {}", refusing.join(" and ")),
        false => format!("`{argument}`"),
    }))
}

impl Column {
    fn ask(&self, features: &[&Feature]) -> Result<Answer> {
        match self.device.kernel_names(&features::problem(self.q_len, features)) {
            Ok(names) => Ok(Answer::Kernels(names)),
            Err(Error::InvalidArgument { argument, .. } | Error::Unsupported { argument, .. }) => {
                Ok(Answer::RefusedArgument(argument))
            }
            Err(error) => Err(error.into()),
        }
    }
}

/// What a kernel is for, in plain words: "general prefill" for `prefill_sm90_bf16_d128_full`.
fn family(kernel: &str) -> String {
    let (stem, rest) = kernel.split_once('_').unwrap_or((kernel, ""));
    let speciality = rest.split('_').find_map(|word| match word {
        "full" | "general" | "sparse" => Some("general "),
        "e4m3" => Some("FP8 "),
        "sage" => Some("Sage "),
        "skip" => Some("Skip-Softmax "),
        "vt" => Some("transposed-V "),
        _ => None,
    });
    let kind = if matches!(stem, "decode" | "prefill") { stem } else { "MLA" };
    format!("{}{kind}", speciality.unwrap_or_default())
}
