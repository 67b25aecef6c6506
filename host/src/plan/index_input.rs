//! The synchronous check of lengths, offsets and page ids.

use std::borrow::Cow;
use std::ops::Range;

use crate::problem::{Checked, Role};
use crate::reference::{Inputs, is_visible, listed, lists_of, reach};
use crate::{Cache, Error, Problem, Result};

const TOKENS: &str = "packed tokens";

impl Inputs<'_> {
    /// [`Plan::check`](crate::Plan::check) for lengths, offsets, page tables and lists that are on the
    /// host. It looks at no other tensor, so it may start from [`Inputs::default`].
    pub fn check_indices(&self, problem: &Problem) -> Result<()> {
        let problem = Checked::new(problem)?;
        self.check_lengths(&problem)?;
        Indices::read(|role| self.checked(&problem, role).map(Cow::from))?.check(&problem)
    }
}

/// The tensors that say where sequences are, each as large as the problem asks. An absent one is empty.
pub(super) struct Indices<'a> {
    kv_lens: Cow<'a, [i32]>,
    page_table: Cow<'a, [i32]>,
    page_offsets: Cow<'a, [i32]>,
    last_page_lens: Cow<'a, [i32]>,
    left_padding: Cow<'a, [i32]>,
    cu_seqlens_q: Cow<'a, [i32]>,
    cu_seqlens_k: Cow<'a, [i32]>,
    indices: Cow<'a, [i32]>,
    compressed_page_table: Cow<'a, [i32]>,
    compressed_indices: Cow<'a, [i32]>,
    /// Those of the lists of keys, and of compressed entries.
    list_lens: [Cow<'a, [i32]>; 2],
}

impl<'a> Indices<'a> {
    pub(super) fn read(read: impl Fn(Role) -> Result<Cow<'a, [i32]>>) -> Result<Self> {
        Ok(Self {
            kv_lens: read(Role::KvLens)?,
            page_table: read(Role::PageTable)?,
            page_offsets: read(Role::PageOffsets)?,
            last_page_lens: read(Role::LastPageLens)?,
            left_padding: read(Role::LeftPadding)?,
            cu_seqlens_q: read(Role::CuSeqlensQ)?,
            cu_seqlens_k: read(Role::CuSeqlensK)?,
            indices: read(Role::Indices)?,
            compressed_page_table: read(Role::CompressedPageTable)?,
            compressed_indices: read(Role::CompressedIndices)?,
            list_lens: [read(Role::IndexLens)?, read(Role::CompressedIndexLens)?],
        })
    }

    /// Names the first offset or length out of bounds, or page id that is read and is not in its pool.
    pub(super) fn check(&self, problem: &Checked) -> Result<()> {
        if let Some(tokens) = problem.shape.packed_queries {
            let offsets = &self.cu_seqlens_q[..=problem.shape.batch];
            check_offsets("cu_seqlens_q", offsets, (TOKENS, tokens), ("q_len", problem.q_len))?;
        }
        // Beside lengths, offsets may leave any room.
        let bound =
            ("max_kv_len", if self.kv_lens.is_empty() { problem.max_len } else { usize::MAX });
        match problem.cache {
            Cache::Packed { tokens } => {
                let offsets = &self.cu_seqlens_k[..=problem.shape.batch];
                check_offsets("cu_seqlens_k", offsets, (TOKENS, tokens), bound)?;
            }
            Cache::Csr { entries, .. } => {
                let (offsets, any) =
                    (&self.page_offsets[..=problem.shape.batch], (bound.0, usize::MAX));
                check_offsets(
                    "page_offsets",
                    offsets,
                    ("entries in the page table", entries),
                    any,
                )?;
            }
            _ => {}
        }
        for index in 0..problem.shape.batch {
            let sequence = self.sequence(problem, index)?;
            for token in sequence.tokens.clone() {
                self.lists(problem, &sequence, token)?;
            }
            self.check_pages(problem, &sequence)?;
            self.check_compressed_pages(problem, &sequence)?;
        }
        Ok(())
    }

    /// Refuses a bad length. The offsets have been checked.
    pub(super) fn sequence(&self, problem: &Checked, index: usize) -> Result<Sequence> {
        let span = |offsets: &[i32]| offsets[index] as usize..offsets[index + 1] as usize;
        let entry_within = |argument, values: &[i32], [least, most]: [usize; 2]| {
            let (value, allowed) = (values[index], format!("from {least} to {most}"));
            let entry = usize::try_from(value).ok().filter(|entry| (least..=most).contains(entry));
            entry.ok_or(Error::BadOffset { argument, entry: index, value, allowed })
        };
        let slots = match problem.cache {
            Cache::Packed { .. } => span(&self.cu_seqlens_k),
            Cache::Csr { page_size, .. } => {
                let entries = span(&self.page_offsets);
                entries.start * page_size..entries.end * page_size
            }
            _ => 0..problem.cache.max_len(),
        };
        let padding = match self.kv_lens.get(index) {
            Some(&length) if problem.counting.left_padding && length >= 0 => {
                entry_within("left_padding", &self.left_padding, [0, length as usize])?
            }
            _ => 0,
        };
        let (appended, most) =
            (problem.counting.appended_keys, slots.len().min(padding + problem.max_len));
        let end = match (self.kv_lens.get(index), problem.cache) {
            (Some(&value), _) => usize::try_from(value)
                .ok()
                .map(|length| length + appended)
                .filter(|&end| end <= most)
                .ok_or(Error::BadLength {
                    sequence: index,
                    value,
                    max: most.saturating_sub(appended),
                })?,
            (None, Cache::Csr { page_size, .. }) if !slots.is_empty() => {
                let full = slots.len() - page_size;
                full + entry_within(
                    "last_page_lens",
                    &self.last_page_lens,
                    [1, most.saturating_sub(full)],
                )?
            }
            (None, _) => most,
        };
        let tokens =
            problem.shape.packed_queries.map_or(0..problem.q_len, |_| span(&self.cu_seqlens_q));
        Ok(Sequence { index, tokens, first_key: slots.start + padding, kv_len: end - padding })
    }

    /// A query's lists of keys and of compressed entries, unless one has a bad length.
    fn lists(
        &self,
        problem: &Checked,
        sequence: &Sequence,
        token: usize,
    ) -> Result<[Option<&[i32]>; 2]> {
        let (lists, lens) = (
            [&*self.indices, &*self.compressed_indices],
            self.list_lens.each_ref().map(|it| &**it),
        );
        lists_of(problem, lists, lens, sequence.index, token)
    }

    fn check_pages(&self, problem: &Checked, sequence: &Sequence) -> Result<()> {
        let table = ("page_table", &*self.page_table, problem.strides.page_table);
        let Some(pages) = Pages::of(problem.cache, table, sequence.index, sequence.first_key)
        else {
            return Ok(());
        };
        if problem.indices.is_none() {
            return sequence.keys_read(problem).into_iter().try_for_each(|keys| pages.check(keys));
        }
        sequence.queries(problem).try_for_each(|(token, position)| {
            listed(self.lists(problem, sequence, token)?[0], sequence.kv_len)
                .filter(|&key| is_visible(problem, position, 0, key))
                .try_for_each(|key| pages.check(key..key + 1))
        })
    }

    fn check_compressed_pages(&self, problem: &Checked, sequence: &Sequence) -> Result<()> {
        let Some(pool) = problem.compressed else { return Ok(()) };
        let table =
            ("compressed_page_table", &*self.compressed_page_table, pool.page_table_stride());
        let Some(pages) = Pages::of(pool.cache, table, sequence.index, 0) else { return Ok(()) };
        let complete = |position| pool.complete(position, sequence.kv_len);
        let mut queries = sequence.queries(problem);
        if pool.indices.is_none() {
            let last = queries.next_back();
            return pages.check(0..last.map_or(0, |(_, position)| complete(position)));
        }
        queries.try_for_each(|(token, position)| {
            listed(self.lists(problem, sequence, token)?[1], complete(position))
                .try_for_each(|entry| pages.check(entry..entry + 1))
        })
    }
}

/// A sequence whose offsets and length are in bounds.
pub(super) struct Sequence {
    pub(super) index: usize,
    /// Where its queries are on the token axis of Q.
    pub(super) tokens: Range<usize>,
    /// Where its keys start, among the slots that its row of the page table names.
    pub(super) first_key: usize,
    pub(super) kv_len: usize,
}

impl Sequence {
    /// The keys that at least one of its queries sees.
    pub(super) fn keys_read(&self, problem: &Checked) -> [Range<usize>; 2] {
        let Some(last) = self.tokens.len().checked_sub(1) else { return [0..0, 0..0] };
        let position = |query| problem.rules.position(query, self.tokens.len(), self.kv_len);
        reach(problem, [0, last].map(position), 0, self.kv_len)
    }

    /// The token and the position of each query.
    fn queries(&self, problem: &Checked) -> impl DoubleEndedIterator<Item = (usize, i64)> {
        let position = |query| problem.rules.position(query, self.tokens.len(), self.kv_len);
        self.tokens.clone().enumerate().map(move |(query, token)| (token, position(query)))
    }
}

/// One sequence's row of a page table. A CSR table is one row for all.
struct Pages<'a> {
    argument: &'static str,
    sequence: usize,
    ids: &'a [i32],
    first_key: usize,
    cache: Cache,
}

impl<'a> Pages<'a> {
    /// `None` unless the cache is paged and can hold a key.
    fn of(
        cache: Cache,
        (argument, table, stride): (&'static str, &'a [i32], usize),
        sequence: usize,
        first_key: usize,
    ) -> Option<Self> {
        (cache.page_size().is_some() && cache.max_len() > 0).then(|| Self {
            argument,
            sequence,
            ids: &table[sequence * stride..],
            first_key,
            cache,
        })
    }

    /// Names the first page of `keys` that is not in the pool.
    fn check(&self, keys: Range<usize>) -> Result<()> {
        let &Self { argument, sequence, ids, first_key, cache } = self;
        let (pages, page_size) = cache.extents(0);
        if keys.is_empty() {
            return Ok(());
        }
        let mut entries =
            (first_key + keys.start) / page_size..(first_key + keys.end).div_ceil(page_size);
        let is_bad = |&entry: &usize| !usize::try_from(ids[entry]).is_ok_and(|page| page < pages);
        match (entries.find(is_bad), cache) {
            (None, _) => Ok(()),
            (Some(entry), Cache::Csr { .. }) => {
                let allowed = format!("one of the pool's {pages} pages");
                Err(Error::BadOffset { argument, entry, value: ids[entry], allowed })
            }
            (Some(entry), _) => {
                Err(Error::BadPage { argument, sequence, entry, value: ids[entry], pages })
            }
        }
    }
}

/// Offsets lie within `tokens`, never decrease, and are at most `bound` apart.
fn check_offsets(
    argument: &'static str,
    offsets: &[i32],
    (unit, tokens): (&str, usize),
    (bound_name, bound): (&str, usize),
) -> Result<()> {
    for (entry, &value) in offsets.iter().enumerate() {
        let previous = offsets[entry.saturating_sub(1)];
        let allowed = if value < 0 || value as usize > tokens {
            format!("from 0 to {tokens}, the number of {unit}")
        } else if value < previous {
            format!("at least {previous}, the entry before it")
        } else if (value - previous) as usize > bound {
            format!("at most {}, since {bound_name} is {bound}", previous as usize + bound)
        } else {
            continue;
        };
        return Err(Error::BadOffset { argument, entry, value, allowed });
    }
    Ok(())
}
