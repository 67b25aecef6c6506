//! Gives each register, constant and special register its rows in the register file.

use std::collections::HashMap;
use std::iter::successors;
use std::ops::RangeInclusive;

use super::Result;
use super::temporaries::lifetimes;
use crate::program::{Register, Special};
use crate::registers::Row;
use crate::syntax::{Entry, Scope};

pub struct Names<'a> {
    entry: &'a Entry<'a>,
    /// By declaring scope and name. Rows are handed out on first use, so that the file is dense.
    registers: HashMap<(usize, &'a str), Row>,
    constant_rows: HashMap<(u64, bool), Row>,
    lifetimes: HashMap<&'a str, RangeInclusive<usize>>,
    /// Rows that serve short-lived registers, each with the last statement that needs it so far.
    temporaries: Vec<(Register, usize)>,
    /// The index of the statement being decoded.
    pub statement: usize,
    pub constants: Vec<(Row, u32)>,
    pub specials: HashMap<Special, Row>,
    pub rows: u32,
}

impl<'a> Names<'a> {
    pub fn new(entry: &'a Entry<'a>) -> Self {
        Self {
            entry,
            registers: HashMap::new(),
            constant_rows: HashMap::new(),
            lifetimes: lifetimes(entry),
            temporaries: Vec::new(),
            statement: 0,
            constants: Vec::new(),
            specials: HashMap::new(),
            rows: 0,
        }
    }

    pub fn label(&self, scope: usize, name: &str) -> Result<usize> {
        let found = self.enclosing(scope).find_map(|(_, scope)| scope.labels.get(name));
        found.copied().ok_or_else(|| format!("there is no label `{name}`"))
    }

    pub fn is_predicate(&self, scope: usize, name: &str) -> bool {
        let mut declarations = self.enclosing(scope).flat_map(|(_, scope)| &scope.registers);
        declarations.find(|declared| declared.declares(name)).is_some_and(|it| it.is_predicate)
    }

    pub fn register(&mut self, scope: usize, name: &'a str, written: bool) -> Option<Register> {
        let (scope, wide) = self.enclosing(scope).find_map(|(index, scope)| {
            Some((index, scope.registers.iter().find(|declared| declared.declares(name))?.wide))
        })?;
        if let Some(&row) = self.registers.get(&(scope, name)) {
            return Some(Register { row, wide });
        }
        let register = match self.lifetimes.get(name) {
            Some(lifetime) if written && *lifetime.start() == self.statement => {
                self.temporary(wide, *lifetime.end())
            }
            _ => Register { row: allocate(&mut self.rows, wide), wide },
        };
        self.registers.insert((scope, name), register.row);
        Some(register)
    }

    /// A register that is the caller's from this statement to `last`.
    fn temporary(&mut self, wide: bool, last: usize) -> Register {
        let free = (self.temporaries.iter())
            .position(|&(register, needed)| register.wide == wide && needed < self.statement);
        let register = match free {
            Some(index) => self.temporaries.swap_remove(index).0,
            None => Register { row: allocate(&mut self.rows, wide), wide },
        };
        self.temporaries.push((register, last));
        register
    }

    /// Anything that can be read by name.
    pub fn value(&mut self, scope: usize, name: &'a str) -> Result<Register> {
        if let Some(register) = self.register(scope, name, false) {
            return Ok(register);
        }
        if let Some(param) = self.entry.params.iter().find(|param| param.name == name) {
            return Ok(self.constant(param.offset as u64, true));
        }
        let special = match name {
            "%tid.x" => Special::Thread,
            "%laneid" => Special::Lane,
            "%ntid.x" => Special::Threads,
            "%ctaid.x" => Special::Block,
            "%nctaid.x" => Special::Blocks,
            "%clusterid.x" => Special::Cluster,
            "%nclusterid.x" => Special::Clusters,
            "%cluster_ctarank" | "%cluster_ctaid.x" => Special::RankInCluster,
            "%cluster_nctarank" | "%cluster_nctaid.x" => Special::BlocksInCluster,
            "%dynamic_smem_size" => Special::SharedBytes,
            // No time passes, so a wait with a deadline never meets it.
            "%globaltimer" => return Ok(self.constant(0, true)),
            "%globaltimer_hi" => return Ok(self.constant(0, false)),
            // Launches are one-dimensional.
            "%tid.y" | "%tid.z" | "%ctaid.y" | "%ctaid.z" => return Ok(self.constant(0, false)),
            _ if self.entry.shared_symbols.contains(&name) => Special::SharedAddress,
            _ => return Err(format!("`{name}` is not declared, or not emulated")),
        };
        // An address can be read at either width.
        let wide = special == Special::SharedAddress;
        let row = *self.specials.entry(special).or_insert_with(|| {
            let row = allocate(&mut self.rows, wide);
            self.constants.extend(wide.then_some((row.high(), 0)));
            row
        });
        Ok(Register { row, wide })
    }

    pub fn constant(&mut self, bits: u64, wide: bool) -> Register {
        let row = *self.constant_rows.entry((bits, wide)).or_insert_with(|| {
            let row = allocate(&mut self.rows, wide);
            self.constants.push((row, bits as u32));
            self.constants.extend(wide.then_some((row.high(), (bits >> 32) as u32)));
            row
        });
        Register { row, wide }
    }

    /// Somewhere to put a result that nothing reads.
    pub fn sink(&mut self, wide: bool) -> Register {
        self.temporary(wide, self.statement)
    }

    fn enclosing(&self, scope: usize) -> impl Iterator<Item = (usize, &'a Scope<'a>)> + use<'a> {
        let scopes = &self.entry.scopes;
        successors(Some(scope), |&inner| scopes[inner].parent).map(|index| (index, &scopes[index]))
    }
}

fn allocate(rows: &mut u32, wide: bool) -> Row {
    let row = Row(*rows);
    *rows += 1 + u32::from(wide);
    row
}
