//! `docs/support.md` ends in the tables that `fmha info` ends in.

use std::{env, fs};

use crate::harness::{fmha, success};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/support.md");
const TABLES_BEGIN: &str = "\n| feature ";
const REWRITE: &str = "FMHA_REWRITE=1 cargo test --workspace --test cli support_page";

fn split_at_tables(text: &str) -> (&str, &str) {
    text.split_at(text.find(TABLES_BEGIN).expect("there is a table of features"))
}

#[test]
fn the_page_is_current() {
    let (page, info) = (fs::read_to_string(PAGE).unwrap(), success(&fmha("info")));
    let ((preface, written), (_, current)) = (split_at_tables(&page), split_at_tables(&info));
    assert!(preface.contains(REWRITE), "the page must say how to rewrite it");
    if env::var_os("FMHA_REWRITE").is_some() {
        fs::write(PAGE, format!("{preface}{current}")).unwrap();
    } else {
        assert!(written == current, "docs/support.md is stale. Run: {REWRITE}");
    }
}
