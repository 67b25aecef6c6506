//! Clusters: CTAs that run together and can reach each other's shared memory.

use core::arch::asm;

use super::mbarrier::Barrier;

unsafe extern "unadjusted" {
    /// Counts this warp at the cluster's barrier. It orders no memory accesses.
    #[link_name = "llvm.nvvm.barrier.cluster.arrive.relaxed.aligned"]
    pub safe fn arrive();
    /// Waits until every warp of the cluster has arrived, as this one has.
    #[link_name = "llvm.nvvm.barrier.cluster.wait.aligned"]
    pub safe fn wait();
}

/// This CTA's rank, where clusters are pairs.
pub fn rank_in_pair() -> u32 {
    super::cta::index() % 2
}

/// A CTA of this cluster, by its rank.
#[derive(Clone, Copy)]
pub struct Peer(pub u32);

impl Peer {
    /// The peer's counterpart of an address in this CTA's shared memory.
    pub fn map(self, own: u32) -> u32 {
        let address;
        // SAFETY: only computes an address.
        unsafe {
            asm!(
                "mapa.shared::cluster.u32 {}, {}, {};",
                out(reg32) address, in(reg32) own, in(reg32) self.0, options(pure, nomem),
            );
        }
        address
    }

    /// Arrives on the peer's counterpart of `barrier`.
    ///
    /// # Safety
    /// The peer has set its barrier up, and waits on it before it ends.
    pub unsafe fn arrive(self, barrier: Barrier) {
        asm!("mbarrier.arrive.shared::cluster.b64 _, [{}];", in(reg32) self.map(barrier.address()));
    }

    /// The same, once for the whole warp if it is `chosen`. A predicate keeps that together.
    ///
    /// # Safety
    /// Likewise.
    #[cfg(feature = "tma")]
    pub unsafe fn arrive_once_if(self, chosen: bool, barrier: Barrier) {
        asm!(
            "{{ .reg .pred p; setp.ne.b32 p, {}, 0; @p mbarrier.arrive.shared::cluster.b64 _, [{}]; }}",
            in(reg32) u32::from(super::warp::elect() & chosen), in(reg32) self.map(barrier.address()),
        );
    }

    /// Makes the warp's one arrival, and holds the phase open until copies have delivered `bytes`.
    ///
    /// # Safety
    /// Likewise.
    #[cfg(feature = "wgmma")]
    pub unsafe fn arrive_expecting(self, barrier: Barrier, bytes: u32) {
        asm!(
            "{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p mbarrier.arrive.expect_tx.shared::cluster.b64 _, [{}], {}; }}",
            in(reg32) self.map(barrier.address()), in(reg32) bytes,
        );
    }

    /// Has TMA copy the `bytes` at `own` to their counterpart, and tell the counterpart of `landed`. The warp calls
    /// this together, with the same arguments, and one lane acts.
    ///
    /// # Safety
    /// The bytes have been fenced for TMA. No one writes them, or uses their counterpart, until they have landed.
    #[cfg(feature = "wgmma")]
    pub unsafe fn copy(self, own: u32, bytes: u32, landed: Barrier) {
        asm!(
            "{{ .reg .pred p; elect.sync _|p, 0xffffffff; @p \
             cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes [{}], [{}], {}, [{}]; }}",
            in(reg32) self.map(own), in(reg32) own, in(reg32) bytes, in(reg32) self.map(landed.address()),
        );
    }
}

/// Starts storing four floats in a peer, and tells its barrier `landed` of the bytes.
///
/// # Safety
/// Both addresses are [`Peer::map`]ped to one peer, which leaves `to` alone until `landed` says so.
pub unsafe fn send_f32x4(to: u32, [a, b, c, d]: [f32; 4], landed: u32) {
    asm!(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [{}], {{{}, {}, {}, {}}}, [{}];",
        in(reg32) to, in(reg32) a, in(reg32) b, in(reg32) c, in(reg32) d, in(reg32) landed,
    );
}
