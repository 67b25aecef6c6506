//! Reads the list of shapes to time.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::limits;
use crate::workload::{Phase, Shape};

/// A link to `bench/shapes.json`, which `cargo package` replaces with its content.
const BUILT_IN: &str = include_str!("../../shapes.json");
const MAX_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct ShapesFile {
    #[serde(default)]
    decode: Vec<Shape>,
    #[serde(default)]
    prefill: Vec<Shape>,
}

/// A phase's shapes in `file`, or the built-in ones. Names in `only` select some, in their order.
pub fn load(phase: Phase, file: Option<&Path>, only: &[String]) -> Result<Vec<Shape>> {
    let shapes = match file {
        Some(path) => (read(path).and_then(|text| parse(phase, &text)))
            .with_context(|| path.display().to_string())?,
        None => parse(phase, BUILT_IN)?,
    };
    if only.is_empty() {
        return Ok(shapes);
    }
    only.iter().map(|name| find(&shapes, name).cloned().context("--only")).collect()
}

pub fn find<'a>(shapes: &'a [Shape], name: &str) -> Result<&'a Shape> {
    shapes.iter().find(|shape| shape.name == name).with_context(|| {
        let names: Vec<_> = shapes.iter().map(|shape| shape.name.as_str()).collect();
        format!("there is no shape `{name}` among {}", names.join(", "))
    })
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "larger than the limit of {}", limits::size(MAX_BYTES));
    String::from_utf8(bytes).ok().context("not UTF-8 text")
}

fn parse(phase: Phase, text: &str) -> Result<Vec<Shape>> {
    // Some Windows editors start a file with a byte-order mark.
    let file: ShapesFile = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    let (list, entries) = match phase {
        Phase::Decode => ("decode", file.decode),
        Phase::Prefill => ("prefill", file.prefill),
    };
    ensure!(!entries.is_empty(), "the list `{list}` is empty or missing");
    let mut names = HashSet::new();
    let checked = |entry: Shape| {
        let name = entry.name.clone();
        ensure!(names.insert(name.clone()), "two shapes are named `{name}`");
        entry.of_entry(phase).with_context(|| format!("shape `{name}`"))
    };
    entries.into_iter().map(checked).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_twelve_decode_shapes_are_built_in() {
        let shapes = load(Phase::Decode, None, &[]).unwrap();
        assert_eq!(shapes.len(), 12);
        assert_eq!(shapes[0].visible_bytes(), 4 << 20);
    }

    #[test]
    fn the_nine_prefill_shapes_are_built_in_with_dense_caches() {
        let shapes = load(Phase::Prefill, None, &[]).unwrap();
        assert_eq!(shapes.len(), 9);
        assert!(shapes.iter().all(|shape| !shape.has_lengths_on_device()));
    }

    #[test]
    fn the_wide_shapes_have_the_bytes_and_arithmetic_of_their_targets() {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../bench/wide.json");
        assert_eq!(load(Phase::Prefill, Some(&file), &[]).unwrap().len(), 5);
        let shapes = load(Phase::Decode, Some(&file), &[]).unwrap();
        for name in ["d512-256mib", "d512-gqa-256mib"] {
            assert_eq!(find(&shapes, name).unwrap().visible_bytes(), 256 << 20);
        }
        let pairs = 128.0 * 2.0 * 128.0 * 2048.0;
        assert_eq!(find(&shapes, "top-2048").unwrap().flops(), 2.0 * pairs * (576.0 + 512.0));
    }

    #[test]
    fn an_e4m3_cache_has_half_the_bytes_of_its_exact_twin() {
        let file = Path::new(env!("CARGO_MANIFEST_DIR")).join("../bench/approximate.json");
        assert!(!load(Phase::Prefill, Some(&file), &[]).unwrap().is_empty());
        let shape = load(Phase::Decode, Some(&file), &["cache-mha".to_owned()]).unwrap().remove(0);
        assert_eq!(shape.visible_bytes(), 256 << 20);
        assert_eq!(shape.exact().visible_bytes(), 512 << 20);
    }

    #[test]
    fn only_selects_in_its_own_order() {
        let shapes = load(Phase::Decode, None, &["mqa".to_owned(), "b1-1k".to_owned()]).unwrap();
        assert_eq!(shapes.iter().map(|shape| shape.heads).collect::<Vec<_>>(), [128, 32]);
    }
}
