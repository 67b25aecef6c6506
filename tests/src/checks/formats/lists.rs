//! Lists that name slots, and lists with lengths.

use anyhow::{Context, Result, bail, ensure};
use fmha::{Cache, Compressed, Error, ListLens};

use super::{steps, uneven, verify_alike};
use crate::case::{Case, ListPattern, Lists, Rules, Storage};
use crate::harness::Harness;
use crate::run::Run;
use crate::sample::{Format, Sample};

/// Each query, as its sequence, its number there, and the number of its list.
fn queries(case: &Case, sample: &Sample) -> Vec<[usize; 3]> {
    let of = |(sequence, count)| {
        (0..count).map(move |query| {
            let (outer, token) = sample.query_slot(sequence, query);
            [sequence, query, outer * case.q_len + token]
        })
    };
    case.query_counts().enumerate().flat_map(of).collect()
}

/// The same pool as one of slots. Its `lists` are made to name those, and what `is_seen` hides goes out of range.
fn to_slots(
    cache: Cache,
    table: Option<Vec<i32>>,
    (lists, count): (&mut Option<Vec<i32>>, Option<usize>),
    queries: &[[usize; 3]],
    is_seen: impl Fn(usize, usize, usize) -> bool,
) -> Result<Cache> {
    let (Cache::Paged { pages, page_size, table_width, .. }, Some(table), Some(lists), Some(count)) =
        (cache, table, lists, count)
    else {
        bail!("the case has no pages or no lists");
    };
    for &[sequence, query, list] in queries {
        for (place, entry) in lists[list * count..][..count].iter_mut().enumerate() {
            *entry = match usize::try_from(*entry).ok().filter(|&key| is_seen(sequence, query, key))
            {
                Some(key) => {
                    table[sequence * table_width + key / page_size] * page_size as i32
                        + (key % page_size) as i32
                }
                None => [-1, (pages * page_size) as i32, i32::MAX, i32::MIN][place % 4],
            };
        }
    }
    Ok(Cache::slots(pages, page_size))
}

/// A sample of a paged `case` whose pool, if it has one, is read through lists of slots.
fn with_pool_of_slots(case: &Case, mut sample: Sample) -> Result<Sample> {
    let Some(pool) = sample.problem.compressed() else { return Ok(sample) };
    let is_complete = |sequence: usize, query: usize, entry| {
        entry
            < (case.lengths[sequence] + query + 1).saturating_sub(case.queries(sequence))
                / pool.ratio()
    };
    let (queries, lists) =
        (queries(case, &sample), (&mut sample.compressed_indices, pool.indices()));
    let cache =
        to_slots(pool.cache(), sample.compressed_page_table.take(), lists, &queries, is_complete)?;
    let pool = Compressed::new(cache, 1).with_indices(pool.indices().context("it has lists")?);
    Ok(Sample { problem: sample.problem.clone().with_compressed(pool), ..sample })
}

fn paged_steps(case: &Case) -> impl Iterator<Item = Case> + use<> {
    steps(case).into_iter().filter(|case| case.storage != Storage::Dense)
}

pub(super) fn lists_of_slots(harness: &Harness) -> Result<()> {
    let lists = Some(Lists::new(70, ListPattern::Hostile));
    for (format, case) in [
        (Format::Apart([false; 2]), Case { lists, kv_heads: 2, ..Case::of_dim(128) }),
        (Format::DeepSeekV32, Case::sparse_mla(1, 70)),
        (Format::DeepSeekV4, Case { lists, ..Case::deepseek_v4(1, 4, Some(20)) }),
    ] {
        for case in paged_steps(&case) {
            let by_position = uneven(&case)?.recode(format)?;
            let mut sample = with_pool_of_slots(&case, by_position.clone())?;
            let is_seen =
                |sequence, query, key| case.visible_to(sequence, query).keys().any(|it| it == key);
            let (queries, lists) =
                (queries(&case, &sample), (&mut sample.indices, sample.problem.indices()));
            let cache = to_slots(
                sample.problem.cache(),
                sample.page_table.take(),
                lists,
                &queries,
                is_seen,
            )?;
            let problem = format
                .declare(Case { rules: Rules::default(), ..case.clone() }.problem_over(cache));
            let problem = sample
                .problem
                .compressed()
                .into_iter()
                .fold(problem, fmha::Problem::with_compressed);
            verify_alike(
                harness,
                &by_position,
                &Sample { problem, kv_lens: None, ..sample },
                case.seed,
            )?;
        }
    }
    Ok(())
}

pub(super) fn a_pool_of_slots_beside_a_window(harness: &Harness) -> Result<()> {
    paged_steps(&Case::deepseek_v4(1, 4, Some(20))).try_for_each(|case| {
        let sample = Sample::new(&case)?;
        verify_alike(harness, &sample, &with_pool_of_slots(&case, sample.clone())?, case.seed)
    })
}

/// A sample with lengths for both its lists, and the same with -1 past those lengths.
fn with_lengths(case: &Case, shape: ListLens) -> Result<[Sample; 2]> {
    let mut cut = Sample::new(case)?;
    let (mut counted, queries) = (cut.clone(), queries(case, &cut));
    let pool = cut.problem.compressed().context("the case has a pool")?;
    counted.problem =
        counted.problem.with_index_lens(shape).with_compressed(pool.with_index_lens(shape));
    let entries = counted.problem.sizes()?.index_lens;
    for (lists, count, lens) in [
        (&mut cut.indices, cut.problem.indices(), &mut counted.extras.index_lens),
        (&mut cut.compressed_indices, pool.indices(), &mut counted.extras.compressed_index_lens),
    ] {
        let (lists, count) = lists.as_mut().zip(count).context("the case has lists")?;
        let len = |entry: usize| [count / 3, count, 0, count - 1, 1][entry % 5];
        for &[sequence, _, list] in &queries {
            let len = len(if shape == ListLens::PerSequence { sequence } else { list });
            lists[list * count..][len..count].fill(-1);
        }
        *lens = Some((0..entries).map(|entry| len(entry) as i32).collect());
    }
    Ok([counted, cut])
}

fn with_both_lists(dim: usize) -> Case {
    Case { lists: Some(Lists::new(100, ListPattern::TopK)), ..Case::deepseek_v4(1, 2, Some(40)) }
        .with_dim(dim)
}

pub(super) fn lists_with_lengths(harness: &Harness) -> Result<()> {
    for (shape, dim) in [(ListLens::PerQuery, 512), (ListLens::PerSequence, 128)] {
        for case in steps(&with_both_lists(dim)) {
            let [counted, cut] = with_lengths(&case, shape)?;
            verify_alike(harness, &cut, &counted, case.seed)?;
        }
    }
    Ok(())
}

pub(super) fn a_bad_list_length_spoils_its_own_queries(harness: &Harness) -> Result<()> {
    for (dim, is_of_pool, bad) in
        [(512, false, 101), (512, true, -1), (128, false, i32::MIN), (128, true, 41)]
    {
        let case = Case { lengths: vec![150, 200, 90], ..with_both_lists(dim) };
        let [mut sample, _] = with_lengths(&case, ListLens::PerQuery)?;
        let extras = &mut sample.extras;
        let lens =
            if is_of_pool { &mut extras.compressed_index_lens } else { &mut extras.index_lens };
        lens.as_mut().context("it has lengths")?[1] = bad;
        let mut run = Run::new(harness.device(), &sample)?;
        let verdict = run.plan.check(&run.buffers.tensors());
        let name = if is_of_pool { "compressed_index_lens" } else { "index_lens" };
        ensure!(
            matches!(verdict, Err(Error::BadOffset { argument, entry: 1, .. }) if argument == name),
            "{verdict:?}"
        );
        let outputs = run.once()?;
        outputs.expect_nan_in(&[1])?;
        outputs.judge(&sample)?;
    }
    Ok(())
}
