//! The bytes and the arithmetic that a step's time is set against.

use super::Shape;

impl Shape {
    /// The bytes of K, V and entries that some query reaches: the least that decode can read.
    ///
    /// Lists count as if they shared no key, for as long as there are enough keys for that.
    pub fn visible_bytes(&self) -> usize {
        let rows = |sequence| {
            let q_len = self.q_len(sequence);
            let keys = self.kv_len(sequence) - self.reach(sequence, 0).start;
            let entries = self.complete_entries(sequence, q_len - 1).len();
            listed(keys, self.indices, q_len) + listed(entries, self.compressed_indices(), q_len)
        };
        let rows: usize = (0..self.batch()).map(rows).sum();
        let columns = self.dim + if self.values_in_keys { 0 } else { self.value_dim() };
        rows * self.kv_heads * columns * self.kv_dtype().bytes()
    }

    /// The arithmetic of the two MMAs, over the visible pairs of a query and a key.
    pub fn flops(&self) -> f64 {
        let visible = |(sequence, query)| {
            let reach = self.reach(sequence, query);
            let keys = listed(reach.len(), self.indices, 1) as f64;
            let kept = match self.mask {
                Some(mask) if !reach.is_empty() => {
                    let reached = reach.len() as f64;
                    keys * mask.expected_visible(query, reach, self.max_kv_len()) / reached
                }
                _ => keys,
            };
            let complete = self.complete_entries(sequence, query).len();
            kept + listed(complete, self.compressed_indices(), 1) as f64
        };
        let pairs: f64 = self.all_queries().map(visible).sum();
        2.0 * pairs * (self.heads * (self.dim + self.value_dim())) as f64
    }
}

/// How many of `candidates` are read by `queries` that each have a list of `count`, or none.
fn listed(candidates: usize, count: Option<usize>, queries: usize) -> usize {
    count.map_or(candidates, |count| candidates.min(count * queries))
}

#[cfg(test)]
mod tests {
    use crate::workload::{Phase, Shape};

    const HEADS: &str = r#""heads": 4, "kv_heads": 2, "dim": 64"#;

    #[test]
    fn only_visible_keys_count_as_read() {
        let keys_read = |keys: &str| {
            let shape = Shape::with_keys(
                Phase::Decode,
                &format!(r#"{HEADS}, "lens": [100, 7], "batch": 3 {keys}"#),
            );
            shape.visible_bytes() / (2 * 64 * 4)
        };
        assert_eq!(keys_read(""), 100 + 7 + 100);
        assert_eq!(keys_read(r#", "q_len": 4, "window": [15, 0]"#), 19 + 7 + 19);
        assert_eq!(keys_read(r#", "q_len": 2, "indices": 5"#), 10 + 7 + 10);
        // A row that is both K and V counts as half.
        let pool = r#", "values_in_keys": true, "window": [0, 0], "compressed": {"ratio": 7}"#;
        assert_eq!(keys_read(pool), (15 + 2 + 15) / 2);
    }

    #[test]
    fn only_visible_pairs_count_as_arithmetic() {
        for (keys, pairs) in [
            (r#""batch": 2, "len": 8"#, 128),
            (r#""batch": 1, "len": 8, "causal": true"#, 36),
            (r#""batch": 1, "len": 8, "window": [1, 2]"#, 28),
            (r#""batch": 1, "len": 8, "mask": "random""#, 32),
            (r#""batch": 1, "len": 8, "mask": "documents", "causal": true"#, 12),
            (r#""q_lens": [3, 1], "lens": [5, 9], "repeats": [1, 2]"#, 30),
            (r#""batch": 1, "len": 8, "causal": true, "indices": 3"#, 21),
            (
                r#""batch": 1, "len": 8, "window": [0, 0], "values_in_keys": true,
                   "compressed": {"ratio": 2, "indices": 3}"#,
                23,
            ),
        ] {
            let shape =
                Shape::with_keys(Phase::Prefill, &format!(r#"{HEADS}, "value_dim": 32, {keys}"#));
            assert_eq!(shape.flops(), f64::from(2 * pairs * 4 * (64 + 32)), "{keys}");
        }
    }
}
