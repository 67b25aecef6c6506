//! The tensors with a value for each query and key.

use fmha::reference::{Inputs, attention};
use fmha::{BiasType, Cache, DType, Problem, ScoreStrides, f16};

use crate::{DIM, NOTHING, assert_close, assert_rows, one_head, rows};

const BROADCAST: ScoreStrides = ScoreStrides::new(0, 0, 0);

#[test]
fn a_bias_of_either_type_is_added_after_scale_and_softcap() {
    let (q, kv) = (rows([1.0]), rows([1.0]));
    let inputs = Inputs::new(&q, &kv, &kv);
    for (element, inputs) in
        [(BiasType::F32, inputs.bias(&[5f32])), (BiasType::Output, inputs.bias(&[f16::from(5u8)]))]
    {
        let problem = one_head(1).with_scale(0.5).with_softcap(2.0).with_bias(element, BROADCAST);
        assert_close(&attention(&problem, &inputs).unwrap().lse, &[2.0 * 2f64.tanh() + 5.0]);
    }
}

#[test]
fn a_bias_is_indexed_within_each_sequence() {
    let problem = Problem::new(DType::F16, 2, DIM, Cache::packed(2))
        .with_batch(2)
        .with_packed_queries(3)
        .with_q_len(2)
        .with_max_kv_len(1)
        .with_bias(BiasType::F32, ScoreStrides::new(100, 10, 1));
    let zeros = rows([0.0; 6]);
    let bias: Vec<f32> = (0..112u8).map(f32::from).collect();
    let inputs =
        Inputs::new(&zeros, &zeros, &zeros).cu_seqlens_q(&[0, 1, 3]).cu_seqlens_k(&[0, 1, 2]);
    let output = attention(&problem, &inputs.bias(&bias)).unwrap();
    assert_close(&output.lse, &[0.0, 10.0, 100.0, 110.0, 101.0, 111.0]);
}

#[test]
fn minus_infinity_hides_a_key_and_a_hidden_keys_bias_is_not_read() {
    let problem = one_head(3)
        .with_q_len(2)
        .with_causal(true)
        .with_bias(BiasType::F32, ScoreStrides::new(0, 0, 3));
    let (q, kv) = (rows([0.0; 2]), rows([1.0, 2.0, 6.0]));
    let hidden = f32::NEG_INFINITY;
    let bias = [hidden, hidden, f32::NAN, hidden, 3f32.ln(), 0.0];
    let output = attention(&problem, &Inputs::new(&q, &kv, &kv).bias(&bias)).unwrap();
    assert_rows(&output, &[0.0, 3.0]);
    assert_close(&output.lse, &[NOTHING, 4f64.ln()]);
}

#[test]
fn a_mask_keeps_the_keys_whose_bits_are_set() {
    let problem = one_head(40).with_q_len(3).with_mask(ScoreStrides::new(0, 0, 2));
    let (q, kv) = (rows([0.0; 3]), rows((0..40u8).map(f32::from)));
    let inputs = Inputs::new(&q, &kv, &kv);
    // Keys 1 and 31; keys 0 and 34; bits past the last key.
    let words: [u32; 6] = [1 << 1 | 1 << 31, 0, 1, 1 << 2, 0, !0xff];
    for inputs in [inputs.mask(&words), inputs.mask(&words.map(u32::cast_signed))] {
        assert_rows(&attention(&problem, &inputs).unwrap(), &[16.0, 17.0, 0.0]);
    }
}

#[test]
fn a_mask_hides_a_keys_bias_too() {
    let problem = one_head(2).with_mask(BROADCAST).with_bias(BiasType::F32, BROADCAST);
    let (q, kv) = (rows([0.0]), rows([1.0, 2.0]));
    let inputs = Inputs::new(&q, &kv, &kv).mask(&[0b10u32]).bias(&[f32::NAN, 7.0]);
    assert_close(&attention(&problem, &inputs).unwrap().lse, &[7.0]);
}

#[test]
fn a_bias_or_mask_of_another_type_is_refused() {
    let row = rows([0.0]);
    let inputs = Inputs::new(&row, &row, &row);
    let refusal = |problem, inputs| attention(&problem, &inputs).unwrap_err().to_string();
    let biased = one_head(1).with_bias(BiasType::Output, BROADCAST);
    assert_eq!(refusal(biased, inputs.bias(&[0f32])), "bias is f32, but must be f16");
    let masked = one_head(1).with_mask(BROADCAST);
    assert_eq!(refusal(masked, inputs.mask(&[1u8])), "mask is u8, but must be u32");
}
