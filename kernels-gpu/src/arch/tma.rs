//! The tensor memory accelerator: copies of whole boxes into shared memory.

use core::arch::asm;

use super::mbarrier::Barrier;

/// A `CUtensorMap` as a kernel parameter. rustc cannot align one above 16, so `build-ptx` does.
#[repr(C, align(16))]
pub struct TensorMapParam([u64; 16]);

/// The address of a tensor map.
#[derive(Clone, Copy)]
pub struct TensorMap(u64);

impl TensorMap {
    /// One that the host did not encode.
    #[cfg(not(feature = "tma"))]
    pub const NONE: Self = Self(0);

    /// # Safety
    /// `address` is that of the kernel's parameter for this map.
    pub unsafe fn at(address: u64) -> Self {
        Self(address)
    }
}

/// The tensor map in a kernel's parameter `$index`. Borrowing it in Rust would make a local copy.
#[cfg(feature = "tma")]
macro_rules! tensor_map {
    ([$($kernel:tt)*], $index:literal) => {{
        let address;
        core::arch::asm!(
            concat!("cvta.param.u64 {}, ", $($kernel,)* "_param_", $index, ";"),
            out(reg64) address,
            options(pure, nomem),
        );
        $crate::arch::tma::TensorMap::at(address)
    }};
}
#[cfg(feature = "tma")]
pub(crate) use tensor_map;

/// How L2 should treat the lines that a copy reads.
#[derive(Clone, Copy)]
pub struct CachePolicy(u64);

macro_rules! policy {
    ($priority:literal) => {{
        let policy;
        // SAFETY: touches only its operand.
        unsafe {
            asm!(
                concat!("createpolicy.fractional.L2::", $priority, ".b64 {}, 1.0;"),
                out(reg64) policy, options(pure, nomem),
            );
        }
        Self(policy)
    }};
}

impl CachePolicy {
    /// For data that is read once, or by many at about the same time, so that it pushes nothing else out.
    pub fn evict_first() -> Self {
        policy!("evict_first")
    }

    /// For data that is read again later.
    pub fn evict_normal() -> Self {
        policy!("evict_normal")
    }
}

impl TensorMap {
    /// Fetches the map ahead of its first use.
    ///
    /// # Safety
    /// The host encoded this map.
    pub unsafe fn prefetch(self) {
        asm!("prefetch.tensormap [{}];", in(reg64) self.0);
    }

    /// Starts copying the box whose corner is `at`, innermost axis first. What lies outside the
    /// tensor arrives as zeros, and `landed` is told of the whole box. The warp calls this together,
    /// with the same arguments, and one lane acts.
    ///
    /// # Safety
    /// The host encoded this map, and no one else is using the shared memory at `to`.
    pub unsafe fn load(self, to: u32, at: [u32; 4], landed: Barrier, policy: CachePolicy) {
        asm!(
            "{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p \
             cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint \
             [{}], [{}, {{{}, {}, {}, {}}}], [{}], {}; }}",
            in(reg32) to, in(reg64) self.0,
            in(reg32) at[0], in(reg32) at[1], in(reg32) at[2], in(reg32) at[3],
            in(reg32) landed.address(), in(reg64) policy.0,
        );
    }
}
