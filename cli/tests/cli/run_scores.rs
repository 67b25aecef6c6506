//! `bias`, `mask`, `scale` and `--row-stats`, on inputs whose answer can be worked out by hand.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

/// The same choice of keys as a mask and as each type of bias.
fn with_each_way_to_hide(
    input: &Input,
    shape: [usize; 4],
    is_visible: impl Fn([usize; 4]) -> bool,
) -> [Input; 3] {
    let bias = Tensor::from_fn(shape, |index| f64::from(is_visible(index)).ln());
    [
        input.clone().with("mask", Tensor::mask(shape, is_visible)),
        input.clone().with("bias", bias.clone().of_type(Dtype::F32)),
        input.clone().with("bias", bias),
    ]
}

#[test]
fn a_bias_is_added_after_scale_and_softcap() {
    let bias = Tensor::from_fn([1, 1, 1, 3], |[.., key]| key as f64);
    let weights = [0.0, 1.0, 2.0].map(f64::exp);
    let total = weights.iter().sum::<f64>();
    let expected = [((weights[1] + 2.0 * weights[2]) / total, total)];

    let input = Input::ramp(1, 1, 3).with("bias", bias);
    assert_rows(&input, "--scale 7 --softcap 0.5", &expected);
    assert_rows(&input.clone().retyped(&["bias"], Dtype::F32), "", &expected);
    assert_rows(&input.retyped(&["q", "k", "v", "bias"], Dtype::F16), "", &expected);
}

#[test]
fn a_mask_keeps_its_keys_on_either_side_of_a_word_boundary() {
    let kept: [&[usize]; 5] = [&[0, 31], &[32], &[], &[1, 63, 64, 68], &[68]];
    let input = Input::ramp(1, 5, 69);
    for input in with_each_way_to_hide(&input, [1, 1, 5, 69], |[.., i, j]| kept[i].contains(&j)) {
        assert_rows(&input, "", &[(15.5, 2.0), (32.0, 1.0), (0.0, 0.0), (49.0, 4.0), (68.0, 1.0)]);
    }
}

#[test]
fn any_byte_but_zero_is_true() {
    let mask = Tensor::new(Dtype::BOOL, &[1, 1, 1, 4], &[0.0, 255.0, 0.0, 2.0]);
    assert_rows(&Input::ramp(1, 1, 4).with("mask", mask), "", &[(2.0, 2.0)]);
}

#[test]
fn a_key_must_pass_the_mask_the_bias_and_the_rules() {
    let bias = Tensor::from_fn([1, 1, 1, 8], |[.., key]| f64::from(key != 5).ln());
    let mask = Tensor::mask([1, 1, 1, 8], |[.., key]| key % 2 == 1);
    let input = Input::ramp(1, 1, 8).with("bias", bias).with("mask", mask);
    assert_rows(&input, "--window=5,0", &[(5.0, 2.0)]);
}

#[test]
fn batch_and_heads_broadcast_and_the_layout_swaps_neither() {
    // Two sequences of three queries in two heads. Each element of the tensor picks one key.
    let key_of = |sequence: usize, head: usize, query: usize| 6 * sequence + 3 * head + query;
    let input = (Input::ramp(2, 1, 1).with("q", Tensor::from_fn([2, 2, 3, 8], |_| 0.0)))
        .with("k", Tensor::from_fn([2, 1, 12, 8], |_| 1.0))
        .with("v", Tensor::from_fn([2, 1, 12, 8], |[.., key, _]| key as f64));
    for [batch, heads] in [[1, 1], [2, 1], [1, 2], [2, 2]] {
        let keys = Tensor::from_fn([2, 2, 3], |[b, h, i]| key_of(b % batch, h % heads, i) as f64);
        let expected: Vec<_> = keys.values.iter().map(|&key| (key, 1.0)).collect();
        let shape = [batch, heads, 3, 12];
        for input in with_each_way_to_hide(&input, shape, |[b, h, i, j]| j == key_of(b, h, i)) {
            assert_rows(&input, "--layout bhsd", &expected);
        }
    }
}

#[test]
fn any_axis_may_be_one_and_the_first_may_be_missing() {
    let input = Input::ramp(2, 1, 37).with("q", Tensor::from_fn([2, 20, 3, 8], |_| 0.0));
    let is_visible = |[b, h, i, j]: [usize; 4]| (b + 2 * h + 3 * i + j) % 5 != 1;
    let shapes: [&[usize]; 8] = [
        &[2, 1, 1, 37],
        &[1, 3, 1, 37],
        &[2, 1, 20, 1],
        &[3, 20, 37],
        &[20, 37],
        &[20, 1],
        &[37],
        &[],
    ];
    for shape in shapes {
        let extents: [usize; 4] = [&[1; 4][shape.len()..], shape].concat().try_into().unwrap();
        let row = |[b, i, h]: [usize; 3]| {
            let sees =
                |&j: &usize| is_visible(std::array::from_fn(|at| [b, h, i, j][at] % extents[at]));
            let keys: Vec<_> = (0..37).filter(sees).collect();
            (keys.iter().sum::<usize>() as f64 / keys.len().max(1) as f64, keys.len() as f64)
        };
        let rows: Vec<_> = (0..120).map(|at| row([at / 60, at / 3 % 20, at % 3])).collect();
        let bias = Tensor::from_fn(extents, |index| f64::from(is_visible(index)).ln());
        for (name, tensor) in [("mask", Tensor::mask(extents, is_visible)), ("bias", bias)] {
            let tensor = Tensor { shape: shape.to_vec(), ..tensor };
            assert_rows(&input.clone().with(name, tensor), "", &rows);
        }
    }
}

#[test]
fn one_row_or_one_column_also_serves_packed_input() {
    let input = Input::packed(&[0, 1, 3], &[0, 5, 9]);
    for input in with_each_way_to_hide(&input, [2, 1, 1, 5], |[b, .., j]| j > b) {
        assert_rows(&input, "", &[(2.5, 4.0), (7.5, 2.0), (7.5, 2.0)]);
    }
    for input in with_each_way_to_hide(&input, [1, 1, 2, 1], |[.., i, _]| i == 0) {
        assert_rows(&input, "", &[(2.0, 5.0), (6.5, 4.0), (0.0, 0.0)]);
    }
}

#[test]
fn packed_input_is_indexed_within_each_sequence_however_long_the_padding() {
    let input = Input::packed(&[0, 1, 3], &[0, 5, 9]);
    for shape in [[2, 1, 2, 5], [2, 1, 3, 6], [2, 1, 7, 70]] {
        for input in with_each_way_to_hide(&input, shape, |[b, _, i, j]| j > b + i) {
            assert_rows(&input, "", &[(2.5, 4.0), (7.5, 2.0), (8.0, 1.0)]);
        }
    }
}

#[test]
fn paged_input_needs_no_padding_up_to_the_width_of_the_table() {
    let input = Input::paged(20.0, [3.0, 1.0, 0.0]);
    for keys in [20, 48, 65] {
        for input in with_each_way_to_hide(&input, [1, 1, 1, keys], |[.., key]| key >= 12) {
            assert_rows(&input, "", &[(2.0, 8.0)]);
        }
    }
}

#[test]
fn a_bias_may_hold_anything_past_a_sequence() {
    let bias = |[b, _, i, j]: [usize; 4]| if i <= b && j < 3 - b { 0.0 } else { f64::NAN };
    let input =
        Input::packed(&[0, 1, 3], &[0, 3, 5]).with("bias", Tensor::from_fn([2, 1, 3, 4], bias));
    assert_rows(&input, "", &[(1.0, 3.0), (3.5, 2.0), (3.5, 2.0)]);
}

#[test]
fn with_no_scores_a_bias_or_a_mask_is_empty() {
    for input in with_each_way_to_hide(&Input::ramp(1, 2, 0), [1, 1, 2, 0], |_| true) {
        assert_rows(&input, "", &[(0.0, 0.0); 2]);
    }
    for input in with_each_way_to_hide(&Input::ramp(1, 0, 2), [1, 1, 0, 2], |_| true) {
        assert_rows(&input, "", &[]);
    }
}

/// One query, whose products with its two keys are 0 and 8.
fn two_keys() -> Input {
    (Input::ramp(1, 1, 2).with("q", Tensor::from_fn([1, 1, 1, 8], |_| 1.0)))
        .with("k", Tensor::from_fn([1, 2, 1, 8], |[_, key, _, _]| key as f64))
}

#[test]
fn the_scale_may_be_a_tensor() {
    for (shape, scale) in [(&[1][..], 0.25), (&[], -0.125), (&[1, 1], 0.0)] {
        let input = two_keys().with("scale", Tensor::new(Dtype::F32, shape, &[scale]));
        let weight = f64::exp(8.0 * scale);
        assert_rows(&input, "", &[(weight / (1.0 + weight), 1.0 + weight)]);
    }
}

#[track_caller]
fn assert_row_stats(input: &Input, options: &str, expected: &[(f64, f64)]) {
    let names = ["out", "lse", "row_max", "row_sum"];
    for [_, lse, row_max, row_sum] in written(input, &format!("--row-stats {options}"), names) {
        for tensor in [&row_max, &row_sum] {
            assert_eq!((tensor.dtype, &tensor.shape), (Dtype::F32, &lse.shape));
        }
        let found: Vec<_> = row_max.values.into_iter().zip(row_sum.values).collect();
        let close = |found: f64, exact: f64| found == exact || (found / exact - 1.0).abs() < 1e-4;
        let agrees = |(a, b): (&(f64, f64), &(f64, f64))| close(a.0, b.0) && close(a.1, b.1);
        assert_eq!(found.len(), expected.len());
        assert!(found.iter().zip(expected).all(agrees), "{found:?}, not {expected:?}");
    }
}

#[test]
fn row_stats_are_the_largest_score_and_the_sum_under_it() {
    assert_row_stats(&two_keys(), "--scale 0.25", &[(2.0, 1.0 + f64::exp(-2.0))]);

    let with_sink = two_keys().with("sinks", Tensor::new(Dtype::F32, &[1], &[3.0]));
    assert_row_stats(&with_sink, "--scale 0.25", &[(3.0, 1.0 + f64::exp(-1.0) + f64::exp(-3.0))]);

    // The first sequence is long enough for the prefill kernel, and the second has no keys.
    let mut expected: Vec<_> = (1..=100).map(|keys| (0.0, f64::from(keys))).collect();
    expected.push((f64::NEG_INFINITY, 0.0));
    assert_row_stats(&Input::packed(&[0, 100, 101], &[0, 100, 100]), "--causal", &expected);
}
