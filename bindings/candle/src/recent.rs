//! A small cache that forgets the entry used longest ago.

/// At most `CAPACITY` entries, the latest last. Keys need only equality, as a `Problem` has no hash.
pub(crate) struct Recent<K, V, const CAPACITY: usize>(Vec<(K, V)>);

impl<K: PartialEq, V, const CAPACITY: usize> Recent<K, V, CAPACITY> {
    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    /// Removes a value, for its user to [`put`](Self::put) back.
    pub(crate) fn take(&mut self, key: &K) -> Option<V> {
        let index = self.0.iter().rposition(|(held, _)| held == key)?;
        Some(self.0.remove(index).1)
    }

    pub(crate) fn put(&mut self, key: K, value: V) {
        if self.0.len() == CAPACITY {
            self.0.remove(0);
        }
        self.0.push((key, value));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_entry_used_longest_ago_is_forgotten() {
        let mut recent = Recent::<char, u8, 2>::new();
        recent.put('a', 1);
        recent.put('b', 2);
        let used = recent.take(&'a').unwrap();
        recent.put('a', used);
        recent.put('c', 3);
        assert_eq!(['a', 'b', 'c'].map(|key| recent.take(&key)), [Some(1), None, Some(3)]);
    }
}
