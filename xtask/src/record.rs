//! What each shipped archive was built from, so that all can be shown current without building any.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::PathBuf;
use std::{fs, io};

use anyhow::Result;

use crate::archives::Archive;
use crate::shipped;

const HEADING: &str =
    "# Written by `cargo xtask build-ptx`: archive, digest of its sources, of its bytes.\n";

/// For each archive that `build-ptx` found fit to ship, those two digests.
#[derive(Default)]
pub struct Record(BTreeMap<String, [String; 2]>);

impl Record {
    /// The record in the checkout, which is empty if there is none.
    pub fn read() -> Result<Self> {
        match fs::read_to_string(path()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            text => Ok(Self::parse(&text?)),
        }
    }

    /// A line that is no entry is dropped, which leaves its archive stale.
    fn parse(text: &str) -> Self {
        let entry = |line: &str| {
            let words: Vec<_> = line.split(' ').map(str::to_owned).collect();
            let [name, sources, bytes] = words.try_into().ok()?;
            Some((name, [sources, bytes]))
        };
        Self(text.lines().filter_map(entry).collect())
    }

    /// Notes that an archive's `bytes` were built from sources with this digest.
    pub fn insert(&mut self, name: &str, sources: &str, bytes: &[u8]) {
        self.0.insert(name.to_owned(), [sources.to_owned(), digest(bytes)]);
    }

    /// Replaces the record in the checkout by its entries for `archives`.
    pub fn write(mut self, archives: &[Archive]) -> Result<()> {
        self.0.retain(|name, _| archives.iter().any(|archive| archive.name == *name));
        Ok(fs::write(path(), self.text())?)
    }

    fn text(&self) -> String {
        let lines =
            self.0.iter().map(|(name, [sources, bytes])| format!("{name} {sources} {bytes}\n"));
        HEADING.to_owned() + &lines.collect::<String>()
    }

    /// Why a `shipped` archive is not known to be what `sources` build, if it is not.
    pub fn fault(&self, name: &str, sources: &str, shipped: Option<&[u8]>) -> Option<&'static str> {
        match (self.0.get(name), shipped) {
            (_, None) => Some("it is missing or unreadable"),
            (None, _) => Some("it has no recorded build"),
            (Some([recorded, _]), _) if recorded != sources => {
                Some("it was built from other sources, or by another compiler")
            }
            (Some([_, recorded]), Some(bytes)) if *recorded != digest(bytes) => {
                Some("it has changed since it was built")
            }
            _ => None,
        }
    }
}

/// It guards against accidents only. The hash may change with the compiler, as the PTX does.
pub fn digest(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    format!("{:016x}", hasher.finish())
}

fn path() -> PathBuf {
    shipped::folder().join("digests.txt")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_archive_with_its_recorded_sources_and_bytes_is_current() {
        let mut record = Record::parse("<<<<<<< HEAD\n");
        record.insert("old", "before", b"ret;");
        record.insert("new", "now", b"ret;");
        let record = Record::parse(&record.text());
        assert_eq!(record.0.len(), 2);

        assert_eq!(record.fault("new", "now", Some(b"ret;")), None);
        for (name, shipped, cause) in [
            ("old", Some("ret;"), "other sources"),
            ("new", Some("trap;"), "has changed"),
            ("new", None, "missing"),
            ("other", Some("ret;"), "no recorded build"),
        ] {
            let fault = record.fault(name, "now", shipped.map(str::as_bytes)).unwrap();
            assert!(fault.contains(cause), "{fault}");
        }
    }
}
