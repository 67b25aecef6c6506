//! Writes measurements as a table, or as JSON lines.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::{Value, json};

use super::measurement::{Measurement, Work};
use crate::limits;
use crate::workload::Phase;

#[derive(Clone, Copy)]
pub enum Format {
    Table {
        name_width: usize,
    },
    /// A line for fmha and, in decode, one for reading its bytes at peak bandwidth.
    JsonLines,
    /// One line, which in decode also has the time of that read.
    Round,
}

impl Format {
    pub fn heading(self, out: &mut impl Write, phase: Phase) -> io::Result<()> {
        let Self::Table { name_width } = self else { return Ok(()) };
        let speed: &[&str] = match phase {
            Phase::Decode => &["TB/s", "serial us", "read us"],
            Phase::Prefill => &[],
        };
        let titles =
            [&["us", "TFLOP/s"], speed, &["error", "host us", "workspace", "load s"]].concat();
        table_row(out, "shape", name_width, &titles, "kernel")
    }

    pub fn measured(self, out: &mut impl Write, shape: &str, m: &Measurement) -> io::Result<()> {
        match (self, m.work) {
            (Self::Table { name_width }, _) => {
                let skipped = m.skipped.map(|skipped| format!(", {skipped}")).unwrap_or_default();
                table_row(out, shape, name_width, &cells(m), &(kernels(m) + &skipped))
            }
            (Self::JsonLines, Work::Decode { bytes, read_time, .. }) => {
                let read = json!({
                    "shape": shape,
                    "peer": "read",
                    "us": round(microseconds(read_time), 2),
                    "TB/s": round(terabytes_per_second(bytes, read_time), 3),
                });
                writeln!(out, "{}\n{read}", json_line(shape, m))
            }
            (Self::Round, Work::Decode { read_time, .. }) => {
                let mut line = json_line(shape, m);
                line["read_us"] = json!(round(microseconds(read_time), 2));
                writeln!(out, "{line}")
            }
            _ => writeln!(out, "{}", json_line(shape, m)),
        }
    }

    pub fn failed(self, out: &mut impl Write, shape: &str, why: &str) -> io::Result<()> {
        match self {
            Self::Table { name_width } => writeln!(out, "{shape:name_width$}  failed: {why}"),
            Self::JsonLines | Self::Round => {
                writeln!(out, "{}", json!({ "shape": shape, "peer": "fmha", "failed": why }))
            }
        }
    }
}

fn cells(m: &Measurement) -> Vec<String> {
    let us = |time| format!("{:.2}", microseconds(time));
    let mut cells = vec![us(m.time), format!("{:.1}", teraflops(m.flops, m.time))];
    if let Work::Decode { bytes, serial_time, read_time } = m.work {
        let bandwidth = format!("{:.3}", terabytes_per_second(bytes, m.time));
        cells.extend([bandwidth, us(serial_time), us(read_time)]);
    }
    cells.extend([
        format!("{:.4}", m.relative_error),
        us(m.host_time),
        limits::size(m.workspace_bytes),
        format!("{:.2}", m.load_time.as_secs_f64()),
    ]);
    cells
}

fn json_line(shape: &str, m: &Measurement) -> Value {
    let us = |time| json!(round(microseconds(time), 2));
    let mut line = json!({ "shape": shape, "peer": "fmha", "us": us(m.time) });
    line["TFLOP/s"] = json!(round(teraflops(m.flops, m.time), 1));
    if let Work::Decode { bytes, serial_time, .. } = m.work {
        line["TB/s"] = json!(round(terabytes_per_second(bytes, m.time), 3));
        line["serial_us"] = us(serial_time);
    }
    line["error"] = json!(round(m.relative_error, 4));
    if let Some(skipped) = m.skipped {
        line["skipped"] = json!(round(skipped.share(), 4));
    }
    line["workspace_bytes"] = json!(m.workspace_bytes);
    line["host_us"] = us(m.host_time);
    line["load_s"] = json!(round(m.load_time.as_secs_f64(), 3));
    line["kernel"] = json!(kernels(m));
    line
}

fn kernels(m: &Measurement) -> String {
    m.kernels.join("+")
}

pub fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn terabytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / 1e12
}

pub fn teraflops(flops: f64, time: Duration) -> f64 {
    flops / time.as_secs_f64() / 1e12
}

fn round(value: f64, places: i32) -> f64 {
    let factor = 10f64.powi(places);
    (value * factor).round() / factor
}

fn table_row(
    out: &mut impl Write,
    name: &str,
    name_width: usize,
    cells: &[impl AsRef<str>],
    kernel: &str,
) -> io::Result<()> {
    let cells: String = cells.iter().map(|cell| format!("{:>11}", cell.as_ref())).collect();
    writeln!(out, "{name:name_width$}{cells}  {kernel}")
}

#[cfg(test)]
mod tests {
    use super::*;

    const DECODE: Work = Work::Decode {
        bytes: 4 << 20,
        serial_time: Duration::from_nanos(7_500),
        read_time: Duration::from_nanos(2_600),
    };

    fn printed(format: Format, phase: Phase) -> String {
        let measurement = Measurement {
            time: Duration::from_nanos(6_254),
            work: if phase == Phase::Decode { DECODE } else { Work::Prefill },
            flops: 4e9,
            host_time: Duration::from_nanos(3_100),
            load_time: Duration::from_millis(750),
            relative_error: 0.003_21,
            skipped: None,
            workspace_bytes: 1024,
            kernels: vec!["a", "b"],
        };
        let mut out = Vec::new();
        format.heading(&mut out, phase).unwrap();
        format.measured(&mut out, "s", &measurement).unwrap();
        String::from_utf8(out).unwrap()
    }

    #[test]
    fn json_lines_start_with_the_shape_and_the_time() {
        let start = r#"{"shape":"s","peer":"fmha","us":6.25,"TFLOP/s":639.6"#;
        let end =
            r#""error":0.0032,"workspace_bytes":1024,"host_us":3.1,"load_s":0.75,"kernel":"a+b"}"#;
        let decode = format!(r#"{start},"TB/s":0.671,"serial_us":7.5,{end}"#);
        let read = r#"{"shape":"s","peer":"read","us":2.6,"TB/s":1.613}"#;
        let prefill = format!(r#"{start},{end}"#);
        assert_eq!(printed(Format::JsonLines, Phase::Decode), format!("{decode}\n{read}\n"));
        let round = decode.replace('}', r#","read_us":2.6}"#);
        assert_eq!(printed(Format::Round, Phase::Decode), format!("{round}\n"));
        assert_eq!(printed(Format::JsonLines, Phase::Prefill), format!("{prefill}\n"));
    }

    #[test]
    fn a_table_has_a_cell_under_each_title() {
        for phase in [Phase::Decode, Phase::Prefill] {
            let table = printed(Format::Table { name_width: 5 }, phase);
            let (titles, cells) = table.split_once('\n').unwrap();
            assert_eq!(titles.find("kernel"), cells.find("a+b"), "{table}");
        }
    }
}
