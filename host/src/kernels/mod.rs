//! The kernels that ship in this crate, as compressed PTX.

mod archive;

use std::sync::OnceLock;

use fmha_abi::{CacheFormat, Chip, Config, Element, Job, KernelSpec, Scores};

/// A chip's kernels. They are listed once, since a binding may plan for every call.
pub(crate) fn of(chip: Chip) -> impl Iterator<Item = &'static KernelSpec> {
    static LISTS: [OnceLock<Vec<&KernelSpec>>; Chip::ALL.len()] = [const { OnceLock::new() }; _];
    LISTS[chip as usize].get_or_init(|| fmha_abi::kernels_of(chip).collect()).iter().copied()
}

/// A chip's kernel for a job.
pub(crate) fn find(chip: Chip, job: Job) -> Option<&'static KernelSpec> {
    of(chip).find(|kernel| kernel.job == job)
}

pub(crate) fn ptx(kernel: &KernelSpec) -> String {
    const ARCHIVES: &[(&str, &[u8])] = include!("../../ptx/index.rs");
    let holder = ARCHIVES.iter().find(|(name, _)| name.split('_').eq(kernel.archive()));
    holder.and_then(|(_, bytes)| archive::unpack(bytes, kernel.name)).expect("every kernel ships")
}

/// What a kernel computes, in a line.
pub(crate) fn summary(kernel: &KernelSpec) -> String {
    let name = |element| match element {
        Element::Bf16 => "bf16",
        Element::F16 => "f16",
    };
    match kernel.job {
        Job::Attend(config @ Config { element, head_dim, value_dim, rows, v_transposed, .. }) => {
            let phase = match (config.sparse, config.is_prefill()) {
                (true, _) => "decode and prefill",
                (false, true) => "prefill",
                (false, false) => "decode",
            };
            let has_one_width = v_transposed || config.alternates || config.shares_dequantising();
            let details = [
                (v_transposed, ", transposed V"),
                (config.transposes_v, ", V either way round"),
                (config.sparse && !v_transposed, ", lists and a compressed pool"),
                (config.format.is_none() && !has_one_width, ", 16-bit or e4m3 input"),
                (config.alternates, ", values in keys"),
                (config.shares_dequantising(), ", an 8-bit cache"),
                (
                    config.format == Some(CacheFormat::E4m3) && !config.has_8_bit_mma,
                    ", an e4m3 cache",
                ),
                (config.scales_tokens(), ", an e4m3 cache with a scale for each token"),
                (config.has_8_bit_mma, if config.sage { ", Sage" } else { ", e4m3 input" }),
                (config.skips && !v_transposed, ", Skip-Softmax"),
                (config.scores == Scores::Plain, ", plain scores"),
                (config.scores == Scores::Capped, ", a soft cap"),
            ];
            let details: String =
                details.iter().filter(|(holds, _)| *holds).map(|&(_, text)| text).collect();
            format!(
                "{phase}, {}, dims to {head_dim}/{value_dim}, {rows} rows a block{details}",
                name(element)
            )
        }
        Job::Combine(element) => format!("combines split keys, {}", name(element)),
        Job::CombineQueue(element) => format!("combines prefill's split keys, {}", name(element)),
        Job::Merge(element) => format!("merges partial results, {}", name(element)),
        Job::Quantise(element, dim) => {
            format!("quantises for Sage, {}, dims to {dim}", name(element))
        }
        Job::ListTiles => "finds the tiles that a mask hides".to_owned(),
        Job::Append => "appends to the cache".to_owned(),
        Job::CopySlots => "copies slots of the cache".to_owned(),
        Job::PackMask => "packs a mask into bits".to_owned(),
    }
}

#[cfg(test)]
mod tests {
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

    /// A claim of fewer registers than a thread has, or a release of more, is an illegal instruction. Neither ptxas
    /// nor the emulator says so.
    #[test]
    fn each_change_of_registers_goes_the_way_that_it_says() {
        const REGISTERS_OF_AN_SM: u32 = 65536;
        let mut changes = 0;
        for kernel in [Chip::Sm90, Chip::Sm100].into_iter().flat_map(of) {
            let start = REGISTERS_OF_AN_SM / (kernel.threads * kernel.ctas_per_sm) / 8 * 8;
            for text in ptx(kernel).split("setmaxnreg.").skip(1) {
                let mut words = text.split(|it: char| it == ';' || it.is_whitespace());
                let count: u32 = words.find_map(|word| word.parse().ok()).unwrap();
                let is_legal =
                    if text.starts_with("inc") { count >= start } else { count <= start };
                assert!(is_legal, "{}: {} from {start} to {count}", kernel.name, &text[..3]);
                changes += 1;
            }
        }
        assert!(changes > 0);
    }

    /// A fault in a kernel that no GPU has run must not hang the first one that does.
    #[test]
    fn every_mbarrier_wait_on_blackwell_traps_at_a_deadline() {
        let is_wait = |text: &str| text.contains("try_wait") || text.contains("test_wait");
        for kernel in fmha_abi::kernels_of(Chip::Sm100) {
            let (name, ptx) = (kernel.name, ptx(kernel));
            let mut statements = ptx.split(';').map(str::trim);
            let mut waits = 0;
            while let Some(first) = statements.find(|statement| is_wait(statement)) {
                let wait = std::iter::once(first).chain(&mut statements);
                for (expected, found) in BOUNDED_WAIT.into_iter().zip(wait) {
                    assert!(found.starts_with(expected), "{name}: `{found}` for `{expected}`");
                }
                waits += 1;
            }
            assert!(waits > 0 || !matches!(kernel.job, Job::Attend(_)), "{name} never waits");
        }
    }
}
