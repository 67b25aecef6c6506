//! A test case: a problem, and a recipe for its data that is short enough to print.

mod eight_bits;
mod lists;
mod models;
mod patterns;
mod per_score;
mod placement;
mod pool;
mod problem;
mod rules;
mod storage;

use std::ops::Range;

use fmha::{Align, DType, HeadValues, Layout, Splits};

pub use eight_bits::{Blocks, Part, Scaling};
pub use lists::{ListPattern, Lists};
pub use patterns::{Scores, Sinks, Values, normal};
pub use per_score::{Bias, BiasPattern, Mask, MaskPattern, ScoreLayout};
pub use placement::{Placement, Placements};
pub use pool::Pool;
pub use rules::{Rules, Visible};
pub use storage::{Packing, Padding, Pages, Storage, ValueSource};

/// Q, K, V and output rows start on multiples of this many bytes.
const ROW_BYTES: usize = 16;
/// The same in 16-bit elements.
pub const ROW_ALIGNMENT: usize = ROW_BYTES / 2;

#[derive(Clone, Debug)]
pub struct Case {
    /// The type of Q.
    pub dtype: DType,
    /// Whether 16-bit queries read a cache of e4m3.
    pub e4m3_cache: bool,
    /// For Q, K and V, where they are e4m3.
    pub scales: [Option<Scaling>; 3],
    pub sage: Option<Blocks>,
    pub skip_softmax: Option<f32>,
    /// The queries of each sequence or, with `packing`, the bound on them.
    pub q_len: usize,
    pub packing: Option<Packing>,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub storage: Storage,
    /// A dense or paged cache holds this many keys for each sequence, or the longest length if that
    /// is more.
    pub min_capacity: usize,
    /// Gives the plan a `max_kv_len`, this far above the longest length if the cache has the room.
    pub kv_headroom: Option<usize>,
    pub layout: Layout,
    pub placements: Placements,
    pub value_source: ValueSource,
    pub rules: Rules,
    pub lists: Option<Lists>,
    pub pool: Option<Pool>,
    pub bias: Option<Bias>,
    pub mask: Option<Mask>,
    pub scale: Option<f32>,
    /// The scale is a tensor, and not a part of the problem.
    pub device_scale: bool,
    pub softcap: Option<f32>,
    pub sinks: Option<Sinks>,
    pub slopes: Option<HeadValues>,
    pub splits: Splits,
    pub scores: Scores,
    pub values: Values,
    pub wants: Statistics<bool>,
    pub seed: u64,
    /// The keys in each sequence of the batch.
    pub lengths: Vec<usize>,
}

/// Something for each of the outputs that hold one f32 to a row.
#[derive(Clone, Copy, Debug)]
pub struct Statistics<T> {
    pub lse: T,
    pub row_max: T,
    pub row_sum: T,
}

impl Statistics<bool> {
    pub const NONE: Self = Self { lse: false, row_max: false, row_sum: false };
    pub const LSE: Self = Self { lse: true, ..Self::NONE };
    pub const ALL: Self = Self { lse: true, row_max: true, row_sum: true };
}

impl Default for Case {
    fn default() -> Self {
        Self {
            dtype: DType::Bf16,
            e4m3_cache: false,
            scales: [None; 3],
            sage: None,
            skip_softmax: None,
            q_len: 1,
            packing: None,
            kv_heads: 1,
            group: 4,
            head_dim: 64,
            value_dim: 64,
            storage: Storage::Dense,
            min_capacity: 0,
            kv_headroom: None,
            layout: Layout::Bshd,
            placements: Placements::default(),
            value_source: ValueSource::Apart,
            rules: Rules::default(),
            lists: None,
            pool: None,
            bias: None,
            mask: None,
            scale: None,
            device_scale: false,
            softcap: None,
            sinks: None,
            slopes: None,
            splits: Splits::Balanced,
            scores: Scores::Normal,
            values: Values::Normal,
            wants: Statistics::LSE,
            seed: 0,
            lengths: vec![200],
        }
    }
}

impl Case {
    /// The default case with Q, K and V all `dim` wide.
    pub fn of_dim(dim: usize) -> Self {
        Self { head_dim: dim, value_dim: dim, ..Self::default() }
    }

    /// One head that attends from `queries` to `keys`. With more than 64 queries, it runs on a
    /// prefill kernel however many SMs there are.
    pub fn prefill(queries: usize, keys: usize) -> Self {
        let splits = Splits::Fixed(1);
        Self { q_len: queries, group: 1, splits, lengths: vec![keys], ..Self::default() }
    }

    /// The case with Q, K and V all `dim` wide.
    pub fn with_dim(self, dim: usize) -> Self {
        Self { head_dim: dim, value_dim: dim, ..self }
    }

    /// The case with V as the first columns of K.
    pub fn with_values_in_keys(self, head_dim: usize, value_dim: usize) -> Self {
        Self { head_dim, value_dim, value_source: ValueSource::InKeys, ..self }
    }

    /// The case with packed queries, and these counts of queries and keys in its sequences.
    pub fn with_packed(self, sequences: &[(usize, usize)]) -> Self {
        let (counts, lengths): (Vec<_>, _) = sequences.iter().copied().unzip();
        let q_len = counts.iter().copied().max().unwrap_or(0);
        Self { q_len, packing: Some(Packing { counts, padding: Padding::SOME }), lengths, ..self }
    }

    /// The case with Q, K and V placed as the three slices of one `[batch, token, columns]` tensor.
    pub fn stacked(self) -> Self {
        let [q, k, v] = [
            self.heads() * self.head_dim,
            self.kv_heads * self.head_dim,
            self.kv_heads * self.value_dim,
        ]
        .map(|columns| columns / ROW_ALIGNMENT);
        let slice =
            |lead, others| Some(Placement { lead, gaps: [0, others, 0], ..Placement::CONTIGUOUS });
        let placements = Placements {
            q: slice(0, k + v),
            k: slice(q, q + v),
            v: slice(q + k, q + k),
            ..self.placements
        };
        Self { placements, ..self }
    }

    /// The case as it is, and with so many query heads that it takes a kernel for many rows.
    pub fn narrow_and_wide(self) -> [Self; 2] {
        [self.clone(), Self { group: self.group + 16, ..self }]
    }

    pub fn heads(&self) -> usize {
        self.kv_heads * self.group
    }

    pub fn dim(&self, part: Part) -> usize {
        if part == Part::V { self.value_dim } else { self.head_dim }
    }

    /// The tokens of a sequence whose rows a run may read.
    pub fn tokens(&self, part: Part, sequence: usize) -> Visible {
        if part == Part::Q {
            Visible::first(self.queries(sequence))
        } else {
            self.visible(sequence)
        }
    }

    pub fn longest(&self) -> usize {
        self.lengths.iter().copied().max().unwrap_or(0)
    }

    /// The keys that a dense or paged cache must have room for in each sequence.
    pub fn capacity(&self) -> usize {
        self.longest().max(self.min_capacity)
    }

    /// The number of queries in a sequence.
    pub fn queries(&self, sequence: usize) -> usize {
        self.packing.as_ref().map_or(self.q_len, |packing| packing.count(sequence).min(self.q_len))
    }

    /// The number of queries in each sequence.
    pub fn query_counts(&self) -> impl Iterator<Item = usize> {
        (0..self.lengths.len()).map(|sequence| self.queries(sequence))
    }

    /// The keys that the rules and its list show to one query.
    pub fn visible_to(&self, sequence: usize, query: usize) -> Visible {
        self.ruled_and_listed(sequence, query..query + 1)
    }

    /// The keys that the rules show to any query of a sequence, and that any lists. All other slots
    /// hold NaN.
    pub fn visible(&self, sequence: usize) -> Visible {
        self.ruled_and_listed(sequence, 0..self.queries(sequence))
    }

    fn ruled_and_listed(&self, sequence: usize, queries: Range<usize>) -> Visible {
        let ruled = self.ruled(sequence, queries.clone());
        match self.lists {
            Some(_) => ruled.among(queries.flat_map(|query| self.list(sequence, query))),
            None => ruled,
        }
    }

    fn ruled(&self, sequence: usize, queries: Range<usize>) -> Visible {
        let position = |query| self.first_position(sequence) + query as i128;
        self.rules.visible(position(queries.start)..position(queries.end), self.lengths[sequence])
    }

    fn first_position(&self, sequence: usize) -> i128 {
        match self.rules.align {
            Align::TopLeft => 0,
            _ => self.lengths[sequence] as i128 - self.queries(sequence) as i128,
        }
    }

    /// The unused elements before the first of V.
    pub fn v_lead(&self) -> usize {
        let is_transposed = self.storage == Storage::TransposedV;
        Placement::lead(self.placements.v, if is_transposed { 1 } else { self.alignment(Part::V) })
    }
}
