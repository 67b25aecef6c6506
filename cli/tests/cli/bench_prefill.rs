//! What `fmha bench prefill` does before it needs a GPU.

use std::fs;

use crate::harness::*;

#[test]
fn the_shipped_shapes_are_accepted_and_need_a_gpu() {
    let directory = tempfile::tempdir().unwrap();
    assert_refused(&fmha("bench prefill"), "bench needs a GPU");
    assert_refused(&fmha("bench prefill --paced --device emu-sm90"), "bench needs a GPU");
    assert_refused(&fmha("bench prefill --only b1-1k"), "no shape `b1-1k` among d64-4k");

    let options = concat!(env!("CARGO_MANIFEST_DIR"), "/../bench/options.json");
    fs::copy(options, directory.path().join("options.json")).unwrap();
    for phase in ["decode", "prefill"] {
        let output = fmha_in(&directory, &format!("bench {phase} --shapes options.json"));
        assert_refused(&output, "bench needs a GPU");
    }
}

#[test]
fn the_fault_in_a_shape_is_named() {
    let directory = tempfile::tempdir().unwrap();
    for (keys, cause) in [
        (r#""batch": 1"#, "shape `s`: give either batch and len, or q_lens"),
        (r#""batch": 1, "len": 9, "repeats": [2]"#, "give either batch and len"),
        (r#""batch": 1, "len": 9, "q_len": 2"#, "`q_len` is not a key of this list"),
        (r#""batch": 1, "len": 0"#, "len is 0"),
        (r#""batch": 1, "len": 9, "value_dim": 7"#, "value_dim is 7"),
        (r#""batch": 1, "len": 9, "bias": "f16""#, "bias must be f32 or the same as dtype"),
        (r#""batch": 1, "len": 9, "mask": "tree""#, "expected `random` or `documents`"),
        (r#""batch": 1, "len": 18446744073709551615, "bias": "f32""#, "must be below"),
        (r#""q_lens": [1, 2], "lens": [9]"#, "must be equally long"),
        (r#""q_lens": [0], "lens": [9]"#, "q_lens holds 0"),
        (r#""q_lens": [1], "lens": [9], "mask": "random""#, "takes no bias or mask"),
        (r#""q_lens": [1], "lens": [9], "repeats": [0]"#, "has 0 sequences"),
        (r#""q_lens": [1], "lens": [9], "repeats": [9000000000]"#, "has 9000000000 sequences"),
    ] {
        let shape = format!(r#"{{"name": "s", "heads": 4, "kv_heads": 2, "dim": 64, {keys}}}"#);
        fs::write(directory.path().join("s.json"), format!(r#"{{"prefill": [{shape}]}}"#)).unwrap();
        assert_refused(&fmha_in(&directory, "bench prefill --shapes s.json"), cause);
    }
    assert_refused(&fmha_in(&directory, "bench decode --shapes s.json"), "is empty or missing");
}
