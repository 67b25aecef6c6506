//! Instructions that work lane by lane, mostly at the edges of their ranges.

use crate::harness::Snippet;

#[track_caller]
fn check(cases: &[(&str, u32)]) {
    for &(body, expected) in cases {
        let results = Snippet::new(body).threads(1).run(0);
        assert_eq!(results, Ok(vec![expected]), "{body}");
    }
}

#[test]
fn integers() {
    check(&[
        ("add.s32 %result, 0x7fffffff, 1;", 0x8000_0000),
        ("sub.s32 %result, 1, 2;", !0),
        ("mul.hi.u32 %result, -1, -1;", 0xffff_fffe),
        ("mul.hi.s32 %result, -1, 2;", !0),
        ("mul.wide.s32 %d0, -2, 3; mov.b64 {_, %result}, %d0;", !0),
        ("mul.wide.u32 %d0, -2, 3; mov.b64 {_, %result}, %d0;", 2),
        ("mad.wide.s32 %d0, -2, 3, 0x100000006; mov.b64 {_, %result}, %d0;", 1),
        ("add.s64 %d0, 0xffffffff, 1; mov.b64 {_, %result}, %d0;", 1),
        ("mad.lo.s32 %result, 3, -4, 20;", 8),
        ("div.s32 %result, -7, 2;", -3i32 as u32),
        ("rem.s32 %result, -7, 2;", !0),
        ("div.u32 %result, 7, 0;", !0),
        ("div.s32 %result, 0x80000000, -1;", 0x8000_0000),
        ("min.s32 %result, -1, 1;", !0),
        ("min.u32 %result, -1, 1;", 1),
        ("abs.s32 %result, -5;", 5),
        ("add.s16 %h0, 0xffff, 2; setp.eq.u16 %p0, %h0, 1; selp.b32 %result, 7, 8, %p0;", 7),
        (
            "setp.lt.s64 %p0, -1, 0; setp.lt.u64 %p1, -1, 0; xor.pred %p0, %p0, %p1; @%p0 mov.b32 %result, 1;",
            1,
        ),
    ]);
}

#[test]
fn bits() {
    check(&[
        ("shl.b32 %result, 1, 32;", 0),
        ("shr.s32 %result, -8, 40;", !0),
        ("shr.u32 %result, -8, 1;", 0x7fff_fffc),
        ("shr.s16 %h0, 0x8000, 15; cvt.u32.u16 %result, %h0;", 0xffff),
        ("bfe.u32 %result, 0xabcd1234, 12, 8;", 0xd1),
        ("bfe.s32 %result, 0xabcd1234, 12, 8;", 0xffff_ffd1),
        ("bfe.s32 %result, 0x80000000, 28, 8;", 0xffff_fff8),
        ("bfe.s32 %result, -1, 4, 0;", 0),
        ("bfi.b32 %result, 0xab, 0x11111111, 8, 4;", 0x1111_1b11),
        ("prmt.b32 %result, 0x33221100, 0xf7665544, 0xf740U;", 0xfff7_4400),
        ("shf.l.wrap.b32 %result, 0xf0000000, 1, 36;", 0x1f),
        ("shf.r.clamp.b32 %result, 2, 1, 36;", 1),
        ("popc.b64 %result, -1;", 64),
        ("clz.b32 %result, 1;", 31),
        ("brev.b32 %result, 1;", 0x8000_0000),
        ("mov.b16 %h0, -1; mov.b16 %h1, 2; mov.b32 %result, {%h0, %h1};", 0x2_ffff),
        ("{ .reg .b16 low; mov.b32 {low, %h0}, 0x12345678; } cvt.u32.u16 %result, %h0;", 0x1234),
    ]);
}

#[test]
fn floats() {
    let nan = "0f7FC00000";
    check(&[
        // (1 + 2^-23)^2 - (1 + 2^-22) is 2^-46, which two roundings would lose.
        ("fma.rn.f32 %result, 0f3F800001, 0f3F800001, 0fBF800002;", (127 - 46) << 23),
        ("mul.rn.f32 %result, 0f00800000, 0.5;", 0x40_0000),
        ("mul.rn.ftz.f32 %result, 0f00800000, -0.5;", 0x8000_0000),
        ("ex2.approx.ftz.f32 %result, -130.0;", 0),
        ("ex2.approx.f32 %result, -130.0;", 1 << 19),
        ("lg2.approx.f32 %result, 8.0;", 3f32.to_bits()),
        ("rcp.approx.f32 %result, 0.0;", f32::INFINITY.to_bits()),
        ("max.f32 %result, -0.0, 0.0;", 0),
        ("min.f32 %result, 0.0, -0.0;", 0x8000_0000),
        (&format!("max.f32 %result, {nan}, -1.0;"), (-1f32).to_bits()),
        (&format!("setp.ne.f32 %p0, {nan}, 1.0; selp.b32 %result, 1, 0, %p0;"), 0),
        (&format!("setp.neu.f32 %p0, {nan}, 1.0; selp.b32 %result, 1, 0, %p0;"), 1),
    ]);
}

#[test]
fn conversions() {
    check(&[
        ("cvt.s32.s8 %result, 0x180;", 0xffff_ff80),
        ("cvt.s64.s32 %d0, -1; mov.b64 {_, %result}, %d0;", !0),
        ("cvt.u64.u32 %d0, -1; mov.b64 {_, %result}, %d0;", 0),
        ("cvt.rn.f32.s32 %result, -3;", (-3f32).to_bits()),
        ("cvt.rn.f32.u32 %result, -1;", 4_294_967_296f32.to_bits()),
        ("cvt.rzi.s32.f32 %result, -2.75;", -2i32 as u32),
        ("cvt.rni.u32.f32 %result, 2.5;", 2),
        ("cvt.rn.bf16x2.f32 %result, 1.0, -2.0;", 0x3f80_c000),
        ("cvt.rn.f16x2.f32 %result, 70000.0, 1.0;", 0x7c00_3c00),
        ("mov.b16 %h0, 0x3c00; cvt.f32.f16 %result, %h0;", 1f32.to_bits()),
        ("mov.b16 %h0, 0xfe01; cvt.rn.f16x2.e4m3x2 %result, %h0;", 0xdf00_1800),
        ("mov.b16 %h0, 0x80ff; cvt.rn.f16x2.e4m3x2 %result, %h0;", 0x8000_7fff),
        ("cvt.rn.satfinite.e4m3x2.f32 %h0, 1.0625, -1.1875; cvt.u32.u16 %result, %h0;", 0x38ba),
        (
            "cvt.rn.satfinite.e4m3x2.f32 %h0, 0fFF800000, 0fFFC00000; cvt.u32.u16 %result, %h0;",
            0xfe7f,
        ),
    ]);
}

#[test]
fn pairs_of_halves() {
    check(&[
        // The subnormals 2^-129 and -2^-133, times 2^120.
        ("mul.rn.bf16x2 %result, 0x00108001, 0x7b807b80;", 0x3b00_b900),
        ("mul.bf16x2 %result, 0x80000003, 0x3f803f00;", 0x8000_0002),
        ("mul.rn.f16x2 %result, 0x7bff0001, 0x40004000;", 0x7c00_0002),
        // 1.0625^2 is a tie, which the smallest addend of either sign breaks.
        ("fma.rn.bf16x2 %result, 0x3f883f88, 0x3f883f88, 0x00018001;", 0x3f91_3f90),
        ("fma.rn.f16x2 %result, 0x40003c00, 0x42007c00, 0xbc003c00;", 0x4500_7c00),
        ("max.u16x2 %result, 0x80000001, 0x7fffffff;", 0x8000_ffff),
        ("max.bf16x2 %result, 0x7fc08000, 0xbf800000;", 0xbf80_0000),
        ("min.f16x2 %result, 0x3c00c000, 0x4000bc00;", 0x3c00_c000),
    ]);
}
