//! Finds the registers whose rows can be used again.
//!
//! The compiler names thousands of registers, most of them for a few instructions. With a row for
//! each, a block's registers would not fit in the CPU's cache.

use std::collections::{HashMap, HashSet};
use std::ops::RangeInclusive;

use crate::syntax::{Entry, Operand};

/// The statements from first mention to last, of each name that no branch can enter between.
///
/// If the first of them writes the register, nothing can see what its row held before or holds
/// after.
pub fn lifetimes<'a>(entry: &Entry<'a>) -> HashMap<&'a str, RangeInclusive<usize>> {
    let targets: HashSet<_> = entry.scopes.iter().flat_map(|scope| scope.labels.values()).collect();
    let mut last_target = 0;
    // `None` once a name is ruled out.
    let mut found: HashMap<&str, Option<RangeInclusive<usize>>> = HashMap::new();
    for (index, statement) in entry.statements.iter().enumerate() {
        if targets.contains(&index) {
            last_target = index;
        }
        // It goes on using its registers after the statement.
        let asynchronous =
            ["wgmma", "tcgen05.ld"].iter().any(|it| statement.opcode.starts_with(it));
        for operand in statement.guard.iter().chain(&statement.operands) {
            for_each_name(operand, &mut |name| {
                let first = match found.get(name) {
                    // A guarded write keeps the old value in some lanes.
                    None => statement.guard.is_none().then_some(index),
                    Some(known) => (known.as_ref().map(|lifetime| *lifetime.start()))
                        .filter(|&first| first >= last_target && first != index),
                };
                found.insert(name, first.filter(|_| !asynchronous).map(|first| first..=index));
            });
        }
    }
    found.into_iter().filter_map(|(name, lifetime)| Some((name, lifetime?))).collect()
}

fn for_each_name<'a>(operand: &Operand<'a>, visit: &mut impl FnMut(&'a str)) {
    match operand {
        Operand::Number(_) => {}
        Operand::Name(name) | Operand::Negated(name) => visit(name),
        Operand::Pair(value, predicate) => [*value, predicate].into_iter().for_each(visit),
        Operand::Vector(elements) => elements.iter().for_each(|each| for_each_name(each, visit)),
        Operand::Address { base, coordinates, .. } => {
            coordinates.iter().chain([&**base]).for_each(|each| for_each_name(each, visit));
        }
    }
}
