//! The table of a run's tensors.

/// Hands the table to the macro `$then`, one `docs Role name: use;` for each tensor.
///
/// The use is `new` for a tensor that constructors take, `output` for any other that a run writes, and
/// for any other input the slice that holds it on the host. [`Role`], the fields of
/// [`Sizes`](crate::Sizes) and [`Pointers`](crate::Pointers), and the setters of
/// [`Tensors`](crate::Tensors) and [`Inputs`](crate::reference::Inputs) all come from here.
macro_rules! with_tensors {
    ($then:ident) => {
        $then! {
            /// The queries, aligned to 16 bytes.
            Q q: new;
            /// The keys, aligned to 16 bytes.
            K k: new;
            /// The values, unless they are part of K. Aligned to 16 bytes, or to 2 if transposed.
            V v: new;
            /// The output, aligned to 16 bytes.
            Out out: new;
            /// The last 64 columns of the queries, if they are [apart](crate::Problem::with_q_pe_apart).
            /// Aligned to 16 bytes.
            QPe q_pe: [impl Element];
            /// Likewise those of the [keys](crate::Problem::with_k_pe_apart).
            KPe k_pe: [impl Element];
            /// Each row's natural log-sum-exp, if wanted: f32, in the order of the problem's
            /// [`Layout`](crate::Layout).
            Lse lse: output;
            /// Each row's largest visible score, or its sink if that is larger, if wanted. It is laid
            /// out as the LSE, and a row with neither gives `-inf`.
            RowMax row_max: output;
            /// Each row's sum of `exp(score - row_max)`, the sink included, if wanted. It is laid out
            /// as the LSE, and a row with no key and no sink gives 0.
            RowSum row_sum: output;
            /// The i32 number of keys in each sequence, optional for a dense or packed cache. It counts
            /// the keys of the query tokens too, which are already in the cache.
            KvLens kv_lens: [i32];
            /// The i32 page ids of a paged cache, a row for each sequence. A CSR table's lie end to end.
            PageTable page_table: [i32];
            /// The `batch + 1` i32 offsets into a CSR page table, like `cu_seqlens_q`.
            PageOffsets page_offsets: [i32];
            /// With a CSR page table and in place of `kv_lens`, the i32 number of keys in each sequence's
            /// last page: from 1 to the page size, or anything for a sequence with no page.
            LastPageLens last_page_lens: [i32];
            /// The i32 number of slots before each sequence's first key, if the problem
            /// [declares](crate::Problem::with_left_padding) them.
            LeftPadding left_padding: [i32];
            /// The `batch + 1` i32 offsets of packed queries: sequence `b` has the tokens from entry
            /// `b` up to entry `b + 1`.
            ///
            /// They need not start at 0 nor reach the last token. Output rows that belong to no
            /// sequence are not written, unless the problem has
            /// [zeroed padding](crate::Problem::with_zeroed_padding).
            CuSeqlensQ cu_seqlens_q: [i32];
            /// The `batch + 1` i32 offsets of a packed cache, like `cu_seqlens_q`.
            CuSeqlensK cu_seqlens_k: [i32];
            /// The i32 lists of keys, one for each query, if the problem declares them.
            Indices indices: [i32];
            /// The i32 lengths of those lists, if the problem [declares](crate::Problem::with_index_lens) them.
            IndexLens index_lens: [i32];
            /// The entries of the compressed pool, if the problem declares one. They have K's type
            /// and alignment.
            CompressedK compressed_k: [impl Element];
            /// The i32 page ids of a paged compressed pool, a row for each sequence.
            CompressedPageTable compressed_page_table: [i32];
            /// The i32 lists of compressed entries, one for each query, if the pool declares them.
            CompressedIndices compressed_indices: [i32];
            /// The i32 lengths of those lists, if the pool declares them.
            CompressedIndexLens compressed_index_lens: [i32];
            /// The bias, if the problem declares one.
            Bias bias: [impl Element];
            /// The u32 or i32 words of the mask, if the problem declares one.
            Mask mask: [impl Element];
            /// The u32 or i32 words of the [tail mask](crate::Problem::with_tail_mask), if the problem
            /// declares one.
            TailMask tail_mask: [impl Element];
            /// The i32 starts and ends of the [ranges](crate::Problem::with_ranges), if the problem
            /// declares them.
            Ranges ranges: [i32];
            /// The scale, one finite f32, if the problem declares that runs give it.
            Scale scale: [f32];
            /// The sinks, if the problem declares them: f32, unless it [says](crate::Problem::with_sink_type)
            /// otherwise.
            Sinks sinks: [impl Element];
            /// The f32 ALiBi slopes, if the problem declares them.
            AlibiSlopes alibi_slopes: [f32];
            /// The f32 factors on Q: those that the problem [declares](crate::Scale), or the
            /// [block scales](crate::Sage) of int8 queries.
            QScale q_scale: [f32];
            /// The f32 factors on K, like `q_scale`.
            KScale k_scale: [f32];
            /// The f32 factors on V, like `q_scale`.
            VScale v_scale: [f32];
            /// An optional f32 for each row of int8 queries, laid out as the LSE, that is added to its
            /// `q.k` before the scale. Where K's mean was subtracted before quantising, it is `q . mean`.
            ScoreOffsets score_offsets: [f32];
            /// The tiles that [Skip-Softmax](crate::Problem::with_skip_softmax) skipped and saw, if
            /// wanted. A run adds to these two u32, so the caller zeroes them first.
            SkipCounts skip_counts: output;
        }
    };
}
pub(crate) use with_tensors;

macro_rules! roles {
    ($($(#[$doc:meta])* $role:ident $name:ident: $use:tt;)*) => {
        /// Which of a run's tensors is meant. Its value is its place in any array of them all.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub(crate) enum Role {
            $($role,)*
        }

        impl Role {
            pub(crate) const COUNT: usize = [$(Self::$role),*].len();
            pub(crate) const ALL: [Self; Self::COUNT] = [$(Self::$role),*];

            /// What errors call it.
            pub(crate) fn name(self) -> &'static str {
                [$(stringify!($name)),*][self as usize]
            }
        }
    };
}
with_tensors!(roles);
