//! What is measured on one shape.

use std::time::Duration;

use anyhow::Result;
use fmha::Device;

use crate::skipped::Skipped;
use crate::workload::{self, Accuracy, Coverage, Phase, Shape, Workload};

pub struct Measurement {
    pub time: Duration,
    pub flops: f64,
    pub work: Work,
    pub host_time: Duration,
    pub load_time: Duration,
    pub relative_error: f64,
    pub skipped: Option<Skipped>,
    pub workspace_bytes: usize,
    pub kernels: Vec<&'static str>,
}

/// What a call's time is set against, besides its arithmetic.
#[derive(Clone, Copy)]
pub enum Work {
    Decode {
        /// The bytes of K and V that a call must read.
        bytes: usize,
        /// The time when no call may start before the last has ended.
        serial_time: Duration,
        /// How long those bytes take at the peak bandwidth of memory. Zero if that is not known.
        read_time: Duration,
    },
    Prefill,
}

impl Measurement {
    /// Sets `shape` up, checks its result and times it.
    pub fn take(device: &Device, shape: &Shape) -> Result<(Workload, Self)> {
        let mut workload = Workload::new(device, shape, workload::rotated_copies(device, shape)?)?;
        let Accuracy { relative_error, skipped, .. } = workload.verify(Coverage::Sample)?;
        let time = workload.time_on_device()?;
        let work = match shape.phase {
            Phase::Decode => Work::Decode {
                bytes: shape.visible_bytes(),
                serial_time: workload.time_without_overlap()?,
                read_time: Duration::from_secs_f64(
                    device
                        .info()
                        .memory_bandwidth
                        .map_or(0.0, |peak| shape.visible_bytes() as f64 / peak as f64),
                ),
            },
            Phase::Prefill => Work::Prefill,
        };
        let kernels = workload.kernel_names();
        let load_time = |name: &&str| Ok(device.load_kernel(name)?.load_time);
        let measurement = Self {
            time,
            flops: shape.flops(),
            work,
            host_time: workload.time_on_host()?,
            load_time: kernels.iter().map(load_time).sum::<Result<_>>()?,
            relative_error,
            skipped,
            workspace_bytes: workload.workspace_bytes(),
            kernels,
        };
        Ok((workload, measurement))
    }

    /// Takes again, from a few replays, the time of calls that overlap.
    pub fn time_round(&mut self, workload: &mut Workload) -> Result<()> {
        self.time = workload.time_one_round()?;
        Ok(())
    }
}
