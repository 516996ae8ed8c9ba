//! The primitives of the model checkers, loom and shuttle, under the same names as in `real.rs`.
//! Only `--cfg loom` and `--cfg shuttle` builds use them.
//!
//! Time is virtual: a sleep yields to the other threads and advances the clock, so deadlines expire
//! in a model too. A timed wait of a second or more never times out, so a lost wake-up shows as a
//! deadlock instead of being hidden by a timer.

#[path = "modelled/counted.rs"]
mod counted;
#[path = "modelled/mutex.rs"]
mod mutex;
#[path = "modelled/pointer.rs"]
mod pointer;

use std::any::Any;
use std::sync::PoisonError;
use std::time::Duration;

#[cfg(loom)]
pub(crate) use loom as checker;
#[cfg(shuttle)]
pub(crate) use shuttle as checker;

use atomic::{AtomicU32, Ordering::Relaxed};
use checker::sync::Condvar;
pub(crate) use checker::thread;
pub(crate) use counted::Counted;
pub(super) use mutex::{Guard, Mutex, get_mut, lock, unlock_fairly, with_unlocked};
pub(crate) use pointer::guess;

use super::Time;

pub(crate) const MODELLED: bool = true;

/// Defines a function that returns a value made once in each execution.
macro_rules! per_process {
    (fn $name:ident() -> $type:ty { $make:expr }) => {
        fn $name() -> &'static $type {
            #[cfg(loom)]
            use loom::lazy_static;
            #[cfg(shuttle)]
            use shuttle::lazy_static;
            lazy_static! {
                static ref VALUE: $type = $make;
            }
            &VALUE
        }
    };
}
pub(crate) use per_process;

pub(crate) mod atomic {
    pub(crate) use super::checker::sync::atomic::*;
    pub(crate) use super::pointer::AtomicPtr;
}

#[cfg(loom)]
pub(crate) type Cell<T> = loom::cell::Cell<T>;
#[cfg(shuttle)]
pub(crate) type Cell<T> = std::cell::Cell<T>;

pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
    thread::Builder::new()
        .name(name.into())
        .stack_size(1 << 16)
        .spawn(body)
        .map(drop)
}

/// Resumes a caught panic, since that is how a checker and a model's assertions report. To test
/// that a panic is contained, a model raises one with `resume_unwind(Box::new(()))`.
pub(super) fn discard_panic(payload: Box<dyn Any + Send>) {
    if !payload.is::<()>() {
        std::panic::resume_unwind(payload);
    }
}

std::thread_local! {
    // All the threads of a model run on one operating-system thread, and so share this clock.
    static CLOCK: std::cell::Cell<Time> = const { std::cell::Cell::new(Time::ZERO) };
}

pub(crate) fn now() -> Time {
    CLOCK.get()
}

pub(crate) fn sleep(duration: Duration) {
    CLOCK.set(now() + duration);
    thread::yield_now();
}

pub(crate) struct Futex {
    pub(super) word: AtomicU32,
    /// Stands for the kernel's lock on the wait queue.
    queue: checker::sync::Mutex<()>,
    sleepers: Condvar,
}

impl Futex {
    pub(crate) fn new(word: u32) -> Self {
        Self {
            word: AtomicU32::new(word),
            queue: checker::sync::Mutex::new(()),
            sleepers: Condvar::new(),
        }
    }

    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        if let Some(timeout) = timeout.filter(|timeout| timeout.as_secs() == 0) {
            sleep(timeout);
            return;
        }
        let queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        if self.word.load(Relaxed) == expected {
            drop(self.sleepers.wait(queue));
        }
    }

    pub(crate) fn wake(&self) {
        let _queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.notify_one();
    }

    pub(crate) fn wait_on_channels(&self, expected: u32, _: u32, timeout: Duration) -> bool {
        self.wait(expected, Some(timeout));
        true
    }

    pub(crate) fn wake_channels(&self, _: u32) {
        let _queue = self.queue.lock().unwrap_or_else(PoisonError::into_inner);
        self.sleepers.notify_all();
    }
}
