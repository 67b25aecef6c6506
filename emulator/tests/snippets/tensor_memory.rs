//! Tensor memory: its allocation, its lanes, and the shapes in which it is loaded.

use fmha_driver::DriverError;
use fmha_emulator::Chip;

use crate::harness::Snippet;

pub const ALLOC: &str = "tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32";
pub const DEALLOC: &str = "tcgen05.dealloc.cta_group::1.sync.aligned.b32";
const RELINQUISH: &str = "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;";
const WAIT_LD: &str = "tcgen05.wait::ld.sync.aligned;";
const WAIT_ST: &str = "tcgen05.wait::st.sync.aligned;";

/// Runs `body` with `%columns` at the start of an allocation, and `%own` at its warp's lanes there.
/// The allocation's address passes through the last word of shared memory.
pub fn allocated(columns: u32, body: &str) -> Snippet {
    Snippet::on_blackwell(format!(
        ".reg .pred %first_warp; .reg .b32 %columns, %own; setp.lt.u32 %first_warp, %thread, 32;
         @%first_warp {ALLOC} [%shared+32764], {columns}; @%first_warp {RELINQUISH}
         bar.sync 0; ld.shared.b32 %columns, [%shared+32764];
         and.b32 %own, %thread, 96; mad.lo.u32 %own, %own, 65536, %columns;
         {body}
         bar.sync 0; @%first_warp {DEALLOC} %columns, {columns};"
    ))
}

fn load_word(address: &str) -> String {
    format!("tcgen05.ld.sync.aligned.32x32b.x1.b32 {{%result}}, [{address}];")
}

fn store_word(address: &str, value: &str) -> String {
    format!("tcgen05.st.sync.aligned.32x32b.x1.b32 [{address}], {{{value}}};")
}

#[test]
fn it_starts_as_nan_at_a_column_that_varies() {
    allocated(32, &(load_word("%own+31") + WAIT_LD)).threads(128).assert_gives(|_| !0);
    allocated(256, "mov.b32 %result, %columns;").assert_races([0, 256]);
}

#[test]
fn allocation_has_its_rules() {
    let alloc = |columns| format!("{ALLOC} [%shared], {columns}; ld.shared.b32 %r0, [%shared];");
    let free = |columns| format!("{DEALLOC} %r0, {columns};");
    for (body, words) in [
        (alloc(16), "not a power of two from 32 to 512"),
        (alloc(96), "not a power of two"),
        (alloc(1024), "not a power of two"),
        (alloc(32), "tensor memory not freed: 32 columns"),
        (alloc(32) + &alloc(64), "may not follow one of 32"),
        (alloc(512) + &alloc(32), "deadlock"),
        (RELINQUISH.to_owned() + &alloc(32), "after the permit was relinquished"),
        (alloc(64) + &free(32), "are not an allocation"),
        (alloc(32) + &free(32) + &free(32), "are not an allocation"),
        (alloc(32) + &free(32) + &load_word("%r0"), "outside an allocation"),
        (alloc(32) + &load_word("%r0+32"), "outside an allocation"),
        (alloc(32) + &store_word("%r0", "0") + &free(32), "freed while in use"),
    ] {
        Snippet::on_blackwell(body).assert_always_faults(words);
    }
    Snippet::on_blackwell(alloc(32)).threads(16).assert_always_faults("all 32 threads");
}

#[test]
fn a_warp_has_the_quarter_of_the_lanes_that_its_place_in_a_warpgroup_gives() {
    let body = format!(
        "setp.lt.u32 %p0, %thread, 128; @%p0 {} {WAIT_ST} bar.sync 0; {} {WAIT_LD}",
        store_word("%own", "%thread"),
        load_word("%own"),
    );
    allocated(32, &body).threads(384).assert_gives(|thread| thread % 128);
    allocated(32, &(load_word("%columns") + WAIT_LD))
        .threads(64)
        .assert_always_faults("another warp's lanes");
    allocated(32, &load_word("%own+0x100000")).assert_always_faults("another warp's lanes");
    allocated(32, "tcgen05.st.sync.aligned.16x128b.x1.b32 [%own+0x80000], {0, 0};")
        .assert_always_faults("misaligned access");
}

#[test]
fn a_warp_waits_for_its_own_transfers() {
    let (load, store) = (load_word("%own"), store_word("%own", "7"));
    for (body, words) in [
        (format!("{store} {load}"), "missing tcgen05.wait::st"),
        (format!("{store} {WAIT_LD} {store}"), "missing tcgen05.wait::st"),
        (format!("{load} {store}"), "missing tcgen05.wait::ld"),
        (format!("{load} {WAIT_ST} mov.b32 %r0, %result;"), "may still be writing a register"),
        (format!("{load} mov.b32 %result, 0;"), "may still be writing a register"),
    ] {
        allocated(32, &body).assert_always_faults(words);
    }
    let apart = format!("{store} {} {WAIT_ST} {load} {WAIT_LD}", store_word("%own+1", "8"));
    allocated(32, &apart).assert_gives(|_| 7);
}

/// A CuTe layout: extents with their strides, the fastest first.
type Layout = &'static [(u32, u32)];

fn offset(layout: Layout, mut index: u32) -> u32 {
    let mut offset = 0;
    for (extent, stride) in layout {
        offset += index % extent * stride;
        index /= extent;
    }
    offset
}

/// The layouts are in bits, as in CUTLASS's `copy_traits_sm100.hpp`, for two repeats of each shape.
#[test]
fn loads_have_the_layouts_of_cutlass_in_either_half_of_the_lanes() {
    let shapes: [(&str, &str, u32, Layout, Layout); 3] = [
        ("16x256b", "", 512, &[(4, 64), (8, 512)], &[(64, 1), (2, 4096), (2, 256)]),
        ("16x128b", "", 256, &[(4, 32), (8, 256)], &[(32, 1), (2, 2048), (2, 128)]),
        ("16x32bx2", ", 2", 128, &[(16, 128), (2, 64)], &[(64, 1)]),
    ];
    let label = |column| format!("mad.lo.u32 %r0, %thread, 100, {column};");
    let fill: String =
        (0..32).map(|at| label(at) + &store_word(&format!("%own+{at}"), "%r0")).collect();
    for (shape, split, lane_bits, threads, values) in shapes {
        let count = lane_bits / 64;
        let registers =
            (1..=count).map(|index| format!("%r{index}")).collect::<Vec<_>>().join(", ");
        for (register, first_lane) in (0..count).flat_map(|index| [(index, 0), (index, 16)]) {
            let body = format!(
                "{fill} {WAIT_ST} tcgen05.ld.sync.aligned.{shape}.x2.b32 {{{registers}}}, [%own+{}]{split};
                 {WAIT_LD} mov.b32 %result, %r{};",
                first_lane << 16 | 8,
                register + 1,
            );
            let expected = (0..128).map(|thread| {
                let bit = offset(threads, thread % 32) + offset(values, 32 * register);
                (thread / 32 * 32 + first_lane + bit / lane_bits) * 100 + 8 + bit % lane_bits / 32
            });
            let found = allocated(32, &body).threads(128).run(register.into());
            assert_eq!(found, Ok(expected.collect()), "{shape}, register {register}");
        }
    }
}

#[test]
fn other_forms_and_the_other_chips_instructions_are_refused() {
    for (chip, body, words) in [
        (Chip::Sm90, WAIT_LD, "Sm90 does not have this instruction"),
        (Chip::Sm100, "wgmma.fence.sync.aligned;", "Sm100 does not have this instruction"),
        (Chip::Sm100, "tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r0, 32;", "multiple of 2"),
        (
            Chip::Sm100,
            "tcgen05.relinquish_alloc_permit.cta_group::1.sync.aligned;
             tcgen05.dealloc.cta_group::2.sync.aligned.b32 %r0, 32;",
            "cannot have both",
        ),
        (Chip::Sm100, "tcgen05.shift.cta_group::1.down [%r0];", "not emulated"),
        (Chip::Sm100, "tcgen05.ld.sync.aligned.16x64b.x1.b32 {%r1}, [%r0];", "shape"),
        (Chip::Sm100, "tcgen05.ld.sync.aligned.16x256b.x1.b32 {%r1}, [%r0];", "4 registers"),
        (Chip::Sm100, "tcgen05.ld.sync.aligned.16x256b.x64.b32 {%r1}, [%r0];", "that often"),
        (Chip::Sm100, "tcgen05.ld.sync.aligned.32x32b.x1.pack::16b.b32 {%r1}, [%r0];", "pack"),
    ] {
        match (Snippet { chip, ..Snippet::new(body) }).run(0) {
            Err(DriverError::Call { message, .. }) => assert!(message.contains(words), "{message}"),
            other => panic!("{body} gave {other:?}"),
        }
    }
}
