//! The unit of work that a scheduler hands out.

use fmha_abi::StreamK;

use crate::attention::bias::OnDemand;
use crate::attention::pack_gqa::{RowBlock, ThreadRows};
use crate::attention::score_mod::ScoreMod;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::load::TileLoad;
use crate::kv::paging::SequenceKeys;
use crate::kv::tile_list::TileList;
use crate::kv::{scale, top_k};

/// What a CTA does in one go: a row block against a run of KV tiles.
#[derive(Clone, Copy)]
pub struct WorkTile {
    pub(super) rows: RowBlock,
    pub(super) keys: SequenceKeys,
    /// The first and the end of a range of `keys.tiles`.
    pub(super) tiles: [u32; 2],
    pub(super) split: Split,
    pub(super) list: TileList,
}

impl WorkTile {
    /// Its queries.
    pub fn rows(&self) -> RowBlock {
        self.rows
    }

    /// Its place among the splits of its row block.
    pub fn split(&self) -> Split {
        self.split
    }

    /// Under the persistent scheduler, that is all that the consumers are told of it.
    pub fn partial(&self) -> PartialNumber {
        PartialNumber(self.split.counter)
    }

    /// How many KV tiles it has.
    pub fn kv_tiles(&self) -> u32 {
        self.tiles[1] - self.tiles[0]
    }

    /// The first key of KV tile `n`, or its first column in a sparse kernel.
    pub fn first_key<K: Kernel>(&self, params: &Params, n: u32) -> u32 {
        let position = self.keys.tiles.position(self.tiles[0] + n);
        let is_listed = TileList::is_on::<K>(params);
        (if is_listed { self.list.get(params, position) } else { position }) * K::CONFIG.keys
    }

    /// Whether the sequence sees every key of that tile.
    pub fn is_whole<K: Kernel>(&self, params: &Params, n: u32) -> bool {
        self.keys.visible().covers(self.first_key::<K>(params, n), K::CONFIG.keys)
    }

    /// The load of that tile's keys.
    pub fn load<'a, K: Kernel>(
        &'a self,
        params: &'a Params,
        maps: TensorMaps,
        n: u32,
    ) -> TileLoad<'a, K> {
        TileLoad::keys(params, maps, self.rows, &self.keys, self.first_key::<K>(params, n))
    }

    /// Its rows, as this thread sees them.
    pub fn thread_rows<'a, K: Kernel>(&self, params: &'a Params) -> ThreadRows<'a, K> {
        self.keys.thread_rows(params, self.rows)
    }

    /// What turns their `Q K^T` into scores.
    pub fn score_mod<'a, K: Kernel>(&self, params: &'a Params) -> ScoreMod<'a, K> {
        let scale = scale::score_scale::<K>(params, self.rows);
        ScoreMod::new(self.thread_rows(params), self.keys.unmasked, scale)
    }

    /// Their bias and mask from `first_key` on. In a sparse kernel this reads the list, so it is best
    /// called while an MMA runs.
    pub fn bias_and_mask<'a, K: Kernel>(
        &self,
        params: &'a Params,
        first_key: u32,
    ) -> OnDemand<'a, K> {
        let rows = self.thread_rows(params);
        OnDemand::new(rows, first_key, top_k::column_keys(rows, first_key))
    }
}

/// The number of a work tile's partial result, if it has one. The main loop has a register for only one word.
#[derive(Clone, Copy)]
pub struct PartialNumber(u32);

impl PartialNumber {
    /// As an option.
    pub fn get(self) -> Option<u32> {
        self.0.checked_sub(1)
    }
}

/// Where the splits of a row block meet.
#[derive(Clone, Copy)]
pub struct Split {
    pub(super) index: u32,
    pub(super) count: u32,
    pub(super) counter: u32,
}

impl Split {
    /// A row block that is not split.
    pub(super) const NONE: Self = Self { index: 0, count: 0, counter: 0 };

    /// One of the persistent scheduler's, in the form that [`WorkTile::partial`] reads.
    pub(super) fn for_consumers(self) -> Self {
        let counter = if self.count > 1 { self.counter + self.index + 1 } else { 0 };
        Self { counter, ..Self::NONE }
    }

    /// The splits that stream-K's shares made, as read back from the workspace. Whatever the two numbers
    /// are, their partials lie within it.
    pub fn clamped(stream_k: &StreamK, count: u32, counter: u32) -> Self {
        let (cohorts, cohort_size) = (stream_k.cohorts.get(), stream_k.cohort_size.get());
        let count = count.min(cohorts);
        Self { index: 0, count, counter: counter.min((cohorts - count + 1) * cohort_size - 1) }
    }

    /// This split's number.
    pub fn index(self) -> u32 {
        self.index
    }

    /// How many there are.
    pub fn count(self) -> u32 {
        self.count
    }

    /// Under stream-K, the workspace counter of those that are done. Under the persistent scheduler, the
    /// partial result of the first, which the others' follow.
    pub fn counter(self) -> u32 {
        self.counter
    }
}
