//! `fmha run` refuses what is too large from the header, before it takes the memory.

use std::fs;

use safetensors::Dtype;
use serde_json::{Map, json};

use crate::harness::*;

#[track_caller]
fn assert_too_large(tensors: &[(&str, Dtype, &[usize])], options: &str, cause: &str) {
    let (mut header, mut end) = (Map::new(), 0);
    for &(name, dtype, shape) in tensors {
        let start = end;
        end += shape.iter().product::<usize>() * dtype.bitsize() / 8;
        let info = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        header.insert(name.to_owned(), info);
    }
    let json = serde_json::to_vec(&header).unwrap();
    let prefixed = [&(json.len() as u64).to_le_bytes(), &json[..]].concat();
    let directory = directory_with(&prefixed);
    // A hole in the file stands for the data, so it takes no disk.
    let file = fs::File::options().write(true).open(directory.path().join(INPUT)).unwrap();
    file.set_len((prefixed.len() + end) as u64).unwrap();

    assert_refused(&fmha_in(&directory, &format!("run {INPUT} --out {OUTPUT} {options}")), cause);
    assert!(!directory.path().join(OUTPUT).exists());
}

#[test]
fn a_cache_past_the_limit() {
    assert_too_large(
        &[("q", Dtype::F16, &[1, 1, 1, 256]), ("k", Dtype::F16, &[1, 1 << 26, 1, 256])],
        "",
        "the input tensors would take 32.0 GiB, and the limit is 16.0 GiB",
    );
}

#[test]
fn a_bias_past_the_limit() {
    let tokens: &[usize] = &[1, 1 << 17, 1, 8];
    let bias = ("bias", Dtype::F32, &[1, 1, 1 << 17, 1 << 17][..]);
    assert_too_large(
        &[("q", Dtype::F16, tokens), ("k", Dtype::F16, tokens), bias],
        "",
        "the input tensors would take 64.0 GiB",
    );
}

#[test]
fn a_bias_that_broadcasting_takes_past_the_limit() {
    let tokens: &[usize] = &[1, 1 << 17, 1, 8];
    assert_too_large(
        &[
            ("q", Dtype::F16, tokens),
            ("k", Dtype::F16, tokens),
            ("bias", Dtype::F32, &[1 << 17, 1]),
        ],
        "",
        "`bias`, as the kernels read it, would take 64.0 GiB",
    );
}

#[test]
fn too_many_sequences() {
    let edges: &[usize] = &[(1 << 31) + 1];
    assert_too_large(
        &[
            ("q", Dtype::F16, &[0, 1, 8]),
            ("k", Dtype::F16, &[0, 1, 8]),
            ("cu_seqlens_q", Dtype::I32, edges),
            ("cu_seqlens_k", Dtype::I32, edges),
        ],
        "",
        "batch is 2147483648, but must be below 2^31",
    );
}

#[test]
fn a_mask_that_packing_takes_past_the_limit() {
    assert_too_large(
        &[
            ("q", Dtype::F16, &[1, 1, 1, 8]),
            ("k", Dtype::F16, &[0, 1, 8]),
            ("cu_seqlens_k", Dtype::I32, &[2]),
            ("mask", Dtype::BOOL, &[1, 1, 1 << 33, 1]),
        ],
        "",
        "`mask`, packed into words, would take 32.0 GiB",
    );
}

#[test]
fn row_statistics_count_towards_the_output() {
    // `out` and `lse` alone would take 15 GiB.
    assert_too_large(
        &[("q", Dtype::F16, &[3, 1 << 28, 1, 8]), ("k", Dtype::F16, &[3, 1, 1, 8])],
        "--row-stats",
        "the output tensors would take 21.0 GiB",
    );
}
