//! The format of the PTX that ships. `cargo xtask` compiles this file too, to check what it writes.
//!
//! An archive is an lzip stream of kernels, each its name, a newline, its text and a NUL. Kernels of
//! one archive are much alike, except that one more register renumbers all that follow it. So the text
//! names a register or a label by how it relates to those before it:
//!
//! | text | stands for |
//! |---|---|
//! | ``%r`3`` | a first mention, whose number is 3 more than that of the last new `%r` |
//! | `%r^3` | the `%r` that was new three before the last |

use std::collections::HashMap;
use std::fmt::Write;
use std::io::{BufRead, BufReader};

use lzma_rust2::LzipReader;

/// What follows the name of a register's class, in a first mention and in a later one.
pub const NEW: char = '`';
pub const EARLIER: char = '^';

/// The PTX of a kernel, unless the archive lacks it or is damaged.
pub fn unpack(archive: &[u8], kernel: &str) -> Option<String> {
    let mut entries = BufReader::new(LzipReader::new(archive)).split(0).map_while(Result::ok);
    entries.find_map(|entry| {
        let text = entry.strip_prefix(kernel.as_bytes())?.strip_prefix(b"\n")?;
        with_absolute_numbers(str::from_utf8(text).ok()?)
    })
}

fn with_absolute_numbers(text: &str) -> Option<String> {
    let mut seen: HashMap<&str, Vec<i64>> = HashMap::new();
    let (mut ptx, mut rest) = (String::with_capacity(2 * text.len()), text);
    while let Some(at) = rest.find([NEW, EARLIER]) {
        let (before, marked) = rest.split_at(at);
        let end = marked[1..]
            .find(|c: char| !c.is_ascii_digit() && c != '-')
            .map_or(marked.len(), |at| at + 1);
        let step: i64 = marked[1..end].parse().ok()?;
        let numbers = seen.entry(&before[before.rfind(['%', '$'])?..]).or_default();
        let number = if marked.starts_with(NEW) {
            numbers.push(numbers.last().unwrap_or(&0) + step);
            numbers.last()
        } else {
            numbers.iter().nth_back(usize::try_from(step).ok()?)
        };
        write!(ptx, "{before}{}", number?).ok()?;
        rest = &marked[end..];
    }
    Some(ptx + rest)
}
