//! What the chips before Hopper have, and what they lack.

use fmha_driver::{Driver, Launch, Pdl};
use fmha_emulator::{Chip, Config, Emulator};

use crate::copies::MAP;
use crate::harness::{ONE_WARP, Snippet, module};

fn refusal(snippet: &Snippet) -> String {
    snippet.run(0).unwrap_err().to_string()
}

#[test]
fn an_instruction_needs_a_target_that_has_it() {
    let converts = "mov.b32 %r0, 0; cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, %r0;";
    assert!(refusal(&Snippet::on(Chip::Sm86, converts)).contains("does not have"));
    Snippet::on(Chip::Sm89, converts).assert_gives(|_| 0);

    let of_hopper = [
        "mbarrier.try_wait.parity.shared.b64 %p0, [%shared], 0;",
        "elect.sync _|%p0, -1;",
        "fence.proxy.async;",
        "griddepcontrol.wait;",
        "mul.bf16x2 %r0, %r1, %r1;",
    ];
    for chip in [Chip::Sm80, Chip::Sm89, Chip::Sm120] {
        for instruction in of_hopper {
            assert!(refusal(&Snippet::on(chip, instruction)).contains("does not have"));
        }
    }
}

#[test]
fn a_module_loads_on_later_chips_but_not_on_earlier_ones() {
    let loads = |chip, target| {
        let device = Emulator::new(Config { chip, ..Config::default() });
        device.load(&module(target, ""), "snippet").is_ok()
    };
    assert!(loads(Chip::Sm100, Chip::Sm80) && loads(Chip::Sm90, Chip::Sm89));
    assert!(!loads(Chip::Sm86, Chip::Sm89) && !loads(Chip::Sm120, Chip::Sm90));
}

#[test]
fn each_chip_has_its_own_limit_on_shared_memory() {
    for (chip, kilobytes) in [(Chip::Sm80, 163), (Chip::Sm86, 99), (Chip::Sm120, 99)] {
        let with = |shared_bytes| Snippet {
            launch: Launch { shared_bytes, ..ONE_WARP },
            ..Snippet::on(chip, "")
        };
        assert!(with(kilobytes << 10).run(0).is_ok());
        assert!(refusal(&with((kilobytes << 10) + 16)).contains("shared memory"));
    }
}

#[test]
fn ada_has_no_clusters_pdl_or_tensor_maps() {
    let empty = || Snippet::on(Chip::Sm89, "");
    let launch = Launch { pdl: Pdl::Independent, ..ONE_WARP };
    assert!(refusal(&empty().cluster(2)).contains("cluster size"));
    assert!(refusal(&Snippet { launch, ..empty() }).contains("PDL"));
    assert!(refusal(&Snippet { map: Some(MAP), ..empty() }).contains("TMA"));
}

/// The second warp arrives, and the result is whether the last test passed.
fn tested(again: &str) -> Snippet {
    let body = format!(
        "setp.eq.u32 %p0, %thread, 0; setp.ge.u32 %p1, %thread, 32;
         @%p0 mbarrier.init.shared.b64 [%shared], 32;
         bar.sync 0;
         @%p1 mbarrier.arrive.shared.b64 _, [%shared];
         TEST: mbarrier.test_wait.parity.shared.b64 %p2, [%shared], 0;
         {again}
         selp.b32 %result, 1, 0, %p2;"
    );
    Snippet::on(Chip::Sm80, body).threads(64)
}

#[test]
fn a_test_of_an_mbarrier_may_fail_until_its_phase_ends() {
    tested("").assert_races([0, 1]);
    tested("@!%p2 bra TEST;").assert_gives(|_| 1);
}

#[test]
fn a_copy_that_ignores_its_source_writes_zeros_and_reads_nothing() {
    let body = "setp.ge.u32 %p0, %thread, 16; mad.lo.u32 %r0, %thread, 16, %shared;
        mad.wide.u32 %d0, %thread, 16, %input;
        cp.async.cg.shared.global [%r0], [%d0], 16, %p0;
        cp.async.wait_all; ld.shared.b32 %result, [%r0+4];";
    Snippet::on(Chip::Sm80, body)
        .assert_gives(|thread| if thread < 16 { 4 * thread + 1 } else { 0 });
}
