//! From an entry of a shapes file to a whole [`Shape`].

use std::iter;

use anyhow::{Result, bail, ensure};

use super::{Phase, Shape};

/// Far more than a server runs at once, and few enough to list.
const MAX_MIXED_SEQUENCES: usize = 1 << 20;

impl Shape {
    /// Checks an entry of a phase's list, and gives it a batch and the lengths of its sequences.
    pub fn of_entry(self, phase: Phase) -> Result<Self> {
        let is_prefill = phase == Phase::Prefill;
        for (key, is_given, is_for_prefill) in [
            ("q_len", self.q_len.is_some(), false),
            ("len", self.len.is_some(), true),
            ("q_lens", self.q_lens.is_some(), true),
            ("repeats", self.repeats.is_some(), true),
            ("causal", self.causal.is_some(), true),
            ("alibi", self.alibi, true),
            ("bias", self.bias.is_some(), true),
            ("mask", self.mask.is_some(), true),
        ] {
            ensure!(!is_given || is_for_prefill == is_prefill, "`{key}` is not a key of this list");
        }
        let shape = match (self.batch, self.len, &self.q_lens) {
            (Some(_), ..) if !is_prefill => self,
            _ if !is_prefill => bail!("missing field `batch`"),
            (Some(_), Some(len), None) if self.lens.is_empty() && self.repeats.is_none() => {
                ensure!(len > 0, "len is 0, but must be at least 1");
                Self { phase, lens: vec![len], q_len: Some(len), ..self }
            }
            (None, None, Some(q_lens)) => Self { phase, ..self.mixed_step(q_lens)? },
            _ => bail!("give either batch and len, or q_lens, lens and perhaps repeats"),
        };
        shape.problem().map(|_| shape)
    }

    fn mixed_step(&self, q_lens: &[usize]) -> Result<Self> {
        let repeats = self.repeats.clone().unwrap_or_else(|| vec![1; q_lens.len()]);
        ensure!(
            self.lens.len() == q_lens.len() && repeats.len() == q_lens.len(),
            "q_lens, lens and repeats must be equally long"
        );
        ensure!(!q_lens.contains(&0), "q_lens holds 0, but each must be at least 1");
        ensure!(self.bias.is_none() && self.mask.is_none(), "a mixed step takes no bias or mask");
        let batch = repeats.iter().copied().fold(0, usize::saturating_add);
        ensure!(
            (1..=MAX_MIXED_SEQUENCES).contains(&batch),
            "the step has {batch} sequences, but must have 1 to {MAX_MIXED_SEQUENCES}"
        );
        let repeated = |counts: &[usize]| -> Vec<usize> {
            let runs = iter::zip(counts, &repeats);
            runs.flat_map(|(&count, &times)| iter::repeat_n(count, times)).collect()
        };
        Ok(Self { lens: repeated(&self.lens), q_lens: Some(repeated(q_lens)), ..self.clone() })
    }

    /// The shape of an entry with these JSON `keys` besides its name.
    #[cfg(test)]
    pub fn with_keys(phase: Phase, keys: &str) -> Self {
        let entry: Self = serde_json::from_str(&format!(r#"{{"name": "s", {keys}}}"#)).unwrap();
        entry.of_entry(phase).unwrap()
    }
}
