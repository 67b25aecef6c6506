//! `fmha bench --paced`: one round for each name read, so that a script can alternate builds.

use std::io::{BufRead, Write};

use anyhow::{Result, ensure};
use fmha::Device;

use super::measurement::Measurement;
use super::output::Format;
use super::shapes_file;
use crate::exit::WrongResult;
use crate::workload::{Shape, Workload};

/// The shape that was named last, set up and checked.
struct Current {
    name: String,
    workload: Workload,
    measurement: Measurement,
}

/// Answers each line of `names` with exactly one line on `out`.
pub fn serve(
    device: &Device,
    shapes: &[Shape],
    names: impl BufRead,
    out: &mut impl Write,
) -> Result<()> {
    let (mut current, mut failures) = (None, 0);
    for line in names.lines() {
        let name = line?;
        match time_round(device, shapes, &name, current.take()) {
            Ok(timed) => {
                Format::Round.measured(out, &name, &timed.measurement)?;
                current = Some(timed);
            }
            Err(error) => {
                failures += 1;
                Format::Round.failed(out, &name, &format!("{error:#}"))?;
            }
        }
        out.flush()?;
    }
    ensure!(failures == 0, WrongResult(format!("{failures} of the rounds failed")));
    Ok(())
}

fn time_round(
    device: &Device,
    shapes: &[Shape],
    name: &str,
    previous: Option<Current>,
) -> Result<Current> {
    // Another shape's memory is freed here, before this one takes its own.
    let mut current = match previous.filter(|previous| previous.name == name) {
        Some(same) => same,
        None => {
            let (workload, measurement) =
                Measurement::take(device, shapes_file::find(shapes, name)?)?;
            Current { name: name.to_owned(), workload, measurement }
        }
    };
    current.measurement.time_round(&mut current.workload)?;
    Ok(current)
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::workload::Phase;

    #[test]
    fn each_name_gets_one_line_and_a_failure_stops_nothing() {
        let device = Device::emulator(fmha::EmulatorOptions::default()).unwrap();
        let shape = Shape::with_keys(
            Phase::Prefill,
            r#""batch": 1, "len": 20, "heads": 1, "kv_heads": 1, "dim": 64"#,
        );
        let mut out = Vec::new();
        let error = serve(&device, &[shape], &b"t\ns\ns\n"[..], &mut out).unwrap_err();
        assert_eq!(error.to_string(), "1 of the rounds failed");

        let parse = |line: std::io::Result<String>| serde_json::from_str(&line.unwrap()).unwrap();
        let lines: Vec<Value> = out.lines().map(parse).collect();
        let [unknown, first, second] = &lines[..] else { panic!("{lines:?}") };
        assert_eq!(unknown["failed"], "there is no shape `t` among s");
        assert!(first["us"].is_number() && first["TFLOP/s"].is_number(), "{first}");
        // Only the time on the device is measured again.
        assert_eq!(first["host_us"], second["host_us"]);
    }
}
