//! Runs small workloads on the emulator.

use super::*;
use crate::exit::WrongResult;
use crate::tensors::DeviceElements;

const HEADS: &str = r#""heads": 6, "kv_heads": 2, "dim": 64"#;

fn workload(shape: &Shape, copies: usize) -> Workload {
    let device = Device::emulator(fmha::EmulatorOptions::default()).unwrap();
    Workload::new(&device, shape, copies).unwrap()
}

fn decode(copies: usize) -> Workload {
    workload(
        &Shape::with_keys(Phase::Decode, &format!(r#"{HEADS}, "lens": [150, 0, 33], "batch": 3"#)),
        copies,
    )
}

fn prefill(keys: &str) -> Workload {
    workload(&Shape::with_keys(Phase::Prefill, &format!("{HEADS}, {keys}")), 1)
}

fn spoil(tensor: &mut Option<DeviceElements>, index: usize, value: i32) {
    let Some(DeviceElements::Ints(buffer)) = tensor else { panic!("there are no such integers") };
    buffer.write_at(index, &[value]).unwrap();
}

#[track_caller]
fn assert_passes(keys: &str) {
    let mut workload = prefill(keys);
    for coverage in [Coverage::Sample, Coverage::Everything] {
        let accuracy = workload.verify(coverage).unwrap_or_else(|why| panic!("{keys}: {why:#}"));
        assert!(accuracy.relative_error > 0.0, "{keys}");
    }
}

#[track_caller]
fn assert_fails_the_sample(mut workload: Workload, place: &str) {
    let error = workload.verify(Coverage::Sample).unwrap_err();
    assert!(error.is::<WrongResult>());
    assert!(error.to_string().starts_with(&format!("wrong result in {place}")), "{error}");
}

#[test]
fn a_graph_over_rotated_caches_ends_with_the_verified_bits() {
    let mut workload = decode(3);
    assert_eq!(workload.verify(Coverage::Sample).unwrap().rows, 6);
    workload.time_on_device().unwrap();
    assert_eq!(workload.buffers.out.to_vec().unwrap(), workload.verified);
}

#[test]
fn every_way_of_timing_prefill_leaves_the_verified_bits() {
    let mut workload = prefill(r#""batch": 1, "len": 24, "causal": true"#);
    workload.verify(Coverage::Sample).unwrap();
    workload.time_on_device().unwrap();
    workload.time_one_round().unwrap();
    workload.time_on_host().unwrap();
    assert_eq!(workload.buffers.out.to_vec().unwrap(), workload.verified);
}

#[test]
fn prefill_passes_with_each_option() {
    for option in [
        r#""causal": false, "lens": null, "softcap": null"#,
        r#""layout": "bhsd", "batch_invariant": true"#,
        r#""causal": true, "page": 16"#,
        r#""value_dim": 32"#,
        r#""value_dim": 128, "dtype": "f16""#,
        r#""window": [9, 4]"#,
        r#""softcap": 2, "alibi": true"#,
    ] {
        assert_passes(&format!(r#""batch": 2, "len": 70, {option}"#));
    }
}

#[test]
fn prefill_passes_with_each_bias_and_mask() {
    for option in [
        r#""bias": "bf16""#,
        r#""mask": "random""#,
        r#""mask": "documents""#,
        r#""bias": "f32", "mask": "random", "page": 16, "causal": true, "softcap": 2"#,
    ] {
        assert_passes(&format!(r#""batch": 2, "len": 70, {option}"#));
    }
}

#[test]
fn a_mixed_step_passes() {
    assert_passes(r#""q_lens": [1, 40, 1], "lens": [33, 100, 70], "repeats": [1, 1, 2]"#);
    assert_passes(r#""q_lens": [40, 1], "lens": [40, 70], "page": 0"#);
}

#[test]
fn lists_and_a_pool_pass() {
    assert_passes(r#""batch": 2, "len": 6, "causal": true, "indices": 3, "alibi": true"#);
    let pool = r#""values_in_keys": true, "window": [2, 0], "sinks": true, "compressed""#;
    assert_passes(&format!(r#""batch": 1, "len": 9, {pool}: {{"ratio": 2}}"#));
    let step = r#""q_lens": [3, 1], "lens": [70, 40]"#;
    assert_passes(&format!(r#"{step}, {pool}: {{"ratio": 2, "indices": 7}}"#));
}

#[test]
fn prefill_passes_in_8_bits() {
    for option in [r#""cache_dtype": "e4m3""#, r#""dtype": "e4m3""#, r#""sage": true"#] {
        assert_passes(&format!(r#""batch": 1, "len": 24, "causal": true, {option}"#));
    }
}

#[test]
fn faint_keys_are_the_share_that_is_skipped_and_their_twin_skips_none() {
    let step = r#""heads": 1, "kv_heads": 1, "dim": 128, "q_lens": [64], "lens": [512]"#;
    for share in [0.0, 0.75] {
        let keys = format!(r#"{step}, "causal": false, "skip_softmax": 1, "faint": {share}"#);
        let skipped = |shape| workload(&shape, 1).verify(Coverage::Sample).unwrap().skipped;
        assert_eq!(skipped(Shape::with_keys(Phase::Prefill, &keys)).unwrap().share(), share);
        assert!(skipped(Shape::with_keys(Phase::Prefill, &keys).exact()).is_none());
    }
}

#[test]
fn faint_keys_follow_the_pages_of_every_copy() {
    let keys = format!(r#"{HEADS}, "lens": [300, 140], "batch": 2, "faint": 0.5"#);
    for values in ["", r#", "values_in_keys": true"#] {
        let mut workload = workload(&Shape::with_keys(Phase::Decode, &(keys.clone() + values)), 2);
        assert_eq!(workload.verify(Coverage::Everything).unwrap().rows, 12);
    }
}

#[test]
fn reading_one_key_or_entry_too_few_fails_even_the_sampled_check() {
    let step = r#""q_lens": [1], "lens": [40], "values_in_keys": true, "indices": 5"#;
    let step = format!(r#"{step}, "compressed": {{"ratio": 4, "indices": 5}}"#);
    let (mut fewer_keys, mut fewer_entries) = (prefill(&step), prefill(&step));
    spoil(&mut fewer_keys.buffers.inputs.indices, 4, -1);
    spoil(&mut fewer_entries.buffers.inputs.compressed_indices, 4, -1);
    assert_fails_the_sample(fewer_keys, "sequence 0");
    assert_fails_the_sample(fewer_entries, "sequence 0");
}

#[test]
fn reading_one_wrong_page_fails_even_the_sampled_check() {
    let mut workload = decode(1);
    let spare_page = workload.data.page_table[15];
    spoil(&mut workload.buffers.inputs.page_table, 4, spare_page);
    assert_fails_the_sample(workload, "sequence 0");
}

#[test]
fn the_sample_holds_the_first_and_the_last_query() {
    for query in [0, 63] {
        let mut workload = prefill(r#""batch": 1, "len": 64, "mask": "random""#);
        let spoilt = !workload.data.mask[2 * query];
        spoil(&mut workload.buffers.inputs.mask, 2 * query, spoilt.cast_signed());
        assert_fails_the_sample(workload, &format!("sequence 0, queries {query}.."));
    }
}
