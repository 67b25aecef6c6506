//! Asynchronous copies: TMA and `cp.async`.

use super::{Decoder, Result, not_emulated};
use crate::program::{AsyncCopy, Operation, PeerCopy, Space, Synchronize, TensorCopy};
use crate::syntax::Operand;

impl Decoder<'_, '_> {
    pub(super) fn copy(&mut self) -> Result<Operation> {
        self.modifiers.require(&["async"])?;
        self.skip_cache_policy()?;
        match self.modifiers.take_any(&["bulk", "mbarrier", "wait_all"]) {
            Some("bulk") if self.modifiers.take("prefetch") => self.bulk_prefetch(),
            Some("bulk") if self.modifiers.take("tensor") => self.tensor_copy(),
            Some("bulk") => self.peer_copy(),
            Some("mbarrier") => {
                self.modifiers.require(&["arrive", "b64"])?;
                let increment = !self.modifiers.take("noinc");
                let space = self.modifiers.space();
                Ok(Synchronize::AsyncArrive { mbarrier: self.address(space)?, increment }.into())
            }
            Some(_) => Ok(Synchronize::AsyncWaitAll.into()),
            None => self.async_copy(),
        }
    }

    fn bulk_prefetch(&mut self) -> Result<Operation> {
        self.modifiers.require(&["L2", "global"])?;
        if self.modifiers.take("tensor") {
            let rank = self.tensor_rank()?;
            let (map, _) = self.tensor_address(Space::Generic, rank)?;
            return Ok(Operation::TensorPrefetch { map, rank });
        }
        self.address(Space::Global)?;
        self.source::<u32>()?;
        Ok(Operation::Nothing)
    }

    fn tensor_copy(&mut self) -> Result<Operation> {
        self.modifiers.require(&["mbarrier::complete_tx::bytes"])?;
        let rank = self.tensor_rank()?;
        let space = self.shared_from_global()?;
        let destination = self.address(space)?;
        let (map, coordinates) = self.tensor_address(Space::Generic, rank)?;
        let mbarrier = self.address(space)?;
        Ok(Operation::TensorCopy(Box::new(TensorCopy { destination, map, coordinates, mbarrier })))
    }

    fn peer_copy(&mut self) -> Result<Operation> {
        self.modifiers.require(&["mbarrier::complete_tx::bytes"])?;
        let (Space::Cluster, Space::Shared) = (self.modifiers.space(), self.modifiers.space())
        else {
            return not_emulated();
        };
        Ok(Operation::PeerCopy(Box::new(PeerCopy {
            destination: self.address(Space::Cluster)?,
            source: self.address(Space::Shared)?,
            bytes: self.source::<u32>()?,
            mbarrier: self.address(Space::Cluster)?,
        })))
    }

    fn tensor_rank(&mut self) -> Result<usize> {
        self.modifiers.take("tile");
        let ranks = ["1d", "2d", "3d", "4d", "5d"];
        let index = self.modifiers.take_with(|word| ranks.iter().position(|rank| *rank == word));
        index.map_or_else(not_emulated, |index| Ok(index + 1))
    }

    fn async_copy(&mut self) -> Result<Operation> {
        let space = self.shared_from_global()?;
        let (destination, source) = (self.address(space)?, self.address(Space::Global)?);
        let bytes @ (4 | 8 | 16) = self.immediate()? else {
            return Err("it copies 4, 8 or 16 bytes".into());
        };
        let is_predicate = matches!(self.operands, [Operand::Name(name), ..] if self.names.is_predicate(self.statement.scope, name));
        let ignores_source = is_predicate.then(|| self.predicate()).transpose()?;
        let source_bytes = self.source_or(bytes)?;
        let copy =
            AsyncCopy { destination, source, bytes: bytes as usize, source_bytes, ignores_source };
        Ok(Operation::AsyncCopy(Box::new(copy)))
    }

    fn shared_from_global(&mut self) -> Result<Space> {
        match (self.modifiers.space(), self.modifiers.space()) {
            (destination @ (Space::Shared | Space::Cluster), Space::Global) => Ok(destination),
            _ => not_emulated(),
        }
    }
}
