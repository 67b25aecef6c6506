//! The modes that trade accuracy for speed, one group to a file, and the cases that they share.

pub mod e4m3_append;
pub mod e4m3_cache;
pub mod e4m3_queries;
pub mod random;
pub mod sage;
pub mod skip_softmax;

use anyhow::{Context, Result, ensure};
use fmha::{BiasType, HeadValues};

use crate::case::{
    Bias, BiasPattern, Case, Mask, MaskPattern, Part, Rules, Sinks, Statistics, Storage,
};
use crate::harness::{Harness, describe};
use crate::outputs::Outputs;
use crate::run::Run;
use crate::sample::{Position, Sample, e4m3, epsilon};

/// A decode step and a short prompt, each over two KV heads.
fn decode_and_prefill() -> [Case; 2] {
    let decode = Case { q_len: 2, lengths: vec![200, 17], ..Case::default() };
    [decode, Case::prefill(70, 150)].map(|case| Case { kv_heads: 2, ..case })
}

fn in_each_cache(case: Case) -> [Case; 4] {
    Storage::EACH_FOR_PREFILL.map(|storage| Case { storage, ..case.clone() })
}

/// Hidden keys lie at both ends, and between the prefix and the rest.
fn under_each_rule(case: Case) -> [Case; 3] {
    let window = Rules { left: Some(40), prefix: 5, ..Rules::causal() };
    let top_left = Rules { right: Some(20), align: fmha::Align::TopLeft, ..Rules::default() };
    let chunk = Rules { chunk: Some(60), ..Rules::default() };
    [window, top_left, chunk].map(|rules| Case { rules, ..case.clone() })
}

/// Each scale must join the score before the softcap, the bias, ALiBi and the sink do.
fn with_each_option(case: Case) -> [Case; 3] {
    let (sinks, slopes) = (Some(Sinks::Random(HeadValues::PerHead)), Some(HeadValues::PerHead));
    let bias = Some(Bias::new(BiasType::Output, BiasPattern::Holes));
    let mask = Some(Mask::new(MaskPattern::Hidden));
    [
        Case { sinks, wants: Statistics::ALL, ..case.clone() },
        Case { softcap: Some(2.0), slopes, device_scale: true, ..case.clone() },
        Case { bias, mask, ..case },
    ]
}

/// Runs a case on data of the check's own, and holds it to the accuracy rule.
fn verify_with(
    harness: &Harness,
    case: &Case,
    data: impl FnOnce(&mut Sample),
) -> Result<(Sample, Outputs)> {
    let mut sample = Sample::new(case)?;
    data(&mut sample);
    let outputs = Run::verified(harness.device(), &sample).with_context(|| describe(case))?;
    Ok((sample, outputs))
}

/// Checks that each row is, to within a share of each element, the row of V at the key that `key_of`
/// names for its query.
fn expect_rows_of_v(
    (case, sample, outputs): (&Case, &Sample, &Outputs),
    key_of: impl Fn(usize) -> usize,
    share: f32,
) -> Result<()> {
    for row in outputs.rows() {
        let [sequence, query, head] = row.at;
        let v = sample.read(case, Part::V, [sequence, key_of(query), head / case.group]);
        for (column, (found, v)) in outputs.values(row).zip(v).enumerate() {
            let is_right = (found - v).abs() <= share * v.abs();
            ensure!(is_right, "row {:?} holds {found} in column {column}, not {v}", row.at);
        }
    }
    Ok(())
}

/// Each of 256 rows sees one key, and multiplies one element of it by one of its own. So its LSE is an
/// element of `part`, and its output a row of V. Every finite code takes both paths.
fn expect_each_code_widened(harness: &Harness, case: &Case, part: Part) -> Result<()> {
    /// Lifts the smallest code well above the rounding of an LSE.
    const SCALE: f32 = 64.0;
    let (codes, dim, tokens) = (e4m3::finite_values(), case.head_dim, 256 / case.group);
    let case = &Case {
        scale: Some(SCALE),
        rules: Rules { left: Some(0), ..Rules::causal() },
        lengths: vec![case.q_len; tokens / case.q_len],
        ..case.clone().unscaled()
    };
    let code = |index: usize| codes[index % codes.len()];
    let token = |[sequence, token, _]: Position| sequence * case.q_len + token;
    let number = |at: Position| token(at) * case.group + at[2];

    let (sample, outputs) = verify_with(harness, case, |sample| {
        sample.rewrite(case, Part::Q, |at, column| match part {
            _ if column != number(at) % dim => 0.0,
            Part::Q => code(number(at)),
            _ => 1.0,
        });
        sample.rewrite(case, Part::K, |at, column| match part {
            Part::Q => 1.0,
            _ => code(number(at) + (column + dim - number(at) % dim) % dim),
        });
        sample.rewrite(case, Part::V, |at, column| code(token(at) * case.value_dim + column));
    })?;
    for row in outputs.rows() {
        let (found, wanted) = (row.lse.unwrap_or(f32::NAN) / SCALE, code(number(row.at)));
        let is_nearest = (found - wanted).abs() < e4m3::STEP / 2.0;
        ensure!(is_nearest, "{wanted} in {part:?} was read as {found}: {}", describe(case));
    }
    expect_rows_of_v((case, &sample, &outputs), |query| query, 0.0).with_context(|| describe(case))
}

/// Each query picks a different key, and must give its row of V. A kernel that transposes V, or
/// permutes its keys to suit the weights' registers, may lose neither a key's place nor a column's.
fn expect_each_key_and_column_in_place(harness: &Harness, case: &Case) -> Result<()> {
    /// More than two tiles, and a prime.
    const KEYS: usize = 263;
    const BITS: usize = KEYS.ilog2() as usize + 1;
    let case = &Case { q_len: KEYS, scale: Some(64.0), lengths: vec![KEYS], ..case.clone() };
    let (picked, spacing) = (|query: usize| (query * 37 + 11) % KEYS, case.head_dim / BITS);
    // A key's number in binary, as signs. Any other key scores at least 128 less.
    let signs = |key: usize, column: usize| match column / spacing {
        bit if bit < BITS && column.is_multiple_of(spacing) => [-1.0, 1.0][key >> bit & 1],
        _ => 0.0,
    };
    let (sample, outputs) = verify_with(harness, case, |sample| {
        sample.rewrite(case, Part::Q, |[_, query, _], column| signs(picked(query), column));
        sample.rewrite(case, Part::K, |[_, key, _], column| signs(key, column));
    })?;
    expect_rows_of_v((case, &sample, &outputs), picked, epsilon(case.out_dtype()))
        .with_context(|| describe(case))
}

/// Captures a run, and replays it on other data, scales and lengths.
fn expect_graph_follows(harness: &Harness, case: &Case) -> Result<()> {
    let case = Case { min_capacity: case.longest() + 1, ..case.clone() };
    let mut run = Run::new(harness.device(), &Sample::new(&case)?)?;
    let graph = run.capture()?;
    for (seed, divisor) in [(1, 1), (2, 3)] {
        let lengths = case.lengths.iter().map(|length| length / divisor).collect();
        let case = Case { seed, lengths, ..case.clone() };
        let sample = Sample::new(&case)?;
        run.buffers.refill(&sample)?;
        run.replay(&graph)?.judge(&sample).with_context(|| describe(&case))?;
    }
    Ok(())
}
