//! The pool of compressed entries.

use fmha::reference::{Inputs, attention, unfused_attention};
use fmha::{Align, Cache, Compressed, DType, HeadValues, Layout, Problem, Strides, f16};

use crate::{DIM, NOTHING, assert_close, assert_rows, one_head, rows};

/// A problem whose queries list none of the main cache's keys, and so read only the pool.
fn pool_alone(keys: usize, pool: Compressed) -> Problem {
    one_head(keys).with_values_in_keys().with_indices(0).with_compressed(pool)
}

#[test]
fn a_query_sees_the_entries_that_are_complete() {
    let (q, k, entries) = (rows([0.0; 7]), rows([f32::NAN; 9]), rows([1.0; 4]));
    let pool = |max_len| Compressed::new(Cache::dense(max_len), 2);
    for (problem, counts) in [
        (pool_alone(9, pool(4)), [1, 2, 2, 3, 3, 4, 4]),
        (pool_alone(9, pool(4)).with_window(Some(0), Some(0)).with_chunk(1), [1, 2, 2, 3, 3, 4, 4]),
        (pool_alone(9, pool(3)), [1, 2, 2, 3, 3, 3, 3]),
        (pool_alone(9, pool(0)), [0; 7]),
        // The first three queries stand before key 0.
        (pool_alone(4, pool(4)), [0, 0, 0, 0, 1, 1, 2]),
        // The last four stand past the last key.
        (pool_alone(3, pool(4)).with_align(Align::TopLeft), [0, 1, 1, 1, 1, 1, 1]),
    ] {
        let inputs = Inputs::without_v(&q, &k).compressed_k(&entries);
        let output = attention(&problem.with_q_len(7), &inputs).unwrap();
        assert_close(&output.row_sum, &counts.map(f64::from));
    }
}

#[test]
fn window_entries_and_sink_share_one_softmax_with_one_scale_and_cap() {
    let problem = one_head(5)
        .with_values_in_keys()
        .with_window(Some(0), None)
        .with_scale(0.125)
        .with_softcap(2.0)
        .with_sinks(HeadValues::PerHead)
        .with_compressed(Compressed::new(Cache::dense(3), 2));
    let nan = f32::NAN;
    let (q, k, entries) = (rows([1.0]), rows([nan, nan, nan, nan, 1.0]), rows([2.0, -3.0, nan]));
    let inputs = Inputs::without_v(&q, &k).compressed_k(&entries).sinks(&[0.5]);

    // Before the cap, a row's score is its value.
    let [token, first, second] = [1.0f64, 2.0, -3.0].map(|x| (2.0 * (x / 2.0).tanh()).exp());
    let total = token + first + second + 0.5f64.exp();
    let exact = (token + 2.0 * first - 3.0 * second) / total;
    let output = attention(&problem, &inputs).unwrap();
    assert_rows(&output, &[exact]);
    assert_close(&output.lse, &[total.ln()]);

    let plain = unfused_attention(&problem, &inputs).unwrap().out[0];
    assert_eq!(plain, f16::from_f64(plain).to_f64());
    assert!((plain - exact).abs() < 2e-3, "{plain} against {exact}");
}

#[test]
fn a_list_keeps_the_entries_that_it_names_and_that_are_complete() {
    // The queries stand at 4, 5 and 6, so two, three and three entries are complete.
    let pool = Compressed::new(Cache::dense(4), 2).with_indices(4);
    let (q, k, entries) =
        (rows([0.0; 3]), rows([f32::NAN; 7]), rows([1.0, f32::NAN, 7.0, f32::NAN]));
    let lists = [[2, 0, -1, 3], [2, 0, 2, 4], [3, -1, i32::MAX, i32::MIN]];
    let inputs = Inputs::without_v(&q, &k).compressed_k(&entries);
    let inputs = inputs.compressed_indices(lists.as_flattened());
    let output = attention(&pool_alone(7, pool).with_q_len(3), &inputs).unwrap();
    assert_rows(&output, &[1.0, 5.0, 0.0]);
    assert_close(&output.lse, &[0.0, 3f64.ln(), NOTHING]);
}

#[test]
fn each_pool_has_its_own_lists() {
    let pool = Compressed::new(Cache::dense(2), 1).with_indices(1);
    let problem = pool_alone(2, pool).with_batch(2).with_indices(2);
    let (q, k, entries) =
        (rows([0.0; 2]), rows([1.0, 2.0, 3.0, 4.0]), rows([10.0, 20.0, 30.0, 40.0]));
    let inputs = Inputs::without_v(&q, &k).indices(&[0, -1, 1, 1]);
    let inputs = inputs.compressed_k(&entries).compressed_indices(&[1, 0]);
    assert_rows(&attention(&problem, &inputs).unwrap(), &[10.5, 38.0 / 3.0]);
}

#[test]
fn a_paged_pool_follows_its_own_table_and_a_bad_page_gives_nan() {
    let problem = pool_alone(12, Compressed::new(Cache::paged(2, 2, 2), 3)).with_batch(3);
    let (q, k, entries) = (rows([0.0; 3]), rows([f32::NAN; 36]), rows([9.0, f32::NAN, 1.0, 2.0]));
    let inputs = Inputs::without_v(&q, &k).kv_lens(&[11, 12, 5]).compressed_k(&entries);
    let inputs = inputs.compressed_page_table(&[1, 0, 2, 1, 0, -1]);
    assert_rows(&attention(&problem, &inputs).unwrap(), &[4.0, f64::NAN, 9.0]);
}

#[test]
fn entries_are_laid_out_as_keys_are_unless_they_have_strides() {
    let pool = Compressed::new(Cache::dense(2), 1);
    let (q, k, entries) = (rows([0.0; 2]), rows([f32::NAN; 4]), rows([0.0, 2.0, 4.0, 10.0]));
    let run = |layout, pool| {
        let problem = Problem::new(DType::F16, 2, DIM, Cache::dense(2)).with_layout(layout);
        let problem = problem.with_values_in_keys().with_indices(0).with_compressed(pool);
        attention(&problem, &Inputs::without_v(&q, &k).compressed_k(&entries)).unwrap()
    };
    assert_rows(&run(Layout::Bshd, pool), &[2.0, 6.0]);
    assert_rows(&run(Layout::Bhsd, pool), &[1.0, 7.0]);
    assert_rows(&run(Layout::Bhsd, pool.with_strides(Strides::new(0, 3 * DIM, 0))), &[5.0, 5.0]);
}
