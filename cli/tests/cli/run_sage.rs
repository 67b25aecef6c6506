//! `fmha run --sage`, on 16-bit input and on input that the caller has quantised.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

const ON_HOPPER: [&str; 2] = ["reference", "emu-sm90"];

/// Two queries of ones, over 32 keys of ones. V is 1 in the first 16 keys, and 2 in the others.
fn halves() -> Input {
    (Input::ramp(1, 1, 1))
        .with("q", Tensor::from_fn([1, 2, 1, 16], |_| 1.0))
        .with("k", Tensor::from_fn([1, 32, 1, 16], |_| 1.0))
        .with("v", Tensor::from_fn([1, 32, 1, 16], |[_, key, ..]| (1 + key / 16) as f64))
}

/// The same in 8 bits. The queries' scores are 1 and 2, and V stands for 3 and 6.
fn quantised() -> Input {
    (halves().retyped(&["q", "k"], Dtype::I8).retyped(&["v"], Dtype::F8_E4M3))
        .with("q_scale", Tensor::floats(&[1, 1, 2], &[0.5, 1.0]))
        .with("k_scale", Tensor::floats(&[1, 1, 2], &[0.5, 0.5]))
        .with("v_scale", Tensor::floats(&[1, 1, 1], &[3.0]))
}

#[test]
fn sixteen_bit_input_is_quantised_by_the_run() {
    let rows = [(1.5, 32.0 * 4f64.exp()); 2];
    assert_rows_on(&ON_HOPPER, &halves(), "--sage", &rows);
    assert_rows_on(&ON_HOPPER, &halves(), "--sage --sage-blocks 2,32,256", &rows);
}

#[test]
fn given_scales_and_offsets_are_applied() {
    let rows = |scores: [f64; 2]| scores.map(|score| (4.5, 32.0 * score.exp()));
    assert_rows_on(&ON_HOPPER, &quantised(), "--sage", &rows([1.0, 2.0]));
    let offset = (quantised().with("q_scale", Tensor::floats(&[1, 1, 1], &[0.5])))
        .with("score_offsets", Tensor::floats(&[1, 2, 1], &[-4.0, 8.0]));
    assert_rows_on(&ON_HOPPER, &offset, "--sage --sage-blocks 2,16,128", &rows([0.0, 3.0]));
    let narrow = offset.retyped(&["q_scale", "k_scale", "v_scale", "score_offsets"], Dtype::BF16);
    assert_rows_on(&ON_HOPPER, &narrow, "--sage --sage-blocks 2,16,128", &rows([0.0, 3.0]));
}

#[test]
fn scales_past_the_longest_sequence_may_hold_anything() {
    let input = (quantised().with("kv_lens", Tensor::integers(&[16])))
        .with("k_scale", Tensor::floats(&[1, 1, 2], &[0.5, f64::NAN]));
    let rows = [1f64, 2.0].map(|score| (3.0, 16.0 * score.exp()));
    assert_rows_on(&ON_HOPPER, &input, "--sage", &rows);

    let packed = (input.with("q", Tensor::from_fn([2, 1, 16], |_| 1.0).of_type(Dtype::I8)))
        .with("cu_seqlens_q", Tensor::integers(&[0, 2]))
        .with("q_scale", Tensor::floats(&[1, 1, 3], &[0.5, 1.0, f64::NAN]));
    assert_rows_on(&ON_HOPPER, &packed, "--sage", &rows);
}

#[test]
fn quantised_input_must_be_whole_and_fit_its_blocks() {
    refused(&quantised(), "", "`q` has type i8, and must be bf16, f16, e4m3, or with --sage i8");
    refused(&quantised().without("v_scale"), "--sage", "`v_scale` is missing");
    refused(&quantised(), "--sage --sage-blocks 1,32,128", "must be [1, 1, 1], for blocks of 32");
    let cases: [(_, _, &[usize], _); 7] = [
        ("k", Dtype::BF16, &[1, 32, 1, 16], "`k` has type bf16, and must be q's i8"),
        ("v", Dtype::I8, &[1, 32, 1, 16], "`v` has type i8, and must be e4m3"),
        ("q_scale", Dtype::F32, &[1], "`q_scale` has shape [1], and must be [1, 1, 2]"),
        ("k_scale", Dtype::F32, &[1, 2, 2], "`k_scale` has shape [1, 2, 2]"),
        ("v_scale", Dtype::U8, &[1, 1, 1], "`v_scale` has type u8"),
        ("score_offsets", Dtype::F32, &[1, 1, 2], "must be [1, 2, 1], as `lse` is"),
        ("score_offsets", Dtype::I32, &[1, 2, 1], "`score_offsets` has type i32"),
    ];
    for (name, dtype, shape, cause) in cases {
        refused(&quantised().with(name, Tensor::zeros(dtype, shape)), "--sage", cause);
    }
}

#[test]
fn a_bad_scale_or_offset_that_is_used_is_named() {
    let scale = quantised().with("k_scale", Tensor::floats(&[1, 1, 2], &[0.5, 0.0]));
    refused(&scale, "--sage --device emu-sm90", "k_scale is 0 at entry 1");
    let offset = quantised().with("score_offsets", Tensor::floats(&[1, 2, 1], &[f64::NAN, 0.0]));
    refused(&offset, "--sage --device emu-sm90", "score_offsets is NaN at entry 0");
}

#[test]
fn what_sage_excludes_is_refused_by_name() {
    for (options, cause) in [
        ("--sage-blocks 1,16,128", "--sage"),
        ("--sage --sage-blocks 1,16", "expected three counts"),
        ("--sage --sage-blocks 1,8,128", "8 for K"),
        ("--sage --sage-blocks 0,16,128", "0 for Q"),
        ("--sage --skip-softmax 1", "skip_softmax"),
        ("--sage --splits 2", "splits is 2"),
        ("--sage --device emu-sm100", "sage"),
    ] {
        refused(&halves(), options, cause);
    }
    let fp8_cache = halves().retyped(&["k", "v"], Dtype::F8_E4M3);
    refused(&fp8_cache, "--sage", "`k` has type e4m3, and must be q's bf16 with --sage");
    let scaled = halves().with("k_scale", Tensor::floats(&[1], &[1.0]));
    refused(&scaled, "--sage", "since there is a `k_scale`");
}
