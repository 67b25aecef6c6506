//! Division by a number that the host knows. A GPU has no instruction for it.

use bytemuck::{Pod, Zeroable};

/// A divisor, with the multiplier and shift that stand in for it.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Divisor {
    value: u32,
    multiplier: u32,
    shift: u32,
}

impl Divisor {
    /// Prepares division by `value`, which lies in `1..=2^31`.
    pub const fn new(value: u32) -> Self {
        let shift = value.next_power_of_two().trailing_zeros();
        Self { value, multiplier: (1u64 << (31 + shift)).div_ceil(value as u64) as u32, shift }
    }

    /// The divisor itself.
    pub const fn get(self) -> u32 {
        self.value
    }

    /// Quotient and remainder, exact for any `dividend` below 2^31.
    pub const fn div_rem(self, dividend: u32) -> (u32, u32) {
        let high = (((dividend * 2) as u64 * self.multiplier as u64) >> 32) as u32;
        // As in PTX. `>>` would mask the shift first, and keep the result in a register.
        let quotient = high.unbounded_shr(self.shift);
        (quotient, dividend - quotient * self.value)
    }
}

#[cfg(test)]
mod tests {
    use super::Divisor;

    #[test]
    fn agrees_with_division_on_both_sides_of_a_multiple() {
        const LARGEST: u32 = (1 << 31) - 1;
        for value in (1..3000).chain([65_535, 1_000_003, (1 << 30) + 1, LARGEST, 1 << 31]) {
            let last_multiple = LARGEST / value * value;
            for n in [0, value - 1, last_multiple.saturating_sub(1), last_multiple, LARGEST] {
                assert_eq!(Divisor::new(value).div_rem(n), (n / value, n % value), "{n} / {value}");
            }
        }
    }
}
