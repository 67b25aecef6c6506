//! Greedy generation.

use anyhow::{Result, ensure};

use crate::Model;
use crate::attention::Attention;
use crate::layers::argmax;

/// Gives `emit` up to `new_tokens` tokens that follow the prompt. An end-of-text token is the last.
pub fn generate(
    model: &Model,
    attention: &mut dyn Attention,
    prompt: &[u32],
    new_tokens: usize,
    mut emit: impl FnMut(u32) -> Result<()>,
) -> Result<()> {
    let config = model.config();
    config.check_request(prompt, new_tokens)?;
    let (mut start, mut input) = (0, prompt.to_vec());
    for _ in 0..new_tokens {
        let states = model.forward(attention, start, &input)?;
        let logits = model.logits(&states[states.len() - config.hidden_size..]);
        ensure!(logits.iter().all(|logit| logit.is_finite()), "the model's logits are not finite");
        let token = argmax(&logits) as u32;
        emit(token)?;
        if config.ends_text(token) {
            break;
        }
        (start, input) = (start + input.len(), vec![token]);
    }
    Ok(())
}
