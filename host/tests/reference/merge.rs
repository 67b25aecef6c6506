//! Joining results over separate keys.

use fmha::HeadValues;
use fmha::reference::{Inputs, attention, merge};

use crate::{DIM, NOTHING, assert_close, one_head, rows};

#[test]
fn merged_parts_equal_the_whole_when_one_carries_the_sink() {
    let (q, kv) = (rows([0.5, -1.0]), rows([0.25, 1.0, -0.5, 2.0, 0.75]));
    let over = |keys: std::ops::Range<usize>, sink: f32| {
        let problem = one_head(keys.len()).with_q_len(2).with_sinks(HeadValues::PerHead);
        let kv = &kv[keys.start * DIM..];
        attention(&problem, &Inputs::new(&q, kv, kv).sinks(&[sink])).unwrap()
    };
    let (whole, first, second) = (over(0..5, 1.5), over(0..2, 1.5), over(2..5, f32::NEG_INFINITY));
    let merged = merge(DIM, &[(&first.out, &first.lse), (&second.out, &second.lse)]).unwrap();
    assert_close(&merged.out, &whole.out);
    assert_close(&merged.lse, &whole.lse);
}

#[test]
fn a_part_that_saw_nothing_counts_for_nothing() {
    let parts: [(&[f64], &[f64]); 2] =
        [(&[f64::NAN; 2], &[NOTHING; 2]), (&[3.0, f64::NAN], &[-1e30, NOTHING])];
    let merged = merge(1, &parts).unwrap();
    assert_close(&merged.out, &[3.0, 0.0]);
    assert_close(&merged.lse, &[-1e30, NOTHING]);
}

#[test]
fn parts_must_agree_in_size() {
    let refusal = |parts: &[(&[f64], &[f64])]| merge(2, parts).unwrap_err().to_string();
    assert_eq!(refusal(&[]), "parts is 0 long, but must be at least 1 long");
    assert_eq!(refusal(&[(&[0.0; 3], &[0.0])]), "a part's out is 3 long, but must be 2 long");
    assert_eq!(
        refusal(&[(&[0.0; 2], &[0.0]), (&[0.0; 2], &[])]),
        "a part's lse is 0 long, but must be 1 long"
    );
}
