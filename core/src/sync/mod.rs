//! Locks, atomics, threads and time: the real ones, or those of a model checker.
//!
//! `--cfg loom` and `--cfg shuttle` swap in that checker's primitives, so the logic that is checked
//! is the logic that ships. `docs/internals/evidence.md` lists the few differences. For the checkers
//! to see every race, the rest of the core takes from here each atomic that decides anything, and
//! each reference count ([`Counted`]) whose last drop does more than free memory.

mod alarm;
mod bell;
mod gate;
mod inbox;
mod mutex;
#[cfg(any(loom, shuttle))]
#[path = "modelled.rs"]
mod platform;
#[cfg(not(any(loom, shuttle)))]
#[path = "real.rs"]
mod platform;
pub(crate) mod rank;

use std::panic::{AssertUnwindSafe, catch_unwind};

pub(crate) use alarm::{Alarm, Sleeper};
pub(crate) use bell::{Bell, Bells};
pub(crate) use gate::{Gate, GateGuard};
pub(crate) use inbox::{Chain, Inbox, Link, Linked};
pub(crate) use mutex::Mutex;
use platform::{Cell, Futex, guess};
pub(crate) use platform::{Counted, MODELLED, atomic, now, per_process, sleep, spawn, thread};
pub(crate) use rank::assert_no_lock_held;

/// A moment, as the time since an arbitrary start.
pub(crate) type Time = std::time::Duration;

/// Does what `fetch_max` does, whose ordering ThreadSanitizer does not see.
///
/// It starts from a guess and not from a load, because loom misses some schedules when a thread
/// loads an atomic before it writes it.
#[inline]
pub(crate) fn store_max(word: &atomic::AtomicU64, value: u64, ordering: atomic::Ordering) {
    let mut old = value.saturating_sub(1);
    while let Err(actual) =
        word.compare_exchange(old, old.max(value), ordering, atomic::Ordering::Relaxed)
    {
        old = actual;
    }
}

/// Runs user code that has no caller to unwind to, such as a destructor or a waker. A panic is
/// logged, and does not end the library's thread.
pub(crate) fn run_user_code(what: &'static str, code: impl FnOnce()) {
    assert_no_lock_held();
    if !catch_panic(code) {
        // A subscriber is user code too, and may be what has just panicked.
        catch_panic(|| tracing::error!("{what} panicked"));
    }
}

/// Returns false if `code` panicked.
fn catch_panic(code: impl FnOnce()) -> bool {
    catch_unwind(AssertUnwindSafe(code))
        .map_err(platform::discard_panic)
        .is_ok()
}
