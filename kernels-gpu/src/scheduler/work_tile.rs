//! The unit of work that a scheduler hands out.

use fmha_abi::StreamK;

use crate::attention::bias::OnDemand;
use crate::attention::pack_gqa::{RowBlock, ThreadRows};
use crate::attention::score_mod::ScoreMod;
use crate::kernel::{Kernel, Params, TensorMaps};
use crate::kv::load::TileLoad;
use crate::kv::paging::SequenceKeys;
use crate::kv::{format, top_k};

/// What a CTA does in one go: a row block against a run of KV tiles.
#[derive(Clone, Copy)]
pub struct WorkTile {
    pub(super) rows: RowBlock,
    pub(super) keys: SequenceKeys,
    /// The first and the end of a range of `keys.tiles`.
    pub(super) tiles: [u32; 2],
    pub(super) split: Split,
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

    /// How many KV tiles it has.
    pub fn kv_tiles(&self) -> u32 {
        self.tiles[1] - self.tiles[0]
    }

    /// The first key of KV tile `n`, or its first column in a sparse kernel.
    pub fn first_key<K: Kernel>(&self, n: u32) -> u32 {
        self.keys.tiles.position(self.tiles[0] + n) * K::CONFIG.keys
    }

    /// Whether the sequence sees every key of that tile.
    pub fn is_whole<K: Kernel>(&self, n: u32) -> bool {
        self.keys.visible().covers(self.first_key::<K>(n), K::CONFIG.keys)
    }

    /// The load of that tile's keys.
    pub fn load<'a, K: Kernel>(
        &'a self,
        params: &'a Params,
        maps: TensorMaps,
        n: u32,
    ) -> TileLoad<'a, K> {
        TileLoad::keys(params, maps, self.rows, &self.keys, self.first_key::<K>(n))
    }

    /// Its rows, as this thread sees them.
    pub fn thread_rows<'a, K: Kernel>(&self, params: &'a Params) -> ThreadRows<'a, K> {
        self.keys.thread_rows(params, self.rows)
    }

    /// What turns their `Q K^T` into scores.
    pub fn score_mod<'a, K: Kernel>(&self, params: &'a Params) -> ScoreMod<'a, K> {
        let scale = format::score_scale::<K>(params, self.rows);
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

    /// The workspace counter of those that are done.
    pub fn counter(self) -> u32 {
        self.counter
    }

    /// Which partial result in the workspace is that of split `index`.
    pub fn partial(self, stream_k: &StreamK, index: u32) -> u32 {
        let cohort_size = stream_k.cohort_size.get();
        let (first, stride) = match stream_k.max_splits {
            // A cluster continues at most one row block and leaves at most one unfinished: two partials.
            0 if index == 0 => (self.counter + stream_k.cohorts.get() * cohort_size, 0),
            0 => (self.counter, cohort_size),
            splits => (self.counter * splits, 1),
        };
        first + index * stride
    }
}
