//! Matrix descriptors: where the tensor cores find an operand in shared memory.

use crate::memory::{CHUNK_BYTES, SharedMemory, swizzle};

/// 8 x 8 elements of 16 bits, in pairs. In memory it is eight chunks, a line apart.
pub type Core = [[u32; 4]; 8];

/// An operand in shared memory. A strip of it is eight rows of A, or eight columns of B.
pub struct Matrix {
    start: usize,
    leading_offset: usize,
    stride_offset: usize,
    /// The width of a line and of the swizzle.
    line_bytes: usize,
    transposed: bool,
}

impl Matrix {
    pub fn new(descriptor: u64, transposed: bool) -> Result<Self, String> {
        if descriptor >> 49 & 7 != 0 {
            return Err("a descriptor with a base offset is not emulated".into());
        }
        let field = |shift: u32| (descriptor >> shift & 0x3fff) as usize * CHUNK_BYTES;
        Ok(Self {
            start: field(0),
            leading_offset: field(16),
            stride_offset: field(32),
            line_bytes: [CHUNK_BYTES, 128, 64, 32][(descriptor >> 62) as usize],
            transposed,
        })
    }

    /// Where the core starts that has the first or second half of a strip's depth.
    #[inline(always)]
    fn core(&self, strip: usize, half: usize) -> usize {
        let Self { start, leading_offset, stride_offset, line_bytes, transposed } = *self;
        if line_bytes == CHUNK_BYTES {
            start + strip * stride_offset + half * leading_offset
        } else if transposed {
            let along = strip * CHUNK_BYTES;
            let (panel, within) = (along >> line_bytes.trailing_zeros(), along & (line_bytes - 1));
            start + panel * leading_offset + within + half * stride_offset
        } else {
            start + strip * stride_offset + half * CHUNK_BYTES
        }
    }

    /// The two cores of a strip, `transposed` or not whichever way they lie in memory.
    #[inline(always)]
    pub fn read_strip(
        &self,
        shared: &SharedMemory,
        strip: usize,
        transposed: bool,
    ) -> Result<[Core; 2], String> {
        let mut cores = [Core::default(); 2];
        for (half, core) in cores.iter_mut().enumerate() {
            let start = self.core(strip, half);
            for (line, chunk) in core.iter_mut().enumerate() {
                *chunk =
                    shared.async_read(swizzle(start + line * self.line_bytes, self.line_bytes))?;
            }
            if transposed != self.transposed {
                *core = transpose(core);
            }
        }
        Ok(cores)
    }
}

#[inline(always)]
pub fn transpose(core: &Core) -> Core {
    let mut transposed = Core::default();
    for down in 0..4 {
        for across in 0..4 {
            let (upper, lower) = (core[2 * down][across], core[2 * down + 1][across]);
            transposed[2 * across][down] = upper & 0xffff | lower << 16;
            transposed[2 * across + 1][down] = upper >> 16 | lower & 0xffff_0000;
        }
    }
    transposed
}
