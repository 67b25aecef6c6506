//! Instructions that pass values between the lanes of a warp.

use super::{Decoder, Result, not_emulated};
use crate::program::{Collective, Operation, Synchronize};
use crate::registers::{LANES, Mask, Registers, first_lane, lanes_of, per_lane};
use crate::simd::vectorized;

#[derive(Clone, Copy)]
enum Shuffle {
    Up,
    Down,
    Butterfly,
    Index,
}

impl Shuffle {
    /// The lane that `lane` reads, or `None` if that is out of range and it keeps its own value.
    #[inline(always)]
    fn source(self, lane: usize, operand: u32, bounds: u32) -> Option<usize> {
        let (lane, operand) = (lane as u32, operand & 31);
        let (clamp, segment) = (bounds & 31, bounds >> 8 & 31);
        let limit = lane & segment | clamp & !segment;
        let source = match self {
            Self::Up => lane.checked_sub(operand).filter(|&source| source >= limit),
            Self::Down => Some(lane + operand).filter(|&source| source <= limit),
            Self::Butterfly => Some(lane ^ operand).filter(|&source| source <= limit),
            Self::Index => Some(lane & segment | operand & !segment).filter(|&at| at <= limit),
        };
        source.map(|source| source as usize)
    }
}

impl Decoder<'_, '_> {
    /// Takes the member mask, which is always the last operand.
    pub(super) fn with_members(&mut self, action: Collective) -> Result<Operation> {
        Ok(Synchronize::Collective { members: Some(self.source::<u32>()?), action }.into())
    }

    fn exchange(
        &mut self,
        work: impl Fn(&mut Registers, Mask) + Send + Sync + 'static,
    ) -> Result<Operation> {
        self.modifiers.require(&["sync"])?;
        self.with_members(Collective::Exchange(Box::new(move |registers, mask| {
            vectorized(
                #[inline(always)]
                || work(registers, mask),
            );
        })))
    }

    pub(super) fn shuffle(&mut self) -> Result<Operation> {
        self.modifiers.require(&["b32"])?;
        let mode = match self.modifiers.take_any(&["up", "down", "bfly", "idx"]) {
            Some("up") => Shuffle::Up,
            Some("down") => Shuffle::Down,
            Some("bfly") => Shuffle::Butterfly,
            Some(_) => Shuffle::Index,
            None => return not_emulated(),
        };
        let (destination, in_range) = self.destination_and_predicate()?;
        let (value, operand, bounds) =
            (self.source::<u32>()?, self.source::<u32>()?, self.source::<u32>()?);
        self.exchange(
            #[inline(always)]
            move |registers, mask| {
                let (operands, bounds) = (*registers.words(operand), *registers.words(bounds));
                let source = |lane| mode.source(lane, operands[lane], bounds[lane]);
                // What a lane outside the mask gives is undefined: NaN makes a use of it show.
                let values = registers.words(value);
                let values = per_lane(|lane| if mask >> lane & 1 == 1 { values[lane] } else { !0 });
                let shuffled = per_lane(|lane| values[source(lane).unwrap_or(lane) % LANES]);
                registers.write(destination, shuffled, mask);
                if let Some(in_range) = in_range {
                    registers.write(in_range, per_lane(|lane| source(lane).is_some()), mask);
                }
            },
        )
    }

    pub(super) fn vote(&mut self) -> Result<Operation> {
        self.modifiers.take_any(&["pred", "b32"]);
        let outcome: fn(Mask, Mask) -> u32 =
            match self.modifiers.take_any(&["all", "any", "uni", "ballot"]) {
                Some("all") => |ayes, voters| (ayes == voters).into(),
                Some("any") => |ayes, _| (ayes != 0).into(),
                Some("uni") => |ayes, voters| (ayes == 0 || ayes == voters).into(),
                Some(_) => |ayes, _| ayes,
                None => return not_emulated(),
            };
        let (destination, vote) = (self.destination::<u32>()?, self.predicate()?);
        self.exchange(move |registers, mask| {
            let result = outcome(vote.lanes(registers) & mask, mask);
            registers.write(destination, [result; LANES], mask);
        })
    }

    pub(super) fn reduce(&mut self) -> Result<Operation> {
        let ty = self.modifiers.take_last()?;
        let name = self.modifiers.take_any(&["add", "min", "max", "and", "or", "xor"]);
        let combine: fn(u32, u32) -> u32 = match (name, ty) {
            (Some("add"), "u32" | "s32") => u32::wrapping_add,
            (Some("min"), "u32") => u32::min,
            (Some("max"), "u32") => u32::max,
            (Some("min"), "s32") => |a, b| (a as i32).min(b as i32) as u32,
            (Some("max"), "s32") => |a, b| (a as i32).max(b as i32) as u32,
            (Some("and"), "b32") => |a, b| a & b,
            (Some("or"), "b32") => |a, b| a | b,
            (Some("xor"), "b32") => |a, b| a ^ b,
            _ => return not_emulated(),
        };
        let (destination, source) = (self.destination::<u32>()?, self.source::<u32>()?);
        self.exchange(move |registers, mask| {
            let values = registers.words(source);
            let result = lanes_of(mask).map(|lane| values[lane]).reduce(combine);
            registers.write(destination, [result.unwrap_or_default(); LANES], mask);
        })
    }

    pub(super) fn elect(&mut self) -> Result<Operation> {
        let (leader_id, Some(is_leader)) = self.destination_and_predicate()? else {
            return Err("the predicate is missing".into());
        };
        self.exchange(move |registers, mask| {
            let leader = first_lane(mask);
            registers.write(leader_id, [leader as u32; LANES], mask);
            registers.write(is_leader, per_lane(|lane| lane == leader), mask);
        })
    }
}
