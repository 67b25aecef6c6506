//! The cache of multi-head latent attention (MLA), as DeepSeek's models are served, and attention over it.

use candle_core::{DType, Result, Tensor, bail};
use fmha::{Cache, Compressed, ListLens, Problem, RowFormat};

use crate::arguments::Argument;
use crate::call::{Call, Extras, Role};
use crate::paged::{INDICES, add_list};
use crate::{BlockTable, PagedAttn};

/// The columns of a key that are also its value.
const LATENT_DIM: usize = 512;
/// Its last, which carry its position.
pub(crate) const PE_DIM: usize = 64;

/// One layer's keys, in one head. Their first 512 columns are also the values.
#[derive(Clone, Debug)]
pub struct LatentCache {
    /// `(blocks, block_size, 1, head_size)`, of the queries' type. As u8 it has FlashMLA's FP8 rows: 656 wide for a head
    /// size of 576, and 584 wide for one of 512. The latter's blocks begin at multiples of 16 bytes.
    pub kv: Tensor,
    /// The last 64 of 576 columns, if `kv` lacks them.
    pub k_pe: Option<Tensor>,
}

/// For each query token, the slots of a cache that it reads.
#[derive(Clone, Debug)]
pub struct SlotLists {
    /// Contiguous i32 or u32 `(tokens, count)`, each `block * block_size + offset`. One outside the cache is no key.
    pub slots: Tensor,
    /// `(tokens)`: how many of each list's first entries count. `None` is all.
    pub lens: Option<Tensor>,
}

impl LatentCache {
    /// One in a single tensor.
    pub fn new(kv: Tensor) -> Self {
        Self { kv, k_pe: None }
    }

    /// Causal attention of `q`, `(tokens, heads, head_size)`, whose own keys are the last of their sequences. If `q_pe`
    /// has the last 64 of 576 columns, `q` lacks them. The result is 512 wide.
    pub fn attend(
        &self,
        q: &Tensor,
        q_pe: Option<&Tensor>,
        blocks: &BlockTable,
        options: &PagedAttn,
    ) -> Result<Tensor> {
        q.apply_op3_no_bwd(
            &self.kv,
            &self.kv,
            &Latent { cache: self, q_pe, keys: Keys::Blocks(blocks), options },
        )
    }

    /// The same over the slots that `lists` name, and in one softmax those of a `second` cache of the same format.
    /// Slots have no position, so there is no causal rule, window or ALiBi.
    pub fn attend_to_slots(
        &self,
        q: &Tensor,
        q_pe: Option<&Tensor>,
        lists: &SlotLists,
        second: Option<(&Self, &SlotLists)>,
        options: &PagedAttn,
    ) -> Result<Tensor> {
        q.apply_op3_no_bwd(
            &self.kv,
            &self.kv,
            &Latent { cache: self, q_pe, keys: Keys::Slots(lists, second), options },
        )
    }

    /// A problem over it for so many `heads` of `rows`, whose last columns may be apart. `describe` makes a cache of
    /// its blocks and their size.
    pub(crate) fn problem(
        &self,
        rows: Argument<'_>,
        is_pe_apart: bool,
        heads: usize,
        describe: impl FnOnce(usize, usize) -> Result<Cache>,
    ) -> Result<Problem> {
        let dtype = rows.with_dtype(&[DType::F16, DType::BF16])?.dtype();
        let kv =
            Argument::of_tensor("kv", &self.kv).beside(rows)?.with_dtype(&[dtype, DType::U8])?;
        let [blocks, size, _, width] = kv.dims(["blocks", "block_size", "1", "head_size"])?;
        let dim = rows.width() + if is_pe_apart { PE_DIM } else { 0 };
        let (format, wanted) = match (kv.dtype(), width) {
            (DType::U8, 584) => (RowFormat::DeepSeekV4, width),
            (DType::U8, _) => (RowFormat::DeepSeekV32, 656),
            _ => (RowFormat::Plain, dim.saturating_sub(self.k_pe.as_ref().map_or(0, |_| PE_DIM))),
        };
        let element = if dtype == DType::F16 { fmha::DType::F16 } else { fmha::DType::Bf16 };
        let problem = Problem::new(element, heads, dim, describe(blocks, size)?)
            .with_kv_heads(1)
            .with_value_dim(LATENT_DIM)
            .with_values_in_keys()
            .with_row_format(format)
            .with_k_strides(pool_strides(kv.with_dims(&[blocks, size, 1, wanted])?)?);
        let Some(k_pe) = &self.k_pe else { return Ok(problem) };
        let k_pe = Argument::of_tensor("k_pe", k_pe).beside(kv)?.with_dtype(&[dtype])?;
        Ok(problem.with_k_pe_strides(k_pe.with_dims(&[blocks, size, 1, PE_DIM])?.strides()?))
    }
}

/// A block of 584-byte rows is read as one run of bytes.
fn pool_strides(kv: Argument<'_>) -> Result<fmha::Strides> {
    let strides = kv.strides()?;
    if kv.dtype() == DType::U8 && kv.width() == 584 && strides.token != 584 {
        bail!("kv has {} bytes from one token to the next, but must have 584", strides.token)
    }
    Ok(strides)
}

enum Keys<'a> {
    Blocks(&'a BlockTable),
    Slots(&'a SlotLists, Option<(&'a LatentCache, &'a SlotLists)>),
}

/// One call of attention over a [`LatentCache`].
pub(crate) struct Latent<'a> {
    cache: &'a LatentCache,
    q_pe: Option<&'a Tensor>,
    keys: Keys<'a>,
    options: &'a PagedAttn,
}

impl Latent<'_> {
    pub(crate) fn call(&self, [q, kv, _]: [Argument<'_>; 3]) -> Result<Call> {
        let Self { cache, q_pe, ref keys, options } = *self;
        let [tokens, heads, _] = q.dims(["tokens", "heads", "head_size"])?;
        let mut tensors: Extras = cache.k_pe.iter().map(|k_pe| (Role::KPe, k_pe.clone())).collect();
        let problem = cache.problem(q, q_pe.is_some(), heads, |blocks, size| match keys {
            Keys::Blocks(table) => {
                table.describe([blocks, size], options.batch(tokens), kv, &mut tensors)
            }
            Keys::Slots(..) => Ok(Cache::slots(blocks, size)),
        })?;
        let mut problem = options
            .add_queries(problem, q, &mut tensors)?
            .with_q_strides(options.query_strides(q)?);
        if let Some(q_pe) = q_pe {
            let part = Argument::of_tensor("q_pe", q_pe).beside(q)?.with_dtype(&[q.dtype()])?;
            problem = problem.with_q_pe_strides(
                options.query_strides(part.with_dims(&[tokens, heads, PE_DIM])?)?,
            );
            tensors.push((Role::QPe, q_pe.clone()));
        }
        let (lists, second) = match *keys {
            Keys::Blocks(table) => {
                return Call::with_options(
                    table.add_stride(problem),
                    tensors,
                    &options.scores(Some(0)),
                    q,
                );
            }
            Keys::Slots(lists, second) => (lists, second),
        };
        problem =
            problem.with_indices(lists.add([Role::Indices, Role::IndexLens], q, &mut tensors)?);
        if lists.lens.is_some() {
            problem = problem.with_index_lens(ListLens::PerQuery);
        }
        if let Some((pool, lists)) = second {
            let described = pool
                .problem(q, q_pe.is_some(), heads, |blocks, size| Ok(Cache::slots(blocks, size)))?;
            if described.row_format() != problem.row_format() || pool.k_pe.is_some() {
                bail!("the second cache must be one tensor, with the format of the first")
            }
            let count =
                lists.add([Role::CompressedIndices, Role::CompressedIndexLens], q, &mut tensors)?;
            let entries = Compressed::new(described.cache(), 1)
                .with_strides(described.k_strides())
                .with_indices(count);
            problem = problem.with_compressed(
                lists
                    .lens
                    .as_ref()
                    .map_or(entries, |_| entries.with_index_lens(ListLens::PerQuery)),
            );
            tensors.push((Role::CompressedK, pool.kv.clone()));
        }
        Call::with_options(problem, tensors, &options.scores(None), q)
    }
}

impl SlotLists {
    /// Adds both to `tensors`, and gives the length of a list.
    fn add(
        &self,
        [of_slots, of_lens]: [Role; 2],
        q: Argument<'_>,
        tensors: &mut Extras,
    ) -> Result<usize> {
        let [tokens, _, _] = q.dims(["tokens", "heads", "head_size"])?;
        let slots = Argument::of_tensor("slots", &self.slots).beside(q)?;
        slots.as_block(INDICES, &[tokens, slots.width()])?;
        tensors.push((of_slots, self.slots.clone()));
        self.lens
            .iter()
            .try_for_each(|lens| add_list(tensors, ("lens", of_lens, lens), q, INDICES, tokens))?;
        Ok(slots.width())
    }
}
