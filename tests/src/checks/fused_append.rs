//! The append that applies RoPE and finds its own slots.

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use fmha::{Append, Cache, DType, Device, Problem, Rope, Strides, f16};
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use super::invalid::expect_refused;
use crate::SetIfSome;
use crate::buffers::{Buffers, Rows};
use crate::case::{Case, Part, Scaling, Storage, ValueSource, normal};
use crate::harness::Harness;
use crate::sample::{HostTensor, Sample, narrow, widen};

checks! { "fused_append":
    rotates_and_places_each_token,
    finds_tokens_among_hundreds_of_sequences,
    takes_stacked_qkv_and_one_pool,
    bad_slots_and_positions_give_nan,
    bad_lengths_and_pages_give_nan,
    bad_arguments_are_refused_by_name,
}

/// What a run says of where its tokens go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Placing {
    Slots,
    Lengths,
    /// Lengths from before the append.
    OldLengths,
    Csr,
    Sequences,
}

/// RoPE, in pieces of 16 columns.
#[derive(Clone, Copy, Debug)]
struct Turn {
    first: usize,
    pieces: usize,
    is_interleaved: bool,
    has_f32_tables: bool,
    /// Whether the positions are given, and are not the tokens' places.
    has_positions: bool,
}

/// Cosines and then sines in each row. They are any numbers short enough to make the products exact.
struct Tables {
    turn: Turn,
    entries: Vec<f32>,
}

impl Tables {
    fn new(turn: Turn, dtype: DType, positions: usize, rng: &mut Rng) -> Self {
        let entry = |_| match f32::from(rng.i16(-4095..4096)) / 4096.0 {
            entry if turn.has_f32_tables => entry,
            entry => widen(dtype, narrow(dtype, entry)),
        };
        Self { turn, entries: (0..positions * 16 * turn.pieces).map(entry).collect() }
    }

    fn rope(&self) -> Rope {
        let (Turn { first, is_interleaved, has_f32_tables, .. }, dim) =
            (self.turn, 16 * self.turn.pieces);
        let rope = if is_interleaved { Rope::interleaved } else { Rope::halves }(
            dim,
            self.entries.len() / dim,
        );
        let rope = rope.with_first_column(16 * first).with_table_stride(dim);
        if has_f32_tables { rope.with_f32_tables() } else { rope }
    }

    fn rotated(&self, mut row: Vec<f32>, position: usize) -> Vec<f32> {
        let (first, half) = (16 * self.turn.first, 8 * self.turn.pieces);
        for pair in 0..half {
            let [cos, sin] = [0, half].map(|side| self.entries[2 * half * position + side + pair]);
            let [x, y] = if self.turn.is_interleaved {
                [2 * pair, 2 * pair + 1]
            } else {
                [pair, pair + half]
            }
            .map(|it| first + it);
            (row[x], row[y]) = (row[x] * cos - row[y] * sin, row[x] * sin + row[y] * cos);
        }
        row
    }
}

/// Each sequence has its queries' keys after so many cached ones.
fn cases() -> impl Strategy<Value = Case> {
    let storage =
        select(vec![Storage::Dense, Storage::paged(16), Storage::paged(3), Storage::PACKED]);
    let scaling =
        option::weighted(0.3, select(vec![None, Scaling::PER_HEAD, Scaling::PER_SEQUENCE]));
    let shape =
        (1..4usize, 1..6usize, select(&[16, 64, 80, 128, 256, 576][..]), any::<[bool; 3]>());
    (vec((0..6usize, 0..40usize), 1..5), storage, scaling, shape, any::<u64>().no_shrink())
        .prop_map(
            |(
                sequences,
                storage,
                scaling,
                (kv_heads, group, dim, [is_packed, is_f16, is_in_keys]),
                seed,
            )| {
                let (q_len, dtype) =
                    (sequences[0].0.max(1), if is_f16 { DType::F16 } else { DType::Bf16 });
                let count = |queries| if is_packed { queries } else { q_len };
                let sequences: Vec<_> = sequences
                    .iter()
                    .map(|&(queries, cached)| (count(queries), count(queries) + cached))
                    .collect();
                let (scale, source) = (
                    scaling.flatten(),
                    if is_in_keys { ValueSource::InKeys } else { ValueSource::Apart },
                );
                let case = Case {
                    dtype,
                    storage,
                    kv_heads,
                    group,
                    seed,
                    value_dim: dim.min(512),
                    value_source: source,
                    e4m3_cache: scaling.is_some(),
                    scales: [None, scale, scale.filter(|_| !is_in_keys)],
                    ..Case::of_dim(dim)
                }
                .with_packed(&sequences);
                if is_packed { case } else { Case { packing: None, ..case } }
            },
        )
}

fn rotates_and_places_each_token(harness: &Harness) -> Result<()> {
    use Placing::{Csr, Lengths, OldLengths, Sequences, Slots};
    let placing = select(&[Slots, Lengths, OldLengths, Csr, Sequences][..]);
    let turn = option::weighted(0.85, (0..40usize, 0..40usize, any::<[bool; 4]>()));
    harness.for_all((cases(), placing, turn), |(case, placing, turn)| {
        let has_own_scales =
            case.scales[1].is_some_and(|it| it.shape() == fmha::Scale::PerSequenceAndHead);
        let placing = match (placing, case.storage) {
            (Slots, _) if has_own_scales => Lengths,
            (Csr, Storage::Dense | Storage::Packed(_)) | (OldLengths, Storage::Packed(_)) => {
                Lengths
            }
            (OldLengths, _) if case.packing.is_some() => Lengths,
            (&placing, _) => placing,
        };
        let turn = turn.map(
            |(first, unturned, [is_interleaved, has_f32_tables, has_positions, starts_late])| {
                let first = if starts_late { first % (case.head_dim / 16) } else { 0 };
                let room = case.head_dim / 16 - first;
                let has_positions = has_positions && placing != Sequences;
                Turn {
                    first,
                    pieces: room - unturned % room,
                    is_interleaved,
                    has_f32_tables,
                    has_positions,
                }
            },
        );
        verify(harness.device_for(case.seed), case, placing, turn)
    })
}

fn finds_tokens_among_hundreds_of_sequences(harness: &Harness) -> Result<()> {
    let sequences: Vec<_> =
        (0..300).map(|sequence| (sequence % 3, sequence % 3 + sequence % 7)).collect();
    let case =
        Case { storage: Storage::paged(4), group: 1, ..Case::of_dim(16) }.with_packed(&sequences);
    let turn = Turn {
        first: 0,
        pieces: 1,
        is_interleaved: false,
        has_f32_tables: false,
        has_positions: false,
    };
    verify(harness.device(), &case, Placing::Csr, Some(turn))
}

/// Appends new rows over each sequence's last keys, and compares every bit of Q and of the cache.
fn verify(device: &Device, case: &Case, placing: Placing, turn: Option<Turn>) -> Result<()> {
    let (before, mut rng) = (Sample::new(case)?, Rng::with_seed(case.seed));
    let tokens = before.problem.packed_queries().unwrap_or(case.lengths.len() * case.q_len);
    let tables = turn.map(|turn| Tables::new(turn, case.dtype, case.longest() + 5, &mut rng));
    let [new_k, new_v] = [case.head_dim, case.value_dim].map(|dim| {
        (0..tokens * case.kv_heads * dim)
            .map(|_| narrow(case.dtype, normal(&mut rng)))
            .collect::<Vec<_>>()
    });
    let token_of = |sequence, query| {
        let (outer, token) = before.query_slot(sequence, query);
        outer * case.q_len + token
    };
    let cached = |sequence: usize| case.lengths[sequence] - case.queries(sequence);
    let page_size =
        if let Storage::Paged(pages) = case.storage { pages.size } else { case.capacity() };
    let (mut slots, mut positions, mut sequences) =
        (vec![-1; tokens], vec![0; tokens], vec![-1; tokens]);
    let has_positions = turn.is_some_and(|turn| turn.has_positions);
    for (sequence, queries) in case.query_counts().enumerate() {
        for (query, key) in (0..queries).zip(cached(sequence)..) {
            let (token, (page, row)) = (token_of(sequence, query), before.key_slot(sequence, key));
            (slots[token], sequences[token]) = ((page * page_size + row) as i64, sequence as i32);
            positions[token] =
                if has_positions { rng.usize(..case.longest() + 5) } else { key } as i64;
        }
    }

    let mut after = before.clone();
    let turned = |row: Vec<f32>, token: usize| match &tables {
        Some(tables) => (tables.rotated(row, positions[token] as usize).into_iter())
            .map(|value| widen(case.dtype, narrow(case.dtype, value)))
            .collect(),
        None => row,
    };
    after.rewrite(case, Part::Q, |at, column| {
        turned(before.read(case, Part::Q, at).collect(), token_of(at[0], at[1]))[column]
    });
    for (part, new) in [(Part::K, &new_k), (Part::V, &new_v)] {
        after.change(case, part, |[sequence, key, head], column, old| {
            let Some(token) =
                key.checked_sub(cached(sequence)).map(|query| token_of(sequence, query))
            else {
                return old;
            };
            let row =
                new[(token * case.kv_heads + head) * case.dim(part)..][..case.dim(part)].iter();
            let row = row.map(|&bits| widen(case.dtype, bits)).collect();
            (if part == Part::K { turned(row, token) } else { row })[column]
        });
    }

    let given = match placing {
        Placing::Csr => before.into_csr(case, None)?,
        Placing::OldLengths => before.with_appended_keys(case, case.q_len),
        _ if case.storage == Storage::Dense => before.with_appended_keys(case, 0),
        _ => before,
    };
    let Buffers {
        mut q,
        mut k,
        mut v,
        cu_seqlens_q,
        cu_seqlens_k,
        kv_lens,
        page_table,
        extras,
        scales,
        ..
    } = Buffers::new(device, &given)?;
    let entries = tables.as_ref().map_or(&[][..], |tables| &tables.entries);
    let halves = device
        .upload(&entries.iter().map(|&entry| narrow(case.dtype, entry)).collect::<Vec<_>>())?;
    let (floats, new_k, new_v) =
        (device.upload(entries)?, device.upload(&new_k)?, device.upload(&new_v)?);
    let (slots, positions, sequences) =
        (device.upload(&slots)?, device.upload(&positions)?, device.upload(&sequences)?);
    let cos = turn.map(|turn| if turn.has_f32_tables { floats.view() } else { halves.view() });
    let append = Append::of(tokens)
        .q(q.view_mut())
        .new_k(&new_k)
        .k(k.view_mut())
        .set(v.is_some().then_some(&new_v), Append::new_v)
        .set(v.as_mut().map(Rows::view_mut), Append::v)
        .set((placing == Placing::Slots).then_some(&slots), Append::slots)
        .set((placing == Placing::Sequences).then_some(&sequences), Append::sequences)
        .set(
            (placing == Placing::Sequences || has_positions).then_some(&positions),
            Append::positions,
        )
        .set(cos, Append::cos)
        .set(cos.zip(turn).map(|(cos, turn)| cos.offset(8 * turn.pieces)), Append::sin)
        .set(scales[1].as_ref(), Append::k_scale)
        .set(scales[2].as_ref(), Append::v_scale)
        .set(cu_seqlens_q.as_ref(), Append::cu_seqlens_q)
        .set(cu_seqlens_k.as_ref(), Append::cu_seqlens_k)
        .set(kv_lens.as_ref(), Append::kv_lens)
        .set(page_table.as_ref(), Append::page_table)
        .set(extras.page_offsets.as_ref(), Append::page_offsets)
        .set(extras.last_page_lens.as_ref(), Append::last_page_lens);
    let appender = device.appender(&given.problem)?;
    let appender = match &tables {
        Some(tables) => appender.with_rope(tables.rope())?,
        None => appender,
    };
    appender.run(&device.stream()?, append)?;

    expect_rows(&q, &after.q, case.dtype).context("in Q")?;
    expect_rows(&k, &after.k, case.dtype_of(Part::K)).context("in K")?;
    v.iter()
        .zip(&after.v)
        .try_for_each(|(v, after)| expect_rows(v, after, case.dtype_of(Part::V)).context("in V"))
}

/// Any NaN stands for any other.
fn expect_rows(found: &Rows, expected: &HostTensor, dtype: DType) -> Result<()> {
    for (index, (found, &expected)) in
        found.download()?.into_iter().zip(&expected.buffer).enumerate()
    {
        let expected =
            if dtype.bytes() == 1 && expected > 0xff { f32::NAN } else { widen(dtype, expected) };
        let found = widen(dtype, found);
        ensure!(
            found == expected || (found.is_nan() && expected.is_nan()),
            "element {index} is {found}, not {expected}"
        );
    }
    Ok(())
}

const DIM: usize = 16;

/// A quarter turn at position 1, and none at position 0.
fn quarter_turn(device: &Device) -> Result<[fmha::Buffer<f16>; 2]> {
    let table =
        |entries: [f16; 2]| device.upload(entries.map(|entry| [entry; DIM / 2]).as_flattened());
    Ok([table([f16::ONE, f16::ZERO])?, table([f16::ZERO, f16::ONE])?])
}

/// The first element of each row.
fn firsts(rows: &fmha::Buffer<f16>) -> Result<String> {
    Ok(rows.to_vec()?.iter().step_by(DIM).map(f16::to_string).collect::<Vec<_>>().join(" "))
}

/// Rows that are all 1, all 2 and so on.
fn numbered(device: &Device, rows: usize) -> Result<fmha::Buffer<f16>> {
    Ok(device.upload(
        &(0..rows * DIM).map(|index| f16::from_f32((index / DIM + 1) as f32)).collect::<Vec<_>>(),
    )?)
}

/// Each token has two queries, a key and a value. Each page has two keys and then their values.
fn takes_stacked_qkv_and_one_pool(harness: &Harness) -> Result<()> {
    let (device, strides) = (harness.device(), Strides::new(4 * DIM, DIM, DIM));
    let problem = Problem::new(DType::F16, 2, DIM, Cache::paged(2, 2, 1))
        .with_kv_heads(1)
        .with_batch(2)
        .with_q_strides(Strides::new(4 * DIM, 0, DIM))
        .with_k_strides(strides)
        .with_v_strides(strides);
    let (stream, appender) =
        (device.stream()?, device.appender(&problem)?.with_rope(Rope::halves(DIM, 2))?);
    let (mut qkv, mut pool, [cos, sin]) =
        (numbered(device, 8)?, device.zeros::<f16>(8 * DIM)?, quarter_turn(device)?);
    let (lengths, table) = (device.upload(&[2u32, 1])?, device.upload(&[1u32, 0])?);
    let append = || Append::of(2).cos(&cos).sin(&sin).kv_lens(&lengths).page_table(&table);
    appender.run(&stream, append().qkv(&mut qkv).pool(&mut pool, 2 * DIM))?;
    ensure!(firsts(&qkv)? == "-1 -2 3 4 5 6 7 8", "qkv holds {}", firsts(&qkv)?);
    ensure!(firsts(&pool)? == "7 0 8 0 0 -3 0 4", "the pool holds {}", firsts(&pool)?);

    // The same queries again, but into another tensor.
    let (mut q, new) = (device.zeros::<f16>(6 * DIM)?, numbered(device, 4)?);
    let apart = append()
        .new_q(&new)
        .new_q_strides(Strides::new(2 * DIM, 0, DIM))
        .q(&mut q)
        .new_k(&new)
        .new_v(&new);
    appender.run(&stream, apart.pool(&mut pool, 2 * DIM))?;
    ensure!(firsts(&q)? == "-1 -2 0 0 3 4", "q holds {}", firsts(&q)?);
    expect_refused(appender.run(&stream, append().qkv(&mut qkv).pool(&mut pool, DIM)), "v_offset")
}

fn one_head(cache: Cache, batch: usize) -> Problem {
    Problem::new(DType::F16, 1, DIM, cache).with_batch(batch).with_values_in_keys()
}

fn bad_slots_and_positions_give_nan(harness: &Harness) -> Result<()> {
    let (device, problem) = (harness.device(), one_head(Cache::paged(2, 2, 1), 7));
    let appender = device.appender(&problem)?.with_rope(Rope::interleaved(DIM, 2))?;
    let (mut q, new, mut k) =
        (numbered(device, 7)?, numbered(device, 7)?, device.zeros::<f16>(4 * DIM)?);
    let slots = device.upload(&[3, -1, 4, 1 << 32, 0, 1, i64::MIN])?;
    let (positions, [cos, sin]) =
        (device.upload(&[1, 0, 0, 0, 2, 1i64 << 32, 0])?, quarter_turn(device)?);
    let append = Append::without_v(7, &new, &slots, &mut k)
        .q(&mut q)
        .positions(&positions)
        .cos(&cos)
        .sin(&sin);
    appender.run(&device.stream()?, append)?;
    ensure!(firsts(&q)? == "-1 2 NaN NaN NaN NaN 7", "q holds {}", firsts(&q)?);
    ensure!(firsts(&k)? == "NaN NaN 0 -1", "the cache holds {}", firsts(&k)?);
    Ok(())
}

/// The sequences are good, padding, too long, on a bad page, and past the table.
fn bad_lengths_and_pages_give_nan(harness: &Harness) -> Result<()> {
    let (device, problem) = (harness.device(), one_head(Cache::csr(3, 2, 3), 5));
    let (mut q, new, mut k) =
        (numbered(device, 5)?, numbered(device, 5)?, device.zeros::<f16>(6 * DIM)?);
    let (offsets, table) = (device.upload(&[0, 1, 1, 2, 3, 4])?, device.upload(&[2, 0, 3])?);
    let lengths = device.upload(&[2, 0, 3, 1, 1])?;
    let append = Append::of(5)
        .q(&mut q)
        .new_k(&new)
        .k(&mut k)
        .page_offsets(&offsets)
        .page_table(&table)
        .kv_lens(&lengths);
    device.appender(&problem)?.run(&device.stream()?, append)?;
    ensure!(firsts(&q)? == "1 2 NaN NaN NaN", "q holds {}", firsts(&q)?);
    ensure!(firsts(&k)? == "0 0 0 0 0 1", "the cache holds {}", firsts(&k)?);
    Ok(())
}

fn bad_arguments_are_refused_by_name(harness: &Harness) -> Result<()> {
    let (device, problem) = (harness.device(), one_head(Cache::paged(2, 2, 1), 2));
    for (rope, argument) in [
        (Rope::halves(8, 2), "rope_dim"),
        (Rope::halves(32, 2), "rope_dim"),
        (Rope::halves(16, 2).with_first_column(16), "rope_first_column"),
        (Rope::halves(16, 2).with_table_stride(12), "rope_table_stride"),
    ] {
        expect_refused(device.appender(&problem)?.with_rope(rope), argument)?;
    }
    let (stream, plain) = (device.stream()?, device.appender(&problem)?);
    let turning = device.appender(&problem)?.with_rope(Rope::halves(DIM, 2))?;
    let (new, mut k, [cos, sin]) =
        (numbered(device, 3)?, device.zeros::<f16>(4 * DIM)?, quarter_turn(device)?);
    let index = device.zeros::<i32>(3)?;
    let append = |tokens| Append::of(tokens).new_k(&new);
    expect_refused(plain.run(&stream, append(2).k(&mut k)), "slots")?;
    expect_refused(plain.run(&stream, append(2).kv_lens(&index).k(&mut k)), "page_table")?;
    expect_refused(
        plain.run(&stream, append(3).kv_lens(&index).page_table(&index).k(&mut k)),
        "tokens",
    )?;
    expect_refused(plain.run(&stream, append(2).slots(&index).cos(&cos).k(&mut k)), "cos")?;
    expect_refused(plain.run(&stream, append(2).slots(&index).new_q(&new).k(&mut k)), "new_q")?;
    let with_slots = || append(2).slots(&index).cos(&cos);
    expect_refused(turning.run(&stream, with_slots().sin(&sin).k(&mut k)), "positions")?;
    expect_refused(turning.run(&stream, with_slots().positions(&index).k(&mut k)), "sin")?;
    expect_refused(
        turning.run(&stream, with_slots().positions(&index).sin(sin.view().take(8)).k(&mut k)),
        "sin",
    )
}
