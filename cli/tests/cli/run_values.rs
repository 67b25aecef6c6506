//! Each tensor and option of `fmha run`, on inputs whose answer can be worked out by hand.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

#[test]
fn the_reference_slides_a_window_along_a_long_sequence() {
    const TOKENS: usize = 20_000;
    let value = |key: usize| (key % 251) as f64;
    let input = Input::ramp(1, TOKENS, TOKENS)
        .with("v", Tensor::from_fn([1, TOKENS, 1, 8], |[_, key, ..]| value(key)));
    let row = |query: usize| {
        let keys = query.saturating_sub(15)..query + 1;
        let count = keys.len() as f64;
        (keys.map(value).sum::<f64>() / count, count)
    };
    let rows: Vec<_> = (0..TOKENS).map(row).collect();
    assert_rows_on(&["reference"], &input, "--window=15,0", &rows);
}

#[test]
fn every_key_is_visible_by_default() {
    assert_rows(&Input::ramp(1, 2, 8), "", &[(3.5, 8.0); 2]);
}

#[test]
fn causal_follows_the_alignment() {
    let input = Input::ramp(1, 2, 8);
    assert_rows(&input, "--causal", &[(3.0, 7.0), (3.5, 8.0)]);
    assert_rows(&input, "--causal --align top-left", &[(0.0, 1.0), (0.5, 2.0)]);
}

#[test]
fn a_row_that_sees_nothing_gives_zero_and_minus_infinity() {
    assert_rows(&Input::ramp(1, 3, 2), "--causal", &[(0.0, 0.0), (0.0, 1.0), (0.5, 2.0)]);
    assert_rows(&Input::ramp(1, 1, 0), "", &[(0.0, 0.0)]);
}

#[test]
fn window_chunk_and_prefix_hide_keys() {
    let input = Input::ramp(1, 1, 8);
    assert_rows(&input, "--window=3,0", &[(5.5, 4.0)]);
    assert_rows(&input, "--window -1,2 --align top-left", &[(1.0, 3.0)]);
    assert_rows(&input, "--chunk 3", &[(6.5, 2.0)]);
    assert_rows(&input, "--window=1,-1 --prefix 2", &[(3.5, 4.0)]);
}

#[test]
fn scale_and_softcap_shape_the_scores() {
    // The two keys have products 0 and 8 with the query.
    let input = (Input::ramp(1, 1, 2).with("q", Tensor::from_fn([1, 1, 1, 8], |_| 1.0)))
        .with("k", Tensor::from_fn([1, 2, 1, 8], |[_, key, _, _]| key as f64));
    let row = |score: f64| [(score.exp() / (1.0 + score.exp()), 1.0 + score.exp())];
    assert_rows(&input, "", &row(8f64.sqrt()));
    assert_rows(&input, "--scale -0.125", &row(-1.0));
    assert_rows(&input, "--scale 0.25 --softcap 1", &row(2f64.tanh()));
}

#[test]
fn lengths_may_be_i32_or_i64() {
    for dtype in [Dtype::I32, Dtype::I64] {
        let input = Input::ramp(3, 1, 8).with("kv_lens", Tensor::new(dtype, &[3], &[8., 0., 3.]));
        assert_rows(&input, "", &[(3.5, 8.0), (0.0, 0.0), (1.0, 3.0)]);
    }
}

#[test]
fn a_sink_counts_once_however_the_keys_are_split() {
    let sinks = |shape: &[usize], weights: &[f64]| {
        let logits: Vec<_> = weights.iter().map(|weight| weight.ln()).collect();
        Input::ramp(2, 1, 256).with("sinks", Tensor::new(Dtype::F32, shape, &logits))
    };
    for options in ["", "--splits 1", "--splits 3", "--batch-invariant"] {
        assert_rows(&sinks(&[1], &[256.0]), options, &[(63.75, 512.0); 2]);
    }
    assert_rows(&sinks(&[2, 1], &[0.0, 256.0]), "", &[(127.5, 256.0), (63.75, 512.0)]);
}

#[test]
fn alibi_halves_the_weight_with_each_step_back() {
    let slopes = Tensor::new(Dtype::F32, &[1], &[2f64.ln()]);
    assert_rows(&Input::ramp(1, 1, 3).with("alibi_slopes", slopes), "", &[(2.5 / 1.75, 1.75)]);
}

#[test]
fn pages_are_read_through_the_table() {
    let input = Input::paged(40.0, [3.0, 0.0, 2.0]);
    assert_rows(&input, "", &[(1.6, 40.0)]);
    assert_rows(&input.retyped(&["kv_lens", "page_table"], Dtype::I32), "", &[(1.6, 40.0)]);
}

#[test]
fn entries_that_no_query_sees_may_hold_anything() {
    let past_i32 = 2f64.powi(40);
    assert_rows(&Input::paged(16.0, [3.0, -7.0, past_i32]), "", &[(3.0, 16.0)]);
    assert_rows(&Input::paged(48.0, [past_i32, 99.0, 2.0]), "--window=15,0", &[(2.0, 16.0)]);
}

#[test]
fn bhsd_swaps_the_middle_axes_of_inputs_and_outputs() {
    // Four heads on two KV heads, three queries and five keys.
    let input = (Input::ramp(1, 1, 1).with("q", Tensor::from_fn([1, 4, 3, 8], |_| 0.0)))
        .with("k", Tensor::from_fn([1, 2, 5, 8], |_| 1.0))
        .with("v", Tensor::from_fn([1, 2, 5, 8], |[_, head, key, _]| (10 * head + key) as f64));
    let head = |base: f64| [(base + 1.0, 3.0), (base + 1.5, 4.0), (base + 2.0, 5.0)];
    assert_rows(&input, "--layout bhsd --causal", &[0.0, 0.0, 10.0, 10.0].map(head).concat());
    for (out, lse) in results(&input, "--layout bhsd") {
        assert_eq!((out.shape, lse.shape), (vec![1, 4, 3, 8], vec![1, 4, 3]));
    }
}

#[test]
fn bhsd_makes_pages_hnd() {
    let input = (Input::paged(20.0, [2.0, 1.0, 0.0]))
        .with("q", Tensor::from_fn([1, 2, 1, 8], |_| 0.0))
        .with("k", Tensor::from_fn([4, 2, 16, 8], |_| 1.0))
        .with("v", Tensor::from_fn([4, 2, 16, 8], |[page, head, ..]| (10 * head + page) as f64));
    assert_rows(&input, "--layout bhsd", &[(1.8, 20.0), (11.8, 20.0)]);
}

#[test]
fn a_transposed_v_has_keys_last_and_its_own_width() {
    let v = Tensor::from_fn([1, 1, 16, 5], |[_, _, column, key]| (column + key) as f64);
    for (out, _) in results(&Input::ramp(1, 1, 5).with("v", v), "--v-transposed") {
        assert_eq!(out.shape, [1, 1, 1, 16]);
        assert_eq!(out.values, (2..18).map(f64::from).collect::<Vec<_>>());
    }
}

#[test]
fn with_no_v_the_first_columns_of_k_stand_in() {
    let input = (Input::ramp(1, 1, 1).without("v"))
        .with("q", Tensor::from_fn([1, 1, 1, 16], |_| 0.0))
        .with("k", Tensor::from_fn([1, 3, 1, 16], |[_, key, _, column]| (column + key) as f64));
    for (options, columns) in [("", 16), ("--value-dim 8", 8)] {
        for (out, _) in results(&input, options) {
            assert_eq!(out.values, (1..=columns).map(f64::from).collect::<Vec<_>>());
        }
    }
}

#[test]
fn the_output_has_the_type_of_q() {
    for dtype in [Dtype::BF16, Dtype::F16] {
        for (out, lse) in results(&Input::ramp(1, 1, 8).retyped(&["q", "k", "v"], dtype), "") {
            assert_eq!((out.dtype, lse.dtype, out.values), (dtype, Dtype::F32, vec![3.5; 8]));
        }
    }
}

#[test]
fn an_empty_batch_gives_empty_tensors() {
    for (out, lse) in results(&Input::ramp(0, 2, 8), "") {
        assert_eq!((out.shape, lse.shape), (vec![0, 2, 1, 8], vec![0, 2, 1]));
    }
}
