//! PTX text as statements, before any instruction has a meaning.

mod lexer;
mod parser;

use std::collections::HashMap;

pub use parser::parse;

/// Why a module does not load.
#[derive(Debug)]
pub struct Refusal {
    pub line: u32,
    pub reason: String,
}

/// One kernel of a module.
#[derive(Default)]
pub struct Entry<'a> {
    /// Major and minor.
    pub version: (u32, u32),
    pub target: &'a str,
    /// The names given to dynamic shared memory.
    pub shared_symbols: Vec<&'a str>,
    pub params: Vec<Param<'a>>,
    /// From `.maxntid`.
    pub max_threads: Option<u64>,
    /// From `.reqntid`.
    pub required_threads: Option<u64>,
    /// From `.reqnctapercluster`.
    pub required_cluster: Option<u64>,
    /// The kernel's body is scope 0.
    pub scopes: Vec<Scope<'a>>,
    pub statements: Vec<Statement<'a>>,
}

pub struct Param<'a> {
    pub name: &'a str,
    pub offset: usize,
    pub bytes: usize,
}

/// The names declared between a pair of braces.
#[derive(Default)]
pub struct Scope<'a> {
    pub parent: Option<usize>,
    pub registers: Vec<Declaration<'a>>,
    /// The statement that follows each label.
    pub labels: HashMap<&'a str, usize>,
}

/// One register, or with a count the numbered family `name<count>`.
pub struct Declaration<'a> {
    pub name: &'a str,
    pub count: Option<u64>,
    pub wide: bool,
    pub is_predicate: bool,
}

impl Declaration<'_> {
    pub fn declares(&self, register: &str) -> bool {
        match (register.strip_prefix(self.name), self.count) {
            (Some(number), Some(count)) => number.parse().is_ok_and(|n: u64| n < count),
            (Some(rest), None) => rest.is_empty(),
            (None, _) => false,
        }
    }
}

pub struct Statement<'a> {
    pub line: u32,
    pub scope: usize,
    pub guard: Option<Operand<'a>>,
    /// With its modifiers, as in `ld.global.b32`.
    pub opcode: &'a str,
    pub operands: Vec<Operand<'a>>,
}

#[derive(Debug, PartialEq)]
pub enum Operand<'a> {
    /// A register, symbol, label or the sink `_`.
    Name(&'a str),
    /// `!p`
    Negated(&'a str),
    /// `d|p`
    Pair(&'a str, &'a str),
    /// The bits of an integer or a float.
    Number(u64),
    /// `{a, b}`
    Vector(Vec<Operand<'a>>),
    /// `[base+offset]`, or for a tensor `[base, {coordinates}]`.
    Address { base: Box<Operand<'a>>, offset: u64, coordinates: Vec<Operand<'a>> },
}
