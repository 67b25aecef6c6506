//! `fmha` agrees with plain attention, and the comparison notices when an attention does not.

use anyhow::Result;
use fmha_generate::attention::{Attention, NewTokens, Paged, gpu_or_emulator};
use fmha_generate::{Model, compare};

use crate::random_model;

const NEW_TOKENS: usize = 8;

fn model_and_attention(prompt_len: usize) -> Result<(Model, Paged)> {
    let model = Model::load(random_model::folder().path())?;
    let attention = Paged::new(&gpu_or_emulator()?, model.config(), prompt_len, NEW_TOKENS)?;
    Ok((model, attention))
}

fn check_agreement(prompt_len: usize, hopper_kernel: &str) -> Result<()> {
    let (model, mut attention) = model_and_attention(prompt_len)?;
    let kernel = attention.prefill_plan().kernel_names().pop().unwrap();
    let device = attention.prefill_plan().device().info().clone();
    if device.capability == (9, 0) {
        assert!(kernel.contains(hopper_kernel), "the prompt goes to {kernel}");
    }

    let agreement = compare(&model, &mut attention, &random_model::prompt(prompt_len), NEW_TOKENS)?;
    println!("{kernel} on {}, {agreement}", device.name);
    assert!(agreement.holds());
    assert_eq!(agreement.tokens.len(), NEW_TOKENS);
    Ok(())
}

#[test]
fn a_prompt_of_one_token() -> Result<()> {
    check_agreement(1, "decode")
}

#[test]
fn a_short_prompt_whose_reply_starts_a_page() -> Result<()> {
    check_agreement(13, "decode")
}

#[test]
fn a_prompt_of_several_prefill_tiles() -> Result<()> {
    check_agreement(300, "prefill")
}

/// A mistake in what the caller gives to attention: the layer, or the tokens.
type Mistake = fn(&mut usize, &mut NewTokens);

struct Mistaken(Paged, Mistake);

impl Attention for Mistaken {
    fn attend(&mut self, mut layer: usize, mut new: NewTokens) -> Result<Vec<f32>> {
        self.1(&mut layer, &mut new);
        self.0.attend(layer, new)
    }
}

#[test]
fn wrong_attention_is_noticed() -> Result<()> {
    let mistakes: [(&str, Mistake); 4] = [
        ("a scale 10% too large", |_, new| new.q.iter_mut().for_each(|q| *q *= 1.1)),
        ("one cache for all layers", |layer, _| *layer = 0),
        ("decode one slot early", |_, new| {
            if new.positions.start > 0 {
                new.positions = new.positions.start - 1..new.positions.end - 1;
            }
        }),
        ("a NaN", |_, new| new.v[0] = f32::NAN),
    ];
    let prompt = random_model::prompt(30);
    for (name, mistake) in mistakes {
        let (model, attention) = model_and_attention(prompt.len())?;
        let agreement = compare(&model, &mut Mistaken(attention, mistake), &prompt, NEW_TOKENS)?;
        println!("with {name}, {agreement}");
        assert!(!agreement.holds(), "{name} went unnoticed");
    }
    Ok(())
}
