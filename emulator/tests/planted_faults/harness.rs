//! Runs a kernel whose text has been edited.

use std::sync::Arc;

use fmha::reference::{self, Inputs};
use fmha::{Cache, DType, Problem, Splits, Tensors, bf16};
use fmha_conformance::Spy;
use fmha_emulator::{Chip, Config};

use crate::edits::Edit;

/// The rarest of these races shows under about one seed in ten.
pub const SEEDS: std::ops::Range<u64> = 0..96;
pub const WRONG_ANSWER: &str = "wrong answer";

/// What picks a kernel. With one query, up to 16 heads lead to the `_r16` one, and more to the
/// `_r64` one. More than 64 queries lead to prefill.
#[derive(Clone, Copy)]
pub struct Victim {
    pub chip: Chip,
    pub heads: usize,
    pub queries: usize,
}

/// What goes wrong, seed by seed, in a run that goes round the ring and ends in a partial tile.
pub fn failures(Victim { chip, heads, queries }: Victim, edit: Edit) -> Vec<String> {
    const KEYS: usize = 1000;
    // Keys that end before their tensor does are gathered. Batch invariance takes the prefill kernel that
    // plays ping-pong.
    let problem = Problem::new(DType::Bf16, heads, 128, Cache::dense(KEYS + 8))
        .with_max_kv_len(KEYS)
        .with_q_len(queries)
        .with_kv_heads(1)
        .with_scale(0.5)
        .with_splits(if queries > 64 { Splits::BatchInvariant } else { Splits::Fixed(1) });
    failures_in(chip, &problem, edit)
}

/// The same for any bf16 problem with no further tensors.
pub fn failures_in(chip: Chip, problem: &Problem, edit: Edit) -> Vec<String> {
    let sizes = problem.sizes().unwrap();
    let noise = |length: usize, salt: usize| -> Vec<bf16> {
        (0..length).map(|at| bf16::from_f64(((at * at + salt) as f64).sin())).collect()
    };
    let inputs = [noise(sizes.q, 1), noise(sizes.k, 2), noise(sizes.v, 3)];
    let exact = reference::attention(problem, &Inputs::new(&inputs[0], &inputs[1], &inputs[2]));
    let exact = exact.unwrap().out;

    let spy = Arc::new(Spy::editing(Config { chip, ..Config::default() }, edit));
    let device = spy.device();
    let (plan, stream) = (device.plan(problem).unwrap(), device.stream().unwrap());
    let [q, k, v] = inputs.each_ref().map(|input| device.upload(input).unwrap());
    let failure = |seed| {
        spy.emulator().set_seed(seed);
        let mut out = device.zeros::<bf16>(sizes.out).unwrap();
        let mut workspace = device.workspace(plan.workspace_bytes()).unwrap();
        if let Err(error) = plan.run(&stream, Tensors::new(&q, &k, &v, &mut out), &mut workspace) {
            return Some(error.to_string());
        }
        let out = out.to_vec().unwrap();
        let right = out.iter().zip(&exact).all(|(out, exact)| (out.to_f64() - exact).abs() < 0.01);
        (!right).then(|| WRONG_ANSWER.into())
    };
    SEEDS.filter_map(failure).collect()
}

#[track_caller]
pub fn assert_caught(victim: Victim, edit: Edit, words: &str) {
    let failures = failures(victim, edit);
    assert!(failures.iter().any(|failure| failure.contains(words)), "{failures:#?}");
}
