//! No option is dropped without a word: it is refused, or said to have no effect.

use std::fs;
use std::process::Output;

use crate::harness::*;

fn notes(output: &Output) -> String {
    String::from_utf8(output.stderr.clone()).unwrap()
}

/// Standard error and the output file.
fn run(input: &Input, options: &str) -> (String, Vec<u8>) {
    let directory = directory_with(&input.to_bytes());
    let output =
        fmha_in(&directory, &format!("run {INPUT} --out {OUTPUT} --device reference {options}"));
    success(&output);
    (notes(&output), fs::read(directory.path().join(OUTPUT)).unwrap())
}

#[test]
fn options_that_contradict_each_other_are_refused() {
    assert_refused(
        &fmha("decode --lens 9,80,700 --batch 1"),
        "--lens gives 3 lengths, but --batch is 1",
    );
    assert_refused(&fmha("check --only kernels::one_tile,"), "--only: an empty text");
}

#[test]
fn run_names_an_option_that_changes_nothing() {
    let (dense, packed) = (Input::ramp(1, 4, 8), Input::packed(&[0, 4], &[0, 8]));
    for (input, options, plain, note) in [
        (&dense, "--align top-left", "", "--align has no effect"),
        (&dense, "--causal --window=2,3", "--causal --window=2,0", "right edge of 3 has no effect"),
        (&dense, "--causal --prefix 2", "--causal", "--prefix has no effect"),
        (&packed, "--layout bhsd", "", "--layout has no effect"),
    ] {
        let (notes, written) = run(input, options);
        assert!(notes.contains(note), "{options}: {notes}");
        assert_eq!(run(input, plain), (String::new(), written), "{options}");
    }
    assert_eq!(run(&dense, "--align top-left --window=2,3 --prefix 1").0, "");
}

#[test]
fn a_generated_step_names_a_value_that_changes_nothing() {
    let decode = fmha("decode --lens 9 --heads 8 --window=3,3");
    assert!(success(&decode).contains("passed"));
    assert!(notes(&decode).contains("right edge of 3 has no effect"));

    let directory = tempfile::tempdir().unwrap();
    let shapes = r#"{"decode": [{"name": "s", "lens": [9, 80, 700], "batch": 1, "window": [3, 3],
        "heads": 4, "kv_heads": 2, "dim": 64}]}"#;
    fs::write(directory.path().join("s.json"), shapes).unwrap();
    let notes = notes(&fmha_in(&directory, "bench --shapes s.json"));
    for line in
        ["`s`: lens has 3 lengths", "`s`: the window's right edge of 3", "bench needs a GPU"]
    {
        assert!(notes.contains(line), "{notes}");
    }
}
