//! Turns PTX into a [`Program`], and refuses by name whatever is not emulated.

mod convert;
mod copy;
mod float;
mod integer;
mod lanewise;
mod memory;
mod mma;
mod modifiers;
mod names;
mod operands;
mod pairs;
mod sync;
mod targets;
mod tcgen05;
mod temporaries;
mod warp;
mod warp_matrix;

use std::collections::HashSet;

use crate::Chip;
use crate::limits::MAX_THREADS;
use crate::numeric::Half;
use crate::program::{Instruction, Operation, Program, Synchronize, Use};
use crate::registers::Row;
use crate::syntax::{self, Refusal, Statement};
use modifiers::Modifiers;
use names::Names;

/// The error says what is wrong with the statement.
type Result<T> = std::result::Result<T, String>;

fn not_emulated<T>() -> Result<T> {
    Err("this instruction is not emulated".into())
}

pub fn decode(ptx: &str, entry_name: &str, chip: Chip) -> std::result::Result<Program, Refusal> {
    let entry = syntax::parse(ptx, entry_name)?;
    let chip =
        chip.accepts(entry.target, entry.version).map_err(|reason| Refusal { line: 1, reason })?;
    let mut names = Names::new(&entry);
    let cta_group = tcgen05::cta_group(&entry.statements)?;
    let mut instructions = Vec::with_capacity(entry.statements.len() + 1);
    for (index, statement) in entry.statements.iter().enumerate() {
        names.statement = index;
        instructions.push(decode_statement(statement, &mut names, chip).map_err(|reason| {
            Refusal { line: statement.line, reason: format!("`{}`: {reason}", statement.opcode) }
        })?);
    }
    keep_only_hazards(&mut instructions);
    instructions.push(Instruction {
        line: instructions.last().map_or(1, |last| last.line),
        guard: None,
        operation: Synchronize::Exit.into(),
        hazards: Box::default(),
    });
    let most_threads = entry.required_threads.or(entry.max_threads).unwrap_or(MAX_THREADS);
    Ok(Program {
        name: entry_name.into(),
        params: entry.params.iter().map(|param| param.offset..param.offset + param.bytes).collect(),
        threads: entry.required_threads.unwrap_or(1)..=most_threads.min(MAX_THREADS),
        explicit_fences: entry.statements.iter().any(|it| it.opcode.starts_with("tcgen05.fence")),
        cta_group,
        required_cluster: entry.required_cluster,
        instructions,
        rows: names.rows as usize,
        constants: names.constants,
        specials: names.specials.into_iter().map(|(special, row)| (row, special)).collect(),
    })
}

/// The state of decoding one statement.
struct Decoder<'a, 'n> {
    statement: &'a Statement<'a>,
    modifiers: Modifiers<'a>,
    names: &'n mut Names<'a>,
    /// The operands not taken yet.
    operands: &'a [syntax::Operand<'a>],
    uses: Vec<Use>,
}

fn decode_statement<'a>(
    statement: &'a Statement,
    names: &mut Names<'a>,
    chip: Chip,
) -> Result<Instruction> {
    if targets::first_with(statement.opcode) > chip.number() {
        return Err(format!("{chip:?} does not have this instruction"));
    }
    let (mnemonic, modifiers) = Modifiers::split(statement.opcode);
    let operands = &statement.operands;
    let mut decoder = Decoder { statement, modifiers, names, operands, uses: Vec::new() };
    let guard = statement.guard.as_ref().map(|guard| decoder.as_predicate(guard)).transpose()?;
    let operation = decoder.operation(mnemonic, chip)?;
    decoder.modifiers.finish()?;
    if !decoder.operands.is_empty() {
        return Err("it has more operands than are emulated".into());
    }
    Ok(Instruction { line: statement.line, guard, operation, hazards: decoder.uses.into() })
}

impl Decoder<'_, '_> {
    fn operation(&mut self, mnemonic: &str, chip: Chip) -> Result<Operation> {
        match mnemonic {
            "bra" => {
                self.modifiers.take("uni");
                Ok(Operation::Branch(self.label()?))
            }
            "ret" | "exit" => Ok(Synchronize::Exit.into()),
            "trap" => Ok(Operation::Trap),
            "mov" => self.mov(),
            "selp" => self.select(),
            "cvt" => self.convert(),
            "cvta" => self.convert_address(),
            "mapa" => self.map_address(),
            "ld" => self.load(),
            "st" => self.store(),
            "atom" => self.atomic(true),
            "red" => self.atomic(false),
            "prefetch" => self.prefetch(),
            "createpolicy" => self.create_policy(),
            "cp" => self.copy(),
            "mbarrier" => self.mbarrier(),
            "bar" | "barrier" => self.barrier(),
            "fence" | "membar" => self.fence(),
            "griddepcontrol" => self.grid_dependency(),
            "setmaxnreg" => self.set_register_count(),
            "shfl" => self.shuffle(),
            "vote" => self.vote(),
            "redux" => self.reduce(),
            "elect" => self.elect(),
            "ldmatrix" => self.load_matrices(),
            "stmatrix" => self.store_matrices(),
            "mma" => self.warp_product(),
            "wgmma" if chip == Chip::Sm90 => self.wgmma(),
            "tcgen05" if chip == Chip::Sm100 => self.tcgen05(),
            "wgmma" | "tcgen05" => Err(format!("{chip:?} does not have this instruction")),
            _ if self.modifiers.take("f32") => self.float(mnemonic),
            _ if self.modifiers.take("f16x2") => self.pairs(mnemonic, Half::F16),
            _ if self.modifiers.take("bf16x2") => self.pairs(mnemonic, Half::Bf16),
            "max" if self.modifiers.take("u16x2") => self.larger_halves(),
            _ if self.modifiers.take("pred") => self.logic(mnemonic),
            _ => self.integer(mnemonic),
        }
    }
}

/// Most instructions share no register with anything asynchronous, and then need no check.
fn keep_only_hazards(instructions: &mut [Instruction]) {
    let in_products = (instructions.iter().filter_map(Instruction::as_mma))
        .flat_map(|mma| mma.accumulators.iter().chain(mma.a_registers()));
    let loaded = instructions.iter().flat_map(Instruction::loaded_from_tensor_memory);
    let rows: HashSet<Row> = in_products.chain(loaded).copied().collect();
    for Instruction { hazards, .. } in instructions {
        *hazards = hazards.iter().copied().filter(|used| rows.contains(&used.row)).collect();
    }
}
