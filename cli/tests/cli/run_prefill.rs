//! Long queries in `fmha run`: faults that other libraries shipped, and options in combination.

use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

/// Values spread evenly over -2 to 2, the same for each `seed`.
fn noise<const RANK: usize>(seed: u64, shape: [usize; RANK]) -> Tensor {
    let mut state = seed;
    Tensor::from_fn(shape, |_| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 48) as f64 / 16384.0 - 2.0
    })
}

/// Keeps three keys in four.
fn scattered_mask(shape: [usize; 4]) -> Tensor {
    let mut draws = noise(9, shape).values.into_iter();
    Tensor::mask(shape, |_| draws.next().unwrap() < 1.0)
}

fn random<const Q: usize, const K: usize>(q: [usize; Q], cache: [usize; K]) -> Input {
    Input::ramp(0, 0, 0)
        .with("q", noise(1, q))
        .with("k", noise(2, cache))
        .with("v", noise(3, cache))
}

fn random_packed(query_edges: &[i64], key_edges: &[i64], [heads, kv_heads]: [usize; 2]) -> Input {
    let tokens = |edges: &[i64]| edges[edges.len() - 1] as usize;
    random([tokens(query_edges), heads, 64], [tokens(key_edges), kv_heads, 64])
        .with("cu_seqlens_q", Tensor::integers(query_edges))
        .with("cu_seqlens_k", Tensor::integers(key_edges))
}

#[test]
fn causal_rows_before_the_first_key_see_nothing() {
    for q_len in [34, 200] {
        let input = Input::ramp(1, q_len, 1).with("v", Tensor::from_fn([1, 1, 1, 8], |_| 3.0));
        let mut expected = vec![(0.0, 0.0); q_len - 1];
        expected.push((3.0, 1.0));
        assert_rows(&input, "--causal", &expected);
    }
}

#[test]
fn many_queries_may_have_no_keys_at_all() {
    assert_rows(&Input::ramp(1, 200, 0), "", &[(0.0, 0.0); 200]);
}

#[test]
fn nan_in_unused_slots_stays_out() {
    let lengths = [32, 64, 96, 48];
    let cache = Tensor::from_fn([4, 128, 1, 8], |[sequence, key, ..]| {
        if (key as i64) < lengths[sequence] { key as f64 } else { f64::NAN }
    });
    let input = (Input::ramp(4, 70, 128).with("k", cache.clone()).with("v", cache))
        .with("kv_lens", Tensor::integers(&lengths));
    let expected = lengths.map(|keys| [((keys - 1) as f64 / 2.0, keys as f64); 70]);
    assert_rows(&input, "", &expected.concat());
}

#[test]
fn tail_tiles_hold_nothing_stale() {
    assert_matches_reference(&random([1, 1001, 1, 64], [1, 503, 1, 64]), "");
}

#[test]
fn the_page_table_may_end_with_the_sequence() {
    let input = (Input::paged(17.0, [0.0; 3]).with_packed_queries(&[0, 70]))
        .with("page_table", Tensor::new(Dtype::I32, &[1, 2], &[1.0, 3.0]));
    assert_rows(&input, "", &[(19.0 / 17.0, 17.0); 70]);
}

#[test]
fn any_group_size_serves() {
    for (heads, kv_heads) in [(28, 4), (40, 8), (48, 8)] {
        let input = random([1, 20, heads, 16], [1, 40, kv_heads, 16]);
        assert_matches_reference(&input, "--causal --splits 1");
    }
}

#[test]
fn a_packed_batch_may_be_larger_than_a_grid_axis() {
    // Only the last of 65,536 sequences has tokens.
    let edges = |tokens| [vec![0; 65_536], vec![tokens]].concat();
    assert_rows(&Input::packed(&edges(70), &edges(8)), "", &[(3.5, 8.0); 70]);
}

#[test]
fn a_window_slides_with_the_query() {
    let row = |query: u8| (f64::from(query) + 5.5, 4.0);
    let expected: Vec<_> = (0..200).map(row).collect();
    assert_rows(&Input::ramp(1, 200, 207), "--window=3,0", &expected);
}

#[test]
fn causal_packed_sequences_end_and_keep_the_flag() {
    let edges = [0, 1743, 3302];
    let position = |token: usize| if token < 1743 { token } else { token - 1743 };
    // V marks each sequence's first key, so an output is one over the number of keys seen.
    let v = Tensor::from_fn([3302, 1, 8], |[token, ..]| (position(token) == 0).into());
    let seen = (0..3302).map(|token| position(token) as f64 + 1.0);
    let expected: Vec<_> = seen.map(|keys| (keys.recip(), keys)).collect();
    assert_rows(&Input::packed(&edges, &edges).with("v", v), "--causal", &expected);
}

#[test]
fn a_batch_invariant_prefill_has_the_same_bits_beside_decodes() {
    const TOKENS: i64 = 2048;
    let alone = random_packed(&[0, TOKENS], &[0, TOKENS], [1, 1]);
    let edges =
        |step: i64| [vec![0], (0..=63).map(|index| TOKENS + step * index).collect()].concat();
    let in_company = random_packed(&edges(1), &edges(20), [1, 1]);

    let [alone, in_company] =
        [alone, in_company].map(|input| results(&input, "--causal --batch-invariant"));
    for ((out, lse), (all_out, all_lse)) in alone.iter().zip(&in_company) {
        assert!(all_out.values.starts_with(&out.values) && all_lse.values.starts_with(&lse.values));
    }
}

#[test]
fn a_mixed_step_reads_one_paged_cache() {
    // A whole prompt, a chunk of one, a sequence with no queries and two single tokens.
    let table =
        Tensor::from_fn([5, 14], |[sequence, entry]| ((sequence * 14 + entry) * 3 % 70) as f64);
    let input = (random([192, 4, 64], [70, 16, 2, 64]))
        .with("cu_seqlens_q", Tensor::integers(&[0, 150, 190, 190, 191, 192]))
        .with("kv_lens", Tensor::integers(&[150, 211, 30, 200, 1]))
        .with("page_table", table.of_type(Dtype::I32));
    assert_matches_reference(&input, "--causal");
    assert_matches_reference(&input.with("mask", scattered_mask([5, 1, 150, 211])), "--causal");
}

#[test]
fn every_tensor_combines_with_the_rules() {
    let input = (random_packed(&[0, 90, 91, 130], &[0, 150, 220, 259], [4, 2]))
        .with("v", noise(3, [259, 2, 32]))
        .with("bias", noise(4, [1, 4, 93, 151]))
        .with("mask", scattered_mask([3, 1, 90, 170]))
        .with("sinks", noise(5, [3, 4]).of_type(Dtype::F32))
        .with("alibi_slopes", Tensor::new(Dtype::F32, &[4], &[0.25, 0.0625, 0.01, 0.0]))
        .with("scale", Tensor::new(Dtype::F32, &[1], &[0.1]));
    assert_matches_reference(&input, "--softcap 5 --window=60,9 --prefix 3");
    let input = input.retyped(&["q", "k", "v"], Dtype::F16).retyped(&["bias"], Dtype::F32);
    assert_matches_reference(&input, "--causal --chunk 48 --align top-left");
}

#[test]
fn dense_bhsd_input_takes_a_bias_and_a_mask() {
    let input = (random([2, 2, 77, 64], [2, 1, 141, 64]))
        .with("bias", noise(4, [2, 2, 77, 141]))
        .with("mask", scattered_mask([1, 2, 77, 141]));
    assert_matches_reference(&input, "--layout bhsd");
}
