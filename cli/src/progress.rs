//! Tells whoever is waiting that long work is still going on.

use std::fmt::Display;
use std::io::{self, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

/// Work that ends sooner than this prints nothing.
const FIRST_REPORT: Duration = Duration::from_secs(2);
const LONGEST_SILENCE: Duration = Duration::from_secs(30);

/// Prints a line on standard error.
pub fn note(message: impl Display) {
    // Nobody reading the notes is no reason to stop, and `eprintln!` would panic.
    let _ = writeln!(io::stderr(), "fmha: {message}");
}

/// Does `work`, and names `activity` on standard error at growing intervals while it lasts.
pub fn during<T>(activity: &str, work: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    thread::scope(|scope| {
        // The sender is dropped when the work ends or panics, which wakes the reporter.
        let (_working, ended) = mpsc::channel::<()>();
        scope.spawn(move || {
            let mut wait = FIRST_REPORT;
            while ended.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                note(format_args!("{activity} ({} s so far)", start.elapsed().as_secs()));
                wait = (wait * 2).min(LONGEST_SILENCE);
            }
        });
        work()
    })
}
