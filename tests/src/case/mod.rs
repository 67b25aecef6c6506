//! A test case: a problem, and a recipe for its data that is short enough to print.

mod patterns;
mod placement;

use fmha::{Align, Cache, DType, HeadValues, Layout, Problem, Splits, Strides, TransposedStrides};

pub use patterns::{Scores, Sinks, Values};
pub use placement::{Placement, Placements};

/// Q, K, V and output rows start on multiples of this many elements.
pub const ROW_ALIGNMENT: usize = 8;

#[derive(Clone, Debug)]
pub struct Case {
    pub dtype: DType,
    pub q_len: usize,
    pub kv_heads: usize,
    /// Query heads for each KV head.
    pub group: usize,
    pub head_dim: usize,
    pub value_dim: usize,
    pub storage: Storage,
    /// The cache holds this many keys for each sequence, or the longest length if that is more.
    pub min_capacity: usize,
    pub layout: Layout,
    pub placements: Placements,
    /// V is the first columns of K.
    pub values_in_keys: bool,
    pub rules: Rules,
    pub scale: Option<f32>,
    pub softcap: Option<f32>,
    pub sinks: Option<Sinks>,
    pub slopes: Option<HeadValues>,
    pub splits: Splits,
    pub scores: Scores,
    pub values: Values,
    pub wants_lse: bool,
    pub seed: u64,
    /// The keys in each sequence of the batch.
    pub lengths: Vec<usize>,
}

/// The kind of cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Storage {
    Dense,
    /// Dense, with V as `[batch, head, dim, token]`.
    TransposedV,
    Paged(Pages),
}

/// A pool whose pages are dealt out in shuffled order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pages {
    pub size: usize,
    /// Leading table entries that every sequence shares with the first.
    pub shared: usize,
    /// Unused entries at the end of each table row.
    pub table_gap: usize,
}

/// Which keys a query sees.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    pub causal: bool,
    pub align: Align,
    pub left: Option<usize>,
    pub right: Option<usize>,
    pub chunk: Option<usize>,
    pub prefix: usize,
}

impl Default for Case {
    fn default() -> Self {
        Self {
            dtype: DType::Bf16,
            q_len: 1,
            kv_heads: 1,
            group: 4,
            head_dim: 64,
            value_dim: 64,
            storage: Storage::Dense,
            min_capacity: 0,
            layout: Layout::Bshd,
            placements: Placements::default(),
            values_in_keys: false,
            rules: Rules::default(),
            scale: None,
            softcap: None,
            sinks: None,
            slopes: None,
            splits: Splits::Balanced,
            scores: Scores::Normal,
            values: Values::Normal,
            wants_lse: true,
            seed: 0,
            lengths: vec![200],
        }
    }
}

impl Storage {
    /// One of each way to fetch keys: whole tiles, small boxes, single rows and columns.
    pub const EACH: [Self; 4] = [Self::Dense, Self::paged(16), Self::paged(3), Self::TransposedV];

    pub const fn paged(size: usize) -> Self {
        Self::Paged(Pages { size, shared: 0, table_gap: 0 })
    }
}

impl Rules {
    pub fn causal() -> Self {
        Self { causal: true, ..Self::default() }
    }
}

impl Case {
    /// The default case with Q, K and V all `dim` wide.
    pub fn of_dim(dim: usize) -> Self {
        Self { head_dim: dim, value_dim: dim, ..Self::default() }
    }

    /// The case as it is, and with so many query heads that it takes a kernel for many rows.
    pub fn narrow_and_wide(self) -> [Self; 2] {
        [self.clone(), Self { group: self.group + 16, ..self }]
    }

    pub fn heads(&self) -> usize {
        self.kv_heads * self.group
    }

    /// Whether any query of a sequence of `length` keys sees `key`. Slots that none sees hold NaN.
    pub fn is_seen(&self, key: usize, length: usize) -> bool {
        let Rules { causal, align, left, right, chunk, prefix } = self.rules;
        let first = if align == Align::TopLeft { 0 } else { length as i128 - self.q_len as i128 };
        let j = key as i128;
        let sees = |p: i128| {
            let not_ahead = (!causal || j <= p) && right.is_none_or(|r| j - p <= r as i128);
            let near = left.is_none_or(|l| p - j <= l as i128)
                && chunk.is_none_or(|c| j / c as i128 == p.div_euclid(c as i128));
            not_ahead && (near || key < prefix)
        };
        key < length && (first..first + self.q_len as i128).any(sees)
    }

    pub fn problem(&self) -> Problem {
        self.problem_over(self.cache())
    }

    /// The problem with a cache of another size.
    pub fn problem_over(&self, cache: Cache) -> Problem {
        let Rules { causal, align, left, right, chunk, prefix } = self.rules;
        let problem = Problem::new(self.dtype, self.heads(), self.head_dim, cache)
            .with_batch(self.lengths.len())
            .with_q_len(self.q_len)
            .with_kv_heads(self.kv_heads)
            .with_value_dim(self.value_dim)
            .with_layout(self.layout)
            .with_v_transposed(self.storage == Storage::TransposedV)
            .with_causal(causal)
            .with_align(align)
            .with_window(left, right)
            .with_prefix(prefix)
            .with_splits(self.splits);
        let problem = set(problem, chunk, Problem::with_chunk);
        let problem = set(problem, self.scale, Problem::with_scale);
        let problem = set(problem, self.softcap, Problem::with_softcap);
        let problem = set(problem, self.sinks.map(Sinks::shape), Problem::with_sinks);
        let problem = set(problem, self.slopes, Problem::with_alibi_slopes);
        self.with_strides(problem)
    }

    /// The unused elements before the first of V.
    pub fn v_lead(&self) -> usize {
        let alignment = if self.storage == Storage::TransposedV { 1 } else { ROW_ALIGNMENT };
        Placement::lead(self.placements.v, alignment)
    }

    fn cache(&self) -> Cache {
        let capacity = self.lengths.iter().copied().fold(self.min_capacity, usize::max);
        match self.storage {
            Storage::Dense | Storage::TransposedV => Cache::dense(capacity),
            Storage::Paged(Pages { size, .. }) => {
                let width = capacity.div_ceil(size);
                Cache::paged(self.lengths.len() * width, size, width)
            }
        }
    }

    /// A tensor with no placement is left to the library's default strides, which tests those.
    fn with_strides(&self, mut problem: Problem) -> Problem {
        let (batch, capacity) = (self.lengths.len(), problem.cache().max_len());
        let queries = [batch, self.q_len, self.heads()];
        let keys = match (problem.cache(), self.storage) {
            (Cache::Paged { pages, table_width, .. }, Storage::Paged(paging)) => {
                let stride = (paging.table_gap > 0).then_some(table_width + paging.table_gap);
                problem = set(problem, stride, Problem::with_page_table_stride);
                [pages, paging.size, self.kv_heads]
            }
            _ => [batch, capacity, self.kv_heads],
        };
        let rows = |placement: Option<Placement>, extents, dim| {
            let [outer, token, head] = placement?.strides(extents, dim, ROW_ALIGNMENT);
            Some(Strides::new(outer, token, head))
        };

        let Placements { q, k, v, out } = self.placements;
        problem = set(problem, rows(q, queries, self.head_dim), Problem::with_q_strides);
        problem = set(problem, rows(k, keys, self.head_dim), Problem::with_k_strides);
        problem = set(problem, rows(out, queries, self.value_dim), Problem::with_out_strides);
        if self.values_in_keys {
            let strides = problem.k_strides();
            problem.with_v_strides(strides)
        } else if self.storage == Storage::TransposedV {
            let strides = v.map(|v| v.strides([batch, self.value_dim, self.kv_heads], capacity, 1));
            let strides =
                strides.map(|[batch, dim, head]| TransposedStrides::new(batch, head, dim));
            set(problem, strides, Problem::with_v_transposed_strides)
        } else {
            set(problem, rows(v, keys, self.value_dim), Problem::with_v_strides)
        }
    }
}

fn set<T>(problem: Problem, value: Option<T>, setter: fn(Problem, T) -> Problem) -> Problem {
    match value {
        Some(value) => setter(problem, value),
        None => problem,
    }
}
