//! An e4m3 cache, e4m3 queries and their scales in `fmha run`.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

/// One query in two heads, each with four keys of its own. Q is 0, K is 1, and `V[j] = j`.
fn fp8_cache() -> Input {
    (Input::ramp(1, 1, 1))
        .with("q", Tensor::from_fn([1, 1, 2, 16], |_| 0.0))
        .with("k", Tensor::from_fn([1, 4, 2, 16], |_| 1.0))
        .with("v", Tensor::from_fn([1, 4, 2, 16], |[_, key, ..]| key as f64))
        .retyped(&["k", "v"], Dtype::F8_E4M3)
}

fn with_scale(input: Input, name: &'static str, factors: &[f64]) -> Input {
    input.with(name, Tensor::floats(&[factors.len()], factors))
}

#[test]
fn the_cache_is_multiplied_by_its_scales() {
    assert_rows(&fp8_cache(), "", &[(1.5, 4.0); 2]);
    let input = fp8_cache().with("q", Tensor::from_fn([1, 1, 2, 16], |_| 1.0).of_type(Dtype::F16));
    let input = with_scale(with_scale(input, "k_scale", &[0.25]), "v_scale", &[2.0, 6.0]);
    let weight = 4.0 * 1f64.exp();
    assert_rows(&input, "", &[(3.0, weight), (9.0, weight)]);
}

#[test]
fn k_scale_also_serves_values_in_keys_and_the_pool() {
    let pool = Tensor::from_fn([1, 1, 2, 16], |_| 6.0).of_type(Dtype::F8_E4M3);
    let input = with_scale(fp8_cache().without("v"), "k_scale", &[1.0, 3.0]);
    assert_rows(&input.with("compressed_k", pool), "--compress-ratio 4", &[(2.0, 5.0), (6.0, 5.0)]);
}

#[test]
fn e4m3_queries_have_a_scale_and_give_bf16() {
    let q = Tensor::from_fn([1, 1, 2, 16], |_| 0.5).of_type(Dtype::F8_E4M3);
    let input = with_scale(fp8_cache().with("q", q), "q_scale", &[0.5, 1.0])
        .with("bias", Tensor::from_fn([1, 1, 1, 4], |_| -1.0));
    assert_rows(&input, "", &[(1.5, 4.0), (1.5, 4.0 * 1f64.exp())]);
    assert!(results(&input, "").iter().all(|(out, _)| out.dtype == Dtype::BF16));
}

#[test]
fn types_must_pair_up() {
    for (names, dtype, cause) in [
        (&["v"][..], Dtype::BF16, "`v` has type bf16, and must be k's e4m3"),
        (&["k"], Dtype::BF16, "`v` has type e4m3, and must be k's bf16"),
        (&["k", "v"], Dtype::F8_E5M2, "`k` has type e5m2, and must be q's bf16, or e4m3"),
        (&["k", "v"], Dtype::U8, "since u8 is for DeepSeek's rows"),
        (&["q"], Dtype::F8_E5M2, "`q` has type e5m2"),
    ] {
        refused(&fp8_cache().retyped(names, dtype), "", cause);
    }
    let only_q = Input::ramp(1, 1, 4).retyped(&["q"], Dtype::F8_E4M3);
    refused(&only_q, "", "`k` has type bf16, and must be q's e4m3");
}

#[test]
fn rows_are_whole_multiples_of_16_bytes() {
    refused(&Input::ramp(1, 1, 4).retyped(&["k", "v"], Dtype::F8_E4M3), "", "head_dim is 8");
    let transposed = fp8_cache().with("v", Tensor::zeros(Dtype::F8_E4M3, &[1, 2, 16, 4]));
    refused(&transposed, "--v-transposed", "false with an 8-bit cache");
}

#[test]
fn a_scale_is_positive_finite_f32_for_an_e4m3_tensor() {
    for (factors, cause) in [
        (&[0.0][..], "k_scale[0] is 0, but must be positive and finite"),
        (&[1.0, -2.0], "k_scale[1] is -2"),
        (&[f64::NAN], "k_scale[0] is NaN"),
        (&[f64::INFINITY], "k_scale[0] is inf"),
        (&[1.0; 3], "`k_scale` has shape [3], and must be [1] or [Hkv] = [2]"),
        (&[], "`k_scale` has shape [0]"),
    ] {
        refused(&with_scale(fp8_cache(), "k_scale", factors), "", cause);
    }
    let with = |name| with_scale(fp8_cache(), name, &[1.0]);
    refused(&with("v_scale").retyped(&["v_scale"], Dtype::U8), "", "`v_scale` has type u8");
    refused(&with("v_scale").without("v"), "", "`v_scale` needs `v`");
    refused(
        &with("q_scale"),
        "",
        "`q` has type bf16, and must be e4m3, since there is a `q_scale`",
    );
    refused(&with("score_offsets"), "", "`score_offsets` needs a `q` of type i8");
}
