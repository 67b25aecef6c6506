//! 8-bit elements and their scales.

use fmha::reference::{Inputs, attention};
use fmha::{Cache, Compressed, DType, Layout, Problem, Sage, Scale, f16};

use crate::assert_close;

const DIM: usize = 16;
const E4M3_ONE: u8 = 0x38;

/// One element of each row.
fn firsts(out: &[f64]) -> Vec<f64> {
    out.iter().copied().step_by(DIM).collect()
}

#[test]
fn e4m3_has_its_ocp_values() {
    let problem = Problem::new(DType::E4m3, 1, DIM, Cache::dense(1)).with_value_dim(256);
    let every_byte: Vec<u8> = (0..=255).collect();
    let out = attention(&problem, &Inputs::new(&[0u8; DIM], &[0u8; DIM], &every_byte)).unwrap().out;
    for (bits, value) in [(0, 0.0), (1, 1.0 / 512.0), (8, 1.0 / 64.0), (0x3b, 1.375), (0x7e, 448.0)]
    {
        assert_eq!([out[bits], out[bits + 0x80]], [value, -value]);
    }
    assert!(out[..0x7f].is_sorted_by(|a, b| a < b));
    assert!(out[0x7f].is_nan() && out[0xff].is_nan());
}

#[test]
fn scales_go_by_kv_head_for_q_too() {
    let problem = Problem::new(DType::E4m3, 4, DIM, Cache::dense(1))
        .with_kv_heads(2)
        .with_scale(1.0)
        .with_q_scale(Scale::PerHead)
        .with_k_scale(Scale::PerTensor)
        .with_v_scale(Scale::PerHead);
    let ones = [E4M3_ONE; 4 * DIM];
    let inputs = Inputs::new(&ones, &ones, &ones).q_scale(&[1.0, 3.0]).k_scale(&[0.25]);
    let output = attention(&problem, &inputs.v_scale(&[5.0, 7.0])).unwrap();
    assert_close(&output.lse, &[4.0, 4.0, 12.0, 12.0]);
    assert_close(&firsts(&output.out), &[5.0, 5.0, 7.0, 7.0]);
    assert_eq!(
        attention(&problem, &inputs).unwrap_err().to_string(),
        "v_scale is absent, but must be given when the problem declares it"
    );
}

#[test]
fn the_scale_of_k_serves_its_values_and_the_pool() {
    let problem = Problem::new(DType::F16, 1, DIM, Cache::dense(1))
        .with_cache_dtype(DType::E4m3)
        .with_k_scale(Scale::PerTensor)
        .with_values_in_keys()
        .with_compressed(Compressed::new(Cache::dense(1), 1));
    let (q, one, two) = ([f16::ZERO; DIM], [E4M3_ONE; DIM], [0x40u8; DIM]);
    let inputs = Inputs::without_v(&q, &one).compressed_k(&two).k_scale(&[10.0]);
    assert_close(&attention(&problem, &inputs).unwrap().out, &[15.0; DIM]);
    let unquantised = attention(&problem, &inputs.compressed_k(&q)).unwrap_err();
    assert_eq!(unquantised.to_string(), "compressed_k is f16, but must be e4m3");
}

#[test]
fn block_scales_go_by_position_and_offsets_come_before_the_scale() {
    // Each query sees only its own key: the last of one block, or the first of the next.
    let problem = Problem::new(DType::Int8, 2, DIM, Cache::paged(1, 1, 129))
        .with_kv_heads(1)
        .with_q_len(2)
        .with_layout(Layout::Bhsd)
        .with_window(Some(0), Some(0))
        .with_scale(0.5)
        .with_sage(Sage::new().with_blocks(1, 64, 128));
    let inputs = Inputs::new(&[1i8; 4 * DIM], &[-2i8; DIM], &[E4M3_ONE; DIM])
        .kv_lens(&[129])
        .page_table(&[0; 129])
        .q_scale(&[1.0, 2.0, 3.0, 4.0])
        .k_scale(&[f32::NAN, 0.5, 0.25])
        .v_scale(&[5.0, 7.0]);
    let output = attention(&problem, &inputs).unwrap();
    assert_close(&output.lse, &[-8.0, -8.0, -24.0, -16.0]);
    assert_close(&firsts(&output.out), &[5.0, 7.0, 5.0, 7.0]);
    let shifted = attention(&problem, &inputs.score_offsets(&[2.0, 4.0, 6.0, 8.0])).unwrap();
    assert_close(&shifted.lse, &[-7.0, -6.0, -21.0, -12.0]);
}
