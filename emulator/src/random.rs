//! The seeded choices behind every ordering.

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A number in `0..bound`, or 0 when that is empty.
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mut bits = self.0;
        bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((u128::from(bits ^ (bits >> 31)) * bound as u128) >> 64) as usize
    }

    pub fn one_in(&mut self, chances: usize) -> bool {
        self.below(chances) == 0
    }

    /// Each of `0..count` once. Shuffles a window at a time, as a grid may have 2^31 blocks.
    pub fn order(&mut self, count: u32) -> impl Iterator<Item = u32> + use<> {
        const WINDOW: u32 = 1 << 16;
        let mut random = Self(self.below(usize::MAX) as u64);
        (0..count).step_by(WINDOW as usize).flat_map(move |start| {
            let mut window: Vec<u32> = (start..count.min(start.saturating_add(WINDOW))).collect();
            for last in 1..window.len() {
                window.swap(last, random.below(last + 1));
            }
            window
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_is_a_permutation_that_follows_the_seed() {
        let order = |seed| Random::new(seed).order(70_000).collect::<Vec<_>>();
        let mut first = order(1);
        assert_eq!(first, order(1));
        assert_ne!(first, order(2));
        first.sort_unstable();
        assert!(first.into_iter().eq(0..70_000));
    }
}
