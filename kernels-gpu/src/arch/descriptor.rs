//! How the tensor cores are told where an operand lies in shared memory.

/// An operand in 128-byte rows, swizzled, in groups of eight. The upper word is always the same.
#[derive(Clone, Copy)]
pub struct Descriptor(u32);

impl Descriptor {
    /// The operand at `address`, whose panels of 64 columns lie `panel_bytes` apart.
    pub fn new(address: u32, panel_bytes: u32) -> Self {
        Self(((address & 0x3_ffff) >> 4) | ((panel_bytes >> 4) << 16))
    }

    /// The operand that starts `bytes` further on.
    pub fn offset(self, bytes: u32) -> Self {
        Self(self.0 + (bytes >> 4))
    }

    /// As an instruction takes it, on tensor cores that want this `version`.
    pub fn bits(self, version: u64) -> u64 {
        const EIGHT_ROWS: u64 = 1024;
        const SWIZZLE_128: u64 = 1 << 62;
        u64::from(self.0) | ((EIGHT_ROWS >> 4) << 32) | (version << 46) | SWIZZLE_128
    }
}
