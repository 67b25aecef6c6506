//! Packs a mask of bytes into bits, on the device.

use std::ffi::c_void;

use fmha_abi::Job;
use fmha_driver::Kernel;

use crate::element::Kind;
use crate::problem::{Operand, POSITION_BITS, below};
use crate::{Device, Result, StreamRef, View, ViewMut, dispatch};

/// No device holds the bytes of more words.
const WORD_COUNT_BITS: u32 = 40;

/// Turns a mask with a byte for each key, such as a framework's tensor of bools, into the words that
/// [`Problem::with_mask`](crate::Problem::with_mask) declares. Made by [`Device::mask_packer`].
///
/// A run is one launch and needs no workspace, so a CUDA graph can capture it.
///
/// ```no_run
/// # let device = fmha::Device::cuda(0)?;
/// # let stream = device.stream()?;
/// let bools = device.upload::<u8>(&[1, 0, 0, 1, 1, 0])?;
/// let mut words = device.zeros::<u32>(2)?;
/// device.mask_packer()?.run(&stream, &bools, &mut words, 2, 3)?;
/// assert_eq!(words.to_vec()?, [0b001, 0b011]);
/// # Ok::<(), fmha::Error>(())
/// ```
#[derive(Debug)]
pub struct MaskPacker {
    device: Device,
    kernel: Kernel,
}

impl MaskPacker {
    pub(crate) fn new(device: &Device) -> Result<Self> {
        Ok(Self { device: device.clone(), kernel: device.load(Job::PackMask)? })
    }

    /// Queues the packing on `stream`, after checking each tensor's type, size and device.
    ///
    /// `bools` is u8 `[rows, keys]`, where anything but zero is a visible key. `words` is u32 or i32
    /// `[rows, ceil(keys / 32)]`, and its spare bits become zero. Neither has gaps.
    pub fn run<'a, 'b, 'c>(
        &self,
        stream: impl Into<StreamRef<'a>>,
        bools: impl Into<View<'b>>,
        words: impl Into<ViewMut<'c>>,
        rows: usize,
        keys: usize,
    ) -> Result<()> {
        let stream = stream.into();
        self.device.check_owns("stream", stream.origin)?;
        let [wanted_bools, wanted_words] = operands(rows, keys)?;
        let views @ [bools, words] = [bools.into(), words.into().0];
        let bools = bools.checked_address(&self.device, &wanted_bools)?;
        let words = words.checked_address(&self.device, &wanted_words)?;
        // SAFETY: the stream and both tensors belong to this context, each is large enough, and the
        // words are borrowed exclusively. Freeing a buffer waits for the work that uses it.
        stream.launch_using(views, || unsafe {
            self.run_raw(stream.as_raw(), bools, words, rows, keys)
        })
    }

    /// [`MaskPacker::run`] for a `CUstream` and device addresses.
    ///
    /// # Safety
    /// - `stream` is a live stream of the device's context.
    /// - `bools` and `words` are separate memory of that context. Each holds `rows` rows, and stays
    ///   allocated until the work is done.
    pub unsafe fn run_raw(
        &self,
        stream: *mut c_void,
        bools: u64,
        words: u64,
        rows: usize,
        keys: usize,
    ) -> Result<()> {
        let [wanted_bools, wanted_words] = operands(rows, keys)?;
        wanted_bools.check_address(bools)?;
        wanted_words.check_address(words)?;
        if rows == 0 || keys == 0 {
            return Ok(());
        }
        let stream = fmha_driver::Stream(stream.expose_provenance());
        // SAFETY: the caller's promises. The kernel is the packer, and the counts are in range.
        unsafe { dispatch::pack_mask(&self.device, self.kernel, stream, bools, words, rows, keys) }
    }
}

/// What a run asks of its bools and its words.
fn operands(rows: usize, keys: usize) -> Result<[Operand; 2]> {
    below("keys", keys, POSITION_BITS)?;
    let words = rows.saturating_mul(keys.div_ceil(u32::BITS as usize));
    below("rows * ceil(keys / 32)", words, WORD_COUNT_BITS)?;
    Ok([
        Operand::required("bools", Kind::U8, rows * keys),
        Operand::required("words", Kind::U32, words),
    ])
}
