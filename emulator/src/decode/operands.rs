//! Takes a statement's operands from left to right, and notes which rows it reads and writes.

use super::{Decoder, Result};
use crate::program::{Address, Predicate, Register, Space, Use};
use crate::registers::{Row, Value};
use crate::syntax::Operand;

impl<'a> Decoder<'a, '_> {
    pub(super) fn next(&mut self) -> Result<&'a Operand<'a>> {
        self.operands.split_off_first().ok_or_else(|| "an operand is missing".into())
    }

    /// The members of a vector, or a scalar as a vector of one.
    pub(super) fn elements(&mut self) -> Result<&'a [Operand<'a>]> {
        Ok(match self.next()? {
            Operand::Vector(elements) => elements,
            scalar => std::slice::from_ref(scalar),
        })
    }

    pub(super) fn source<T: Value>(&mut self) -> Result<Row> {
        let operand = self.next()?;
        Ok(self.as_source(operand, T::WIDE)?.row)
    }

    /// A last operand that may be left out.
    pub(super) fn source_or(&mut self, default: u64) -> Result<Row> {
        if self.operands.is_empty() { Ok(self.constant(default)) } else { self.source::<u32>() }
    }

    pub(super) fn destination<T: Value>(&mut self) -> Result<Row> {
        let operand = self.next()?;
        self.as_exact_destination::<T>(operand)
    }

    /// The destinations `d|p` or just `d`.
    pub(super) fn destination_and_predicate(&mut self) -> Result<(Row, Option<Row>)> {
        match self.next()? {
            Operand::Pair(value, predicate) => Ok((
                self.as_exact_destination::<u32>(&Operand::Name(value))?,
                Some(self.as_exact_destination::<bool>(&Operand::Name(predicate))?),
            )),
            value => Ok((self.as_exact_destination::<u32>(value)?, None)),
        }
    }

    pub(super) fn predicate(&mut self) -> Result<Predicate> {
        let operand = self.next()?;
        self.as_predicate(operand)
    }

    pub(super) fn immediate(&mut self) -> Result<u64> {
        match self.next()? {
            Operand::Number(value) => Ok(*value),
            other => Err(format!("expected a number, found {other:?}")),
        }
    }

    pub(super) fn constant(&mut self, value: u64) -> Row {
        self.names.constant(value, false).row
    }

    pub(super) fn label(&mut self) -> Result<usize> {
        match self.next()? {
            Operand::Name(name) => self.names.label(self.statement.scope, name),
            other => Err(format!("expected a label, found {other:?}")),
        }
    }

    pub(super) fn address(&mut self, space: Space) -> Result<Address> {
        Ok(self.tensor_address(space, 0)?.0)
    }

    pub(super) fn tensor_address(
        &mut self,
        space: Space,
        rank: usize,
    ) -> Result<(Address, Vec<Row>)> {
        match self.next()? {
            Operand::Address { base, offset, coordinates } if coordinates.len() == rank => {
                let address =
                    Address { space, base: self.as_source(base, false)?, offset: *offset };
                Ok((address, self.as_sources(coordinates)?))
            }
            _ => Err(format!("expected an address with {rank} coordinates")),
        }
    }

    pub(super) fn skip_cache_policy(&mut self) -> Result<()> {
        if self.modifiers.drop_cache_hints() {
            let policy = self.operands.split_off_last().ok_or("the cache policy is missing")?;
            self.as_source(policy, true)?;
        }
        Ok(())
    }

    /// A value with at least as many bits as `wide` asks for.
    pub(super) fn as_source(&mut self, operand: &Operand<'a>, wide: bool) -> Result<Register> {
        let register = match operand {
            Operand::Name(name) => self.names.value(self.statement.scope, name)?,
            Operand::Number(bits) => self.names.constant(*bits, wide),
            other => return Err(format!("expected a value, found {other:?}")),
        };
        self.record(operand, register, wide, false)
    }

    pub(super) fn as_sources(&mut self, operands: &[Operand<'a>]) -> Result<Vec<Row>> {
        operands.iter().map(|operand| Ok(self.as_source(operand, false)?.row)).collect()
    }

    /// A register with at least as many bits as `wide` asks for.
    pub(super) fn as_destination(&mut self, operand: &Operand<'a>, wide: bool) -> Result<Register> {
        let register = match operand {
            Operand::Name("_") => Some(self.names.sink(wide)),
            Operand::Name(name) => self.names.register(self.statement.scope, name, true),
            _ => None,
        };
        let register = register.ok_or_else(|| format!("{operand:?} is not a declared register"))?;
        self.record(operand, register, wide, true)
    }

    pub(super) fn as_exact_destination<T: Value>(&mut self, operand: &Operand<'a>) -> Result<Row> {
        match self.as_destination(operand, T::WIDE)? {
            register if register.wide == T::WIDE => Ok(register.row),
            _ => Err(format!("{operand:?} is wider than the result")),
        }
    }

    pub(super) fn as_predicate(&mut self, operand: &Operand<'a>) -> Result<Predicate> {
        let (plain, negated) = match operand {
            Operand::Negated(name) => (&Operand::Name(name), true),
            plain => (plain, false),
        };
        Ok(Predicate { row: self.as_source(plain, false)?.row, negated })
    }

    fn record(
        &mut self,
        operand: &Operand,
        register: Register,
        wide: bool,
        written: bool,
    ) -> Result<Register> {
        if wide && !register.wide {
            return Err(format!("{operand:?} does not have 64 bits"));
        }
        self.uses.push(Use { row: register.row, written });
        Ok(register)
    }
}
