//! wgmma. The layouts here are written from CuTe's canonical ones, element by element.

use half::{bf16, f16};

use crate::harness::Snippet;

const N: usize = 16;
const B_OFFSET: usize = 16384;
const LEADING_BYTES: usize = 2048;
const STRIDE_BYTES: usize = 1024;
const ACCUMULATORS: &str = "{%r10, %r11, %r12, %r13, %r14, %r15, %r16, %r17}";

/// Small integers, so that every sum is exact. Rows of A repeat, as in a padded tile.
pub fn a(row: usize, k: usize) -> f32 {
    ((row.min(40) * 7 + k * 3) % 11) as f32 - 5.0
}

pub fn b(column: usize, k: usize) -> f32 {
    ((column * 5 + k * k) % 13) as f32 - 6.0
}

#[derive(Clone, Copy)]
pub struct Layout {
    pub line_bytes: usize,
    pub transposed: bool,
}

pub const USUAL: Layout = Layout { line_bytes: 128, transposed: false };

impl Layout {
    /// The leading and stride offsets, such that nothing overlaps.
    fn offsets(self) -> (usize, usize) {
        match (self.line_bytes, self.transposed) {
            (16, _) => (128, 256),
            _ => (LEADING_BYTES, STRIDE_BYTES),
        }
    }

    pub fn byte_of(self, row: usize, k: usize) -> usize {
        let ((leading, stride), line) = (self.offsets(), self.line_bytes);
        let plain = match (line, self.transposed) {
            (16, false) => row % 8 * 16 + row / 8 * stride + k % 8 * 2 + k / 8 * leading,
            (16, true) => row % 8 * 2 + row / 8 * stride + k % 8 * 16 + k / 8 * leading,
            (_, false) => row % 8 * line + row / 8 * stride + k * 2,
            (_, true) => 2 * row % line + 2 * row / line * leading + k % 8 * line + k / 8 * stride,
        };
        plain ^ (plain / 128 % (line / 16) * 16)
    }

    pub fn descriptor(self, offset: usize) -> usize {
        let mode = [16, 128, 64, 32].iter().position(|&line| line == self.line_bytes).unwrap();
        let (leading, stride) = self.offsets();
        ((1024 + offset) / 16) | (leading / 16) << 16 | (stride / 16) << 32 | mode << 62
    }
}

struct Product {
    format: &'static str,
    /// `None` takes A from registers.
    a: Option<Layout>,
    b: Layout,
    before: &'static str,
    after: &'static str,
    register: u32,
}

const PRODUCT: Product = Product {
    format: "bf16",
    a: Some(USUAL),
    b: USUAL,
    before: "fence.proxy.async; bar.sync 0;",
    after: "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
    register: 0,
};

pub fn position(thread: u32, register: u32) -> (usize, usize) {
    let row = thread / 32 * 16 + thread % 32 / 4 + register / 2 % 2 * 8;
    (row as usize, (register / 4 * 8 + thread % 4 * 2 + register % 2) as usize)
}

/// The first `bytes` of shared memory: A, and `columns` of B at `b_offset`. An A with no layout is
/// stored as each thread's registers.
pub fn shared_image(
    is_bf16: bool,
    a_layout: Option<Layout>,
    b_layout: Layout,
    columns: usize,
    b_offset: usize,
    bytes: usize,
) -> Vec<u32> {
    let bits = |x| if is_bf16 { bf16::from_f32(x).to_bits() } else { f16::from_f32(x).to_bits() };
    let mut image = vec![0xffff; bytes / 2];
    for k in 0..16 {
        for column in 0..columns {
            image[(b_offset + b_layout.byte_of(column, k)) / 2] = bits(b(column, k));
        }
        if let Some(layout) = a_layout {
            (0..64).for_each(|row| image[layout.byte_of(row, k) / 2] = bits(a(row, k)));
        }
    }
    if a_layout.is_none() {
        for (index, slot) in (0..128 * 8).zip(&mut image) {
            let (row, k) = position(index / 8, index % 8);
            *slot = bits(a(row, k));
        }
    }
    image.chunks(2).map(|pair| u32::from(pair[0]) | u32::from(pair[1]) << 16).collect()
}

impl Product {
    fn shared_image(&self) -> Vec<u32> {
        shared_image(self.format == "bf16", self.a, self.b, N, B_OFFSET, 2 * B_OFFSET)
    }

    /// Computes `a * b` and then adds it again.
    fn snippet(&self) -> Snippet {
        let Self { format, before, after, register, .. } = *self;
        let (a, a_flag) = match self.a {
            Some(a) => (format!("{:#x}", a.descriptor(0)), format!("{}, ", u8::from(a.transposed))),
            None => ("{%r4, %r5, %r6, %r7}".into(), String::new()),
        };
        let (b, b_flag) = (self.b.descriptor(B_OFFSET), u8::from(self.b.transposed));
        let multiply = |keep| {
            format!(
                "wgmma.mma_async.sync.aligned.m64n{N}k16.f32.{format}.{format} \
                 {ACCUMULATORS}, {a}, {b:#x}, {keep}, 1, 1, {a_flag}{b_flag};"
            )
        };
        let body = format!(
            "mul.lo.u32 %r0, %thread, 16;
             COPY: mad.wide.u32 %d0, %r0, 1, %input; add.s32 %r1, %r0, %shared;
             cp.async.cg.shared.global [%r1], [%d0], 16;
             add.s32 %r0, %r0, 2048; setp.lt.u32 %p0, %r0, 32768; @%p0 bra COPY; cp.async.wait_all;
             mad.lo.u32 %r0, %thread, 16, %shared; ld.shared.v4.b32 {{%r4, %r5, %r6, %r7}}, [%r0];
             {before} wgmma.fence.sync.aligned; {} {} {after} mov.b32 %result, %r{};",
            multiply("%p0"),
            multiply("1"),
            10 + register,
        );
        Snippet { input: self.shared_image(), ..Snippet::new(body).threads(128) }
    }

    fn expected(&self, thread: u32) -> u32 {
        let (row, column) = position(thread, self.register);
        (0..16).fold(0.0, |sum: f32, k| sum + 2.0 * a(row, k) * b(column, k)).to_bits()
    }
}

#[test]
fn every_layout_gives_the_product() {
    let layouts = [16, 32, 64, 128]
        .map(|line_bytes| [false, true].map(|transposed| Layout { line_bytes, transposed }));
    for &b in layouts.as_flattened() {
        for (format, a) in [("bf16", None), ("f16", None), ("bf16", Some(b)), ("f16", Some(USUAL))]
        {
            for register in 0..N as u32 / 2 {
                let product = Product { format, a, b, register, ..PRODUCT };
                let expected = (0..128).map(|thread| product.expected(thread)).collect();
                let snippet = product.snippet();
                assert_eq!(snippet.run(register.into()), Ok(expected), "{}", snippet.body);
            }
        }
    }
}

#[test]
fn the_proxy_fence_may_be_in_the_writer_or_the_reader_but_not_missing() {
    for before in ["fence.proxy.async; bar.sync 0;", "bar.sync 0; fence.proxy.async.shared::cta;"] {
        Product { before, ..PRODUCT }.snippet().assert_gives(|thread| PRODUCT.expected(thread));
    }
    for before in ["bar.sync 0;", "fence.proxy.async.global; bar.sync 0;"] {
        Product { before, ..PRODUCT }.snippet().assert_faults("missing proxy fence");
    }
}

#[test]
fn registers_are_off_limits_until_their_group_is_waited_for() {
    for (after, words) in [
        ("wgmma.wait_group.sync.aligned 0;", "accumulator read before the wait"),
        ("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;", "accumulator read"),
        ("mov.b32 %r17, 0;", "accumulator written"),
        ("mov.b32 %r5, 0;", "register of A written"),
    ] {
        Product { a: None, after, ..PRODUCT }.snippet().assert_faults(words);
    }
}

#[test]
fn a_product_reads_shared_memory_at_any_time_before_its_wait() {
    let after = "wgmma.commit_group.sync.aligned; bar.sync 0;
                 st.shared.v4.b32 [%shared], {-1, -1, -1, -1}; fence.proxy.async;
                 wgmma.wait_group.sync.aligned 0;
                 setp.nan.f32 %p0, %r10, %r10; selp.b32 %r10, 1, 0, %p0;";
    Product { after, ..PRODUCT }.snippet().assert_races([0, 1]);
}

#[test]
fn a_product_needs_its_whole_warpgroup() {
    let before = "fence.proxy.async; bar.sync 0; setp.ge.u32 %p1, %thread, 96; @%p1 exit;";
    Product { before, ..PRODUCT }.snippet().assert_faults("the rest of its warpgroup");
    PRODUCT.snippet().threads(64).assert_faults("all 128 threads");
}
