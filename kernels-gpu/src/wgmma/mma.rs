//! Attention's two MMAs. Each is started, runs by itself, and is then waited for.
//!
//! Meanwhile an [`InFlight`] borrows its accumulator and its left operand, and owns or borrows the stage of
//! its right one. So none of them can be touched or released too soon.

use core::marker::PhantomData;
use core::ops::Deref;

use fmha_abi::SLAB_COLUMNS;

use crate::arch::cta::WARPGROUP;
use crate::arch::descriptor::Descriptor;
use crate::arch::math;
use crate::arch::wgmma::{self, Accumulator, Operands};
use crate::kernel::Kernel;
use crate::kv::tiles::{KTile, Keys, QTile, VTile, slab_start};
use crate::tile::{Fragment, Packed, STEP, STEP_BYTES, Shape, SharedTile};

const HALF_SLAB_STEPS: usize = (SLAB_COLUMNS / STEP / 2) as usize;

/// P, with so many steps, as the left operand of PV.
pub trait Weights<const STEPS: usize> {
    /// [`wgmma::pin`], if it is in registers.
    fn pin(&mut self) {}

    /// Starts adding the product of one `step` and `v` to `o`.
    ///
    /// # Safety
    /// As for [`Accumulator::mma_rs`].
    unsafe fn multiply<K: Kernel, const PLAIN_V: u32>(
        &self,
        o: &mut impl Accumulator,
        step: usize,
        v: Descriptor,
    );
}

impl<const STEPS: usize> Weights<STEPS> for Packed<STEPS> {
    fn pin(&mut self) {
        wgmma::pin_packed(self.0.as_flattened_mut());
    }

    unsafe fn multiply<K: Kernel, const PLAIN_V: u32>(
        &self,
        o: &mut impl Accumulator,
        step: usize,
        v: Descriptor,
    ) {
        // SAFETY: the caller's promise.
        unsafe { o.mma_rs::<PLAIN_V>(K::CONFIG.operand(), self.0[step], v) }
    }
}

/// Borrowed so, P can still be read. It must have been [pinned](Weights::pin).
impl<const STEPS: usize> Weights<STEPS> for &Packed<STEPS> {
    unsafe fn multiply<K: Kernel, const PLAIN_V: u32>(
        &self,
        o: &mut impl Accumulator,
        step: usize,
        v: Descriptor,
    ) {
        // SAFETY: the caller's promise.
        unsafe { (**self).multiply::<K, PLAIN_V>(o, step, v) }
    }
}

/// A warpgroup's way to the tensor cores. All its warps make each call together.
///
/// MMAs end in the order of their start, and a wait says how many may still be running. This counts them,
/// and the compiler folds each count to a constant.
#[derive(Default)]
pub struct Mma {
    started: u32,
}

/// An MMA that may still be running. Dropping it waits.
#[must_use = "dropping it waits for every MMA"]
pub struct InFlight<'a, const N: usize, H> {
    // Declared first, so that the wait comes before the release.
    result: Pending<'a, N>,
    holds: H,
    left_operand: PhantomData<&'a ()>,
}

struct Pending<'a, const N: usize> {
    accumulator: &'a mut Fragment<N>,
    number: u32,
    has_successor: bool,
}

impl<const N: usize> Drop for Pending<'_, N> {
    fn drop(&mut self) {
        if self.has_successor {
            wgmma::wait::<1>()
        } else {
            wgmma::wait::<0>()
        }
        wgmma::pin(self.accumulator.0.as_flattened_mut());
    }
}

impl Mma {
    /// Waits for an MMA, but not for one that was started after it. Gives its stage back, and dropping
    /// that releases it.
    pub fn wait<const N: usize, H>(&self, mma: InFlight<N, H>) -> H {
        let InFlight { mut result, holds, .. } = mma;
        result.has_successor = result.number != self.started;
        drop(result);
        holds
    }

    /// Starts `S = Q K^T`. Where K has two slabs, this is the part of one.
    pub fn qk<'a, K: Kernel, const S: usize, const SLAB: u32, H>(
        &mut self,
        s: &'a mut Fragment<S>,
        q: &'a QTile<K>,
        k: H,
    ) -> InFlight<'a, S, H>
    where
        [[f32; 8]; S]: Accumulator,
        H: Deref<Target: AsRef<KTile<K, SLAB>>>,
    {
        // SAFETY: the result holds all three.
        unsafe { start_qk(s, q, (*k).as_ref(), true) };
        self.in_flight(s, k)
    }

    /// Adds the other slab's part to a [`Self::qk`] that is still running.
    pub fn add_qk<'a, K: Kernel, const S: usize, const SLAB: u32, F, H>(
        &mut self,
        mma: InFlight<'a, S, F>,
        q: &'a QTile<K>,
        k: H,
    ) -> InFlight<'a, S, (F, H)>
    where
        [[f32; 8]; S]: Accumulator,
        H: Deref<Target: AsRef<KTile<K, SLAB>>>,
    {
        let InFlight { mut result, holds, left_operand } = mma;
        // SAFETY: as in `qk`, and MMAs of one shape may follow each other on one accumulator.
        unsafe { start_qk(result.accumulator, q, (*k).as_ref(), false) };
        self.started += 1;
        result.number = self.started;
        InFlight { result, holds: (holds, k), left_operand }
    }

    /// Starts `O += P V`.
    pub fn pv<'a, K: Kernel, const O: usize, const S: usize, H: Deref<Target: AsRef<VTile<K>>>>(
        &mut self,
        o: &'a mut Fragment<O>,
        p: &'a mut impl Weights<S>,
        v: H,
    ) -> InFlight<'a, O, H>
    where
        [[f32; 8]; O]: Accumulator,
    {
        self.pv_if(true, o, p, v)
    }

    /// Likewise for a tile that `is_kept`, and else starts an MMA of nothing.
    pub fn pv_if<'a, K: Kernel, const O: usize, const S: usize, H: Deref<Target: AsRef<VTile<K>>>>(
        &mut self,
        is_kept: bool,
        o: &'a mut Fragment<O>,
        p: &'a mut impl Weights<S>,
        v: H,
    ) -> InFlight<'a, O, H>
    where
        [[f32; 8]; O]: Accumulator,
    {
        const { assert!(S as u32 * STEP == K::CONFIG.keys) };
        const {
            assert!(
                K::CONFIG.threads <= 3 * WARPGROUP
                    || O <= HALF_SLAB_STEPS
                    || O == 2 * HALF_SLAB_STEPS
            )
        };
        const { assert!(O as u32 * STEP * K::CONFIG.slabs() == K::CONFIG.value_dim) };
        if !is_kept {
            start_nothing();
            return self.in_flight(o, v);
        }
        let tile: &VTile<K> = (*v).as_ref();
        wgmma::pin(o.0.as_flattened_mut());
        p.pin();
        wgmma::fence();
        for step in 0..S {
            let key = step as u32 * STEP;
            // SAFETY: fenced above, and the result holds all three.
            unsafe {
                if K::CONFIG.v_transposed {
                    p.multiply::<K, 0>(&mut o.0, step, tile.descriptor(0, 2 * key));
                } else if O > HALF_SLAB_STEPS && K::CONFIG.threads > 3 * WARPGROUP {
                    // ptxas holds each instruction to the registers that a thread starts with.
                    for (half, o) in (0..).zip(o.0.as_chunks_mut::<HALF_SLAB_STEPS>().0) {
                        p.multiply::<K, 1>(o, step, tile.descriptor(key, half * slab_start(1) / 2));
                    }
                } else {
                    p.multiply::<K, 1>(&mut o.0, step, tile.descriptor(key, 0));
                }
            }
        }
        wgmma::commit();
        self.in_flight(o, v)
    }

    /// Starts `part = P V` in e4m3, for the rows of a transposed V from `first_row` on. `p` has a word for
    /// each of the thread's rows in each step.
    pub fn pv_e4m3<'a, T: Shape, const S: usize>(
        &mut self,
        part: &'a mut Fragment<S>,
        p: &'a mut [[u32; 2]; S],
        v: &'a SharedTile<T>,
        first_row: u32,
    ) -> InFlight<'a, S, ()>
    where
        [[f32; 8]; S]: Accumulator,
    {
        assert!(first_row + S as u32 * STEP <= T::ROWS && S as u32 * STEP <= T::ROW_BYTES);
        wgmma::pin(part.0.as_flattened_mut());
        wgmma::pin_packed(p.as_flattened_mut());
        wgmma::fence();
        for depth in 0..S / 2 {
            let ([a, b], [c, d]) = (p[2 * depth], p[2 * depth + 1]);
            let v = v.descriptor(first_row, depth as u32 * STEP_BYTES);
            // SAFETY: as in `pv_if`.
            unsafe {
                match depth {
                    0 => part.0.mma_rs_e4m3::<0>([a, b, c, d], v),
                    _ => part.0.mma_rs_e4m3::<1>([a, b, c, d], v),
                }
            }
        }
        wgmma::commit();
        self.in_flight(part, ())
    }

    /// Counts the group that has just been committed.
    fn in_flight<'a, const N: usize, H>(
        &mut self,
        accumulator: &'a mut Fragment<N>,
        holds: H,
    ) -> InFlight<'a, N, H> {
        self.started += 1;
        let result = Pending { accumulator, number: self.started, has_successor: false };
        InFlight { result, holds, left_operand: PhantomData }
    }
}

/// ptxas warns of a group with no fence.
fn start_nothing() {
    wgmma::fence();
    wgmma::commit();
}

/// Starts one slab's part of `Q K^T`, which `replaces` S or is added to it.
///
/// # Safety
/// The MMA is waited for before any other use of `s`, and before `q` and `k` are released.
unsafe fn start_qk<K: Kernel, const S: usize, const SLAB: u32>(
    s: &mut Fragment<S>,
    q: &QTile<K>,
    k: &KTile<K, SLAB>,
    replaces: bool,
) where
    [[f32; 8]; S]: Accumulator,
{
    const { assert!(S as u32 * STEP == K::CONFIG.keys) };
    // SAFETY: it is the same tile. Otherwise LLVM would keep all its descriptors in registers.
    let q = unsafe { QTile::<K>::at(math::opaque(q.address())) };
    let operands = match K::CONFIG.has_8_bit_mma {
        true if K::CONFIG.sage => Operands::Int8,
        true => Operands::E4m3,
        false => Operands::Half(K::CONFIG.operand()),
    };
    if replaces {
        wgmma::pin(s.0.as_flattened_mut());
    }
    wgmma::fence();
    // A tile is whole panels wide, and what lies past the head is zeros.
    let head_bytes = K::CONFIG.head_dim * if K::CONFIG.has_8_bit_mma { 1 } else { 2 };
    for byte in (0..Keys::<K, SLAB>::ROW_BYTES.min(head_bytes)).step_by(STEP_BYTES as usize) {
        let (q, k) = (q.descriptor(0, slab_start(SLAB) + byte), k.descriptor(0, byte));
        // SAFETY: fenced above, and the caller waits.
        unsafe {
            match replaces && byte == 0 {
                true => s.0.mma_ss::<0>(operands, q, k),
                false => s.0.mma_ss::<1>(operands, q, k),
            }
        }
    }
    wgmma::commit();
}
