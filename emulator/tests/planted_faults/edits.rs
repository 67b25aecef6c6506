//! Ways to change the text of a kernel.

pub use fmha_conformance::Edit;

/// Rewrites each line that has the word.
pub fn rewrite(word: &'static str, new_line: fn(&str) -> String) -> Edit {
    Box::new(move |ptx| {
        assert!(ptx.contains(word), "the kernel has no `{word}` to plant a fault in");
        let edit = |line: &str| if line.contains(word) { new_line(line) } else { line.into() };
        ptx.lines().map(edit).collect::<Vec<_>>().join("\n")
    })
}

pub fn remove(word: &'static str) -> Edit {
    rewrite(word, |_| String::new())
}

/// Removes just one of the lines that have the word, counting from zero.
pub fn remove_nth(word: &'static str, nth: usize) -> Edit {
    Box::new(move |ptx| {
        let mut lines: Vec<_> = ptx.lines().collect();
        let found = (0..lines.len()).filter(|&at| lines[at].contains(word)).nth(nth);
        lines.remove(found.unwrap_or_else(|| panic!("the kernel has too few `{word}`")));
        lines.join("\n")
    })
}
