//! Faults in the pipeline that both chips share, and in Hopper's products.

use fmha_emulator::Chip;

use crate::edits::{Edit, remove, remove_nth, rewrite};
use crate::harness::{Victim, WRONG_ANSWER, assert_caught, failures};

/// The kernel on `mma.sync`.
const NARROW: Victim = Victim { chip: Chip::Sm90, heads: 4, queries: 1 };
/// The kernel on wgmma.
const WIDE: Victim = Victim { chip: Chip::Sm90, heads: 20, queries: 1 };

/// Rewrites the wait before each run of `ldmatrix`, and the release that follows the run.
fn rewrite_stages(new_lines: fn(&str, &str) -> (String, String)) -> Edit {
    Box::new(move |ptx| {
        let mut lines: Vec<String> = ptx.lines().map(Into::into).collect();
        let (mut wait, mut loaded) = (0, false);
        for at in 0..lines.len() {
            if lines[at].contains("mbarrier.try_wait") {
                (wait, loaded) = (at, false);
            } else if lines[at].contains("ldmatrix") {
                loaded = true;
            } else if lines[at].contains("mbarrier.arrive") && std::mem::take(&mut loaded) {
                (lines[wait], lines[at]) = new_lines(&lines[wait], &lines[at]);
            }
        }
        lines.join("\n")
    })
}

#[test]
fn nothing_is_reported_when_nothing_is_planted() {
    assert_eq!(failures(NARROW, rewrite("mma.sync", str::to_owned)), [""; 0]);
    assert_eq!(failures(WIDE, rewrite("wgmma", str::to_owned)), [""; 0]);
}

#[test]
fn no_wait_for_a_tile() {
    assert_caught(
        NARROW,
        rewrite_stages(|_, release| (String::new(), release.into())),
        WRONG_ANSWER,
    );
}

#[test]
fn a_slot_that_is_released_before_it_is_read() {
    let release_at_once = |wait: &str, _: &str| {
        // The barrier that releases a slot comes right after the one that announces it.
        let filled = wait.split(['[', ']']).nth(1).unwrap();
        let release = format!("@p mbarrier.arrive.shared::cta.b64 _, [{filled}+8];");
        (format!("{wait} {{ .reg .pred p; setp.eq.u32 p, %laneid, 0; {release} }}"), String::new())
    };
    assert_caught(NARROW, rewrite_stages(release_at_once), WRONG_ANSWER);
}

#[test]
fn no_wait_for_a_product() {
    assert_caught(WIDE, remove("wgmma.wait_group"), "before the wait for the wgmma");
}

#[test]
fn no_proxy_fence() {
    assert_caught(WIDE, remove("fence.proxy.async"), "written by st or cp.async");
    assert_caught(NARROW, remove("fence.proxy.async"), "read by ldmatrix");
}

#[test]
fn no_wait_for_the_kernel_ahead() {
    assert_caught(NARROW, remove("griddepcontrol.wait"), "before griddepcontrol.wait");
}

#[test]
fn no_mbarrier_init() {
    assert_caught(NARROW, remove("mbarrier.init"), "not initialised");
}

#[test]
fn a_slot_that_is_never_released() {
    assert_caught(NARROW, remove("mbarrier.arrive.shared::cta"), "deadlock");
}

#[test]
fn a_copy_that_is_announced_and_never_made() {
    assert_caught(NARROW, remove("cp.async.bulk.tensor"), "deadlock");
}

/// The kernel gathers a tile at the keys' edge, and the query in each of two schedulers, of which one runs.
#[test]
fn a_query_or_a_tile_that_is_announced_before_its_copies_land() {
    let is_caught = |&gather: &usize| {
        let found = failures(NARROW, remove_nth("cp.async.mbarrier.arrive", gather));
        found.iter().any(|failure| failure == WRONG_ANSWER)
    };
    assert_eq!((0..3).filter(is_caught).count(), 2);
}

#[test]
fn a_shuffle_copied_into_both_arms_of_a_branch() {
    let duplicate = |line: &str| {
        format!(
            "{{ .reg .pred p; setp.eq.u32 p, %laneid, 0; @p bra ELSE; {line} bra END; ELSE: {line} END: }}"
        )
    };
    assert_caught(NARROW, rewrite("shfl.sync.bfly", duplicate), "divergent warp");
}

#[test]
fn a_store_past_the_output() {
    assert_caught(
        NARROW,
        rewrite("st.global", |line| line.replace("],", "+1024],")),
        "out of bounds",
    );
}
