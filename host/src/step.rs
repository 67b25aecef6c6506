//! From a server's sequences and their pages to the index arrays of a step. Nothing else in the crate needs this.

use std::ops::Range;

use crate::fallible::try_filled;
use crate::{Cache, DType, Error, Problem, Result, View};

const WORD_BITS: usize = u32::BITS as usize;

/// The pool of pages, and the most that one [`Step`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepLimits {
    /// Pages in the pool.
    pub pages: usize,
    /// Slots in a page.
    pub page_size: usize,
    /// Sequences in a step.
    pub sequences: usize,
    /// New tokens in a step, of all its sequences together.
    pub tokens: usize,
    /// Keys in a sequence.
    pub max_kv_len: usize,
    /// Tokens in a tree of drafts, or 0 if there are no trees.
    pub tree: usize,
}

/// The index arrays of one step, as one array of words for one upload.
///
/// The arrays are padded to the limits and always lie in the same places, so a captured graph serves any step.
///
/// ```no_run
/// use fmha::{Append, DType, Step, StepLimits, Tensors, bf16};
///
/// # let device = fmha::Device::cuda(0)?;
/// # let stream = device.stream()?;
/// let limits = StepLimits { pages: 64, page_size: 16, sequences: 8, tokens: 256, max_kv_len: 512, tree: 0 };
/// let problem = limits.problem(DType::Bf16, 32, 128).with_kv_heads(8);
/// let (plan, appender) = (device.plan(&problem)?, device.appender(&problem)?);
/// let mut words = device.zeros::<i32>(limits.words())?;
/// # let mut workspace = device.workspace(plan.workspace_bytes())?;
/// # let [q, new_k, new_v, mut k, mut v, mut out] = [0; 6].map(|len| device.zeros::<bf16>(len).unwrap());
///
/// // A prompt of 20 tokens, and the 41st token of another sequence.
/// let mut step = Step::new(limits)?;
/// step.push(&[3, 0], 0..20)?;
/// step.push(&[5, 2, 7], 40..41)?;
/// words.write_at(0, step.words())?;
///
/// let index = limits.index(&words);
/// appender.run(&stream, Append::of(step.tokens()).new_k(&new_k).new_v(&new_v).k(&mut k).v(&mut v).step(index))?;
/// plan.run(&stream, Tensors::new(&q, &k, &v, &mut out).step(index), &mut workspace)?;
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Step {
    limits: StepLimits,
    words: Vec<i32>,
    sequences: usize,
}

/// The arrays of a [`Step`] on the device, for [`Tensors::step`](crate::Tensors::step) and
/// [`Append::step`](crate::Append::step).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StepIndex<'a> {
    /// Where each sequence's new tokens start.
    pub cu_seqlens_q: View<'a>,
    /// Each sequence's keys, the new ones included.
    pub kv_lens: View<'a>,
    /// Where each sequence's pages start.
    pub page_offsets: View<'a>,
    /// Each token's position, for RoPE. A draft's follows its parent's.
    pub positions: View<'a>,
    /// For [`Tensors::tail_mask`](crate::Tensors::tail_mask), if the limits allow trees.
    pub tail_mask: View<'a>,
    /// The pages.
    pub page_table: View<'a>,
}

/// The arrays, in the order in which they lie. The one that is seldom full comes last.
#[derive(Clone, Copy)]
enum Array {
    CuSeqlensQ,
    KvLens,
    PageOffsets,
    Positions,
    TailMask,
    PageTable,
}

impl StepLimits {
    /// Causal attention of packed queries over a CSR page table, for steps within these limits. If those allow
    /// trees, it has a [tail mask](Problem::with_tail_mask).
    pub fn problem(self, dtype: DType, heads: usize, head_dim: usize) -> Problem {
        Problem::new(dtype, heads, head_dim, Cache::csr(self.pages, self.page_size, self.entries()))
            .with_batch(self.sequences)
            .with_packed_queries(self.tokens)
            .with_max_kv_len(self.max_kv_len)
            .with_causal(true)
            .with_tail_mask(self.tree)
    }

    /// The i32 elements of a buffer that holds any step's [words](Step::words).
    pub fn words(self) -> usize {
        self.range(Array::PageTable).end
    }

    /// Finds the arrays in such a buffer.
    pub fn index<'a>(self, words: impl Into<View<'a>>) -> StepIndex<'a> {
        let words = words.into();
        let view = |array| words.take(self.range(array).end).offset(self.range(array).start);
        StepIndex {
            cu_seqlens_q: view(Array::CuSeqlensQ),
            kv_lens: view(Array::KvLens),
            page_offsets: view(Array::PageOffsets),
            positions: view(Array::Positions),
            tail_mask: view(Array::TailMask),
            page_table: view(Array::PageTable),
        }
    }

    /// Like all that follows, this saturates, and [`Step::new`] then refuses the limits.
    fn entries(self) -> usize {
        self.sequences.saturating_mul(self.max_kv_len.div_ceil(self.page_size.max(1)))
    }

    fn range(self, array: Array) -> Range<usize> {
        let Self { sequences, tokens, tree, .. } = self;
        let (offsets, mask) =
            (sequences.saturating_add(1), tokens.saturating_mul(tree.div_ceil(WORD_BITS)));
        let lens = [offsets, sequences, offsets, tokens, mask, self.entries()];
        let end = |count| lens[..count].iter().fold(0, |end: usize, &len| end.saturating_add(len));
        end(array as usize)..end(array as usize + 1)
    }
}

impl Step {
    /// A step with no sequence.
    pub fn new(limits: StepLimits) -> Result<Self> {
        limits.problem(DType::Bf16, 1, 8).sizes()?;
        let mut step = Self { limits, words: try_filled(0, limits.words())?, sequences: 0 };
        step.clear();
        Ok(step)
    }

    /// Removes its sequences, for the next step.
    pub fn clear(&mut self) {
        self.words[..self.limits.range(Array::TailMask).start].fill(0);
        self.array_mut(Array::TailMask).fill(-1);
        self.sequences = 0;
    }

    /// Adds a sequence whose new tokens have these `positions`: a prompt, a chunk of one, a single token or a chain
    /// of drafts. `pages` hold all its keys up to there, in order.
    pub fn push(&mut self, pages: &[u32], positions: Range<usize>) -> Result<()> {
        let StepLimits { page_size, sequences, tokens, max_kv_len, .. } = self.limits;
        let (sequence, first, entry) =
            (self.sequences, self.tokens(), self.last(Array::PageOffsets));
        let within = |argument, count: usize, most: usize| match count <= most {
            true => Ok(()),
            false => Err(Error::invalid(argument, count, format_args!("at most {most}"))),
        };
        within("the step's count of sequences", sequence + 1, sequences)?;
        within("the start of positions", positions.start, positions.end)?;
        within(
            "the end of positions",
            positions.end,
            max_kv_len.min(pages.len().saturating_mul(page_size)),
        )?;
        within("the step's count of tokens", first + positions.len(), tokens)?;
        let pages = &pages[..positions.end.div_ceil(page_size)];
        if let Some(page) = pages.iter().find(|&&page| page as usize >= self.limits.pages) {
            return Err(Error::invalid(
                "a page",
                page,
                format_args!("below {}", self.limits.pages),
            ));
        }

        self.array_mut(Array::CuSeqlensQ)[sequence + 1..].fill((first + positions.len()) as i32);
        self.array_mut(Array::KvLens)[sequence] = positions.end as i32;
        self.array_mut(Array::PageOffsets)[sequence + 1..].fill((entry + pages.len()) as i32);
        self.array_mut(Array::PageTable)[entry..][..pages.len()]
            .copy_from_slice(bytemuck::cast_slice(pages));
        for (word, position) in self.array_mut(Array::Positions)[first..].iter_mut().zip(positions)
        {
            *word = position as i32;
        }
        self.sequences += 1;
        Ok(())
    }

    /// Adds a sequence that has `cached` keys, and whose new tokens are a tree of drafts. Each has an entry of
    /// `parents`: an earlier draft, or `None` if it follows the cached keys. It sees only those and its ancestors.
    pub fn push_tree(
        &mut self,
        pages: &[u32],
        cached: usize,
        parents: &[Option<usize>],
    ) -> Result<()> {
        let (tree, first) = (self.limits.tree, self.tokens());
        let Some(earlier) = tree.checked_sub(parents.len()) else {
            return Err(Error::invalid(
                "parents",
                format_args!("{} long", parents.len()),
                format_args!("at most {tree} long"),
            ));
        };
        if let Some(draft) = (0..parents.len()).find(|&draft| parents[draft] >= Some(draft)) {
            return Err(Error::invalid(
                "parents",
                format_args!("{:?} at entry {draft}", parents[draft]),
                "an earlier draft",
            ));
        }
        self.push(pages, cached..cached.saturating_add(parents.len()))?;
        let words = tree.div_ceil(WORD_BITS);
        for draft in 0..parents.len() {
            let row = &mut self.array_mut(Array::TailMask)[(first + draft) * words..][..words];
            let (mut next, mut depth) = (parents[draft], 0);
            for other in (0..draft).rev() {
                if next == Some(other) {
                    (next, depth) = (parents[other], depth + 1);
                } else {
                    row[(earlier + other) / WORD_BITS] &= !(1 << ((earlier + other) % WORD_BITS));
                }
            }
            self.array_mut(Array::Positions)[first + draft] = (cached + depth) as i32;
        }
        Ok(())
    }

    /// The pairs for a [`Copier`](crate::Copier) that keep these `drafts` of a `sequence`, in ascending order, as its
    /// next keys. There is one for each draft that has to move.
    pub fn accept(&self, sequence: usize, drafts: &[usize]) -> Result<Vec<[i64; 2]>> {
        if sequence >= self.sequences {
            return Err(Error::invalid(
                "sequence",
                sequence,
                format_args!("below {}", self.sequences),
            ));
        }
        let count = self.tokens_of(sequence).len();
        if !drafts.is_sorted_by(|a, b| a < b) || drafts.last() >= Some(&count) {
            return Err(Error::invalid(
                "drafts",
                format_args!("{drafts:?}"),
                format_args!("ascending and below {count}"),
            ));
        }
        let cached = self.array(Array::KvLens)[sequence] as usize - count;
        let pages =
            &self.array(Array::PageTable)[self.array(Array::PageOffsets)[sequence] as usize..];
        let size = self.limits.page_size;
        let slot = |draft: usize| {
            i64::from(pages[(cached + draft) / size]) * size as i64
                + ((cached + draft) % size) as i64
        };
        let moved = drafts.iter().enumerate().filter(|&(place, &draft)| place != draft);
        Ok(moved.map(|(place, &draft)| [slot(draft), slot(place)]).collect())
    }

    /// How many sequences it has.
    pub fn sequences(&self) -> usize {
        self.sequences
    }

    /// How many new tokens they have.
    pub fn tokens(&self) -> usize {
        self.last(Array::CuSeqlensQ)
    }

    /// Where those of one sequence lie among them. It panics past the limits' sequences.
    pub fn tokens_of(&self, sequence: usize) -> Range<usize> {
        let offsets = self.array(Array::CuSeqlensQ);
        offsets[sequence] as usize..offsets[sequence + 1] as usize
    }

    /// What to write to the start of the buffer. The rest of that may hold anything.
    pub fn words(&self) -> &[i32] {
        &self.words[..self.limits.range(Array::PageTable).start + self.last(Array::PageOffsets)]
    }

    fn array(&self, array: Array) -> &[i32] {
        &self.words[self.limits.range(array)]
    }

    fn array_mut(&mut self, array: Array) -> &mut [i32] {
        &mut self.words[self.limits.range(array)]
    }

    fn last(&self, offsets: Array) -> usize {
        self.array(offsets)[self.limits.sequences] as usize
    }
}
