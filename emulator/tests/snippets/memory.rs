//! Loads, stores, atomics, and the checks on them.

use fmha_driver::{DriverError, Launch, Pdl};

use crate::harness::{ONE_WARP, Snippet};

#[test]
fn narrow_and_vector_accesses_keep_their_bytes_in_order() {
    Snippet::new(
        "mad.lo.u32 %r0, %thread, 16, %shared;
         st.shared.v4.b32 [%r0], {%thread, 0x80402010, 0, 0};
         ld.shared.s8 %r1, [%r0+7];
         cvt.u64.u32 %d0, %r0; cvta.shared.u64 %d0, %d0; add.s64 %d0, %d0, 4;
         ld.v2.u16 {%r2, %r3}, [%d0+-4];
         add.s32 %result, %r1, %r2;",
    )
    .assert_gives(|thread| thread.wrapping_sub(128));
}

#[test]
fn cache_hints_change_nothing() {
    Snippet::new(
        "createpolicy.fractional.L2::evict_first.b64 %d1, 1.0;
         prefetch.global.L2 [%input+100000];
         mad.wide.u32 %d0, %thread, 8, %input;
         ld.global.nc.L1::no_allocate.L2::cache_hint.b64 %d0, [%d0], %d1;
         mov.b64 {_, %result}, %d0;",
    )
    .assert_gives(|thread| 2 * thread + 1);
}

#[test]
fn shared_memory_starts_as_nan() {
    Snippet::new("ld.shared.b32 %result, [%shared+64];").assert_gives(|_| !0);
}

#[test]
fn an_atomic_increment_wraps_at_its_limit() {
    Snippet::new("atom.acq_rel.gpu.global.inc.u32 %result, [%input], 9;")
        .assert_gives(|thread| thread % 10);
}

#[test]
fn an_atomic_sum_of_64_bits_carries() {
    // The input counts up, so the high word starts at one.
    Snippet::new("atom.global.add.u64 %d0, [%input], 2147483648; mov.b64 {%r0, %result}, %d0;")
        .assert_gives(|thread| 1 + thread / 2);
}

#[test]
fn a_reduction_adds_every_lane() {
    Snippet::new(
        "red.relaxed.gpu.global.add.u32 [%input], 3; bar.sync 0; ld.global.b32 %result, [%input];",
    )
    .assert_gives(|_| 96);
}

#[test]
fn blocks_run_in_a_seeded_order() {
    let ticket = Snippet::new("atom.global.add.u32 %result, [%input], 1;");
    Snippet { launch: Launch { blocks: 2, threads: 1, ..ONE_WARP }, ..ticket }.assert_races([0, 1]);
}

#[test]
fn a_report_names_kernel_thread_and_line() {
    let overrun = Snippet::new("mad.wide.u32 %d0, %thread, 4, %input;\nld.global.b32 %r0, [%d0];");
    let report = "snippet, block 0, thread 64, PTX line 3: \
                  out of bounds: 4 bytes at offset 256 of an allocation of 256 (seed 5)";
    assert_eq!(overrun.threads(65).run(5), Err(DriverError::Fault(report.into())));
}

#[test]
fn bad_accesses_are_faults() {
    for (body, words) in [
        ("ld.global.b32 %r0, [%input+-4];", "4 bytes at offset -4"),
        ("mov.b64 %d0, 0; st.global.b32 [%d0], 1;", "not in a live allocation"),
        ("ld.global.v4.b32 {%r0, %r1, %r2, %r3}, [%input+8];", "misaligned"),
        ("st.shared.b32 [%shared+32768], 1;", "offset 32768 of 32768 in shared memory"),
        ("ld.shared.b32 %r0, [%shared+-4];", "offset -4"),
        ("ld.param.b64 %d0, [output+8];", "no parameter"),
        ("st.b32 [%map], 1;", "cannot be written"),
        (
            "mapa.shared::cluster.u32 %r0, %shared, 1; ld.shared::cluster.b32 %r0, [%r0];",
            "another block",
        ),
        ("trap;", "trap"),
    ] {
        Snippet::new(body).assert_faults(words);
    }
}

fn early(body: &str) -> Snippet {
    Snippet { launch: Launch { pdl: Pdl::Dependent, ..ONE_WARP }, ..Snippet::new(body) }
}

#[test]
fn an_early_start_may_load_stale_values_until_it_waits() {
    early("griddepcontrol.wait; ld.global.b32 %result, [%input+4];").assert_gives(|_| 1);
    early(
        "ld.global.b32 %r0, [%input+4]; griddepcontrol.wait; \
         setp.eq.u32 %p0, %r0, 1; selp.b32 %result, 1, 0, %p0;",
    )
    .assert_races([0, 1]);
}

#[test]
fn an_early_start_has_to_wait_before_it_writes() {
    for body in [
        "st.global.b32 [%input], 1; griddepcontrol.wait;",
        "red.global.add.u32 [%input], 1; griddepcontrol.wait;",
        "cp.async.cg.shared.global [%shared], [%input], 16; griddepcontrol.wait;",
    ] {
        early(body).assert_faults("line 2: global memory is used before griddepcontrol.wait");
    }
}

#[test]
fn an_independent_kernel_has_to_wait_before_it_ends() {
    let independent = |body| Snippet {
        launch: Launch { pdl: Pdl::Independent, ..ONE_WARP },
        ..Snippet::new(body)
    };
    independent("ld.global.b32 %result, [%input+4]; griddepcontrol.wait;").assert_gives(|_| 1);
    independent("ld.global.b32 %result, [%input+4];").assert_faults("without griddepcontrol.wait");
}
