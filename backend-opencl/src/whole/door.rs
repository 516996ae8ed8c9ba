//! Keeps exit from destroying a driver under calls that belong to no context of the core's (R12).

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use gpu_tether::backend::{check_process, first_at_exit};
use gpu_tether::{Error, Result};

pub(super) static CALLS: Door = Door::new(Duration::from_millis(500));
/// A trial compiles a kernel, which crashes if exit destroys LLVM meanwhile.
pub(super) static COMPILER: Door = Door::new(Duration::from_secs(20));

const SHUT: usize = 1 << (usize::BITS - 1);

pub(super) struct Door {
    /// How many are inside, and `SHUT`.
    state: AtomicUsize,
    patience: Duration,
}

pub(super) struct Inside(&'static Door);

impl Door {
    const fn new(patience: Duration) -> Self {
        let state = AtomicUsize::new(0);
        Self { state, patience }
    }

    pub(super) fn enter(&'static self) -> Result<Inside> {
        static IS_HOOKED: AtomicBool = AtomicBool::new(false);
        check_process()?;
        if !IS_HOOKED.load(SeqCst) {
            stay_first();
            IS_HOOKED.store(true, SeqCst);
        }
        let (before, inside) = (self.state.fetch_add(1, SeqCst), Inside(self));
        (before & SHUT == 0).then_some(inside).ok_or(Error::Exiting)
    }

    pub(super) fn is_shut(&self) -> bool {
        self.state.load(SeqCst) & SHUT != 0
    }

    fn shut(&self) {
        let start = Instant::now();
        if self.state.fetch_or(SHUT, SeqCst) & SHUT == 0 {
            while self.state.load(SeqCst) != SHUT && start.elapsed() < self.patience {
                thread::sleep(Duration::from_millis(1));
            }
        }
    }
}

impl Drop for Inside {
    fn drop(&mut self) {
        self.0.state.fetch_sub(1, SeqCst);
    }
}

/// Puts the wait ahead of the destructors that drivers have registered so far.
pub(super) fn stay_first() {
    fn shut_both() {
        COMPILER.shut();
        CALLS.shut();
    }
    first_at_exit(shut_both);
}
