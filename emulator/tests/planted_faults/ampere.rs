//! Faults in the kernels on `mma.sync` and `cp.async`.

use fmha_emulator::Chip;

use crate::edits::{remove, rewrite};
use crate::harness::{Victim, WRONG_ANSWER, assert_caught, failures};

const DECODE: Victim = Victim { chip: Chip::Sm86, heads: 4, queries: 1 };
/// Three warps of one CTA have rows.
const PREFILL: Victim = Victim { chip: Chip::Sm86, heads: 1, queries: 70 };

#[test]
fn nothing_is_reported_when_nothing_is_planted() {
    for victim in [DECODE, PREFILL] {
        assert_eq!(failures(victim, rewrite("cp.async.cg", str::to_owned)), [""; 0]);
    }
}

#[test]
fn a_tile_that_is_read_before_it_has_landed() {
    assert_caught(PREFILL, remove("cp.async.wait_all"), WRONG_ANSWER);
}

#[test]
fn no_barrier_between_the_phases() {
    assert_caught(PREFILL, remove("bar.sync"), WRONG_ANSWER);
}

#[test]
fn a_stage_that_does_not_wait_for_its_copies() {
    assert_caught(DECODE, remove("cp.async.wait_all"), WRONG_ANSWER);
}
