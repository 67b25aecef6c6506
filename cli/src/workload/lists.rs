//! The lists of keys or entries that a sparse step's queries read.

use std::ops::Range;

use anyhow::Result;

use super::Shape;
use super::random::Generator;
use crate::limits;

/// A list for each query, in the order of Q's tokens.
pub struct Lists {
    pub values: Vec<i32>,
    count: usize,
}

impl Lists {
    /// Each list is `count` distinct `candidates` of its sequence and query, in random order. One
    /// with too few candidates holds them all, and then -1.
    pub fn draw(
        shape: &Shape,
        count: usize,
        candidates: impl Fn(usize, usize) -> Range<usize>,
    ) -> Result<Self> {
        let mut values = limits::zeroed(shape.all_queries().count() * count)?;
        values.fill(-1);
        let (mut generator, mut left) = (Generator::new(), Vec::new());
        for (token, (sequence, query)) in shape.all_queries().enumerate() {
            left.clear();
            left.extend(candidates(sequence, query).map(|position| position as i32));
            for value in values[token * count..].iter_mut().take(count.min(left.len())) {
                *value = left.swap_remove(generator.draw() % left.len());
            }
        }
        Ok(Self { values, count })
    }

    /// What the list of Q's token number `token` names.
    pub fn named(&self, token: usize) -> Vec<usize> {
        let list = &self.values[token * self.count..][..self.count];
        list.iter().filter_map(|&value| value.try_into().ok()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::Phase;

    #[test]
    fn a_list_is_distinct_candidates_and_then_padding() {
        let shape = Shape::with_keys(
            Phase::Prefill,
            r#""batch": 2, "len": 40, "heads": 1, "kv_heads": 1, "dim": 8"#,
        );
        let lists = Lists::draw(&shape, 20, |_, query| 100..100 + query).unwrap();
        for token in 0..80 {
            let (query, mut named) = (token % 40, lists.named(token));
            named.sort_unstable();
            named.dedup();
            assert_eq!(named.len(), query.min(20));
            assert!(named.iter().all(|key| (100..100 + query).contains(key)));
        }
        assert_eq!(lists.values[20..24], [100, -1, -1, -1]);
        assert_ne!(lists.named(39), lists.named(79));
    }
}
