//! The arguments of a run, as device addresses.

use crate::problem::{Operands, Role, check_alignment, with_tensors};
use crate::{Error, Result, StepSize};

/// What `cuMemAlloc` guarantees.
const WORKSPACE_ALIGNMENT: u64 = 256;

macro_rules! pointers {
    ($($(#[$doc:meta])* $role:ident $name:ident: $use:tt;)*) => {
        /// The `CUdeviceptr` of each tensor, for [`Plan::run_raw`](crate::Plan::run_raw). Zero means
        /// absent, and an empty tensor may always be absent. Each is aligned to one element at least.
        ///
        /// ```
        /// # let (q, k, v, out, kv_lens, workspace) = (256, 512, 768, 1024, 1280, 1536);
        /// let mut pointers = fmha::Pointers::new(q, k, v, out);
        /// pointers.kv_lens = kv_lens;
        /// pointers.workspace = workspace;
        /// pointers.workspace_bytes = 32 << 20;
        /// ```
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Pointers {
            $($(#[$doc])* pub $name: u64,)*
            /// The workspace, aligned to 256 bytes.
            pub workspace: u64,
            /// The size of the workspace.
            pub workspace_bytes: usize,
            /// [`Workspace::HEADER_BYTES`](crate::Workspace::HEADER_BYTES) to use in place of the
            /// workspace's first, and aligned likewise. The workspace itself then needs no zeroing, and may
            /// serve for other things between runs. See [`Device::graph_header`](crate::Device::graph_header).
            pub workspace_header: u64,
            /// The extents of this run, where they are less than the plan's.
            pub step: StepSize,
        }

        impl Pointers {
            pub(super) fn address_mut(&mut self, role: Role) -> &mut u64 {
                match role {
                    $(Role::$role => &mut self.$name,)*
                }
            }
        }
    };
}
with_tensors!(pointers);

impl Pointers {
    /// Q, K, V and the output, and nothing else.
    pub fn new(q: u64, k: u64, v: u64, out: u64) -> Self {
        Self { q, k, v, out, ..Self::default() }
    }

    pub(super) fn address(mut self, role: Role) -> u64 {
        *self.address_mut(role)
    }

    pub(super) fn check_tensors(&self, operands: &Operands) -> Result<()> {
        Role::ALL.into_iter().try_for_each(|role| operands[role].check_address(self.address(role)))
    }

    pub(super) fn check_workspace(&self, needed: usize) -> Result<()> {
        if self.workspace == 0 && needed > 0 {
            let allowed = format_args!("given, with at least {needed} bytes");
            return Err(Error::invalid("workspace", "absent", allowed));
        }
        if self.workspace_bytes < needed {
            let bytes = self.workspace_bytes;
            return Err(Error::TooSmall { argument: "workspace", bytes, needed });
        }
        check_alignment("workspace_header", self.workspace_header, WORKSPACE_ALIGNMENT)?;
        check_alignment("workspace", self.workspace, WORKSPACE_ALIGNMENT)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Checked;
    use crate::{BiasType, Cache, Compressed, DType, HeadValues, Problem, ScoreStrides};

    fn plain() -> Pointers {
        Pointers { workspace: 256, workspace_bytes: 100, ..Pointers::new(16, 32, 48, 64) }
    }

    fn problem(cache: Cache) -> Problem {
        Problem::new(DType::Bf16, 2, 64, cache)
    }

    /// The argument that is refused, if any.
    fn refused(problem: &Problem, pointers: Pointers) -> Option<&'static str> {
        let operands = Checked::new(problem).unwrap().operands();
        match pointers.check_tensors(&operands).and(pointers.check_workspace(100)) {
            Ok(()) => None,
            Err(Error::InvalidArgument { argument, .. } | Error::TooSmall { argument, .. }) => {
                Some(argument)
            }
            Err(other) => panic!("{other}"),
        }
    }

    #[test]
    fn optional_tensors_follow_the_problem() {
        let (dense, paged) = (problem(Cache::dense(5)), problem(Cache::paged(1, 16, 1)));
        let with_sinks = dense.clone().with_sinks(HeadValues::PerHead);
        assert_eq!(refused(&dense, plain()), None);
        assert_eq!(refused(&dense, Pointers { lse: 4, kv_lens: 8, ..plain() }), None);
        assert_eq!(refused(&dense, Pointers { page_table: 4, ..plain() }), Some("page_table"));
        assert_eq!(refused(&dense, Pointers { sinks: 4, ..plain() }), Some("sinks"));
        assert_eq!(refused(&dense, Pointers { alibi_slopes: 4, ..plain() }), Some("alibi_slopes"));
        assert_eq!(refused(&with_sinks, plain()), Some("sinks"));
        assert_eq!(refused(&paged, Pointers { page_table: 4, ..plain() }), Some("kv_lens"));
        assert_eq!(refused(&paged, Pointers { kv_lens: 4, ..plain() }), Some("page_table"));
    }

    #[test]
    fn offsets_come_with_packed_tensors_alone() {
        let (dense, packed) = (problem(Cache::dense(5)), problem(Cache::packed(5)));
        let queries = Pointers { cu_seqlens_q: 4, ..plain() };
        let keys = Pointers { cu_seqlens_k: 4, ..plain() };
        assert_eq!(refused(&dense, queries), Some("cu_seqlens_q"));
        assert_eq!(refused(&dense, keys), Some("cu_seqlens_k"));
        assert_eq!(refused(&packed, keys), None);
        assert_eq!(refused(&packed, plain()), Some("cu_seqlens_k"));
        assert_eq!(refused(&packed, Pointers { kv_lens: 4, ..keys }), None);
        assert_eq!(refused(&packed, Pointers { page_offsets: 4, ..keys }), Some("page_offsets"));
        assert_eq!(refused(&packed, Pointers { page_table: 4, ..keys }), Some("page_table"));
        let packed_queries = dense.with_packed_queries(3);
        assert_eq!(refused(&packed_queries, queries), None);
        assert_eq!(refused(&packed_queries, plain()), Some("cu_seqlens_q"));
    }

    #[test]
    fn bias_mask_and_scale_are_declared_and_aligned_to_an_element() {
        let (dense, strides) = (|| problem(Cache::dense(5)), ScoreStrides::new(0, 0, 0));
        for (role, name, declaring, alignment) in [
            (Role::Bias, "bias", dense().with_bias(BiasType::F32, strides), 4),
            (Role::Bias, "bias", dense().with_bias(BiasType::Output, strides), 2),
            (Role::Mask, "mask", dense().with_mask(strides), 4),
            (Role::Scale, "scale", dense().with_device_scale(), 4),
        ] {
            let at = |address| {
                let mut pointers = plain();
                *pointers.address_mut(role) = address;
                pointers
            };
            assert_eq!(refused(&declaring, at(alignment)), None);
            assert_eq!(refused(&declaring, at(alignment / 2)), Some(name));
            assert_eq!(refused(&declaring, plain()), Some(name));
            assert_eq!(refused(&dense(), at(alignment)), Some(name));
        }
    }

    #[test]
    fn lists_and_the_pool_come_exactly_when_declared_and_v_does_not() {
        let in_keys = problem(Cache::dense(5)).with_values_in_keys();
        let bare = Pointers { v: 0, ..plain() };
        assert_eq!(refused(&in_keys, bare), None);
        assert_eq!(refused(&in_keys, plain()), Some("v"));

        let pool = Compressed::new(Cache::paged(1, 1, 1), 4).with_indices(1);
        let declaring = in_keys.clone().with_indices(1).with_compressed(pool);
        let tensors = [
            (Role::Indices, "indices", 4),
            (Role::CompressedK, "compressed_k", 16),
            (Role::CompressedPageTable, "compressed_page_table", 4),
            (Role::CompressedIndices, "compressed_indices", 4),
        ];
        let with = |mut pointers: Pointers, role, address| {
            *pointers.address_mut(role) = address;
            pointers
        };
        let all = tensors.iter().fold(bare, |all, &(role, _, address)| with(all, role, address));
        assert_eq!(refused(&declaring, all), None);
        for (role, name, alignment) in tensors {
            assert_eq!(refused(&declaring, with(all, role, 0)), Some(name));
            assert_eq!(refused(&declaring, with(all, role, alignment / 2)), Some(name));
            assert_eq!(refused(&in_keys, with(bare, role, alignment)), Some(name));
        }
    }

    #[test]
    fn only_an_empty_tensor_may_be_null() {
        let no_cache = Pointers { k: 0, v: 0, ..plain() };
        assert_eq!(refused(&problem(Cache::dense(0)), no_cache), None);
        assert_eq!(refused(&problem(Cache::dense(1)), no_cache), Some("k"));
    }

    #[test]
    fn addresses_are_aligned() {
        let dense = problem(Cache::dense(5));
        let transposed = dense.clone().with_v_transposed(true);
        assert_eq!(refused(&dense, Pointers { v: 8, ..plain() }), Some("v"));
        assert_eq!(refused(&dense, Pointers { lse: 2, ..plain() }), Some("lse"));
        assert_eq!(refused(&transposed, Pointers { v: 2, ..plain() }), None);
        assert_eq!(refused(&transposed, Pointers { v: 1, ..plain() }), Some("v"));
    }

    #[test]
    fn the_workspace_is_present_aligned_and_large_enough() {
        for pointers in [
            Pointers { workspace: 0, ..plain() },
            Pointers { workspace: 128, ..plain() },
            Pointers { workspace_bytes: 99, ..plain() },
        ] {
            assert_eq!(refused(&problem(Cache::dense(5)), pointers), Some("workspace"));
        }
    }
}
