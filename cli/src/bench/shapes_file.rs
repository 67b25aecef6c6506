//! Reads the list of shapes to time.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use crate::limits;
use crate::workload::Shape;

/// A link to the peers' file, which `cargo package` replaces with its content.
const BUILT_IN: &str = include_str!("../../shapes.json");
const MAX_BYTES: usize = 16 << 20;

#[derive(Deserialize)]
struct ShapesFile {
    decode: Vec<Shape>,
}

/// The decode shapes of `file`, or the built-in ones. Names in `only` select some, in their order.
pub fn load(file: Option<&Path>, only: &[String]) -> Result<Vec<Shape>> {
    let shapes = match file {
        Some(path) => (read(path).and_then(|text| parse(&text)))
            .with_context(|| path.display().to_string())?,
        None => parse(BUILT_IN)?,
    };
    if only.is_empty() {
        return Ok(shapes);
    }
    let find = |name: &String| match shapes.iter().find(|shape| shape.name == *name) {
        Some(shape) => Ok(shape.clone()),
        None => {
            let names: Vec<_> = shapes.iter().map(|shape| shape.name.as_str()).collect();
            bail!("--only: there is no shape `{name}` among {}", names.join(", "))
        }
    };
    only.iter().map(find).collect()
}

fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() <= MAX_BYTES, "larger than the limit of {}", limits::size(MAX_BYTES));
    String::from_utf8(bytes).ok().context("not UTF-8 text")
}

fn parse(text: &str) -> Result<Vec<Shape>> {
    // Some Windows editors start a file with a byte-order mark.
    let ShapesFile { decode } = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    ensure!(!decode.is_empty(), "the list `decode` is empty");
    let mut names = HashSet::new();
    for shape in &decode {
        ensure!(names.insert(&shape.name), "two shapes are named `{}`", shape.name);
        let _ = shape.problem().with_context(|| format!("shape `{}`", shape.name))?;
    }
    Ok(decode)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_twelve_shapes_are_built_in() {
        let shapes = load(None, &[]).unwrap();
        assert_eq!(shapes.len(), 12);
        assert_eq!(shapes[0].visible_bytes(), 4 << 20);
    }

    #[test]
    fn only_selects_in_its_own_order() {
        let shapes = load(None, &["mqa".to_owned(), "b1-1k".to_owned()]).unwrap();
        assert_eq!(shapes.iter().map(|shape| shape.heads).collect::<Vec<_>>(), [128, 32]);
    }
}
