//! Reads from the text of a program which forms of tcgen05 it has, without the emulator's help.
//! The bit positions are those of CUTLASS's `mma_sm100_desc.hpp`.

use std::collections::BTreeSet;

use crate::program::Element;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Form {
    pub element: Element,
    /// The CTAs that share it.
    pub ctas: u32,
    pub m: usize,
    pub n: usize,
    pub a: Source,
    pub b: Major,
    /// In bytes, for all that is in shared memory.
    pub swizzle: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Source {
    Shared(Major),
    Tensor,
}

/// The axis that runs along memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Major {
    K,
    Mn,
}

/// The opcode and operands of each statement, without its guard.
fn statements(ptx: &str) -> impl Iterator<Item = (&str, Vec<&str>)> {
    ptx.lines().filter_map(|line| {
        let line = if line.starts_with('@') { line.split_once(' ')?.1 } else { line };
        let (opcode, operands) = line.strip_suffix(';')?.split_once(char::is_whitespace)?;
        Some((opcode, operands.split(',').map(str::trim).collect()))
    })
}

/// Triton makes each descriptor in one step, from a constant and at most an address.
fn constant_in(ptx: &str, register: &str) -> u64 {
    let (_, operands) = statements(ptx).find(|(_, operands)| operands[0] == register).unwrap();
    operands.last().unwrap().parse::<i64>().unwrap().cast_unsigned()
}

fn swizzle(descriptor: u64) -> usize {
    match descriptor >> 61 {
        2 => 128,
        4 => 64,
        6 => 32,
        other => panic!("layout type {other}"),
    }
}

pub fn of_mmas(ptx: &str) -> BTreeSet<Form> {
    let mmas = statements(ptx).filter(|(opcode, _)| opcode.starts_with("tcgen05.mma"));
    mmas.map(|(opcode, operands)| of_mma(ptx, opcode, &operands)).collect()
}

fn of_mma(ptx: &str, opcode: &str, operands: &[&str]) -> Form {
    let &[_, a, b, instruction, _] = operands else { panic!("an MMA has {operands:?}") };
    let instruction = constant_in(ptx, instruction) as usize;
    let major = |bit: u32| [Major::K, Major::Mn][instruction >> bit & 1];
    let b_swizzle = swizzle(constant_in(ptx, b));
    let in_tensor_memory = a.starts_with('[');
    assert!(in_tensor_memory || swizzle(constant_in(ptx, a)) == b_swizzle);
    Form {
        element: [Element::F16, Element::Bf16][instruction >> 7 & 7],
        ctas: if opcode.contains("cta_group::2") { 2 } else { 1 },
        m: (instruction >> 24 & 31) << 4,
        n: (instruction >> 17 & 63) << 3,
        a: if in_tensor_memory { Source::Tensor } else { Source::Shared(major(15)) },
        b: major(16),
        swizzle: b_swizzle,
    }
}

/// Such as `ld.16x256b.x2`, in order and without repeats.
pub fn of_transfers(ptx: &str) -> Vec<String> {
    let form = |opcode: &str| match opcode.split('.').collect::<Vec<_>>()[..] {
        ["tcgen05", way @ ("ld" | "st"), "sync", "aligned", shape, repeats, "b32"] => {
            Some(format!("{way}.{shape}.{repeats}"))
        }
        _ => None,
    };
    let forms: BTreeSet<_> = statements(ptx).filter_map(|(opcode, _)| form(opcode)).collect();
    forms.into_iter().collect()
}
