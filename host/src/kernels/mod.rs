//! The kernels that ship in this crate, as compressed PTX.

mod archive;

use fmha_abi::{Element, Family, Job, KernelSpec, Scores, Storage, Tiling, Variant};

/// One kernel's PTX.
#[derive(Debug)]
pub(crate) struct Embedded {
    pub(crate) spec: KernelSpec,
}

impl Embedded {
    /// Whether a GPU with this compute capability runs it.
    pub(crate) fn runs_on(&self, capability: (u32, u32)) -> bool {
        self.spec.chip.capabilities().contains(&capability)
    }

    /// The kernel for a job.
    pub(crate) fn find(capability: (u32, u32), job: Job) -> Option<&'static Self> {
        ALL.iter().find(|kernel| kernel.runs_on(capability) && kernel.spec.job == job)
    }

    /// What it computes, in a line.
    pub(crate) fn summary(&self) -> String {
        let name = |element| match element {
            Element::Bf16 => "bf16",
            Element::F16 => "f16",
        };
        match self.spec.job {
            Job::Attend(Variant { element, tiling, v_transposed, scores, skips, sage }) => {
                let Tiling { dim, value_dim, rows, .. } = tiling;
                let phase = match tiling.family {
                    _ if tiling.sparse => "decode and prefill",
                    Family::Prefill | Family::EightBit => "prefill",
                    Family::Decode | Family::Wide => "decode",
                };
                let details = [
                    (v_transposed, ", transposed V"),
                    (tiling.sparse && !v_transposed, ", lists and a compressed pool"),
                    (tiling.storage == Storage::Widened && !v_transposed, ", 16-bit or e4m3 input"),
                    (tiling.storage == Storage::Bytes && !tiling.is_prefill(), ", an e4m3 cache"),
                    (
                        tiling.family == Family::EightBit,
                        if sage { ", Sage" } else { ", e4m3 input" },
                    ),
                    (skips && !v_transposed, ", Skip-Softmax"),
                    (scores == Scores::Plain, ", plain scores"),
                ];
                let details: String =
                    details.iter().filter(|(holds, _)| *holds).map(|&(_, text)| text).collect();
                format!(
                    "{phase}, {}, dims to {dim}/{value_dim}, {rows} rows a block{details}",
                    name(element)
                )
            }
            Job::Merge(element) => format!("merges partial results, {}", name(element)),
            Job::Quantise(element, dim) => {
                format!("quantises for Sage, {}, dims to {dim}", name(element))
            }
            Job::BoundMask => "finds the tiles that a mask hides".to_owned(),
            Job::Append => "appends to the cache".to_owned(),
            Job::PackMask => "packs a mask into bits".to_owned(),
            Job::Join(element) => format!("joins split keys, {}", name(element)),
            Job::Read => "reads memory, as a yardstick".to_owned(),
        }
    }

    pub(crate) fn ptx(&self) -> String {
        const ARCHIVES: &[(&str, &[u8])] = include!("../../ptx/index.rs");
        let holder = ARCHIVES.iter().find(|(name, _)| name.split('_').eq(self.spec.archive()));
        holder
            .and_then(|(_, bytes)| archive::unpack(bytes, self.spec.name))
            .expect("every kernel ships")
    }
}

macro_rules! embed {
    ($([$($name:tt)*]: $($spec:tt),*;)*) => {
        &[$(Embedded {
            spec: fmha_abi::kernel_spec!([$($name)*]: $($spec),*),
        },)*]
    };
}

/// Every kernel.
pub(crate) static ALL: &[Embedded] = fmha_abi::with_kernels!(embed);

#[cfg(test)]
mod tests {
    use fmha_abi::Chip;

    use super::*;

    /// The statements of a wait that gives up after both many polls and a long time, by how each begins.
    const BOUNDED_WAIT: [&str; 14] = [
        "mbarrier.try_wait",
        "@p bra DONE",
        "mov.u32 start, %globaltimer_hi",
        "mov.u32 polls,",
        "WAIT: mbarrier.try_wait",
        "@p bra DONE",
        "setp.ne.u32 p, polls, 0",
        "@p sub.u32 polls, polls, 1",
        "@p bra WAIT",
        "mov.u32 elapsed, %globaltimer_hi",
        "sub.u32 elapsed, elapsed, start",
        "setp.lt.u32 p, elapsed,",
        "@p bra WAIT",
        "trap",
    ];

    /// A fault in a kernel that no GPU has run must not hang the first one that does.
    #[test]
    fn every_mbarrier_wait_on_blackwell_traps_at_a_deadline() {
        let is_wait = |text: &str| text.contains("try_wait") || text.contains("test_wait");
        for kernel in ALL.iter().filter(|kernel| kernel.spec.chip == Chip::Sm100) {
            let (name, ptx) = (kernel.spec.name, kernel.ptx());
            let mut statements = ptx.split(';').map(str::trim);
            let mut waits = 0;
            while let Some(first) = statements.find(|statement| is_wait(statement)) {
                let wait = std::iter::once(first).chain(&mut statements);
                for (expected, found) in BOUNDED_WAIT.into_iter().zip(wait) {
                    assert!(found.starts_with(expected), "{name}: `{found}` for `{expected}`");
                }
                waits += 1;
            }
            assert!(waits > 0 || !matches!(kernel.spec.job, Job::Attend(_)), "{name} never waits");
        }
    }
}
