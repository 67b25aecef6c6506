//! Cache formats and lists of slots in `fmha run`, on inputs whose answer can be worked out by hand.

use fmha::bf16;
use safetensors::Dtype;

use crate::harness::*;
use crate::outcomes::*;

/// e4m3 for 1.
const ONE: u8 = 0x38;

/// One query of zeros, and two pages of two slots. In every format, slot `s` has the value `2^s`.
fn with_keys(dim: usize, k: Tensor) -> Input {
    let q = Tensor::zeros(Dtype::BF16, &[1, 1, 1, dim]);
    let lists = Tensor::new(Dtype::I32, &[1, 1, 4], &[3., 4., 1., 0.]);
    Input::ramp(1, 1, 1).without("v").with("q", q).with("k", k).with("indices", lists)
}

fn bytes(width: usize, bytes: impl Iterator<Item = u8>) -> Tensor {
    Tensor::new(Dtype::U8, &[2, 2, 1, width], &bytes.map(f64::from).collect::<Vec<_>>())
}

fn v32() -> Tensor {
    let row =
        |slot| [vec![ONE; 512], 2f32.powi(slot).to_le_bytes().repeat(4), vec![0; 128]].concat();
    bytes(656, (0..4).flat_map(row))
}

fn v4() -> Tensor {
    let row =
        |slot| [vec![ONE; 448], bf16::from_f32(2f32.powi(slot)).to_le_bytes().repeat(64)].concat();
    let scales = |slot| vec![127 + slot as u8; 8];
    bytes(
        584,
        [0, 2]
            .into_iter()
            .flat_map(|at| [row(at), row(at + 1), scales(at), scales(at + 1)].concat()),
    )
}

fn powers(dim: usize) -> Tensor {
    Tensor::from_fn([2, 2, 1, dim], |[page, slot, ..]| f64::from(1 << (2 * page + slot)))
}

#[test]
fn every_format_is_read_through_slots_and_through_pages() {
    let pe = |shape| Tensor::zeros(Dtype::BF16, shape);
    let ones = Tensor::from_fn([2, 2, 1, 16], |_| 1.0).of_type(Dtype::F8_E4M3);
    for input in [
        with_keys(576, v32()),
        with_keys(512, v4()),
        with_keys(512, powers(512))
            .with("q_pe", pe(&[1, 1, 1, 64]))
            .with("k_pe", pe(&[2, 2, 1, 64])),
        with_keys(16, ones).with("k_scale", Tensor::floats(&[2, 2, 1], &[1., 2., 4., 8.])),
    ] {
        assert_rows(&input, "--slots", &[(11.0 / 3.0, 3.0)]);
        let paged = (input.without("indices").with("kv_lens", Tensor::integers(&[3])))
            .with("page_table", Tensor::new(Dtype::I32, &[1, 2], &[1., 0.]));
        assert_rows(&paged, "", &[(13.0 / 3.0, 3.0)]);
    }
}

#[test]
fn both_pools_have_lists_with_lengths() {
    let input = (with_keys(512, v4()).with("index_lens", Tensor::integers(&[1])))
        .with("compressed_k", v4())
        .with("compressed_indices", Tensor::new(Dtype::I32, &[1, 1, 3], &[2., 2., 0.]))
        .with("compressed_index_lens", Tensor::new(Dtype::I64, &[1, 1], &[2.]));
    assert_rows(&input, "--slots", &[(16.0 / 3.0, 3.0)]);
    refused(&input.with("index_lens", Tensor::integers(&[5])), "--slots", "index_lens[0] is 5");
}

#[test]
fn what_does_not_fit_a_format_is_named() {
    let plain = || with_keys(512, powers(512));
    for (input, cause) in [
        (with_keys(512, powers(512).of_type(Dtype::U8)), "since u8 is for DeepSeek's rows"),
        (with_keys(512, v32()), "head_dim is 512, but must be 576"),
        (with_keys(512, Tensor::zeros(Dtype::U8, &[2, 1, 1, 584])), "must have an even number"),
        (plain().with("k_pe", powers(32)), "`k_pe` has shape [2, 2, 1, 32]"),
        (plain().with("kv_lens", Tensor::integers(&[1])), "`kv_lens` cannot be used with --slots"),
        (plain().without("indices"), "indices is unset"),
    ] {
        refused(&input, "--slots", cause);
    }
}
