//! GQA packing: the rows of a CTA are query tokens and heads that share one KV head, so K and V are read
//! once for all of them.

use core::marker::PhantomData;

use fmha_abi::{PerHead, Tensor, WARP_ROWS, WarpLayout};

use crate::arch::element::{Bf16, Element};
use crate::arch::{IS_HOPPER_OR_LATER, cluster, cta, global, warp};
use crate::kernel::{Kernel, Params};
use crate::tile::QUAD;

/// A run of tokens.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Span {
    /// The first, in a packed tensor, in a CSR table's pages or after padding. Otherwise zero.
    pub start: u32,
    /// How many there are.
    pub count: u32,
}

/// The rows that a CTA works on at once. They run through the heads of a group, token by token.
#[derive(Clone, Copy)]
pub struct RowBlock {
    sequence: u32,
    kv_head: u32,
    queries: Span,
    first: u32,
    count: u32,
}

/// One query token of one head.
#[derive(Clone, Copy)]
pub struct Row {
    sequence: u32,
    token: u32,
    /// The first query of the sequence, in a packed tensor.
    start: u32,
    head: u32,
}

/// Whether each row block lies within one token, because each token has a list of its own.
pub fn is_by_token<K: Kernel>(params: &Params) -> bool {
    K::CONFIG.sparse && params.token_blocks.get() != 0
}

impl RowBlock {
    /// Row block number `index` of those that a sequence has for a KV head.
    ///
    /// # Safety
    /// The sequence, its `queries`, the KV head and that row block all exist, or the rows are never used.
    pub unsafe fn new(
        params: &Params,
        by_token: bool,
        sequence: u32,
        queries: Span,
        [kv_head, index]: [u32; 2],
    ) -> Self {
        let (group, block_rows) = (params.group.get(), params.block_rows.get());
        let (first, end) = if by_token {
            let (token, nth) = params.token_blocks.div_rem(index);
            (token * group + nth * block_rows, (token + 1) * group)
        } else {
            (index * block_rows, queries.count * group)
        };
        Self { sequence, kv_head, queries, first, count: (end - first).min(block_rows) }
    }

    /// [`Self::new`] where no row block lies within a token, if that row block exists.
    ///
    /// # Safety
    /// If the sequence exists, its `queries` do.
    pub unsafe fn checked(
        params: &Params,
        sequence: u32,
        queries: Span,
        [kv_head, index]: [u32; 2],
    ) -> Option<Self> {
        let first = u64::from(index) * u64::from(params.block_rows.get());
        let exists = (sequence < params.batch)
            & (kv_head < params.kv_heads)
            & (first < u64::from(queries.count * params.group.get()));
        // SAFETY: it is used only if it exists.
        exists.then_some(unsafe { Self::new(params, false, sequence, queries, [kv_head, index]) })
    }

    /// The row block with this [`Self::number`], if there is one, in a batch that is not packed.
    pub fn from_number(params: &Params, number: u32) -> Option<Self> {
        let (blocks, per_head) = (params.blocks_per_sequence().max(1), params.row_blocks.max(1));
        let (sequence, block) = (number / blocks, number % blocks);
        let (queries, by_token) =
            (Span { start: 0, count: params.queries.max }, params.token_blocks.get() != 0);
        let place = [block / per_head, block % per_head];
        // SAFETY: every sequence of such a batch has all these row blocks.
        let rows = unsafe { Self::new(params, by_token, sequence, queries, place) };
        (sequence < params.batch).then_some(rows)
    }

    /// Counts row blocks through the whole batch.
    pub fn number(self, params: &Params, by_token: bool) -> u32 {
        let (token, row) =
            if by_token { params.group.div_rem(self.first) } else { (0, self.first) };
        let index = token * params.token_blocks.get() + params.block_rows.div_rem(row).0;
        self.sequence * params.blocks_per_sequence() + self.kv_head * params.row_blocks + index
    }

    /// Its number among those of its sequence and KV head, where none lies within a token.
    pub fn index(self, params: &Params) -> u32 {
        params.block_rows.div_rem(self.first).0
    }

    /// The sequence that the rows belong to.
    pub fn sequence(self) -> u32 {
        self.sequence
    }

    /// The KV head that they read.
    pub fn kv_head(self) -> u32 {
        self.kv_head
    }

    /// All the queries of the sequence.
    pub fn queries(self) -> Span {
        self.queries
    }

    /// Whether they are the first of their sequence.
    pub fn is_first(self) -> bool {
        self.kv_head | self.first == 0
    }

    /// How many rows exist. The tensor cores compute the rest too, and they are dropped.
    pub fn count(self) -> u32 {
        self.count
    }

    /// Row `index`, or the last one that exists.
    pub fn get(self, params: &Params, index: u32) -> Row {
        let (token, member) = params.group.div_rem(self.first + index.min(self.count - 1));
        let head = self.kv_head * params.group.get() + member;
        Row { sequence: self.sequence, token, start: self.queries.start, head }
    }

    /// The head, token and sequence of row `index` in Q's tensor map, where a packed tensor is one sequence.
    /// The row need not exist.
    pub fn coordinates(self, params: &Params, index: u32) -> [u32; 3] {
        let (token, member) = params.group.div_rem(self.first + index);
        let sequence = if params.queries.offsets == 0 { self.sequence } else { 0 };
        [self.kv_head * params.group.get() + member, self.queries.start + token, sequence]
    }
}

impl Row {
    /// A row of packed queries, by its token among those of all sequences.
    ///
    /// # Safety
    /// The token and the head exist.
    pub unsafe fn packed(token: u32, head: u32) -> Self {
        Self { sequence: 0, token, start: 0, head }
    }

    /// Its sequence, its token among that sequence's queries, and its head.
    pub fn place(self) -> [u32; 3] {
        [self.sequence, self.token, self.head]
    }

    /// Its token among its sequence's queries.
    pub fn token(self) -> u32 {
        self.token
    }

    /// Its address in Q, the output or the LSE.
    pub fn address(self, tensor: &Tensor) -> u64 {
        tensor.at(self.sequence, self.start + self.token, self.head)
    }

    /// Its address in the bias or the mask, which are never packed.
    pub fn unpacked_address(self, tensor: &Tensor) -> u64 {
        tensor.at(self.sequence, self.token, self.head)
    }

    /// Its sink logit.
    pub fn sink<E: Element>(self, params: &Params) -> f32 {
        self.look_up::<E>(&params.sinks, params.sink_bytes, f32::NEG_INFINITY)
    }

    /// Its ALiBi slope.
    pub fn slope(self, params: &Params) -> f32 {
        self.look_up::<Bf16>(&params.slopes, 4, 0.0)
    }

    /// Each of the `values` is an f32 or an `E`, by its size in `bytes`.
    fn look_up<E: Element>(self, values: &PerHead, bytes: u32, default: f32) -> f32 {
        if values.address == 0 {
            return default;
        }
        let row = values.address + u64::from(self.sequence) * values.stride;
        // SAFETY: the row exists, and both callers pass a tensor of the parameters.
        unsafe {
            // Each chip has the form for which ptxas needs no more registers.
            if IS_HOPPER_OR_LATER {
                let address = row + u64::from(self.head * bytes);
                let (wide, narrow) = (
                    global::load_if::<32>(bytes == 4, address),
                    global::load_if::<16>(bytes != 4, address),
                );
                return f32::from_bits(wide | E::widen(narrow as u16).to_bits());
            }
            let address = row + u64::from(self.head) * u64::from(bytes);
            match bytes {
                4 => f32::from_bits(global::load_u32_cached(address)),
                _ => E::widen(global::load_if::<16>(true, address) as u16),
            }
        }
    }
}

/// Which part of a row block this consumer thread holds.
pub struct ThreadLayout<K>(PhantomData<K>);

impl<K: Kernel> ThreadLayout<K> {
    /// The index in the row block of its row `r`, in its warp's first fragment.
    pub fn row(r: usize) -> u32 {
        let thread = cta::thread();
        Self::first_row_of(thread) + thread % warp::LANES / QUAD + r as u32 * 8
    }

    /// That of its warp's first row.
    pub fn first_row() -> u32 {
        Self::first_row_of(cta::thread())
    }

    fn first_row_of(thread: u32) -> u32 {
        let warp = thread / warp::LANES - K::CONFIG.producer_warps();
        let place = match K::CONFIG.warp_layout {
            WarpLayout::Stacked => warp,
            WarpLayout::SplitSlabs if K::CONFIG.is_pair => cluster::rank_in_pair() * 4 + warp % 4,
            WarpLayout::SplitSlabs => warp % (K::CONFIG.rows / WARP_ROWS),
            WarpLayout::SplitKeys | WarpLayout::SplitColumns => 0,
            WarpLayout::TmemQuarters => warp / 8 * 8 + warp % 4 * 2 + warp / 4 % 2,
            WarpLayout::TmemPair => cluster::rank_in_pair() * 4 + warp % 2 * 2 + warp / 4,
        };
        place * K::CONFIG.warp_rows
    }

    /// Which part of each tile's keys its warp takes.
    pub fn key_split() -> u32 {
        cta::thread() / warp::LANES % K::CONFIG.key_splits()
    }

    /// The first column of O that its warp holds, where the warps split the columns.
    pub fn first_column() -> u32 {
        let (splits, row_warps) = (K::CONFIG.column_splits(), K::CONFIG.rows / K::CONFIG.warp_rows);
        let warp = cta::thread() / warp::LANES - K::CONFIG.producer_warps();
        warp / row_warps % splits * (K::CONFIG.value_dim / splits)
    }
}

/// A row block and the length of its sequence, as one consumer thread sees them.
#[derive(Clone, Copy)]
pub struct ThreadRows<'a, K> {
    params: &'a Params,
    block: RowBlock,
    keys: u32,
    /// The rows of the warp's earlier fragments.
    skipped: u32,
    kernel: PhantomData<K>,
}

impl<'a, K: Kernel> ThreadRows<'a, K> {
    /// # Safety
    /// The block's sequence may have so many `keys`: they are within the launch's limit.
    pub unsafe fn new(params: &'a Params, block: RowBlock, keys: u32) -> Self {
        Self { params, block, keys, skipped: 0, kernel: PhantomData }
    }

    /// The same for the rows of its warp's fragment number `index`.
    #[cfg(feature = "sm80")]
    pub fn of_fragment(self, index: usize) -> Self {
        Self { skipped: index as u32 * WARP_ROWS, ..self }
    }

    /// The kernel's parameters.
    pub fn params(self) -> &'a Params {
        self.params
    }

    /// The whole row block.
    pub fn block(self) -> RowBlock {
        self.block
    }

    /// The keys in its sequence.
    pub fn keys(self) -> u32 {
        self.keys
    }

    /// This thread's row `r`.
    pub fn get(self, r: usize) -> Row {
        self.block.get(self.params, self.skipped + ThreadLayout::<K>::row(r))
    }

    /// Where a row stands among the keys.
    pub fn position(self, row: Row) -> i32 {
        position(&self.params.rules, row.token, self.block.queries.count, self.keys)
    }
}

/// Where query `token` of `q_len` stands among `keys` keys. It may stand before the first.
pub fn position(rules: &fmha_abi::MaskRules, token: u32, q_len: u32, keys: u32) -> i32 {
    // A test would keep a predicate through every loop.
    token as i32 + (keys as i32 - q_len as i32) * rules.bottom_right as i32
}
