//! A digest of all that decides a chip's PTX, and whether that is fit to ship.

use std::collections::BTreeMap;
use std::fs;
use std::process::Command;

use anyhow::{Context, Result, anyhow};
use proc_macro2::{Delimiter, Group, TokenStream, TokenTree};

use crate::kernel_crate::{CHIP_BUILDS, ChipBuild};
use crate::record::digest;
use crate::{process, root};

const SOURCES: [&str; 12] = [
    "abi/Cargo.toml",
    "abi/src",
    "kernels-gpu/Cargo.lock",
    "kernels-gpu/Cargo.toml",
    "kernels-gpu/src",
    "xtask/src/archives.rs",
    "xtask/src/assemble.rs",
    "xtask/src/kernel_crate.rs",
    "xtask/src/ptx.rs",
    "xtask/src/rustc_wrapper.rs",
    "xtask/src/sass.rs",
    "xtask/src/tools.rs",
];

/// Of the compiler's version, and of the code in the files that a chip's build reads.
pub fn of_chip(build: &ChipBuild) -> Result<String> {
    let compiler = process::stdout(Command::new("rustc").arg("--version").current_dir(root()))?;
    Ok(digest((compiler, files_of(build)?)))
}

/// By their paths within the checkout.
fn files_of(build: &ChipBuild) -> Result<BTreeMap<String, String>> {
    let is_for_others = |path: &str| {
        !build.own_sources.contains(&path)
            && CHIP_BUILDS.iter().any(|other| other.own_sources.contains(&path))
    };
    let (mut files, mut paths) = (BTreeMap::new(), SOURCES.map(str::to_owned).to_vec());
    while let Some(path) = paths.pop() {
        let place = root().join(&path);
        let read = || fs::read_to_string(&place).with_context(|| format!("reading {path}"));
        if is_for_others(&path) {
            continue;
        } else if place.is_dir() {
            for entry in fs::read_dir(&place)? {
                paths.push(format!("{path}/{}", entry?.file_name().display()));
            }
        } else if path.ends_with(".rs") {
            files.insert(path.clone(), code_of(&read()?).with_context(|| format!("in {path}"))?);
        } else if SOURCES.contains(&path.as_str()) {
            let lines =
                read()?.lines().filter(|line| !line.starts_with('#')).map(str::to_owned).collect();
            files.insert(path, lines);
        }
    }
    Ok(files)
}

/// The tokens of a Rust file, without comments and layout.
fn code_of(text: &str) -> Result<String> {
    let tokens = text.parse().map_err(|error| anyhow!("{error}"))?;
    Ok(without_docs(tokens).to_string())
}

/// The lexer has turned each doc comment into `#[doc = ".."]` or `#![doc = ".."]`.
fn without_docs(tokens: TokenStream) -> TokenStream {
    let mut kept = Vec::new();
    for token in tokens {
        let TokenTree::Group(group) = token else {
            kept.push(token);
            continue;
        };
        if group.delimiter() == Delimiter::Bracket
            && group.stream().to_string().starts_with("doc =")
        {
            while kept.pop().is_some_and(|mark| mark.to_string() != "#") {}
        } else {
            kept.push(Group::new(group.delimiter(), without_docs(group.stream())).into());
        }
    }
    kept.into_iter().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn comments_and_layout_do_not_count_and_code_does() {
        let plain = code_of("mod a { #[inline] fn f() -> &str { \"// x\" } }").unwrap();
        let noted =
            "//! A.\nmod a {\n/// F.\n#[inline]\nfn f() -> &str { /* b */ \"// x\" } // c\n}";
        assert_eq!(code_of(noted).unwrap(), plain);
        assert_ne!(code_of(&noted.replace("// x", "// y")).unwrap(), plain);
    }

    #[test]
    fn a_chip_reads_the_shared_files_and_its_own_but_no_others() {
        for build in CHIP_BUILDS {
            let files = files_of(build).unwrap();
            assert!(files.contains_key("kernels-gpu/src/attention/softmax.rs"));
            for source in CHIP_BUILDS.iter().flat_map(|chip| chip.own_sources) {
                let is_read = files.keys().any(|path| path.starts_with(source));
                assert_eq!(is_read, build.own_sources.contains(source), "{source}");
            }
        }
    }
}
