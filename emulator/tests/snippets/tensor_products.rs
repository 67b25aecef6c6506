//! The forms of `tcgen05.mma` that Triton does not emit, and the descriptors that are refused.
//! Operands are laid out element by element, as CUTLASS's `mma_sm100_desc.hpp` defines them.

use crate::harness::Snippet;
use crate::products::{Layout, USUAL, a, b, position, shared_image};
use crate::tensor_memory::allocated;
use crate::threads::wait;

const B_OFFSET: usize = 4096;
/// In shared memory, and beyond all operands.
const MBARRIER: usize = 30720;
const A_COLUMN: usize = 256;
const VERSION: usize = 1 << 46;

#[derive(Clone, Copy)]
struct Product {
    bf16: bool,
    n: usize,
    /// `None` takes A from tensor memory.
    a: Option<Layout>,
    b: Layout,
    first_lane: usize,
    /// Bits to flip in the instruction descriptor, and in that of B.
    flips: (usize, usize),
}

const PRODUCT: Product =
    Product { bf16: true, n: 192, a: None, b: USUAL, first_lane: 0, flips: (0, 0) };

impl Product {
    fn shared_image(&self) -> Vec<u32> {
        shared_image(self.bf16, self.a, self.b, self.n, B_OFFSET, MBARRIER)
    }

    fn instruction_descriptor(&self) -> usize {
        let types = 1 << 4 | usize::from(self.bf16) << 7 | usize::from(self.bf16) << 10;
        let a_major = usize::from(self.a.is_some_and(|a| a.transposed));
        let majors = a_major << 15 | usize::from(self.b.transposed) << 16;
        (types | majors | (self.n / 8) << 17 | (64 / 16) << 24) ^ self.flips.0
    }

    /// Each thread's result is one register of the eight columns of `a * b` from `column` on.
    fn snippet(&self, column: usize, register: u32) -> Snippet {
        let d = self.first_lane << 16;
        let a = match self.a {
            Some(a) => format!("{:#x}", a.descriptor(0) | VERSION),
            None => format!("[%columns+{}]", d + A_COLUMN),
        };
        let b = (self.b.descriptor(B_OFFSET) | VERSION) ^ self.flips.1;
        let body = format!(
            "mul.lo.u32 %r0, %thread, 16;
             COPY: mad.wide.u32 %d0, %r0, 1, %input; add.s32 %r1, %r0, %shared;
             cp.async.cg.shared.global [%r1], [%d0], 16;
             add.s32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, {MBARRIER}; @%p0 bra COPY; cp.async.wait_all;
             mad.lo.u32 %r0, %thread, 16, %shared; ld.shared.v4.b32 {{%r4, %r5, %r6, %r7}}, [%r0];
             tcgen05.st.sync.aligned.16x128b.x2.b32 [%own+{}], {{%r4, %r5, %r6, %r7}};
             tcgen05.wait::st.sync.aligned;
             add.s32 %r2, %shared, {MBARRIER}; setp.eq.u32 %p1, %thread, 0;
             @%p1 mbarrier.init.shared.b64 [%r2], 1; fence.proxy.async; bar.sync 0;
             @%p1 tcgen05.mma.cta_group::1.kind::f16 [%columns+{d}], {a}, {b:#x}, {:#x}, %p0;
             @%p1 tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%r2]; {}
             tcgen05.ld.sync.aligned.16x256b.x1.b32 {{%r10, %r11, %r12, %r13}}, [%own+{}];
             tcgen05.wait::ld.sync.aligned; mov.b32 %result, %r{};",
            d + A_COLUMN,
            self.instruction_descriptor(),
            wait("%r2", 0),
            d + column,
            10 + register,
        );
        Snippet { input: self.shared_image(), ..allocated(512, &body).threads(128) }
    }

    #[track_caller]
    fn assert_exact(&self) {
        for (first, register) in (0..self.n).step_by(8).flat_map(|at| (0..4).map(move |r| (at, r)))
        {
            let expected = (0..128).map(|thread| {
                let (row, column) = position(thread, register);
                (0..16).fold(0.0, |sum: f32, k| sum + a(row, k) * b(first + column, k)).to_bits()
            });
            let snippet = self.snippet(first, register);
            assert_eq!(snippet.run(first as u64), Ok(expected.collect()), "{}", snippet.body);
        }
    }
}

#[test]
fn n_may_be_192_along_either_axis() {
    for (bf16, transposed) in [(true, true), (true, false), (false, true), (false, false)] {
        Product { bf16, b: Layout { transposed, ..USUAL }, ..PRODUCT }.assert_exact();
    }
}

#[test]
fn rows_may_lie_in_the_second_half_of_each_quarter() {
    Product { n: 16, first_lane: 16, ..PRODUCT }.assert_exact();
}

#[test]
fn operands_may_be_unswizzled_and_a_may_run_along_m() {
    for (line_bytes, transposed) in [(16, false), (16, true), (128, true)] {
        let layout = Layout { line_bytes, transposed };
        Product { n: 16, a: Some(layout), b: layout, ..PRODUCT }.assert_exact();
    }
}

#[test]
fn no_bit_of_a_descriptor_is_ignored() {
    let refusal =
        |flips| Product { flips, ..PRODUCT }.snippet(0, 0).run(0).unwrap_err().to_string();
    for bit in (0..15).chain(22..27).chain(28..32) {
        assert!(refusal((1 << bit, 0)).contains("instruction descriptor"), "bit {bit}");
    }
    for bit in [14, 15, 30, 31].into_iter().chain(46..62) {
        assert!(refusal((0, 1 << bit)).contains("matrix descriptor"), "bit {bit}");
    }
    assert!(refusal((1 << 15, 0)).contains("A cannot be transposed"));
}

#[test]
fn a_and_d_share_their_lanes() {
    let snippet = PRODUCT.snippet(0, 0);
    for (d, words) in [(16 << 16, "but D at lane 16"), (32 << 16, "cannot start at lane 32")] {
        let body = snippet.body.replace("[%columns+0]", &format!("[%columns+{d}]"));
        Snippet { body, ..PRODUCT.snippet(0, 0) }.assert_always_faults(words);
    }
}
