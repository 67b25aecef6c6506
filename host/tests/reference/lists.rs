//! Values in keys, and lists of keys.

use fmha::reference::{Inputs, Output, attention};
use fmha::{BiasType, Cache, DType, HeadValues, Layout, Problem, ScoreStrides, Strides, f16};

use crate::{DIM, NOTHING, assert_close, assert_rows, one_head, rows};

/// Attention with zero scores over `V[j] = j`: each output is the mean of the keys that it reads.
fn mean_listed_key(problem: &Problem, lists: &[i32]) -> Output {
    let q = vec![f16::ZERO; problem.sizes().unwrap().q];
    let kv = rows((0..problem.cache().max_len()).map(|key| key as f32));
    attention(problem, &Inputs::new(&q, &kv, &kv).indices(lists)).unwrap()
}

#[test]
fn values_are_the_first_columns_of_keys_and_scores_use_them_all() {
    let problem = Problem::new(DType::F16, 1, 576, Cache::dense(2))
        .with_values_in_keys()
        .with_value_dim(512)
        .with_k_strides(Strides::new(0, 584, 0))
        .with_scale(3f32.ln());
    let mut q = vec![f16::ZERO; 576];
    q[575] = f16::ONE;
    let key = |value: f32, last: f32| {
        [vec![value; 512], vec![99.0; 63], vec![last], vec![f32::NAN; 8]].concat()
    };
    let k: Vec<f16> =
        [key(1.0, 0.0), key(5.0, 1.0)].concat().into_iter().map(f16::from_f32).collect();

    let output = attention(&problem, &Inputs::without_v(&q, &k)).unwrap();
    assert_close(&output.out, &[4.0; 512]);
    assert_close(&output.lse, &[4f64.ln()]);
    assert_eq!(
        attention(&problem, &Inputs::new(&q, &k, &k)).unwrap_err().to_string(),
        "v is given, but must be absent when values are in keys"
    );
}

#[test]
fn a_duplicate_counts_twice_and_an_entry_out_of_range_is_no_key() {
    let lists = [[7, 1, 1, -1], [8, i32::MAX, i32::MIN, 2], [-1, -2, 8, 9]];
    let output = mean_listed_key(&one_head(8).with_q_len(3).with_indices(4), lists.as_flattened());
    assert_rows(&output, &[3.0, 2.0, 0.0]);
    assert_close(&output.lse, &[3f64.ln(), 0.0, NOTHING]);
    assert_close(&mean_listed_key(&one_head(8).with_indices(0), &[]).lse, &[NOTHING]);
}

#[test]
fn every_rule_applies_to_a_listed_key_by_its_position() {
    // The queries stand at 6 and 7.
    let two = || one_head(8).with_q_len(2).with_indices(4);
    for (problem, means) in [
        (two(), [4.0, 4.0]),
        (two().with_max_kv_len(6), [1.5, 1.5]),
        (two().with_causal(true), [3.0, 4.0]),
        (two().with_window(Some(3), None), [16.0 / 3.0, 6.5]),
        (two().with_window(Some(0), Some(0)).with_prefix(1), [3.0, 3.5]),
        (two().with_chunk(7), [3.0, 7.0]),
    ] {
        assert_rows(&mean_listed_key(&problem, &[7, 0, 6, 3].repeat(2)), &means);
    }
}

#[test]
fn bias_mask_and_alibi_go_by_position_and_not_by_place_in_the_list() {
    let strides = ScoreStrides::new(0, 0, 0);
    let problem = one_head(4)
        .with_indices(3)
        .with_bias(BiasType::F32, strides)
        .with_mask(strides)
        .with_alibi_slopes(HeadValues::PerHead);
    let (q, kv) = (rows([0.0]), rows([0.0, 1.0, 2.0, 3.0]));
    let (bias, slopes) = ([0.0, 12f32.ln(), f32::NAN, 0.0], [2f32.ln()]);
    let inputs = Inputs::new(&q, &kv, &kv).indices(&[3, 0, 1]).bias(&bias).mask(&[0b1110u32]);
    // Key 3 weighs 1, key 0 is masked, and key 1 weighs 12 / 2^2.
    let output = attention(&problem, &inputs.alibi_slopes(&slopes)).unwrap();
    assert_rows(&output, &[1.5]);
    assert_close(&output.lse, &[4f64.ln()]);
}

#[test]
fn one_list_serves_all_the_heads_of_a_query_under_either_layout() {
    // More heads than the reference takes at a time.
    let problem = Problem::new(DType::F16, 20, DIM, Cache::dense(8))
        .with_kv_heads(1)
        .with_q_len(2)
        .with_indices(1);
    assert_rows(&mean_listed_key(&problem, &[5, 2]), &[[5.0; 20], [2.0; 20]].concat());
    let heads_first = problem.with_layout(Layout::Bhsd);
    assert_rows(&mean_listed_key(&heads_first, &[5, 2]), &[5.0, 2.0].repeat(20));
}

#[test]
fn lists_name_positions_before_paging_and_the_rest_may_hold_anything() {
    let problem =
        Problem::new(DType::F16, 1, DIM, Cache::paged(2, 2, 3)).with_batch(2).with_indices(2);
    let (q, kv) = (rows([0.0; 2]), rows([f32::NAN, 1.0, 5.0, f32::NAN]));
    // The second sequence lists a key whose page is outside the pool.
    let inputs = Inputs::new(&q, &kv, &kv).kv_lens(&[6, 6]).page_table(&[1, -7, 0, 9, 0, -7]);
    assert_rows(&attention(&problem, &inputs.indices(&[0, 5, 3, 0])).unwrap(), &[3.0, f64::NAN]);
}

#[test]
fn packed_queries_have_a_list_for_each_token() {
    let problem = Problem::new(DType::F16, 1, DIM, Cache::packed(5))
        .with_batch(2)
        .with_packed_queries(4)
        .with_indices(1);
    let (q, kv) = (rows([0.0; 4]), rows([10.0, 11.0, 20.0, 21.0, 22.0]));
    let inputs = Inputs::new(&q, &kv, &kv).cu_seqlens_q(&[1, 3, 4]).cu_seqlens_k(&[0, 2, 5]);
    // The third list names a key past its own sequence, where the next one's lie.
    let output = attention(&problem, &inputs.indices(&[0, 1, 2, 2])).unwrap();
    assert_rows(&output, &[0.0, 11.0, 0.0, 22.0]);
}
