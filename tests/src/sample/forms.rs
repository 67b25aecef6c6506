//! A sample in the other forms that servers keep their sequences in.

use anyhow::{Result, bail};
use fmha::Cache;

use super::Sample;
use crate::case::{Case, Part, Rules};

/// The index tensors that no [`Case`] has. A check adds them to a sample.
#[derive(Clone)]
pub struct Extras<T> {
    pub page_offsets: Option<T>,
    pub last_page_lens: Option<T>,
    pub left_padding: Option<T>,
    pub tail_mask: Option<T>,
    pub ranges: Option<T>,
    pub index_lens: Option<T>,
    pub compressed_index_lens: Option<T>,
}

impl<T> Default for Extras<T> {
    fn default() -> Self {
        Self::from([const { None }; 7])
    }
}

impl<T> From<[Option<T>; 7]> for Extras<T> {
    fn from(
        [
            page_offsets,
            last_page_lens,
            left_padding,
            tail_mask,
            ranges,
            index_lens,
            compressed_index_lens,
        ]: [Option<T>; 7],
    ) -> Self {
        Self {
            page_offsets,
            last_page_lens,
            left_padding,
            tail_mask,
            ranges,
            index_lens,
            compressed_index_lens,
        }
    }
}

impl<T> Extras<T> {
    pub fn each(&self) -> [&Option<T>; 7] {
        [
            &self.page_offsets,
            &self.last_page_lens,
            &self.left_padding,
            &self.tail_mask,
            &self.ranges,
            &self.index_lens,
            &self.compressed_index_lens,
        ]
    }

    pub fn each_mut(&mut self) -> [&mut Option<T>; 7] {
        let Self {
            page_offsets,
            last_page_lens,
            left_padding,
            tail_mask,
            ranges,
            index_lens,
            compressed_index_lens,
        } = self;
        [
            page_offsets,
            last_page_lens,
            left_padding,
            tail_mask,
            ranges,
            index_lens,
            compressed_index_lens,
        ]
    }
}

impl Sample {
    /// One with no poison in the keys that the rules hide, for a check that moves or widens what they show.
    pub fn with_every_key(case: &Case) -> Result<Self> {
        let sample = Self::new(&Case { rules: Rules::default(), ..case.clone() })?;
        Ok(Self { problem: case.problem(), ..sample })
    }

    /// A paged one under a CSR table that starts with `spare` bad entries. With `None`, it counts the keys of each
    /// last page. Otherwise it keeps its lengths, and each sequence ends in so many bad entries too.
    pub fn into_csr(mut self, case: &Case, spare: Option<usize>) -> Result<Self> {
        let (Cache::Paged { pages, page_size, .. }, Some(padded), Some(stride)) =
            (self.problem.cache(), &self.page_table, self.problem.page_table_stride())
        else {
            bail!("the sample is not paged");
        };
        let mut table = vec![-1; spare.unwrap_or(1)];
        let mut offsets = vec![table.len() as i32];
        for (sequence, length) in case.lengths.iter().enumerate() {
            table.extend(padded.iter().skip(sequence * stride).take(length.div_ceil(page_size)));
            table.extend(vec![i32::MAX; spare.unwrap_or(0)]);
            offsets.push(table.len() as i32);
        }
        let cache = Cache::csr(pages, page_size, table.len());
        self.problem =
            case.problem_over(cache).with_max_kv_len(case.max_kv_len().min(cache.max_len()));
        (self.page_table, self.extras.page_offsets) = (Some(table), Some(offsets));
        if spare.is_none() {
            let last =
                |length: i32| if length == 0 { -7 } else { (length - 1) % page_size as i32 + 1 };
            self.extras.last_page_lens =
                self.kv_lens.take().map(|all| all.into_iter().map(last).collect());
        }
        Ok(self)
    }

    /// One whose sequences each give up so many of their first keys, which become NaN.
    pub fn left_padded(case: &Case, padding: &[usize]) -> Result<Self> {
        let mut sample = Self::with_every_key(case)?;
        let unruled = Case { rules: Rules::default(), ..case.clone() };
        for part in [Part::K, Part::V] {
            let spoil = |[sequence, key, _]: [usize; 3], _, old| {
                if key < padding[sequence] { f32::NAN } else { old }
            };
            sample.change(&unruled, part, spoil);
        }
        sample.problem = sample.problem.with_left_padding(true);
        sample.kv_lens = Some(case.lengths.iter().map(|&length| length as i32).collect());
        sample.extras.left_padding = Some(padding.iter().map(|&keys| keys as i32).collect());
        Ok(sample)
    }

    /// The same attention, with lengths that leave out so many keys.
    pub fn with_appended_keys(self, case: &Case, keys: usize) -> Self {
        let kv_lens = Some(case.lengths.iter().map(|&length| (length - keys) as i32).collect());
        Self { problem: self.problem.with_appended_keys(keys), kv_lens, ..self }
    }

    /// Adds a mask over the last `keys` keys, with the bits that `keeps(sequence, query, bit)` sets.
    pub fn with_tail_mask(
        mut self,
        case: &Case,
        keys: usize,
        mut keeps: impl FnMut(usize, usize, usize) -> bool,
    ) -> Result<Self> {
        self.problem = self.problem.with_tail_mask(keys);
        let (mut mask, words) = (vec![0; self.problem.sizes()?.tail_mask], keys.div_ceil(32));
        for (sequence, queries) in case.query_counts().enumerate() {
            for query in 0..queries {
                let (outer, token) = self.query_slot(sequence, query);
                let row = &mut mask[(outer * case.q_len + token) * words..];
                for bit in 0..keys {
                    row[bit / 32] |= i32::from(keeps(sequence, query, bit)) << (bit % 32);
                }
            }
        }
        self.extras.tail_mask = Some(mask);
        Ok(self)
    }

    /// Adds `[batch, count, 2]` ranges of tokens that see each other.
    pub fn with_ranges(mut self, ranges: Vec<i32>) -> Self {
        let count = ranges.len() / 2 / self.problem.batch();
        (self.problem, self.extras.ranges) = (self.problem.with_ranges(count), Some(ranges));
        self
    }
}
