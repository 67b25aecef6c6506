//! Barriers and fences.

use super::{Decoder, Result, not_emulated};
use crate::program::{
    Barrier, BarrierReduction, Collective, MbarrierAction, Operation, Synchronize,
};

/// An instruction that every lane of the warp has to reach.
pub fn aligned(action: Collective) -> Operation {
    Synchronize::Collective { members: None, action }.into()
}

impl Decoder<'_, '_> {
    pub(super) fn mbarrier(&mut self) -> Result<Operation> {
        self.modifiers.require(&["b64"])?;
        self.modifiers.drop_ordering();
        let space = self.modifiers.space();
        if let Some(wait) = self.modifiers.take_any(&["try_wait", "test_wait"]) {
            self.modifiers.require(&["parity"])?;
            let done = self.destination::<bool>()?;
            let (address, parity) = (self.address(space)?, self.source::<u32>()?);
            // The time limit does not matter, as the wait lasts until it succeeds.
            self.source_or(0)?;
            return Ok(Synchronize::MbarrierWait {
                address,
                parity,
                done,
                polls: wait == "test_wait",
            }
            .into());
        }
        let arrives = self.modifiers.take("arrive");
        if arrives {
            // Only a wait without `.parity`, which is refused, could use the state it returns.
            self.destination::<u64>()?;
        }
        let address = self.address(space)?;
        let action = if self.modifiers.take("expect_tx") {
            MbarrierAction::Update {
                bytes: self.source::<u32>()?,
                count: self.constant(arrives.into()),
            }
        } else if arrives {
            MbarrierAction::Update { bytes: self.constant(0), count: self.source_or(1)? }
        } else if self.modifiers.take("init") {
            MbarrierAction::Init { count: self.source::<u32>()? }
        } else if self.modifiers.take("inval") {
            MbarrierAction::Invalidate
        } else {
            return not_emulated();
        };
        Ok(Synchronize::Mbarrier(address, action).into())
    }

    pub(super) fn barrier(&mut self) -> Result<Operation> {
        let scope = self.modifiers.take_any(&["warp", "cta", "cluster"]);
        self.modifiers.take("aligned");
        self.modifiers.drop_ordering();
        let action = match (scope, self.modifiers.take_any(&["sync", "arrive", "wait", "red"])) {
            (Some("warp"), Some("sync")) => return self.with_members(Collective::Meet),
            (Some("cluster"), Some("arrive")) => Collective::ClusterArrive,
            (Some("cluster"), Some("wait")) => Collective::ClusterWait,
            (None | Some("cta"), Some(kind @ ("sync" | "arrive" | "red"))) => {
                Collective::Barrier(self.block_barrier(kind)?)
            }
            _ => return not_emulated(),
        };
        Ok(aligned(action))
    }

    fn block_barrier(&mut self, kind: &str) -> Result<Barrier> {
        let reduction = (kind == "red").then(|| self.barrier_reduction()).transpose()?;
        let id = self.source::<u32>()?;
        let counted = kind == "arrive" || !self.operands.is_empty();
        let threads = counted.then(|| self.source::<u32>()).transpose()?;
        Ok(Barrier { id, threads, waits: kind != "arrive", reduction })
    }

    fn barrier_reduction(&mut self) -> Result<BarrierReduction> {
        let ty = self.modifiers.take_last()?;
        let outcome: fn(u32, u32) -> u32 = match (self.modifiers.take_last()?, ty) {
            ("popc", "u32") => |ayes, _| ayes,
            ("or", "pred") => |ayes, _| (ayes != 0).into(),
            ("and", "pred") => |_, noes| (noes == 0).into(),
            _ => return not_emulated(),
        };
        let result = self.destination::<u32>()?;
        let vote = self.operands.split_off_last().ok_or("the predicate is missing")?;
        Ok(BarrierReduction { vote: self.as_predicate(vote)?, result, outcome })
    }

    pub(super) fn fence(&mut self) -> Result<Operation> {
        if self.modifiers.take("proxy") {
            self.modifiers.require(&["async"])?;
            let space = self.modifiers.take_any(&["global", "shared::cta", "shared::cluster"]);
            let covers_shared = space != Some("global");
            return Ok(if covers_shared { Operation::ProxyFence } else { Operation::Nothing });
        }
        self.modifiers.take("mbarrier_init");
        self.modifiers.drop_ordering();
        Ok(Operation::Nothing)
    }

    pub(super) fn grid_dependency(&mut self) -> Result<Operation> {
        match self.modifiers.take_last()? {
            "wait" => Ok(Operation::WaitForPriorGrid),
            "launch_dependents" => Ok(Operation::Nothing),
            _ => not_emulated(),
        }
    }

    pub(super) fn set_register_count(&mut self) -> Result<Operation> {
        self.modifiers.require(&["sync", "aligned", "u32"])?;
        self.modifiers.take_any(&["inc", "dec"]);
        match self.immediate()? {
            count @ 24..=256 if count % 8 == 0 => Ok(aligned(Collective::Meet)),
            count => Err(format!("{count} is not a multiple of 8 from 24 to 256")),
        }
    }
}
