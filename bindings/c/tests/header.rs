//! The committed header is the generated one, and no exported function lets a panic out.

use std::fs;
use std::path::Path;

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_header_is_current() {
    let generated = concat!(env!("OUT_DIR"), "/fmha.h");
    let committed = format!("{ROOT}/include/fmha.h");
    assert!(
        fs::read(generated).unwrap() == fs::read(&committed).unwrap(),
        "the header is out of date: cp {generated} {committed}"
    );
}

#[test]
fn every_function_that_could_panic_runs_inside_the_guard() {
    let (mut exported, mut unguarded) = (0, Vec::new());
    for entry in fs::read_dir(Path::new(ROOT).join("src")).unwrap() {
        let path = entry.unwrap().path();
        if path.is_dir() {
            continue;
        }
        for function in fs::read_to_string(path).unwrap().split("#[unsafe(no_mangle)]").skip(1) {
            exported += 1;
            let (signature, body) = function.split_once("{\n").unwrap();
            let first = body.lines().map(str::trim).find(|line| !line.starts_with("//")).unwrap();
            if !first.starts_with("guard(") {
                unguarded.push(signature.split(['(', ' ']).find(is_name).unwrap().to_owned());
            }
        }
    }
    unguarded.sort();
    assert_eq!(unguarded, ["fmha_last_error", "fmha_version", "fmha_workspace_header_bytes"]);

    let header = include_str!("../include/fmha.h");
    let declared = header.lines().filter(|line| !line.starts_with(['/', '#', ' ']));
    assert_eq!(exported, declared.filter(|line| line.contains('(')).count());
}

fn is_name(word: &&str) -> bool {
    word.starts_with("fmha_")
}
