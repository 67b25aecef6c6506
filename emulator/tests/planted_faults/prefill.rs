//! Faults in Hopper's prefill, whose warpgroups take turns and overlap their products.

use fmha_emulator::Chip;

use crate::edits::{remove, rewrite};
use crate::harness::{Victim, assert_caught, failures};

/// Both warpgroups of one block have rows.
const PREFILL: Victim = Victim { chip: Chip::Sm90, heads: 1, queries: 70 };

/// Only prefill has warpgroups that take turns.
#[test]
fn nothing_is_reported_when_nothing_is_planted() {
    assert_eq!(failures(PREFILL, rewrite("bar.arrive", str::to_owned)), [""; 0]);
}

/// The softmax starts on scores whose product is still in flight.
#[test]
fn a_wait_that_lets_one_product_too_many_run_on() {
    let wait_for_less = rewrite("wgmma.wait_group.sync.aligned \t1", |line| line.replace('1', "2"));
    assert_caught(PREFILL, wait_for_less, "before the wait for the wgmma");
}

#[test]
fn a_turn_that_is_never_handed_on() {
    assert_caught(PREFILL, remove("bar.arrive"), "deadlock");
}

#[test]
fn no_wait_for_the_kernel_ahead() {
    assert_caught(PREFILL, remove("griddepcontrol.wait"), "before griddepcontrol.wait");
}
