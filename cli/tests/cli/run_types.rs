//! Index tensors of any integer type, and side tensors of any float type, in `fmha run`.

use safetensors::Dtype::*;

use crate::harness::*;
use crate::outcomes::*;

/// The types are converted before a device is chosen.
const ONE_DEVICE: [&str; 1] = ["reference"];

#[test]
fn every_index_tensor_may_have_any_integer_type() {
    let list = |values: &[f64]| Tensor::new(I64, &[1, 1, values.len()], values);
    let paged = (Input::paged(20.0, [3.0, 1.0, 0.0]).without("v"))
        .with("k", Tensor::from_fn([4, 16, 1, 8], |[page, ..]| page as f64))
        .with("indices", list(&[0.0, 19.0, 127.0]))
        .with("compressed_k", Tensor::from_fn([2, 5, 1, 8], |[page, ..]| 8.0 * page as f64))
        .with("compressed_page_table", Tensor::new(I64, &[1, 1], &[1.0]))
        .with("compressed_indices", list(&[4.0]));
    let names = ["kv_lens", "page_table", "indices", "compressed_page_table", "compressed_indices"];
    for dtype in [I8, U8, I16, U16, I32, U32, I64, U64] {
        let paged = paged.clone().retyped(&names, dtype);
        assert_rows_on(&ONE_DEVICE, &paged, "--compress-ratio 4", &[(4.0, 3.0)]);
        let packed =
            Input::packed(&[0, 1, 2], &[0, 5, 9]).retyped(&["cu_seqlens_q", "cu_seqlens_k"], dtype);
        assert_rows_on(&ONE_DEVICE, &packed, "", &[(2.0, 5.0), (6.5, 4.0)]);
    }
}

#[test]
fn an_integer_keeps_its_sign_and_its_size() {
    for (dtype, value) in
        [(I8, -1i128), (U8, 255), (I16, -1), (U16, 65535), (U32, 1 << 31), (U64, 1 << 63)]
    {
        let length = Input::paged(value as f64, [0.0; 3]).retyped(&["kv_lens"], dtype);
        refused(&length, "", &format!("kv_lens[0] is {value}, but must be from 0 to 48"));
        let page = Input::paged(1.0, [value as f64, 0.0, 0.0]).retyped(&["page_table"], dtype);
        refused(&page, "", &format!("page_table[0][0] is {value}, but the pool has 4 pages"));
    }
}

#[test]
fn every_side_tensor_may_have_any_float_type() {
    // Every type holds these powers of two. The two keys score 1 + 0.5 - 2 and 1 + 4.
    let input = (Input::ramp(1, 1, 1))
        .with("q", Tensor::from_fn([1, 1, 1, 16], |_| 1.0))
        .with("k", Tensor::from_fn([1, 2, 1, 16], |_| 1.0).of_type(F8_E4M3))
        .with("v", Tensor::from_fn([1, 2, 1, 16], |_| 1.0).of_type(F8_E4M3))
        .with("scale", Tensor::floats(&[], &[0.25]))
        .with("k_scale", Tensor::floats(&[1], &[0.25]))
        .with("v_scale", Tensor::floats(&[1], &[8.0]))
        .with("sinks", Tensor::floats(&[1], &[4.0]))
        .with("alibi_slopes", Tensor::floats(&[1], &[2.0]))
        .with("bias", Tensor::floats(&[1, 1, 1, 2], &[0.5, 4.0]));
    let names = ["scale", "k_scale", "v_scale", "sinks", "alibi_slopes", "bias"];
    let keys = f64::exp(-0.5) + f64::exp(5.0);
    let total = keys + f64::exp(4.0);
    let rows = [(8.0 * keys / total, total)];
    for dtype in [F64, F32, F16, BF16, F8_E4M3, F8_E5M2, F8_E8M0] {
        assert_rows_on(&ONE_DEVICE, &input.clone().retyped(&names, dtype), "", &rows);
    }
    assert_rows(&input.retyped(&names, F16), "", &rows);
}

#[test]
fn a_sink_may_be_negative_or_absent_and_serve_every_sequence() {
    for (dtype, sink) in [(F8_E4M3, -1.5), (F8_E5M2, -1.5), (BF16, f64::NEG_INFINITY)] {
        let input = Input::ramp(2, 1, 2).with("sinks", Tensor::new(dtype, &[1, 1], &[sink]));
        let total = 2.0 + sink.exp();
        assert_rows(&input, "", &[(1.0 / total, total); 2]);
    }
}

#[test]
fn a_sink_or_a_slope_that_would_spoil_its_rows_is_named() {
    for (name, dtype, value, cause) in [
        ("sinks", F32, f64::NAN, "sinks[1][0] is NaN, but must be finite or -inf"),
        ("sinks", BF16, f64::INFINITY, "sinks[1][0] is inf"),
        ("sinks", F64, 1e300, "sinks[1][0] is inf"),
        ("alibi_slopes", F32, f64::NAN, "alibi_slopes[1][0] is NaN, but must be finite"),
        ("alibi_slopes", F16, f64::INFINITY, "alibi_slopes[1][0] is inf"),
        ("alibi_slopes", F32, f64::NEG_INFINITY, "alibi_slopes[1][0] is -inf"),
    ] {
        let input = Input::ramp(2, 1, 2).with(name, Tensor::new(dtype, &[2, 1], &[1.0, value]));
        refused(&input, "", cause);
        refused(&input, "--device reference", cause);
    }
}
