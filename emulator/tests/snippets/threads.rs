//! Divergence, collectives and barriers.

use crate::harness::Snippet;

const IS_FIRST: &str = "setp.eq.u32 %p0, %thread, 0;";

pub fn wait(mbarrier: &str, parity: u32) -> String {
    format!(
        "{{ .reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [{mbarrier}], {parity}; \
         @!p bra WAIT; }}"
    )
}

#[test]
fn lanes_loop_apart_and_meet_at_a_collective_that_lies_before_them() {
    Snippet::new(
        "mov.b32 %r0, 0; bra LOOP;
         MEET: redux.sync.add.u32 %result, %r0, -1; bra END;
         LOOP: setp.eq.u32 %p0, %r0, %thread; @%p0 bra MEET; add.s32 %r0, %r0, 1; bra LOOP;
         END:",
    )
    .assert_gives(|_| (0..32).sum());
}

#[test]
fn shuffles_stay_within_their_segments() {
    let shuffle = |tail| Snippet::new(format!("shfl.sync.{tail}, -1;"));
    shuffle("bfly.b32 %result, %thread, 5, 31").assert_gives(|lane| lane ^ 5);
    shuffle("idx.b32 %result, %thread, 1, 0x1c1f").assert_gives(|lane| lane & !3 | 1);
    shuffle("up.b32 %result, %thread, 3, 0")
        .assert_gives(|lane| lane.checked_sub(3).unwrap_or(lane));
    shuffle("down.b32 %result|%p0, %thread, 2, 0x181f")
        .assert_gives(|lane| if lane % 8 < 6 { lane + 2 } else { lane });
}

#[test]
fn votes_count_only_members_that_have_not_exited() {
    Snippet::new("setp.gt.u32 %p0, %thread, 1; vote.sync.ballot.b32 %result, %p0, -1;")
        .threads(8)
        .assert_gives(|_| 0xfc);
    Snippet::new(
        "setp.lt.u32 %p0, %thread, 16; selp.b32 %r0, 0xffff, 0xffff0000, %p0;
         elect.sync %result|%p1, %r0;",
    )
    .assert_gives(|lane| lane & 16);
    Snippet::new(format!(
        "{IS_FIRST} @%p0 bra LEAVE; vote.sync.all.pred %p1, !%p0, -1; selp.b32 %result, 1, 0, %p1;
         bra END; LEAVE: exit; END:"
    ))
    .assert_gives(|lane| (lane != 0).into());
}

#[test]
fn a_collective_in_both_arms_of_a_branch_is_a_fault() {
    Snippet::new(format!(
        "{IS_FIRST} @%p0 bra OTHER;
         shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1; bra END;
         OTHER: shfl.sync.bfly.b32 %r0, %thread, 1, 31, -1; END:"
    ))
    .assert_faults(
        "line 3: divergent warp: lanes 0xfffffffe are at this aligned instruction, \
         and lanes 0x00000001 at the one on line 4",
    );
}

#[test]
fn a_barrier_orders_warps_that_otherwise_race() {
    let pass = |between| {
        let body = format!(
            "setp.eq.u32 %p0, %thread, 63; @%p0 st.shared.b32 [%shared], 7;
             {between} ld.shared.b32 %result, [%shared];"
        );
        Snippet::new(body).threads(64)
    };
    pass("bar.sync 0;").assert_gives(|_| 7);
    pass("setp.lt.u32 %p1, %thread, 32; @%p1 bar.sync 3, 64; @!%p1 bar.arrive 3, 64;")
        .assert_gives(|_| 7);
    pass("").assert_races([7, !0]);
}

#[test]
fn barriers_reduce_votes() {
    for ayes in [63, 64] {
        Snippet::new(format!(
            "setp.lt.u32 %p0, %thread, {ayes}; bar.red.and.pred %p1, 2, 64, %p0;
             selp.b32 %result, 1, 0, %p1;"
        ))
        .threads(64)
        .assert_gives(|_| (ayes == 64).into());
    }
    Snippet::new("setp.lt.u32 %p0, %thread, 40; bar.red.popc.u32 %result, 1, !%p0;")
        .threads(96)
        .assert_gives(|_| 56);
    Snippet::new(format!(
        "{IS_FIRST} bar.red.or.pred %p1, 2, 64, %p0; selp.b32 %result, 1, 0, %p1;"
    ))
    .threads(64)
    .assert_gives(|_| 1);
}

#[test]
fn an_mbarrier_alternates_its_phases() {
    let round =
        |parity| format!("mbarrier.arrive.shared.b64 _, [%shared]; {}", wait("%shared", parity));
    Snippet::new(format!(
        "{IS_FIRST} @%p0 mbarrier.init.shared.b64 [%shared], 64; @%p0 st.shared.b32 [%shared+8], 0;
         bar.sync 0; {} bar.sync 0; {} bar.sync 0;
         red.shared.add.u32 [%shared+8], 1; {} ld.shared.b32 %result, [%shared+8];",
        wait("%shared", 1),
        round(0),
        round(1),
    ))
    .threads(64)
    .assert_gives(|_| 64);
}

#[test]
fn misused_barriers_are_faults() {
    let init = format!("{IS_FIRST} @%p0 mbarrier.init.shared.b64 [%shared], 2; bar.sync 0;");
    let never = wait("%shared", 0);
    for (body, words) in [
        ("bar.sync 1, 96;".into(), "line 2: deadlock: it waits for barrier 1"),
        ("bar.sync 16;".into(), "no barrier 16"),
        ("bar.sync 1, 48;".into(), "cannot count 48 threads"),
        ("bar.arrive 1, 96; bar.sync 1, 128;".into(), "another thread count"),
        (never.clone(), "not initialised"),
        (
            format!("{init} @%p0 mbarrier.arrive.shared.b64 _, [%shared]; {never}"),
            "short of 1 of 2 arrivals",
        ),
        (format!("{init} mbarrier.arrive.shared.b64 _, [%shared], 3;"), "more arrivals"),
        ("SPIN: bra SPIN;".into(), "endless loop"),
    ] {
        Snippet::new(body).threads(64).assert_faults(words);
    }
}

const BOTH_BLOCKS: &str = "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;";
const PEER: &str = "xor.b32 %r0, %cluster_ctarank, 1; mapa.shared::cluster.u32 %r0, %shared, %r0;";

#[test]
fn blocks_of_a_cluster_read_each_other_until_they_exit() {
    let read = format!(
        "{PEER} st.shared.b32 [%shared], %block; {BOTH_BLOCKS} ld.shared::cluster.b32 %result, [%r0];"
    );
    Snippet::new(format!("{read} {BOTH_BLOCKS}")).cluster(2).assert_gives(|thread| 1 - thread / 32);
    Snippet::new(read).cluster(2).assert_faults("has exited");
}

#[test]
fn an_async_store_tells_the_peers_mbarrier() {
    let send = format!(
        "{PEER} mbarrier.init.shared.b64 [%shared], 1; {BOTH_BLOCKS}
         mbarrier.arrive.expect_tx.shared.b64 _, [%shared], 8;
         st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%r0+8], {{9, %block}}, [%r0];"
    );
    let receive = format!("{} ld.shared.b32 %result, [%shared+12];", wait("%shared", 0));
    Snippet::new(format!("{send} {receive}")).threads(1).cluster(2).assert_gives(|block| 1 - block);
    Snippet::new(format!("{send} {BOTH_BLOCKS}"))
        .threads(1)
        .cluster(2)
        .assert_faults("exited without waiting");
}

#[test]
fn a_bulk_copy_sends_fenced_bytes_to_the_peer() {
    let copy = |fence: &str, to: &str, bytes: u32| {
        Snippet::new(format!(
            "{PEER} mbarrier.init.shared.b64 [%shared], 1; st.shared.b32 [%shared+36], %block; {fence} {BOTH_BLOCKS}
             mbarrier.arrive.expect_tx.shared::cluster.b64 _, [{to}], {bytes};
             cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [{to}+48], [%shared+16], {bytes}, [{to}];
             {} ld.shared.b32 %result, [%shared+68]; {BOTH_BLOCKS}",
            wait("%shared", 0)
        ))
        .threads(1)
        .cluster(2)
    };
    let fence = "fence.proxy.async.shared::cta;";
    copy(fence, "%r0", 32).assert_gives(|block| 1 - block);
    copy("", "%r0", 32).assert_faults("missing proxy fence");
    copy(fence, "%r0", 24).assert_faults("not a multiple of 16");
    copy(fence, "%shared", 32).assert_faults("another block");
}

#[test]
fn a_register_keeps_its_value_from_one_round_of_a_loop_to_the_next() {
    // `%r1` is named only inside the loop, with short-lived registers on either side of it.
    let count = |carry| {
        Snippet::new(format!(
            "mov.b32 %r0, 0;
             LOOP: add.s32 %r2, %r0, 100; setp.eq.u32 %p0, %r2, 100; {carry}
             add.s32 %r3, %r0, 1; mov.b32 %r0, %r3; setp.lt.u32 %p1, %r0, 3; @%p1 bra LOOP;"
        ))
    };
    count("@%p0 mov.b32 %r1, 7; mov.b32 %result, %r1;").assert_gives(|_| 7);
    count("selp.b32 %r1, 7, %r1, %p0; mov.b32 %result, %r1;").assert_gives(|_| 7);
    count("mov.b32 %result, %r1; mov.b32 %r1, 7;").assert_gives(|_| 7);
}

#[test]
fn an_invalidated_mbarrier_cannot_be_used() {
    let body = "mbarrier.init.shared.b64 [%shared], 1; mbarrier.inval.shared.b64 [%shared];
                mbarrier.arrive.shared.b64 _, [%shared];";
    Snippet::new(body).threads(1).assert_always_faults("not initialised");
}
