//! Loads, stores, atomics and cache hints.

use super::modifiers::Integer;
use super::{Decoder, Result, not_emulated};
use crate::program::{Address, Atomic, Operation, Register, Space, Transfer};

impl Decoder<'_, '_> {
    pub(super) fn load(&mut self) -> Result<Operation> {
        self.modifiers.take("nc");
        let (space, ty) = self.access_modifiers()?;
        let elements = self.elements()?.iter();
        let elements = elements.map(|element| self.as_destination(element, ty.bits == 64));
        let elements = elements.collect::<Result<_>>()?;
        let address = self.address(space)?;
        Ok(Operation::Load(self.transfer(address, ty, elements)?))
    }

    pub(super) fn store(&mut self) -> Result<Operation> {
        let (space, ty) = self.access_modifiers()?;
        let address = self.address(space)?;
        let elements = self.elements()?.iter();
        let elements = elements.map(|element| self.as_source(element, ty.bits == 64));
        let elements = elements.collect::<Result<_>>()?;
        let transfer = self.transfer(address, ty, elements)?;
        if self.modifiers.take("async") {
            self.modifiers.require(&["mbarrier::complete_tx::bytes"])?;
            return Ok(Operation::AsyncStore(transfer, self.address(space)?));
        }
        Ok(Operation::Store(transfer))
    }

    fn access_modifiers(&mut self) -> Result<(Space, Integer)> {
        self.modifiers.drop_ordering();
        self.skip_cache_policy()?;
        Ok((self.modifiers.space(), self.modifiers.bit_type()?))
    }

    fn transfer(
        &mut self,
        address: Address,
        ty: Integer,
        elements: Box<[Register]>,
    ) -> Result<Box<Transfer>> {
        let element_bytes = ty.bits as usize / 8;
        match (self.modifiers.take_any(&["v2", "v4"]), elements.len(), element_bytes) {
            (None, 1, _) | (Some("v2"), 2, _) | (Some("v4"), 4, ..=4) => {
                Ok(Box::new(Transfer { address, element_bytes, signed: ty.signed, elements }))
            }
            _ => Err("the vector has the wrong length".into()),
        }
    }

    pub(super) fn atomic(&mut self, returns_old_value: bool) -> Result<Operation> {
        self.modifiers.drop_ordering();
        self.skip_cache_policy()?;
        let space = self.modifiers.space();
        let ty = self.modifiers.take_last()?;
        let update: fn(u64, u64) -> u64 = match (self.modifiers.take_last()?, ty) {
            ("add", "u32" | "s32" | "u64") => u64::wrapping_add,
            ("inc", "u32") => |old, limit| if old >= limit { 0 } else { old + 1 },
            ("exch", "b32") => |_, new| new,
            _ => return not_emulated(),
        };
        let (wide, bytes) = if ty == "u64" { (true, 8) } else { (false, 4) };
        let old_value = returns_old_value
            .then(|| self.next().and_then(|it| self.as_destination(it, wide)))
            .transpose()?;
        let address = self.address(space)?;
        let operand = self.next().and_then(|it| self.as_source(it, wide))?;
        Ok(Operation::Atomic(Box::new(Atomic { address, bytes, update, operand, old_value })))
    }

    /// A prefetch never faults, whatever its address.
    pub(super) fn prefetch(&mut self) -> Result<Operation> {
        self.modifiers.take_any(&["tensormap", "L1", "L2"]);
        self.skip_cache_policy()?;
        let space = self.modifiers.space();
        self.address(space)?;
        Ok(Operation::Nothing)
    }

    /// Nothing looks at a cache policy, so it needs no value.
    pub(super) fn create_policy(&mut self) -> Result<Operation> {
        self.modifiers.require(&["fractional", "b64"])?;
        self.modifiers.drop_cache_hints();
        self.destination::<u64>()?;
        self.source_or(0)?;
        Ok(Operation::Nothing)
    }
}
