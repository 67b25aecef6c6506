//! Blackwell's tensor-core instructions.

use super::sync::aligned;
use super::{Decoder, Result, not_emulated};
use crate::program::{
    Collective, Operation, Shape, Space, TensorAddress, TensorMma, TensorMmaInput, TensorTransfer,
    ThreadTensorWork, WarpTensorWork,
};
use crate::syntax::{Operand, Refusal, Statement};

/// The most registers that one load or store names.
const MAX_REGISTERS: usize = 128;

/// How many blocks share each MMA. All of a kernel's instructions must agree on that.
pub fn cta_group(statements: &[Statement]) -> std::result::Result<usize, Refusal> {
    let with = |group| statements.iter().find(|it| it.opcode.contains(group));
    match (with("cta_group::1"), with("cta_group::2")) {
        (Some(_), Some(second)) => Err(Refusal {
            line: second.line,
            reason: "a kernel cannot have both `.cta_group::1` and `.cta_group::2`".into(),
        }),
        (_, pair) => Ok(if pair.is_some() { 2 } else { 1 }),
    }
}

impl Decoder<'_, '_> {
    pub(super) fn tcgen05(&mut self) -> Result<Operation> {
        let work = match self.modifiers.take_first()? {
            "mma" => ThreadTensorWork::Mma(self.tensor_mma()?),
            "commit" => self.commit()?,
            "fence::before_thread_sync" => ThreadTensorWork::FenceBeforeSync,
            "fence::after_thread_sync" => ThreadTensorWork::FenceAfterSync,
            other => return Ok(aligned(Collective::Tensor(self.warp_tensor_work(other)?))),
        };
        Ok(Operation::Tensor(Box::new(work)))
    }

    fn warp_tensor_work(&mut self, name: &str) -> Result<WarpTensorWork> {
        let work = match name {
            "alloc" => {
                self.take_cta_group()?;
                self.modifiers.require(&["b32"])?;
                let space = self.modifiers.space();
                let result = self.address(space)?;
                WarpTensorWork::Allocate { result, columns: self.source::<u32>()? }
            }
            "relinquish_alloc_permit" => {
                self.take_cta_group()?;
                WarpTensorWork::RelinquishPermit
            }
            "dealloc" => {
                self.take_cta_group()?;
                self.modifiers.require(&["b32"])?;
                let address = self.source::<u32>()?;
                WarpTensorWork::Free { address, columns: self.source::<u32>()? }
            }
            "ld" => WarpTensorWork::Load(self.tensor_load()?),
            "st" => WarpTensorWork::Store(self.tensor_store()?),
            "wait::ld" => WarpTensorWork::WaitForLoads,
            "wait::st" => WarpTensorWork::WaitForStores,
            _ => return not_emulated(),
        };
        self.modifiers.require(&["sync", "aligned"])?;
        Ok(work)
    }

    fn tensor_mma(&mut self) -> Result<TensorMma> {
        self.take_cta_group()?;
        self.modifiers.require(&["kind::f16"])?;
        let d = self.tensor_memory_address()?;
        let a = match self.operands.first() {
            Some(Operand::Address { .. }) => TensorMmaInput::Tensor(self.tensor_memory_address()?),
            _ => TensorMmaInput::Shared { descriptor: self.source::<u64>()? },
        };
        let (b_descriptor, instruction_descriptor) = (self.source::<u64>()?, self.source::<u32>()?);
        if let Some(Operand::Vector(_)) = self.operands.first() {
            return Err("a mask of output lanes is not emulated".into());
        }
        let accumulate = self.source::<bool>()?;
        Ok(TensorMma { d, a, b_descriptor, instruction_descriptor, accumulate })
    }

    fn commit(&mut self) -> Result<ThreadTensorWork> {
        self.take_cta_group()?;
        self.modifiers.require(&["mbarrier::arrive::one", "b64"])?;
        self.modifiers.take("shared::cluster");
        // The low word of a generic address is the shared one, and Triton passes no more than that.
        let mut mbarrier = self.address(Space::Cluster)?;
        mbarrier.base.wide = false;
        let is_multicast = self.modifiers.take("multicast::cluster");
        let ranks = is_multicast.then(|| self.source::<u32>()).transpose()?;
        Ok(ThreadTensorWork::Commit { mbarrier, ranks })
    }

    /// The [`cta_group`] is the whole kernel's.
    fn take_cta_group(&mut self) -> Result<()> {
        let group = self.modifiers.take_any(&["cta_group::1", "cta_group::2"]);
        group.map(drop).ok_or_else(|| "it needs a `.cta_group`".into())
    }

    fn tensor_load(&mut self) -> Result<TensorTransfer> {
        let registers = self.elements()?.iter().map(|name| self.as_exact_destination::<u32>(name));
        let registers: Vec<_> = registers.collect::<Result<_>>()?;
        let address = self.tensor_memory_address()?;
        let shape = self.shape()?;
        self.counted(TensorTransfer { address, shape, registers })
    }

    fn tensor_store(&mut self) -> Result<TensorTransfer> {
        let address = self.tensor_memory_address()?;
        let shape = self.shape()?;
        let registers = self.elements()?;
        let registers = self.as_sources(registers)?;
        self.counted(TensorTransfer { address, shape, registers })
    }

    fn shape(&mut self) -> Result<Shape> {
        self.modifiers.require(&["b32"])?;
        match self.modifiers.take_any(&["32x32b", "16x32bx2", "16x128b", "16x256b"]) {
            Some("32x32b") => Ok(Shape::Lanes32Bits32),
            Some("16x32bx2") => {
                let split = u16::try_from(self.immediate()?).or(Err("the offset is too large"))?;
                Ok(Shape::Lanes16Bits32Twice { split: split.into() })
            }
            Some("16x128b") => Ok(Shape::Lanes16Bits128),
            Some(_) => Ok(Shape::Lanes16Bits256),
            None => Err("this shape is not emulated".into()),
        }
    }

    /// Takes the repeat count, which has to agree with the number of registers.
    fn counted(&mut self, transfer: TensorTransfer) -> Result<TensorTransfer> {
        let repeats = self.modifiers.take_with(|word| word.strip_prefix('x')?.parse::<u8>().ok());
        match repeats.map(|repeats| usize::from(repeats) * transfer.shape.registers()) {
            Some(count) if count.is_power_of_two() && count <= MAX_REGISTERS => {
                let agrees = count == transfer.registers.len();
                agrees.then_some(transfer).ok_or_else(|| format!("it takes {count} registers"))
            }
            _ => Err("the shape cannot be repeated that often".into()),
        }
    }

    fn tensor_memory_address(&mut self) -> Result<TensorAddress> {
        let address = self.address(Space::Generic)?;
        Ok(TensorAddress { base: address.base.row, offset: address.offset as u32 })
    }
}
