//! Two CTAs with different rows [gather](super::gather) the same 8-bit tiles between them.
//!
//! Each fills the slab with the number of its rank, and has TMA copy that to the other. So each dequantises half as
//! much. A slab's stage is free once the consumers of both have released it, which they do in the CTA that fills it.

use core::marker::PhantomData;

use fmha_abi::{PANEL_BYTES, WARP_ROWS, WARPGROUP_WARPS};

use super::gather::{self, Request};
use super::storage::SharedStorage;
use crate::arch::cluster::{self, Peer};
use crate::arch::mbarrier::Barrier;
use crate::arch::{pdl, shared, warp};
use crate::kernel::{Kernel, Params};
use crate::kv::format::{CacheFormat, Streamed, with_format};
use crate::kv::gather::own_piece;
use crate::kv::tiles::{Keys, KvTile};
use crate::pipeline::{AtOnce, Empty, Full, Release};
use crate::tile::Shape;

/// Releases a slab in the CTA that fills it.
pub struct ToFiller<K, const SLAB: u32>(PhantomData<K>);

impl<K: Kernel, const SLAB: u32> Release for ToFiller<K, SLAB> {
    fn arrive_if(empty: Barrier, chosen: bool) {
        match K::CONFIG.is_pair {
            // SAFETY: that CTA has sent the slab, and does not end before it is released.
            true => unsafe { Peer(SLAB).arrive_once_if(chosen, empty) },
            false => AtOnce::arrive_if(empty, chosen),
        }
    }
}

/// Runs a warp of the gathering warpgroup.
///
/// # Safety
/// As for [`gather::run`], and every warp of both CTAs arrives at the cluster's barrier once its pipelines are set up.
pub unsafe fn run<K: Kernel>(params: &Params) {
    cluster::wait();
    pdl::wait();
    // SAFETY: the caller's promise.
    unsafe {
        with_format!(
            params.cache_format,
            [BlockScaled, E4m3],
            F => match cluster::rank_in_pair() {
                0 => serve::<F, K, 0>(params),
                _ => serve::<F, K, 1>(params),
            }
        )
    }
}

/// [`run`] for one format and one slab.
///
/// # Safety
/// The same.
unsafe fn serve<F: CacheFormat, K: Kernel, const SLAB: u32>(params: &Params) {
    let (storage, first_row) =
        (SharedStorage::<K>::new(params), warp::index() % WARPGROUP_WARPS * WARP_ROWS);
    // SAFETY: the caller's promise.
    let (mut requests, mut slabs) =
        unsafe { (gather::requests(storage).consumer(), storage.kv::<SLAB>().producer()) };
    let (panels, stride) = (Keys::<K, SLAB>::PANELS, Keys::<K, SLAB>::PANEL_STRIDE);
    loop {
        let request: Full<Request> = requests.wait();
        let row = request.row(params, SLAB);
        if !warp::any(row.bytes != 0) {
            break;
        }
        // SAFETY: the lookup warp sends only rows of the pool.
        let rows =
            unsafe { Streamed::<F>::start(row, panels, |nth| request.addresses(first_row + nth)) };
        let slab = slabs.acquire();
        gather::leave_present(params, &slab, request.present());
        warp::sync();
        drop(request);
        let own = own_piece(&slab) + first_row * PANEL_BYTES;
        // SAFETY: the slab is held, and each warp has rows of its own.
        unsafe { rows.store::<K::Element>(|panel| own + panel * stride) };
        commit_in_both(slab, first_row);
    }
    // The other CTA's releases must find this one still there.
    for _ in 0..K::CONFIG.min_stages.k {
        drop(slabs.acquire());
    }
}

/// Hands over the rows of a `slab` that this warp has filled.
fn commit_in_both<K: Kernel, const SLAB: u32>(slab: Empty<KvTile<K, SLAB>>, first_row: u32) {
    let (peer, full, bytes) = (Peer(SLAB ^ 1), slab.full_barrier(), WARP_ROWS * PANEL_BYTES);
    shared::wait_copies();
    shared::fence_async_proxy();
    warp::sync();
    // SAFETY: the stage is empty in both. Neither copy is filled again before the peer has read and released its own.
    unsafe {
        peer.arrive_expecting(full, Keys::<K, SLAB>::PANELS * bytes);
        for panel in 0..Keys::<K, SLAB>::PANELS {
            peer.copy(slab.address() + slab.offset(first_row, panel * PANEL_BYTES), bytes, full);
        }
    }
    slab.commit();
}
