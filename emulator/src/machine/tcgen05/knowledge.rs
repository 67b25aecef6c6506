//! What each warp has been told of the others' work on tensor memory, as vector clocks.
//!
//! A warp numbers its loads, its stores and its MMAs. How far those have got travels with its
//! arrivals at barriers, to the warps that wait there.

use std::collections::HashMap;

use crate::memory::SharedPlace;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Load,
    Store,
    Mma,
}

/// One asynchronous instruction.
#[derive(Clone, Copy)]
pub struct Event {
    /// The place of its warp in the block, or in the pair.
    pub warp: usize,
    pub kind: Kind,
    serial: u32,
}

/// The steps by which an event comes to be ordered before what some warp does next.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Unheard,
    Issued,
    /// Its own warp has waited for it.
    Complete,
    /// Its own warp has run `fence::before_thread_sync` since, or a commit for it has arrived.
    Released,
    /// The warp that has heard so has run `fence::after_thread_sync` since.
    Ordered,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Channel {
    Barrier {
        block: usize,
        id: usize,
    },
    ClusterBarrier,
    /// The phases of one parity. While a wait for that parity succeeds, all of them are complete.
    Mbarrier {
        place: SharedPlace,
        parity: u32,
    },
}

/// How many events of one warp and kind have reached each stage.
#[derive(Clone, Copy, Default)]
struct Counts {
    issued: u32,
    complete: u32,
    released: u32,
}

/// By warp and kind.
#[derive(Clone)]
pub struct Clock(Vec<[Counts; 3]>);

impl Clock {
    fn merge(&mut self, other: &Self) {
        for (own, other) in self.0.as_flattened_mut().iter_mut().zip(other.0.as_flattened()) {
            own.issued = own.issued.max(other.issued);
            own.complete = own.complete.max(other.complete);
            own.released = own.released.max(other.released);
        }
    }

    fn of(&mut self, warp: usize, kind: Kind) -> &mut Counts {
        &mut self.0[warp][kind as usize]
    }
}

pub struct Knowledge {
    /// By warp: all that it has heard, and what it had heard at its last `fence::after_thread_sync`.
    heard: Vec<Clock>,
    fenced: Vec<Clock>,
    channels: HashMap<Channel, Clock>,
    /// Without them, every barrier stands for both fences.
    explicit_fences: bool,
    /// Until something is issued there is nothing to tell, which keeps Hopper's barriers cheap.
    any_issued: bool,
}

impl Knowledge {
    pub fn new(warps: usize, explicit_fences: bool) -> Self {
        let clocks = vec![Clock(vec![Default::default(); warps]); warps];
        let channels = HashMap::new();
        Self { heard: clocks.clone(), fenced: clocks, channels, explicit_fences, any_issued: false }
    }

    pub fn issue(&mut self, warp: usize, kind: Kind) -> Event {
        self.any_issued = true;
        let counts = self.heard[warp].of(warp, kind);
        counts.issued += 1;
        Event { warp, kind, serial: counts.issued }
    }

    pub fn wait(&mut self, warp: usize, kind: Kind) {
        let counts = self.heard[warp].of(warp, kind);
        counts.complete = counts.issued;
    }

    pub fn fence_before_sync(&mut self, warp: usize) {
        for counts in &mut self.heard[warp].0[warp] {
            counts.released = counts.complete;
        }
    }

    pub fn fence_after_sync(&mut self, warp: usize) {
        self.fenced[warp].merge(&self.heard[warp]);
    }

    /// What the arrival of a commit will tell. Its own warp does not know that much yet.
    pub fn commit(&mut self, warp: usize, covers_mmas: bool) -> Clock {
        self.fence_before_sync(warp);
        let mut news = self.heard[warp].clone();
        if covers_mmas {
            let counts = news.of(warp, Kind::Mma);
            (counts.complete, counts.released) = (counts.issued, counts.issued);
        }
        news
    }

    pub fn announce(&mut self, news: &Clock, channel: Channel) {
        publish(&mut self.channels, news, channel);
    }

    pub fn arrive(&mut self, warp: usize, channel: Channel) {
        if !self.any_issued {
            return;
        }
        if !self.explicit_fences {
            self.fence_before_sync(warp);
        }
        publish(&mut self.channels, &self.heard[warp], channel);
    }

    pub fn observe(&mut self, warp: usize, channel: Channel) {
        let Some(news) = self.channels.get(&channel) else { return };
        self.heard[warp].merge(news);
        if !self.explicit_fences {
            self.fence_after_sync(warp);
        }
    }

    /// How far `event` has got, in the eyes of `warp`.
    pub fn stage(&self, warp: usize, event: Event) -> Stage {
        let counts = |clocks: &[Clock]| clocks[warp].0[event.warp][event.kind as usize];
        let (heard, fenced) = (counts(&self.heard), counts(&self.fenced));
        // A warp's own loads and stores need the wait and no fence.
        let own_transfer = event.warp == warp && event.kind != Kind::Mma;
        let ordered = if own_transfer { heard.complete } else { fenced.released };
        let reached = [
            (ordered, Stage::Ordered),
            (heard.released, Stage::Released),
            (heard.complete, Stage::Complete),
            (heard.issued, Stage::Issued),
        ];
        let furthest = reached.into_iter().find(|&(count, _)| count >= event.serial);
        furthest.map_or(Stage::Unheard, |(_, stage)| stage)
    }
}

fn publish(channels: &mut HashMap<Channel, Clock>, news: &Clock, channel: Channel) {
    channels.entry(channel).and_modify(|told| told.merge(news)).or_insert_with(|| news.clone());
}
