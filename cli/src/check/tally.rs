//! The outcomes of the checks: a line for each, and their part of the report.

use std::io::{self, Write};

use fmha_conformance::Outcome;

/// One fault may fail many checks, and the report should stay short.
const MAX_FAILURES_NAMED: usize = 8;

#[derive(Default)]
pub struct Tally {
    selected: usize,
    passed: usize,
    skipped: usize,
    /// Each failed check's name and account.
    failures: Vec<(&'static str, String)>,
    /// The checks that were running when the context was lost. Only the first counts as failed.
    running_at_loss: Vec<&'static str>,
}

impl Tally {
    pub fn new(selected: usize) -> Self {
        Self { selected, ..Self::default() }
    }

    pub fn failed(&self) -> usize {
        self.failures.len()
    }

    pub fn record(
        &mut self,
        out: &mut impl Write,
        name: &'static str,
        outcome: Outcome,
    ) -> io::Result<()> {
        match outcome {
            Outcome::Passed => {
                self.passed += 1;
                writeln!(out, "ok       {name}")
            }
            Outcome::Skipped(why) => {
                self.skipped += 1;
                writeln!(out, "skipped  {name} ({why})")
            }
            Outcome::Failed(why) => {
                writeln!(out, "FAILED   {name}\n{}", indented(&why))?;
                self.failures.push((name, why));
                Ok(())
            }
            Outcome::ContextLost(why) => {
                self.running_at_loss.push(name);
                match self.running_at_loss.len() {
                    1 => self.record(out, name, Outcome::Failed(why)),
                    _ => writeln!(out, "stopped  {name} (the context is lost)"),
                }
            }
        }
    }

    /// The counts, with accounts of the first failure and of one that lost the context.
    pub fn write(&self, out: &mut impl Write, seconds: u64) -> io::Result<()> {
        for (index, (name, why)) in self.failures.iter().enumerate() {
            if index == 0 || self.running_at_loss.first() == Some(name) {
                writeln!(out, "  failed   {name}\n{}", indented(why))?;
            } else if index < MAX_FAILURES_NAMED {
                writeln!(out, "  failed   {name}")?;
            }
        }
        if !self.running_at_loss.is_empty() {
            let running = self.running_at_loss.join(", ");
            writeln!(out, "  stopped  a fault cost the GPU its context during {running}")?;
        }
        if self.running_at_loss.len() > 1 {
            writeln!(out, "{}", indented("--jobs 1 shows which of these caused it"))?;
        }
        let (passed, skipped, failed) = (self.passed, self.skipped, self.failed());
        write!(out, "  result   {passed} passed, {skipped} skipped, {failed} failed, ")?;
        match self.selected - passed - skipped - failed {
            0 => writeln!(out, "in {seconds} s"),
            unfinished => writeln!(out, "{unfinished} not finished, in {seconds} s"),
        }
    }
}

fn indented(text: &str) -> String {
    text.lines().map(|line| format!("           {line}")).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_context_counts_as_one_failure_and_is_told_in_full() {
        let mut tally = Tally::new(9);
        for (name, outcome) in [
            ("a", Outcome::Failed("wrong".to_owned())),
            ("b", Outcome::ContextLost("trapped".to_owned())),
            ("c", Outcome::ContextLost("refused".to_owned())),
        ] {
            tally.record(&mut io::sink(), name, outcome).unwrap();
        }
        let mut report = Vec::new();
        tally.write(&mut report, 4).unwrap();
        let expected = "  failed   a
           wrong
  failed   b
           trapped
  stopped  a fault cost the GPU its context during b, c
           --jobs 1 shows which of these caused it
  result   0 passed, 0 skipped, 2 failed, 7 not finished, in 4 s
";
        assert_eq!(String::from_utf8(report).unwrap(), expected);
    }
}
