//! Writes the archives of PTX that ship inside the host crate, which defines their format.

#[path = "../../host/src/kernels/archive.rs"]
mod format;

use std::collections::HashMap;
use std::fs;
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use lzma_rust2::{LzipOptions, LzipWriter};
use regex_lite::{Captures, Regex};

use self::format::{EARLIER, NEW};
use crate::archives::Archive;
use crate::root;

pub use self::format::unpack;

/// The bytes of an archive, if it can be read.
pub fn read(archive: &Archive) -> Option<Vec<u8>> {
    fs::read(path(archive)).ok()
}

/// Ships an archive, with the PTX of each of its kernels.
pub fn write(archive: &Archive, modules: &[String]) -> Result<()> {
    let names = archive.kernels.iter().map(|kernel| kernel.name);
    Ok(fs::write(path(archive), pack(&names.zip(modules).collect::<Vec<_>>())?)?)
}

fn pack(kernels: &[(&str, &String)]) -> Result<Vec<u8>> {
    let entry =
        |&(name, ptx): &(&str, &String)| format!("{name}\n{}\0", with_relative_numbers(ptx));
    let text: String = kernels.iter().map(entry).collect();
    let mut options = LzipOptions::with_preset(9);
    // Whoever unpacks it allocates this much.
    options.lzma_options.dict_size = 2 << 20;
    options.lzma_options.nice_len = 273;
    let mut writer = LzipWriter::new(Vec::new(), options);
    writer.write_all(text.as_bytes())?;
    let bytes = writer.finish()?;
    for &(name, ptx) in kernels {
        ensure!(unpack(&bytes, name).as_ref() == Some(ptx), "{name} does not survive packing");
    }
    Ok(bytes)
}

fn with_relative_numbers(ptx: &str) -> String {
    /// The registers of one class so far: the last new number, and each one's place.
    #[derive(Default)]
    struct Seen {
        last: i64,
        places: HashMap<i64, usize>,
    }
    let numbered = Regex::new(r"(%[a-z]+|\$L__BB0_)([1-9]\d*)\b").expect("the pattern is valid");
    let mut classes: HashMap<String, Seen> = HashMap::new();
    let rename = |found: &Captures<'_>| {
        let (class, number) = (&found[1], found[2].parse().expect("it is a number"));
        let Seen { last, places } = classes.entry(class.to_owned()).or_default();
        if let Some(place) = places.get(&number) {
            return format!("{class}{EARLIER}{}", places.len() - 1 - place);
        }
        places.insert(number, places.len());
        format!("{class}{NEW}{}", number - std::mem::replace(last, number))
    };
    numbered.replace_all(ptx, rename).into_owned()
}

/// The Rust source through which the host crate embeds `archives`.
pub fn index(archives: &[Archive]) -> String {
    let line = |Archive { name, .. }: &Archive| {
        format!("    (\"{name}\", include_bytes!(\"{name}.lz\")),\n")
    };
    format!(
        "// Written by `cargo xtask build-ptx`.\n&[\n{}]\n",
        archives.iter().map(line).collect::<String>()
    )
}

/// Where that lies.
pub fn index_path() -> PathBuf {
    folder().join("index.rs")
}

/// The shipped archives that are none of `archives`.
pub fn orphans(archives: &[Archive]) -> Result<Vec<PathBuf>> {
    let mut files =
        fs::read_dir(folder())?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    files.retain(|file| file.extension().is_some_and(|extension| extension == "lz"));
    files.retain(|file| archives.iter().all(|archive| path(archive) != *file));
    Ok(files)
}

/// Where the archives lie.
pub fn folder() -> PathBuf {
    root().join("host/ptx")
}

fn path(archive: &Archive) -> PathBuf {
    folder().join(format!("{}.lz", archive.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_more_register_changes_one_line() {
        let shifted =
            with_relative_numbers("add %r8, %r7, %r7;\nld %r9, [%rd2+-8];\n@%p1 bra $L__BB0_4;");
        assert_eq!(shifted, "add %r`8, %r`-1, %r^0;\nld %r`2, [%rd`2+-8];\n@%p`1 bra $L__BB0_`4;");
        let original =
            with_relative_numbers("add %r7, %r6, %r6;\nld %r8, [%rd2+-8];\n@%p1 bra $L__BB0_4;");
        assert!(original.lines().skip(1).eq(shifted.lines().skip(1)));
    }

    #[test]
    fn each_kernel_comes_back_by_its_whole_name() {
        let texts = [".reg .b32 %r<9>;\nmov %r5, %tid.x;\nadd %r3, %r5, %r0;", "mov %r1, %r1"]
            .map(str::to_owned);
        let bytes = pack(&[("ab", &texts[0]), ("a", &texts[1])]).unwrap();
        assert_eq!(
            ["ab", "a", "b"].map(|name| unpack(&bytes, name)),
            [Some(texts[0].clone()), Some(texts[1].clone()), None]
        );
    }
}
