//! The hand-overs between four warps that load and store, and a fifth that issues MMAs.

use crate::harness::Snippet;
use crate::tensor_memory::allocated;

const BEFORE: &str = "tcgen05.fence::before_thread_sync;";
const AFTER: &str = "tcgen05.fence::after_thread_sync;";
const COMMIT: &str = "tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64";
/// bf16, M = 64 and N = 8. B is the first 256 bytes of shared memory, unswizzled.
const MULTIPLY: &str =
    "tcgen05.mma.cta_group::1.kind::f16 [%columns], [%columns+8], 0x400000080040, 0x4020490";
/// The sum of 16 products of ones, in each of two laps.
const TWO_LAPS: u32 = 32f32.to_bits();

/// Gives up after a time, as a kernel does that must not hang a card.
fn bounded_wait(offset: u32) -> String {
    format!(
        "{{ .reg .pred p; .reg .b64 now, deadline;
         mov.u64 deadline, %globaltimer; add.u64 deadline, deadline, 1000000000;
         WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [%shared+{offset}], %r0; @p bra DONE;
         mov.u64 now, %globaltimer; setp.lt.u64 p, now, deadline; @p bra WAIT; trap; DONE: }}"
    )
}

/// Two laps of store, multiply and load, with one step left out by name. The laps count in `%r0`.
fn pipeline_without(missing: &str) -> Snippet {
    let steps = [
        ("", "mad.lo.u32 %r1, %thread, 4, %shared; st.shared.b32 [%r1], 0x3f803f80;"),
        ("proxy fence", "fence.proxy.async;"),
        ("", "setp.eq.u32 %p0, %thread, 0; @%p0 mbarrier.init.shared.b64 [%shared+2048], 128;"),
        ("", "@%p0 mbarrier.init.shared.b64 [%shared+2056], 1; bar.sync 0; mov.b32 %r0, 0;"),
        ("", "setp.ge.u32 %p0, %thread, 256; @%p0 bra ISSUE;"),
        ("", "setp.ge.u32 %p0, %thread, 128; @%p0 bra END; mov.b32 %r2, 0x3f803f80;"),
        ("", "STORE: tcgen05.st.sync.aligned.16x128b.x2.b32 [%own+8], {%r2, %r2, %r2, %r2};"),
        ("wait::st", "tcgen05.wait::st.sync.aligned;"),
        ("fence before", BEFORE),
        ("arrival", "mbarrier.arrive.shared.b64 _, [%shared+2048];"),
        ("wait for the MMA", &bounded_wait(2056)),
        ("fence before the load", AFTER),
        ("", "tcgen05.ld.sync.aligned.16x256b.x1.b32 {%result, %r4, %r5, %r6}, [%own];"),
        ("wait::ld", "tcgen05.wait::ld.sync.aligned;"),
        ("", "add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 2; @%p0 bra STORE; bra END; ISSUE:"),
        ("wait for the store", &bounded_wait(2048)),
        ("fence before the MMA", AFTER),
        ("", "elect.sync _|%p1, -1; setp.ne.u32 %p2, %r0, 0;"),
        ("", &format!("@%p1 {MULTIPLY}, %p2;")),
        ("commit", &format!("@%p1 {COMMIT} [%shared+2056];")),
        ("", "add.u32 %r0, %r0, 1; setp.lt.u32 %p0, %r0, 2; @%p0 bra ISSUE; END:"),
    ];
    let kept = steps.into_iter().filter(|(name, _)| *name != missing);
    allocated(32, &kept.map(|(_, text)| text).collect::<Vec<_>>().join("\n")).threads(288)
}

fn edited(from: &str, to: &str) -> Snippet {
    let snippet = pipeline_without("nothing");
    assert!(snippet.body.contains(from), "there is no `{from}`");
    Snippet { body: snippet.body.replace(from, to), ..snippet }
}

#[track_caller]
fn assert_right(snippet: &Snippet) {
    snippet.assert_gives(|thread| if thread < 128 { TWO_LAPS } else { 0 });
}

#[test]
fn the_canonical_pattern_is_accepted() {
    assert_right(&pipeline_without("nothing"));
}

#[test]
fn each_missing_step_is_named_under_every_seed() {
    for (step, words) in [
        ("proxy fence", "missing proxy fence"),
        ("wait::st", "missing tcgen05.wait::st"),
        ("wait::ld", "missing tcgen05.wait::ld"),
        ("fence before", "missing tcgen05.fence::before_thread_sync: the store"),
        ("fence before the load", "missing tcgen05.fence::after_thread_sync: the MMA"),
        ("fence before the MMA", "missing tcgen05.fence::after_thread_sync: the store"),
        ("arrival", "deadlock"),
        ("commit", "deadlock"),
    ] {
        pipeline_without(step).assert_always_faults(words);
    }
}

/// The report comes from whichever of the two accesses is later.
#[test]
fn a_missing_barrier_is_a_fault_under_every_seed() {
    pipeline_without("wait for the store").assert_always_faults("missing ");
    let unwatched = edited("tcgen05.ld", "bar.sync 1, 160; tcgen05.ld");
    let body = (unwatched.body.replace(&bounded_wait(2056), ""))
        .replace("[%shared+2056];", "[%shared+2056]; bar.sync 1, 160;");
    Snippet { body, ..unwatched }.assert_always_faults("missing wait for a commit");
}

#[test]
fn a_commit_covers_only_the_mmas_that_its_thread_has_issued() {
    let (multiply, commit) =
        (format!("@%p1 {MULTIPLY}, %p2;"), format!("@%p1 {COMMIT} [%shared+2056];"));
    edited(&commit, &format!("{multiply} bar.warp.sync -1; setp.eq.u32 %p1, %laneid, 5; {commit}"))
        .assert_always_faults("missing wait for a commit");
    edited(&commit, &format!("{commit} {multiply}")).assert_always_faults("missing ");
}

#[test]
fn news_of_a_commit_may_be_passed_on_by_another_warp() {
    let relay = format!("[%shared+2056]; {} {AFTER} {BEFORE} bar.sync 1, 160;", bounded_wait(2056));
    let direct = edited(&bounded_wait(2056), "bar.sync 1, 160;");
    assert_right(&Snippet { body: direct.body.replace("[%shared+2056];", &relay), ..direct });
}

#[test]
fn a_kernel_with_no_tcgen05_fence_at_all_is_ordered_by_its_barriers() {
    let snippet = edited(BEFORE, "");
    assert_right(&Snippet { body: snippet.body.replace(AFTER, ""), ..snippet });
}

#[test]
fn an_mma_reads_shared_memory_at_any_time_before_its_commit_arrives() {
    let zero_b = "mad.lo.u32 %r1, %laneid, 8, %shared; st.shared.v2.b32 [%r1], {0, 0};";
    edited("[%shared+2056];", &format!("[%shared+2056]; {zero_b} fence.proxy.async;"))
        .assert_races([0, 16f32.to_bits()]);
}

#[test]
fn nothing_may_be_in_flight_when_memory_is_freed_or_the_block_exits() {
    edited("END:", &format!("@%p1 {MULTIPLY}, 1; END:")).assert_always_faults("missing ");
    let idle_columns = MULTIPLY.replace("[%columns]", "[%columns+16]");
    edited("END:", &format!("@%p1 {idle_columns}, 0; END:"))
        .assert_always_faults("freed while in use");
    edited("END:", &format!("@%p1 {COMMIT} [%shared+2048]; END:"))
        .assert_faults("exited without waiting");
}
