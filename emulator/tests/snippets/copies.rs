//! TMA and `cp.async`.

use fmha_driver::{Swizzle, TensorMapSpec};

use crate::harness::Snippet;
use crate::threads::wait;

const ROWS: u32 = 10;
const COLUMNS: u32 = 40;

/// Boxes of 8 x 32 words.
pub const MAP: TensorMapSpec = TensorMapSpec {
    address: 256,
    element_bytes: 4,
    rank: 2,
    extents: [COLUMNS as u64, ROWS as u64, 0, 0, 0],
    strides: [4 * COLUMNS as u64, 0, 0, 0],
    box_extents: [32, 8, 0, 0, 0],
    swizzle: Swizzle::None,
};

/// Each element is its own index plus one. Each thread reads one word of the box.
fn load_box(
    swizzle: Swizzle,
    offset: u32,
    corner: &str,
    expected_bytes: u32,
    waits: bool,
) -> Snippet {
    let body = format!(
        "setp.eq.u32 %p0, %thread, 0; add.s32 %r0, %shared, 4096;
         @%p0 mbarrier.init.shared.b64 [%r0], 1;
         @%p0 mbarrier.arrive.expect_tx.shared.b64 _, [%r0], {expected_bytes};
         @%p0 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes \
             [%shared+{offset}], [%map, {{{corner}}}], [%r0];
         bar.sync 0; {}
         mad.lo.u32 %r1, %thread, 4, %shared; ld.shared.b32 %result, [%r1+{offset}]; {}",
        if waits { wait("%r0", 0) } else { String::new() },
        wait("%r0", 0),
    );
    let (input, map) = ((1..=ROWS * COLUMNS).collect(), Some(TensorMapSpec { swizzle, ..MAP }));
    Snippet { input, map, ..Snippet::new(body).threads(256) }
}

#[test]
fn what_a_box_takes_from_outside_the_tensor_is_zero() {
    for (left, top) in [(0, 0), (16, 5), (-8, -3), (40, 0), (-64, 1)] {
        load_box(Swizzle::None, 0, &format!("{left}, {top}"), 1024, true).assert_gives(|word| {
            let (row, column) =
                ((word / 32).wrapping_add_signed(top), (word % 32).wrapping_add_signed(left));
            if row < ROWS && column < COLUMNS { row * COLUMNS + column + 1 } else { 0 }
        });
    }
}

#[test]
fn the_swizzle_follows_the_shared_address() {
    for first_line in [0, 3] {
        load_box(Swizzle::Bytes128, 128 * first_line, "0, 0", 1024, true).assert_gives(|word| {
            let (row, chunk) = (word / 32, word % 32 / 4);
            row * COLUMNS + (chunk ^ ((first_line + row) % 8)) * 4 + word % 4 + 1
        });
    }
}

#[test]
fn a_box_lands_before_or_after_a_read_that_does_not_wait() {
    load_box(Swizzle::None, 0, "0, 0", 1024, false).assert_races([1, !0]);
}

#[test]
fn bad_tensor_copies_are_faults() {
    let plain = |offset, corner, bytes| load_box(Swizzle::None, offset, corner, bytes, true);
    plain(0, "0, 0", 1040).assert_faults("short of 0 of 1 arrivals and 16 bytes");
    plain(64, "0, 0", 1024).assert_faults("not a multiple of 128");
    plain(0, "1, 0", 1024).assert_faults("starts 4 bytes into a row");
    plain(32768 - 128, "0, 0", 1024).assert_faults("out of bounds");
    Snippet { map: None, ..plain(0, "0, 0", 1024) }.assert_faults("never encoded");
    Snippet { input: vec![0; 64], ..plain(0, "0, 0", 1024) }.assert_faults("allocation of 256");
}

fn copy_async(source: &str, bytes: u32, then: &str) -> Snippet {
    Snippet::new(format!(
        "mbarrier.init.shared.b64 [%shared+16], 1; mov.b64 %d0, {source};
         cp.async.cg.shared.global [%shared], [%d0+16], 16, {bytes};
         {then} ld.shared.b32 %result, [%shared+8];"
    ))
    .threads(1)
}

#[test]
fn cp_async_pads_with_zeros_and_reads_nothing_for_size_zero() {
    copy_async("%input", 16, "cp.async.wait_all;").assert_gives(|_| 6);
    copy_async("%input", 8, "cp.async.wait_all;").assert_gives(|_| 0);
    copy_async("3", 0, "cp.async.wait_all;").assert_gives(|_| 0);
    let short = Snippet { input: vec![0; 6], ..copy_async("%input", 8, "cp.async.wait_all;") };
    short.assert_faults("out of bounds");
    copy_async("%input", 17, "").assert_faults("cannot read 17");
}

#[test]
fn cp_async_holds_a_phase_open_until_it_has_landed() {
    let arrive = format!("mbarrier.arrive.shared.b64 _, [%shared+16]; {}", wait("%shared+16", 0));
    let hold = "cp.async.mbarrier.arrive.shared.b64 [%shared+16];";
    copy_async("%input", 16, &format!("{hold} {arrive}")).assert_gives(|_| 6);
    copy_async("%input", 16, &arrive).assert_races([6, !0]);
}

#[test]
fn a_prefetch_needs_a_valid_map_but_no_wait_for_the_kernel_ahead() {
    let prefetch =
        |operands: &str| Snippet::new(format!("cp.async.bulk.prefetch.tensor.{operands};"));
    let mut early =
        Snippet { map: Some(MAP), ..prefetch("2d.L2.global [%map, {0, 99}]; griddepcontrol.wait") };
    early.launch.pdl = fmha_driver::Pdl::Dependent;
    early.assert_gives(|_| 0);
    Snippet { map: None, ..early }.assert_faults("tensor map");
    Snippet { map: Some(MAP), ..prefetch("1d.L2.global [%map, {0}]") }.assert_faults("2 axes");
}
