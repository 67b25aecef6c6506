//! The features that the support tables ask about, each as a change to a plain problem.

use fmha::{
    Align, BiasType, Cache, Compressed, DType, HeadValues, Layout, Problem, Sage, Scale,
    ScoreStrides, Splits,
};

/// Enough sequences, heads and keys to fill a GPU, so that the choice of kernel is the usual one.
const BATCH: usize = 8;
const HEADS: usize = 32;
const KV_HEADS: usize = 8;
pub const KEYS: usize = 4096;
const PAGE_SIZE: usize = 16;
const PAGES: usize = BATCH * KEYS / PAGE_SIZE;
const ONE_ROW_FOR_ALL: ScoreStrides = ScoreStrides::new(0, 0, 0);

/// Something that a caller may ask for.
pub struct Feature {
    pub name: &'static str,
    basis: Option<Basis>,
    options: fn(Problem) -> Problem,
}

/// What [`Problem::new`] takes, and no setter changes.
#[derive(Clone, Copy)]
enum Basis {
    Queries(DType),
    HeadDim(usize),
    Cache(Cache),
}

impl Feature {
    const fn new(name: &'static str, basis: Basis, options: fn(Problem) -> Problem) -> Self {
        Self { name, basis: Some(basis), options }
    }

    const fn option(name: &'static str, options: fn(Problem) -> Problem) -> Self {
        Self { name, basis: None, options }
    }

    /// Whether the two are values of one argument, so that no problem can ask for both.
    pub fn is_alternative_to(&self, other: &Self) -> bool {
        let argument = |feature: &Self| feature.basis.as_ref().map(std::mem::discriminant);
        self.basis.is_some() && argument(self) == argument(other)
    }
}

/// A pair is listed under its later feature, so those that exclude the most come last.
pub const FEATURES: &[Feature] = &[
    Feature::new("bf16", Basis::Queries(DType::Bf16), |p| p),
    Feature::new("f16", Basis::Queries(DType::F16), |p| p),
    Feature::new("head dim 64", Basis::HeadDim(64), |p| p),
    Feature::new("head dim 192, value dim 128", Basis::HeadDim(192), |p| p.with_value_dim(128)),
    Feature::new("head dim 256", Basis::HeadDim(256), |p| p),
    Feature::new("head dim 512", Basis::HeadDim(512), |p| p),
    Feature::new("head dim 576, value dim 512", Basis::HeadDim(576), |p| p.with_value_dim(512)),
    Feature::new("paged cache", Basis::Cache(paged(KEYS)), |p| p),
    Feature::new("CSR page table", Basis::Cache(Cache::csr(PAGES, PAGE_SIZE, PAGES)), |p| {
        p.with_max_kv_len(KEYS)
    }),
    Feature::new("packed cache", Basis::Cache(Cache::packed(BATCH * KEYS)), |p| {
        p.with_max_kv_len(KEYS)
    }),
    Feature::option("packed queries", |p| {
        let tokens = BATCH * p.q_len();
        p.with_packed_queries(tokens)
    }),
    Feature::option("BHSD layout", |p| p.with_layout(Layout::Bhsd)),
    Feature::option("causal", |p| p.with_causal(true)),
    Feature::option("top-left alignment", |p| p.with_align(Align::TopLeft)),
    Feature::option("window", |p| p.with_window(Some(1023), Some(0))),
    Feature::option("chunk", |p| p.with_chunk(1024)),
    Feature::option("prefix", |p| p.with_prefix(4)),
    Feature::option("sinks", |p| p.with_sinks(HeadValues::PerHead)),
    Feature::option("custom mask", |p| p.with_mask(ONE_ROW_FOR_ALL)),
    Feature::option("tail mask", |p| p.with_tail_mask(32)),
    Feature::option("ranges", |p| p.with_causal(true).with_ranges(4)),
    Feature::option("left padding", |p| p.with_left_padding(true)),
    Feature::option("bias", |p| p.with_bias(BiasType::F32, ONE_ROW_FOR_ALL)),
    Feature::option("ALiBi", |p| p.with_alibi_slopes(HeadValues::PerHead)),
    Feature::option("softcap", |p| p.with_softcap(30.0)),
    Feature::option("scale on the device", Problem::with_device_scale),
    Feature::option("batch invariance", |p| p.with_splits(Splits::BatchInvariant)),
    Feature::option("fixed splits above 1", |p| p.with_splits(Splits::Fixed(2))),
    Feature::option("values in keys", Problem::with_values_in_keys),
    Feature::option("lists of keys", |p| p.with_indices(512)),
    Feature::option("compressed pool", |p| {
        p.with_values_in_keys().with_compressed(Compressed::new(paged(KEYS / 4), 4))
    }),
    Feature::option("e4m3 cache", |p| p.with_cache_dtype(DType::E4m3)),
    Feature::option("scales for each token", |p| {
        let p = p.with_cache_dtype(DType::E4m3).with_k_scale(Scale::PerTokenAndHead);
        if p.values_in_keys() { p } else { p.with_v_scale(Scale::PerTokenAndHead) }
    }),
    Feature::new("e4m3 queries", Basis::Queries(DType::E4m3), |p| p),
    Feature::option("Skip-Softmax", |p| p.with_skip_softmax(1.0)),
    Feature::option("transposed V", |p| p.with_v_transposed(true)),
    Feature::option("Sage", |p| p.with_sage(Sage::new())),
];

/// bf16 attention with heads of 128 over a dense cache, but for what `features` change.
pub fn problem(q_len: usize, features: &[&Feature]) -> Problem {
    let (mut dtype, mut head_dim, mut cache) = (DType::Bf16, 128, Cache::dense(KEYS));
    for basis in features.iter().filter_map(|feature| feature.basis) {
        match basis {
            Basis::Queries(given) => dtype = given,
            Basis::HeadDim(given) => head_dim = given,
            Basis::Cache(given) => cache = given,
        }
    }
    let plain = Problem::new(dtype, HEADS, head_dim, cache)
        .with_batch(BATCH)
        .with_kv_heads(KV_HEADS)
        .with_q_len(q_len);
    features.iter().fold(plain, |problem, feature| (feature.options)(problem))
}

const fn paged(slots: usize) -> Cache {
    Cache::paged(BATCH * slots / PAGE_SIZE, PAGE_SIZE, slots / PAGE_SIZE)
}
