//! Bad input to `fmha run` gives status 2 and one line, and leaves the output as it was.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

fn good() -> Input {
    Input::ramp(2, 1, 8)
}

fn with_zeros(name: &'static str, dtype: Dtype, shape: &[usize]) -> Input {
    good().with(name, Tensor::zeros(dtype, shape))
}

fn with_header(json: &str) -> Vec<u8> {
    [&(json.len() as u64).to_le_bytes(), json.as_bytes()].concat()
}

#[test]
fn a_file_cut_anywhere_is_called_truncated() {
    let bytes = good().to_bytes();
    for len in [0, 7, 8, 30, bytes.len() / 2, bytes.len() - 1] {
        assert_bytes_refused(&bytes[..len], "", "in.safetensors: truncated");
    }
}

#[test]
fn a_file_of_another_kind_is_refused() {
    assert_bytes_refused(b"\x93NUMPY\x01\x00v\x00{'descr': '<f2'}", "", "not a safetensors file");
    assert_bytes_refused(&with_header("[1, 2]"), "", "bad safetensors header");
    assert_bytes_refused(&[good().to_bytes(), vec![0; 3]].concat(), "", "3 stray bytes");
    let overflowing =
        r#"{"q":{"dtype":"F16","shape":[4294967296,4294967296],"data_offsets":[0,0]}}"#;
    assert_bytes_refused(&with_header(overflowing), "", "overflow");
    assert_refused(&fmha("run missing.safetensors --out x"), "missing.safetensors: No such file");
    assert_refused(&fmha("run . --out x"), "not a regular file");
}

#[test]
fn tensors_must_have_known_names() {
    refused(&with_zeros("sink", Dtype::F32, &[1]), "", "unknown tensor `sink`");
    refused(&with_zeros("two\nlines", Dtype::F32, &[1]), "", "unknown tensor `two lines`");
    refused(&good().without("q"), "", "`q` is missing");
    refused(&good().without("k"), "", "`k` is missing");
}

#[test]
fn types_must_fit() {
    refused(&good().retyped(&["q", "k", "v"], Dtype::F32), "", "`q` has type f32");
    refused(&good().retyped(&["v"], Dtype::F16), "", "`v` has type f16, and must be k's bf16");
    refused(&with_zeros("kv_lens", Dtype::F32, &[2]), "", "`kv_lens` has type f32");
    refused(&with_zeros("sinks", Dtype::I32, &[1]), "", "`sinks` has type i32");
    let paged = Input::paged(1.0, [0.0; 3]);
    refused(&paged.retyped(&["page_table"], Dtype::BOOL), "", "`page_table` has type bool");
}

#[test]
fn shapes_must_agree() {
    let cases: [(_, _, &[usize], _); 8] = [
        ("q", Dtype::BF16, &[2, 1, 8], "`q` has shape [2, 1, 8], and must be [B,Sq,H,D]"),
        ("k", Dtype::BF16, &[2, 8, 1, 16], "with q's D = 8"),
        ("k", Dtype::BF16, &[3, 8, 1, 8], "with q's B = 2"),
        ("v", Dtype::BF16, &[2, 9, 1, 8], "must be [2, 8, 1, DV], to match `k`"),
        ("v", Dtype::BF16, &[2, 8, 1, 12], "value_dim is 12, but must be a multiple of 8"),
        ("kv_lens", Dtype::I32, &[3], "`kv_lens` has shape [3], and must be [B] = [2]"),
        ("alibi_slopes", Dtype::F32, &[2], "must be [H] = [1] or [B,H] = [2, 1]"),
        ("page_table", Dtype::I32, &[1, 4], "must be [B,n] with q's B = 2"),
    ];
    for (name, dtype, shape, cause) in cases {
        refused(&with_zeros(name, dtype, shape), "", cause);
    }
    refused(&good(), "--layout bhsd", "kv_heads is 8, but must be a divisor of heads (1)");
    refused(&good(), "--v-transposed", "must be [2, 1, DV, 8], to match `k`");
}

#[test]
fn the_other_layout_is_suggested_only_if_it_fits() {
    let shaped = |q: &[usize], k: &[usize]| {
        with_zeros("q", Dtype::BF16, q).with("k", Tensor::zeros(Dtype::BF16, k)).without("v")
    };
    let (decode, square) =
        (shaped(&[1, 4, 1, 8], &[1, 2, 9, 8]), shaped(&[1, 2, 9, 8], &[1, 2, 9, 8]));
    for input in [
        decode,
        square.clone().with("mask", Tensor::zeros(Dtype::BOOL, &[9, 9])),
        square.clone().with("sinks", Tensor::zeros(Dtype::F32, &[2])),
        square.with("kv_lens", Tensor::integers(&[9])),
    ] {
        refused(&input, "", "; the shapes fit --layout bhsd");
    }
    refused(&good(), "--layout bhsd", "; the shapes fit --layout bshd");
    refused(&shaped(&[1, 4, 1, 8], &[1, 3, 9, 8]), "", "a divisor of heads (1)\n");
}

#[test]
fn lengths_and_visible_page_ids_must_be_in_range() {
    // Its low 32 bits would be a valid length or page id.
    let past_i32 = 2f64.powi(32) + 1.0;
    let cases = [
        (Input::paged(49.0, [0.0; 3]), "kv_lens[0] is 49, but must be from 0 to 48"),
        (Input::paged(-1.0, [0.0; 3]), "kv_lens[0] is -1"),
        (Input::paged(past_i32, [0.0; 3]), "kv_lens[0] is 4294967297"),
        (Input::paged(17.0, [0.0, 4.0, 0.0]), "page_table[0][1] is 4, but the pool has 4 pages"),
        (Input::paged(1.0, [-1.0, 0.0, 0.0]), "page_table[0][0] is -1"),
        (Input::paged(33.0, [0.0, 0.0, past_i32]), "page_table[0][2] is 4294967297"),
        (good().with("kv_lens", Tensor::new(Dtype::I32, &[2], &[8.0, 9.0])), "kv_lens[1] is 9"),
    ];
    for (input, cause) in cases {
        refused(&input, "", cause);
        refused(&input, "--device reference", cause);
    }
}

#[test]
fn options_must_suit_the_tensors() {
    let paged = Input::paged(1.0, [0.0; 3]);
    refused(&paged, "--v-transposed", "--v-transposed is for a dense cache");
    refused(&paged.without("kv_lens"), "", "`kv_lens` is missing");
    refused(&good().without("v"), "--v-transposed", "`v` is missing");
    refused(&good().without("v"), "--value-dim 16", "--value-dim is 16, but `k` has 8");
    refused(&good(), "--value-dim 16", "--value-dim is 16, but `v` has 8");
}

#[test]
fn bias_and_mask_must_cover_the_scores() {
    let packed = || Input::packed(&[0, 1, 4], &[0, 7, 9]);
    let short_lengths = good().with("kv_lens", Tensor::integers(&[3, 3]));
    let cases: [(_, &[usize], _); 11] = [
        (good(), &[1, 1, 1, 1, 8], ", or its last axes"),
        (good(), &[3, 1, 1, 8], " with B = 2 or 1"),
        (good(), &[2, 2, 1, 8], " with H = 1"),
        (good(), &[2, 1, 8], " with H = 1"),
        (good(), &[2, 1, 8, 8], " with Sq = 1"),
        (good(), &[2, 1, 1, 9], " with Sk = 8 or 1"),
        (good(), &[9], " with Sk = 8 or 1"),
        (short_lengths, &[2, 1, 1, 3], " with Sk = 8 or 1"),
        (packed(), &[2, 1, 2, 7], " with Sq >= 3, the longest sequence, or 1"),
        (packed(), &[2, 1, 3, 6], " with Sk >= 7, the longest sequence, or 1"),
        (
            Input::paged(20.0, [0.0; 3]),
            &[1, 1, 1, 19],
            " with Sk >= 20, the longest sequence, or 1",
        ),
    ];
    for (input, shape, rule) in cases {
        for (name, dtype) in [("bias", Dtype::F32), ("mask", Dtype::BOOL)] {
            let cause = format!("`{name}` has shape {shape:?}, and must be [B,H,Sq,Sk]{rule}\n");
            refused(&input.clone().with(name, Tensor::zeros(dtype, shape)), "", &cause);
        }
    }
}

#[test]
fn a_row_for_each_sequence_is_not_taken_for_padded_queries() {
    for input in [good(), Input::packed(&[0, 1, 2], &[0, 8, 16])] {
        let input = input.with("mask", Tensor::zeros(Dtype::BOOL, &[2, 8]));
        refused(
            &input,
            "",
            "`mask` has shape [2, 8], and must be [B,1,1,Sk] for a row per sequence",
        );
    }
}

#[test]
fn bias_and_mask_must_have_their_types() {
    for (name, dtype, cause) in [
        ("bias", Dtype::I32, "`bias` has type i32, and must be f64, f32, f16, bf16"),
        ("bias", Dtype::BOOL, "`bias` has type bool"),
        ("mask", Dtype::F32, "`mask` has type f32, and must be bool; a mask that is added"),
        ("mask", Dtype::U8, "`mask` has type u8, and must be bool"),
    ] {
        refused(&with_zeros(name, dtype, &[2, 1, 1, 8]), "", cause);
    }
}

#[test]
fn a_scale_tensor_is_one_finite_float_and_the_only_scale() {
    let holding = |value| good().with("scale", Tensor::new(Dtype::F32, &[1], &[value]));
    refused(&holding(1.0), "--scale 1", "tensor `scale` cannot be used with --scale");
    refused(&holding(f64::NAN), "", "scale[0] is NaN, but must be finite");
    refused(&holding(f64::INFINITY), "--device reference", "scale[0] is inf");
    refused(&with_zeros("scale", Dtype::I64, &[1]), "", "`scale` has type i64");
    refused(&with_zeros("scale", Dtype::F32, &[2]), "", "shape [2], and must be one element");
    refused(&with_zeros("scale", Dtype::F32, &[0]), "", "shape [0], and must be one element");
}

#[test]
fn options_must_be_well_formed() {
    for (options, cause) in [
        ("--casual", "a similar argument exists: '--causal'"),
        ("--layout sbhd", "[possible values: bshd, bhsd]"),
        ("--window 3", "expected two integers"),
        ("--window=-2,0", "-1 or more"),
        ("--chunk 0", "chunk is 0"),
        ("--prefix -1", "invalid value '-1' for '--prefix <N>'"),
        ("--scale nan", "scale is NaN"),
        ("--softcap -3", "softcap is -3"),
        ("--splits 0", "splits is 0"),
        ("--splits 2 --batch-invariant", "cannot be used with '--batch-invariant'"),
        ("--device cuda:x", "expected auto, cuda, cuda:N"),
        ("--device cuda", "CUDA"),
    ] {
        refused(&good(), options, cause);
    }
}
