//! Cutting the compiler's PTX into one module per kernel, and adding what Rust cannot say.

use std::collections::BTreeMap;

use fmha_abi::KernelSpec;
use regex_lite::Regex;

const ENTRY: &str = ".visible .entry ";
const HEADER_DIRECTIVES: [&str; 4] = [".version", ".target", ".address_size", ".extern .shared"];

/// The compiler's output for one chip, without comments and blank lines.
#[derive(Default)]
pub struct CompiledPtx {
    header: String,
    entries: BTreeMap<String, String>,
    /// Functions and variables outside any entry, which a module of one entry cannot carry.
    pub strays: Vec<String>,
}

impl CompiledPtx {
    /// Splits `text` at its entries.
    pub fn parse(text: &str) -> Self {
        let mut compiled = Self::default();
        let mut lines = text
            .lines()
            .map(|line| line.split_once("//").map_or(line, |(code, _)| code).trim_end())
            .filter(|line| !line.is_empty() && !is_block_comment(line));
        while let Some(line) = lines.next() {
            if let Some(signature) = line.strip_prefix(ENTRY) {
                let name = signature.split_once('(').map_or(signature, |(name, _)| name);
                compiled.entries.insert(name.to_owned(), take_entry(line, &mut lines));
            } else if HEADER_DIRECTIVES.iter().any(|known| line.trim_start().starts_with(known)) {
                compiled.header.extend([line.trim_start(), "\n"]);
            } else if line.starts_with('.') {
                compiled.strays.push(line.to_owned());
            }
        }
        compiled
    }

    /// A whole module that holds `kernel` alone, if it was compiled.
    pub fn module(&self, kernel: &KernelSpec) -> Option<String> {
        self.bounded_module(kernel.name, kernel.threads, kernel.ctas_per_sm)
    }

    fn bounded_module(&self, name: &str, threads: u32, ctas_per_sm: u32) -> Option<String> {
        let (signature, body) = self.entries.get(name)?.split_once("\n{\n")?;
        // rustc crashes on a parameter aligned above 16, and a tensor map needs 64.
        let signature = replace(signature, r"\.align 16 (\.b8 \w+\[128\])", ".align 64 $1");
        // LLVM numbers labels by the function's place in the file, which other kernels shift.
        let body = replace(body, r"\$L__BB\d+_", "$$L__BB0_");
        let header = &self.header;
        Some(format!(
            "{header}{signature}\n.maxntid {threads}, 1, 1\n.minnctapersm {ctas_per_sm}\n{{\n{body}"
        ))
    }
}

/// What `asm!` that only constrains the compiler leaves behind.
fn is_block_comment(line: &str) -> bool {
    line.trim_start()
        .strip_prefix("/*")
        .is_some_and(|rest| rest.find("*/") == Some(rest.len().saturating_sub(2)))
}

/// The text from `first` to the brace that closes its body.
fn take_entry<'a>(first: &str, rest: &mut impl Iterator<Item = &'a str>) -> String {
    let mut entry = format!("{first}\n");
    let mut depth = 0;
    for line in rest {
        entry.extend([line, "\n"]);
        let closed = line.matches('}').count();
        depth = depth + line.matches('{').count() - closed;
        if closed > 0 && depth == 0 {
            break;
        }
    }
    entry
}

fn replace(text: &str, pattern: &str, replacement: &str) -> String {
    Regex::new(pattern).expect("the pattern is valid").replace_all(text, replacement).into_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    const TWO_KERNELS: &str = "\
// Generated
.version 8.0
.target sm_90a
.address_size 64

.extern .shared .align 1024 .b8 shared[];
.visible .entry first()
{
\tret;
}
\t// .globl second
.visible .entry second(
\t.param .align 16 .b8 second_param_0[128],
\t.param .align 16 .b8 second_param_1[48]
) // @second
{
$L__BB1_2: // %loop
\t{
\tmov.b32 %r1, {%rs1, %rs2};
}
\tbra.uni $L__BB1_2;
}
";

    #[test]
    fn a_module_holds_one_entry_with_bounds_and_aligned_tensor_maps() {
        let expected = "\
.version 8.0
.target sm_90a
.address_size 64
.extern .shared .align 1024 .b8 shared[];
.visible .entry second(
\t.param .align 64 .b8 second_param_0[128],
\t.param .align 16 .b8 second_param_1[48]
)
.maxntid 160, 1, 1
.minnctapersm 2
{
$L__BB0_2:
\t{
\tmov.b32 %r1, {%rs1, %rs2};
}
\tbra.uni $L__BB0_2;
}
";
        let compiled = CompiledPtx::parse(TWO_KERNELS);
        assert_eq!(compiled.entries.keys().collect::<Vec<_>>(), ["first", "second"]);
        assert_eq!(compiled.bounded_module("second", 160, 2).as_deref(), Some(expected));
        assert!(compiled.strays.is_empty());
    }

    #[test]
    fn functions_and_globals_are_strays() {
        let text = format!("{TWO_KERNELS}.global .b8 table[4];\n.func helper()\n{{\n\tret;\n}}\n");
        assert_eq!(CompiledPtx::parse(&text).strays, [".global .b8 table[4];", ".func helper()"]);
    }
}
