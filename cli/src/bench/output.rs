//! Writes measurements as a table, or as the JSON lines that `bench/peers.py` also writes.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::json;

use crate::limits;

/// What was measured on one shape.
pub struct Measurement {
    /// The bytes of K and V that a call must read.
    pub bytes: usize,
    pub time: Duration,
    /// The time when no call may start before the last has ended.
    pub serial_time: Duration,
    pub read_time: Duration,
    pub host_time: Duration,
    pub load_time: Duration,
    pub relative_error: f64,
    pub workspace_bytes: usize,
    pub kernel: &'static str,
}

#[derive(Clone, Copy)]
pub enum Format {
    Table { name_width: usize },
    JsonLines,
}

impl Format {
    pub fn heading(self, out: &mut impl Write) -> io::Result<()> {
        let titles =
            ["us", "TB/s", "serial us", "read us", "error", "host us", "workspace", "load s"];
        match self {
            Self::Table { name_width } => table_row(out, "shape", name_width, titles),
            Self::JsonLines => Ok(()),
        }
    }

    pub fn measured(self, out: &mut impl Write, shape: &str, m: &Measurement) -> io::Result<()> {
        let (us, read_us) = (microseconds(m.time), microseconds(m.read_time));
        let (host_us, load_s) = (microseconds(m.host_time), m.load_time.as_secs_f64());
        let bandwidth = |time| terabytes_per_second(m.bytes, time);
        match self {
            Self::Table { name_width } => {
                let cells = [
                    format!("{us:.2}"),
                    format!("{:.3}", bandwidth(m.time)),
                    format!("{:.2}", microseconds(m.serial_time)),
                    format!("{read_us:.2}"),
                    format!("{:.4}", m.relative_error),
                    format!("{host_us:.2}"),
                    limits::size(m.workspace_bytes),
                    format!("{load_s:.2}"),
                ];
                table_row(out, shape, name_width, cells)
            }
            Self::JsonLines => {
                let ours = json!({
                    "shape": shape,
                    "peer": "fmha",
                    "us": round(us, 2),
                    "TB/s": round(bandwidth(m.time), 3),
                    "error": round(m.relative_error, 4),
                    "serial_us": round(microseconds(m.serial_time), 2),
                    "workspace_bytes": m.workspace_bytes,
                    "host_us": round(host_us, 2),
                    "load_s": round(load_s, 3),
                    "kernel": m.kernel,
                });
                let read = json!({
                    "shape": shape,
                    "peer": "read",
                    "us": round(read_us, 2),
                    "TB/s": round(bandwidth(m.read_time), 3),
                });
                writeln!(out, "{ours}\n{read}")
            }
        }
    }

    pub fn failed(self, out: &mut impl Write, shape: &str, why: &str) -> io::Result<()> {
        match self {
            Self::Table { name_width } => writeln!(out, "{shape:name_width$}  failed: {why}"),
            Self::JsonLines => {
                writeln!(out, "{}", json!({ "shape": shape, "peer": "fmha", "failed": why }))
            }
        }
    }
}

pub fn microseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1e6
}

pub fn terabytes_per_second(bytes: usize, time: Duration) -> f64 {
    bytes as f64 / time.as_secs_f64() / 1e12
}

fn round(value: f64, places: i32) -> f64 {
    let factor = 10f64.powi(places);
    (value * factor).round() / factor
}

fn table_row(
    out: &mut impl Write,
    name: &str,
    name_width: usize,
    cells: [impl AsRef<str>; 8],
) -> io::Result<()> {
    let cells = cells.map(|cell| format!("{:>11}", cell.as_ref())).concat();
    writeln!(out, "{name:name_width$}{cells}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_lines_start_with_the_keys_that_the_peers_write() {
        let measurement = Measurement {
            bytes: 4 << 20,
            time: Duration::from_nanos(6_254),
            serial_time: Duration::from_nanos(7_500),
            read_time: Duration::from_nanos(2_600),
            host_time: Duration::from_nanos(3_100),
            load_time: Duration::from_millis(750),
            relative_error: 0.003_21,
            workspace_bytes: 1024,
            kernel: "k",
        };
        let mut out = Vec::new();
        Format::JsonLines.measured(&mut out, "s", &measurement).unwrap();
        let expected = concat!(
            r#"{"shape":"s","peer":"fmha","us":6.25,"TB/s":0.671,"error":0.0032,"#,
            r#""serial_us":7.5,"workspace_bytes":1024,"host_us":3.1,"load_s":0.75,"kernel":"k"}"#,
            "\n",
            r#"{"shape":"s","peer":"read","us":2.6,"TB/s":1.613}"#,
            "\n",
        );
        assert_eq!(String::from_utf8(out).unwrap(), expected);
    }
}
