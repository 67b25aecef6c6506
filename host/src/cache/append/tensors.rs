//! The arguments of an append, at the safe level and at the raw one.

use crate::cache::{CacheMut, cache_setters};
use crate::{StepIndex, StepSize, Strides, View, ViewMut};

/// Defines all that lists the inputs of an append, from one `docs Input name;` for each.
macro_rules! inputs {
    ($($(#[$doc:meta])* $input:ident $name:ident;)*) => {
        /// Which input is meant. Its value is its place in any array of them all.
        #[derive(Clone, Copy, Debug)]
        pub(super) enum Input {
            $($input,)*
        }

        impl Input {
            pub(super) const COUNT: usize = [$(Self::$input),*].len();
            pub(super) const ALL: [Self; Self::COUNT] = [$(Self::$input),*];

            pub(super) fn name(self) -> &'static str {
                [$(stringify!($name)),*][self as usize]
            }
        }

        /// The `CUdeviceptr` of each tensor, for [`Appender::run_raw`](super::Appender::run_raw). Zero means
        /// absent. Rows and tables of RoPE are aligned to 16 bytes.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct AppendPointers {
            /// How many tokens there are.
            pub tokens: usize,
            /// Where the queries go, with the problem's strides. They also come from there, unless there is
            /// a `new_q`.
            pub q: u64,
            /// The keys of the cache.
            pub k: u64,
            /// The values of the cache. Zero if they are part of the keys.
            pub v: u64,
            /// The last 64 columns of the keys, if they are apart.
            pub k_pe: u64,
            /// The scales of each token in K, if the problem has such.
            pub k_token_scales: u64,
            /// Likewise in V.
            pub v_token_scales: u64,
            $($(#[$doc])* pub $name: u64,)*
            /// The strides of `new_q`, if they are not the problem's.
            pub new_q_strides: Option<Strides>,
            /// The strides of `new_k`, if it has gaps.
            pub new_k_strides: Option<Strides>,
            /// The strides of `new_v`, if it has gaps.
            pub new_v_strides: Option<Strides>,
            /// The strides of `new_k_pe`, if it has gaps.
            pub new_k_pe_strides: Option<Strides>,
            /// Whether the slots are i64. Otherwise they have 32 bits.
            pub slots_are_i64: bool,
            /// Likewise the positions.
            pub positions_are_i64: bool,
            /// The extents of the lengths and the page table, where they are less than the problem's.
            pub step: StepSize,
        }

        impl AppendPointers {
            pub(super) fn address_mut(&mut self, input: Input) -> &mut u64 {
                match input {
                    $(Input::$input => &mut self.$name,)*
                }
            }
        }

        impl<'a> Append<'a> {$(
            $(#[$doc])*
            pub fn $name(mut self, $name: impl Into<View<'a>>) -> Self {
                self.inputs[Input::$input as usize] = Some($name.into());
                self
            }
        )*}
    };
}

inputs! {
    /// The queries as they were before RoPE, if `q` is not to be rotated in place.
    NewQ new_q;
    /// The new keys, `[tokens, kv_heads, head_dim]`, of Q's type.
    NewK new_k;
    /// The new values, `[tokens, kv_heads, value_dim]`, unless they are part of the keys.
    NewV new_v;
    /// The last 64 columns of the new keys, `[tokens, kv_heads, 64]`, which `new_k` then lacks. The values must be
    /// in the keys, and have no scales for each token.
    NewKPe new_k_pe;
    /// Each token's slot: i32, u32 or i64. Without them, the slots follow from the lengths and the page table.
    Slots slots;
    /// Each token's position for RoPE: i32, u32 or i64. Without them, it is the token's place among its
    /// sequence's keys, and any left padding counts.
    Positions positions;
    /// Each token's i32 sequence, as in FlashInfer, and a negative one for padding. Its position is then also
    /// its place among that sequence's keys. This excludes `slots`.
    Sequences sequences;
    /// The cosines, if the appender has [`Rope`](crate::Rope).
    Cos cos;
    /// The sines, likewise.
    Sin sin;
    /// The f32 factors on K that the problem declares, which new keys are divided by. Rows that are e4m3
    /// already are copied, and take none.
    KScale k_scale;
    /// The f32 factors on V, likewise.
    VScale v_scale;
    /// As for attention. The lengths and the page table are read only to find slots or positions.
    KvLens kv_lens;
    /// As for attention.
    PageTable page_table;
    /// As for attention.
    PageOffsets page_offsets;
    /// As for attention.
    LastPageLens last_page_lens;
    /// As for attention.
    LeftPadding left_padding;
    /// As for attention.
    CuSeqlensQ cu_seqlens_q;
    /// As for attention.
    CuSeqlensK cu_seqlens_k;
}

/// The tensors of one [`Appender::run`](super::Appender::run).
#[derive(Debug)]
#[must_use]
pub struct Append<'a> {
    pub(super) tokens: usize,
    pub(super) inputs: [Option<View<'a>>; Input::COUNT],
    /// Those of the new Q, K, V and `k_pe`.
    pub(super) new_strides: [Option<Strides>; 4],
    /// It came as a [`ViewMut`], whose exclusive borrow lasts for `'a`.
    pub(super) q: Option<View<'a>>,
    /// Whether the new keys and values follow the queries in each of its rows.
    pub(super) is_stacked: bool,
    pub(super) cache: CacheMut<'a>,
    pub(super) table_width: Option<usize>,
}

impl<'a> Append<'a> {
    /// An append of so many tokens, with no tensor yet.
    pub fn of(tokens: usize) -> Self {
        Self {
            tokens,
            inputs: [None; Input::COUNT],
            new_strides: [None; 4],
            q: None,
            is_stacked: false,
            cache: CacheMut::default(),
            table_width: None,
        }
    }

    /// The plainest one: new keys and values go to their slots of `k` and `v`.
    pub fn new(
        tokens: usize,
        new_k: impl Into<View<'a>>,
        new_v: impl Into<View<'a>>,
        slots: impl Into<View<'a>>,
        k: impl Into<ViewMut<'a>>,
        v: impl Into<ViewMut<'a>>,
    ) -> Self {
        Self::without_v(tokens, new_k, slots, k).new_v(new_v).v(v)
    }

    /// The same for a problem whose [values are in its keys](crate::Problem::with_values_in_keys).
    pub fn without_v(
        tokens: usize,
        new_k: impl Into<View<'a>>,
        slots: impl Into<View<'a>>,
        k: impl Into<ViewMut<'a>>,
    ) -> Self {
        Self::of(tokens).new_k(new_k).slots(slots).k(k)
    }

    cache_setters!();

    /// Gives the queries as a plan reads them, to be rotated in place. With a [`new_q`](Self::new_q), they are
    /// only written. If the problem has `q_pe` apart, both stand for that part alone.
    pub fn q(self, q: impl Into<ViewMut<'a>>) -> Self {
        Self { q: Some(q.into().0), is_stacked: false, ..self }
    }

    /// Gives `q`, `new_k` and `new_v` as one tensor, in which each token has all its queries, then its keys and
    /// then its values, as a fused projection leaves them. The problem's `q_strides` step over the whole of that.
    pub fn qkv(self, qkv: impl Into<ViewMut<'a>>) -> Self {
        Self { is_stacked: true, ..self.q(qkv) }
    }

    /// Sets the strides of `new_q`, if they are not the problem's.
    pub fn new_q_strides(mut self, strides: Strides) -> Self {
        self.new_strides[0] = Some(strides);
        self
    }

    /// Sets the strides of `new_k`, if it has gaps. `outer` is not used.
    pub fn new_k_strides(mut self, strides: Strides) -> Self {
        self.new_strides[1] = Some(strides);
        self
    }

    /// Sets the strides of `new_v`, likewise.
    pub fn new_v_strides(mut self, strides: Strides) -> Self {
        self.new_strides[2] = Some(strides);
        self
    }

    /// Sets the strides of `new_k_pe`, likewise.
    pub fn new_k_pe_strides(mut self, strides: Strides) -> Self {
        self.new_strides[3] = Some(strides);
        self
    }

    /// Says that the rows of this run's `page_table` have fewer entries than the problem's.
    pub fn table_width(self, table_width: usize) -> Self {
        Self { table_width: Some(table_width), ..self }
    }

    /// Gives the offsets, lengths, pages and positions of a [`Step`](crate::Step).
    pub fn step(self, index: StepIndex<'a>) -> Self {
        self.cu_seqlens_q(index.cu_seqlens_q)
            .kv_lens(index.kv_lens)
            .page_offsets(index.page_offsets)
            .page_table(index.page_table)
            .positions(index.positions)
    }
}

impl AppendPointers {
    /// New keys and values with no gaps, and their slots of 32 bits.
    pub fn new(tokens: usize, new_k: u64, new_v: u64, slots: u64, k: u64, v: u64) -> Self {
        Self { tokens, new_k, new_v, slots, k, v, ..Self::default() }
    }
}
