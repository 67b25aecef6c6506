//! How far an attention moves a model's logits from those of plain attention in f32.

use std::fmt;

use anyhow::{Result, ensure};

use crate::Model;
use crate::attention::{Attention, Plain};
use crate::layers::argmax;

/// The logits of a whole prompt could take gigabytes.
const POSITIONS_AT_ONCE: usize = 64;

/// What [`compare`] found, over every position of the prompt and of the new text.
#[derive(Debug, Default)]
pub struct Agreement {
    /// The new tokens that plain attention in f32 chose.
    pub tokens: Vec<u32>,
    /// How many of them the attention under test chose too.
    same_tokens: usize,
    positions: usize,
    tested: Drift,
    rounded: Drift,
}

/// One attention's distance from plain attention in f32.
#[derive(Debug, Default)]
struct Drift {
    /// The largest difference in any logit.
    error: f32,
    /// The positions at which it prefers another token.
    other_choices: usize,
    /// The most by which such a token trails the best, in the logits of f32.
    widest_gap: f32,
}

/// Runs the model on `tested`, and on plain attention in f32 and in bf16. All three are fed the
/// tokens that f32 chooses, so that one close call does not set them on different texts.
pub fn compare(
    model: &Model,
    tested: &mut dyn Attention,
    prompt: &[u32],
    new_tokens: usize,
) -> Result<Agreement> {
    let config = model.config();
    config.check_request(prompt, new_tokens)?;
    let (mut exact, mut rounded) = (Plain::in_f32(config), Plain::in_bf16(config));
    let mut agreement = Agreement::default();
    let mut input = prompt.to_vec();
    for _ in 0..new_tokens {
        let forward =
            |attention: &mut dyn Attention| model.forward(attention, agreement.positions, &input);
        let states = [forward(&mut exact)?, forward(&mut rounded)?, forward(tested)?];
        let token = agreement.record_step(model, &states)?;
        if config.ends_text(token) {
            break;
        }
        input = vec![token];
    }
    Ok(agreement)
}

impl Agreement {
    /// Twice the error of plain attention in bf16. No attention in that type avoids such an error,
    /// and the layers above amplify it by a factor that only running the model can tell.
    pub fn bound(&self) -> f32 {
        2.0 * self.rounded.error
    }

    /// Whether every logit is within the bound, and only tokens that close were ever swapped.
    pub fn holds(&self) -> bool {
        self.tested.error <= self.bound() && self.tested.widest_gap <= self.bound()
    }

    /// Takes a step's states under f32, bf16 and the tested attention, and gives the next token.
    fn record_step(&mut self, model: &Model, states: &[Vec<f32>; 3]) -> Result<u32> {
        let (hidden, vocab) = (model.config().hidden_size, model.config().vocab_size);
        let (mut next, mut tested_next) = (0, 0);
        for first in (0..states[0].len()).step_by(POSITIONS_AT_ONCE * hidden) {
            let end = states[0].len().min(first + POSITIONS_AT_ONCE * hidden);
            let [exact, rounded, tested] = states.each_ref().map(|x| model.logits(&x[first..end]));
            ensure!(
                exact.iter().chain(&rounded).all(|logit| logit.is_finite()),
                "the model's logits are not finite on plain attention"
            );
            for ((exact, rounded), tested) in
                exact.chunks(vocab).zip(rounded.chunks(vocab)).zip(tested.chunks(vocab))
            {
                self.positions += 1;
                self.rounded.record(exact, rounded);
                self.tested.record(exact, tested);
                (next, tested_next) = (argmax(exact), argmax(tested));
            }
        }
        self.tokens.push(next as u32);
        self.same_tokens += usize::from(next == tested_next);
        Ok(next as u32)
    }
}

impl Drift {
    fn record(&mut self, exact: &[f32], logits: &[f32]) {
        for (exact, logit) in exact.iter().zip(logits) {
            // `max` would pass over a NaN.
            let error = if logit.is_nan() { f32::INFINITY } else { (exact - logit).abs() };
            self.error = self.error.max(error);
        }
        let (best, chosen) = (argmax(exact), argmax(logits));
        self.other_choices += usize::from(chosen != best);
        self.widest_gap = self.widest_gap.max(exact[best] - exact[chosen]);
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "against plain attention in f32, at {} positions:", self.positions)?;
        for (name, drift) in [("fmha", &self.tested), ("plain bf16", &self.rounded)] {
            let Drift { error, other_choices, widest_gap } = drift;
            writeln!(
                f,
                "  {name:<10}  logit error {error:.4}, other choices {other_choices}, \
                 widest gap {widest_gap:.4}"
            )?;
        }
        let verdict = if self.holds() { "within" } else { "OUTSIDE" };
        write!(
            f,
            "{} of {} new tokens are the same; {verdict} the bound of {:.4}",
            self.same_tokens,
            self.tokens.len(),
            self.bound()
        )
    }
}
