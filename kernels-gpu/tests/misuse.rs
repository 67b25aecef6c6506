//! What the types forbid. `cargo xtask lint-kernels` checks that the lines marked with an error give that
//! error, and that no other line gives one.
#![allow(unused)]

use crate::arch::mbarrier::Barrier;
use crate::attention::pack_gqa::{RowBlock, Span};
use crate::kernel::{Kernel, Params};
use crate::kv::tiles::{KTile, QTile, VTile};
use crate::pipeline::{Consumer, Full, Pipeline, Producer};
use crate::tile::{Fragment, Packed};
use crate::wgmma::mma::Mma;

type S = Fragment<8>;

fn the_right_way<K: Kernel>(
    mma: &mut Mma,
    s: &mut S,
    q: &QTile<K>,
    k: &mut Consumer<KTile<K>>,
) -> f32 {
    let qk = mma.qk(s, q, k.wait());
    mma.wait(qk);
    s.0[0][0]
}

fn reading_an_accumulator_in_flight<K: Kernel>(
    mma: &mut Mma,
    s: &mut S,
    q: &QTile<K>,
    k: Full<KTile<K>>,
) {
    let qk = mma.qk(s, q, k);
    let early = s.0[0][0]; //~ E0503
    mma.wait(qk);
}

fn overwriting_p_in_flight<K: Kernel>(
    mma: &mut Mma,
    o: &mut S,
    mut p: Packed<8>,
    v: Full<VTile<K>>,
) {
    let pv = mma.pv::<K, _, _, _>(o, &mut p, v);
    p.0[0][0] = 0; //~ E0506
    mma.wait(pv);
}

fn releasing_k_in_flight<K: Kernel>(mma: &mut Mma, s: &mut S, q: &QTile<K>, k: Full<KTile<K>>) {
    let qk = mma.qk(s, q, &*k);
    drop(k); //~ E0505
    mma.wait(qk);
}

fn releasing_q_in_flight<K: Kernel>(
    mma: &mut Mma,
    s: &mut S,
    q: Full<QTile<K>>,
    k: Full<KTile<K>>,
) {
    let qk = mma.qk(s, &q, k);
    drop(q); //~ E0505
    mma.wait(qk);
}

fn swapping_q_and_k<K: Kernel>(mma: &mut Mma, s: &mut S, k: Full<KTile<K>>) {
    mma.qk::<K, _, 0, _>(s, &k, &*k); //~ E0308
}

fn taking_a_tile_out_of_its_stage<K: Kernel>(k: Full<KTile<K>>) -> KTile<K> {
    *k //~ E0507
}

fn keeping_a_peeked_tile<K: Kernel>(k: &Consumer<KTile<K>>) {
    let mut kept = None;
    k.peek(|tile| kept = Some(tile)); //~ E0521
}

fn keeping_a_loan_past_the_last<K: Kernel>(q: Full<QTile<K>>) {
    let mut loans = q.lend(2);
    let first = loans.next();
    drop(loans.next()); //~ E0499
    drop(first);
}

fn writing_a_full_stage<K: Kernel>(mut k: Full<KTile<K>>) {
    let tile: &mut KTile<K> = &mut k; //~ E0596
}

fn writing_after_the_commit<K: Kernel>(k: &mut Producer<KTile<K>>) {
    let mut stage = k.acquire();
    stage.commit();
    let tile: &mut KTile<K> = &mut stage; //~ E0382
}

fn consuming_from_a_producer<K: Kernel>(k: &mut Producer<KTile<K>>) {
    k.wait(); //~ E0599
}

fn making_addresses_up<K: Kernel>(params: &Params, barrier: Barrier) {
    KTile::<K>::at(1024); //~ E0133
    Pipeline::<KTile<K>>::new(barrier, 1024, 0, 1); //~ E0133
    Params::new(fmha_abi::Params { header: 1024, ..**params }); //~ E0133
    RowBlock::new(params, false, 1024, Span::default(), [0, 0]); //~ E0133
}
