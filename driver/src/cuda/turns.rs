//! Keeps captures and context-wide waits apart.
//!
//! CUDA fails a capture when any thread waits for its whole context, as every copy and free here
//! does. So the two take turns, and a buffer dropped on one thread cannot spoil another's graph.

use std::sync::{Condvar, Mutex, PoisonError};
use std::thread::{self, ThreadId};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Activity {
    Capture,
    Wait,
}

#[derive(PartialEq, Eq)]
struct Turn {
    context: usize,
    thread: ThreadId,
    activity: Activity,
}

/// For the whole process, since several drivers may share one context.
static TURNS: Mutex<Vec<Turn>> = Mutex::new(Vec::new());
static TURN_ENDED: Condvar = Condvar::new();

/// Blocks while other threads are at the other activity on `context`.
pub fn begin(context: usize, activity: Activity) {
    let thread = thread::current().id();
    let must_wait = |turns: &mut Vec<Turn>| {
        let here = || turns.iter().filter(|turn| turn.context == context);
        // A thread that waits inside its own capture should get the driver's error, not a deadlock.
        here().all(|turn| turn.thread != thread) && here().any(|turn| turn.activity != activity)
    };
    let turns = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    let mut turns = TURN_ENDED.wait_while(turns, must_wait).unwrap_or_else(PoisonError::into_inner);
    turns.push(Turn { context, thread, activity });
}

/// Ends a turn that this thread began.
pub fn end(context: usize, activity: Activity) {
    let ended = Turn { context, thread: thread::current().id(), activity };
    let mut turns = TURNS.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(index) = turns.iter().position(|turn| *turn == ended) {
        turns.swap_remove(index);
        TURN_ENDED.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    const LONG: Duration = Duration::from_secs(30);

    /// Takes `activities` one inside the other on a new thread, and signals once it has them all.
    fn take_turns(context: usize, activities: &'static [Activity]) -> mpsc::Receiver<()> {
        let (sender, receiver) = mpsc::channel();
        thread::spawn(move || {
            activities.iter().for_each(|&activity| begin(context, activity));
            sender.send(()).unwrap();
            activities.iter().for_each(|&activity| end(context, activity));
        });
        receiver
    }

    #[test]
    fn a_wait_is_held_until_the_capture_ends() {
        begin(1, Activity::Capture);
        let waiter = take_turns(1, &[Activity::Wait]);
        assert!(waiter.recv_timeout(Duration::from_millis(50)).is_err());
        end(1, Activity::Capture);
        assert!(waiter.recv_timeout(LONG).is_ok());
    }

    #[test]
    fn a_capture_holds_up_nothing_else() {
        begin(2, Activity::Capture);
        assert!(take_turns(3, &[Activity::Wait]).recv_timeout(LONG).is_ok());
        assert!(take_turns(2, &[Activity::Capture, Activity::Wait]).recv_timeout(LONG).is_ok());
        end(2, Activity::Capture);
    }
}
