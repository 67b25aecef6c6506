//! Faults in the use of tensor memory and tcgen05.

use fmha::{Cache, DType, Problem, Splits};
use fmha_emulator::Chip;

use crate::edits::{Edit, remove, rewrite};
use crate::harness::{SEEDS, Victim, WRONG_ANSWER, assert_caught, failures, failures_in};

const VICTIMS: [Victim; 3] = [
    Victim { chip: Chip::Sm100, heads: 4, queries: 1 },
    Victim { chip: Chip::Sm100, heads: 20, queries: 1 },
    Victim { chip: Chip::Sm100, heads: 1, queries: 140 },
];

#[track_caller]
fn assert_caught_in_each(edit: impl Fn() -> Edit, words: &str) {
    for victim in VICTIMS {
        assert_caught(victim, edit(), words);
    }
}

/// Halves the stride between groups of eight rows in the descriptor of an MMA's right operand.
fn halve_stride(mma: &str) -> String {
    const STRIDE_OF_512_BYTES: u64 = (512 >> 4) << 32;
    let (head, operands) = mma.split_once("kind::f16").unwrap();
    let mut operands: Vec<_> = operands.split(',').collect();
    let right = std::mem::replace(&mut operands[2], " wrong");
    let prelude = format!(".reg .b64 wrong; sub.u64 wrong, {right}, {STRIDE_OF_512_BYTES};");
    format!("{{ {prelude} {head}kind::f16{} }}", operands.join(","))
}

/// Jumps over the last wait before each `instruction`.
fn skip_waits_before(instruction: &'static str) -> Edit {
    Box::new(move |ptx| {
        let mut lines: Vec<_> = ptx.lines().collect();
        let mut wait = None;
        for at in 0..lines.len() {
            // A wait's second attempt, in its loop, has a label before it.
            if lines[at].trim_start().starts_with("mbarrier.try_wait") {
                wait = Some(at);
            } else if lines[at].contains(instruction)
                && let Some(wait) = wait.take()
            {
                lines[wait] = "bra DONE;";
            }
        }
        lines.join("\n")
    })
}

#[test]
fn nothing_is_reported_when_nothing_is_planted() {
    for victim in VICTIMS {
        assert_eq!(failures(victim, rewrite("tcgen05.mma", str::to_owned)), [""; 0]);
    }
}

#[test]
fn a_wrong_descriptor_stride() {
    assert_caught_in_each(|| rewrite("tcgen05.mma", halve_stride), WRONG_ANSWER);
}

/// Every seed gives a report. Where the load comes before the MMA, it is the MMA that is blamed.
#[test]
fn no_wait_for_a_commit() {
    let reports = VICTIMS.map(|victim| failures(victim, skip_waits_before("tcgen05.ld"))).concat();
    assert_eq!(reports.len(), VICTIMS.len() * SEEDS.count());
    assert!(reports.iter().all(|report| report.starts_with("kernel fault")), "{reports:#?}");
    assert!(
        reports.iter().any(|report| report.contains("missing wait for a commit")),
        "{reports:#?}"
    );
}

#[test]
fn no_commit() {
    assert_caught_in_each(|| remove("tcgen05.commit"), "deadlock");
}

#[test]
fn no_dealloc() {
    assert_caught_in_each(|| remove("tcgen05.dealloc"), "not freed");
}

#[test]
fn no_fence_before_a_barrier() {
    assert_caught_in_each(|| remove("tcgen05.fence::before"), "missing tcgen05.fence::before");
}

#[test]
fn no_fence_after_a_barrier() {
    assert_caught_in_each(|| remove("tcgen05.fence::after"), "missing tcgen05.fence::after");
}

#[test]
fn no_wait_for_a_store() {
    assert_caught_in_each(|| remove("tcgen05.wait::st"), "missing tcgen05.wait::st");
}

#[test]
fn no_proxy_fence() {
    assert_caught_in_each(|| remove("fence.proxy.async"), "missing proxy fence");
}

/// What goes wrong in MLA on a pair of CTAs, over a whole tile and a partial one.
fn failures_of_a_pair(edit: Edit) -> Vec<String> {
    let problem = Problem::new(DType::Bf16, 72, 512, Cache::dense(70))
        .with_kv_heads(1)
        .with_splits(Splits::Fixed(1));
    failures_in(Chip::Sm100, &problem, edit)
}

#[test]
fn a_pair_that_is_out_of_step() {
    assert_eq!(failures_of_a_pair(rewrite("cta_group::2", str::to_owned)), [""; 0]);
    for (edit, words) in [
        // The last wait before an MMA is for the other CTA.
        (skip_waits_before("tcgen05.mma"), "missing "),
        (remove("mbarrier.arrive.shared::cluster"), "deadlock"),
        (remove("fence.proxy.async"), "missing proxy fence"),
    ] {
        let failures = failures_of_a_pair(edit);
        assert_eq!(failures.len(), SEEDS.count(), "{words}");
        assert!(failures.iter().any(|failure| failure.contains(words)), "{failures:#?}");
    }
}
