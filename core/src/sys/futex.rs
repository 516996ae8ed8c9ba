//! The Linux futex, which wakes a thread with no lock and no allocation.

use std::sync::atomic::AtomicU32;
use std::time::Duration;
use std::{io, ptr};

use super::time::{now, timespec};

/// A word that threads can sleep on, and wake with no lock.
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
}

impl Futex {
    pub(crate) fn new(word: u32) -> Self {
        Self {
            word: AtomicU32::new(word),
        }
    }

    /// Sleeps if the word is still `expected`. May return early.
    pub(crate) fn wait(&self, expected: u32, timeout: Option<Duration>) {
        self.call(libc::FUTEX_WAIT, expected, timeout, 0);
    }

    pub(crate) fn wake(&self) {
        self.call(libc::FUTEX_WAKE, 1, None, 0);
    }

    /// Like `wait`, but only a wake that shares a bit with `channels` ends it. Returns false if a
    /// signal handler has run, whatever its flags, since the kernel restarts no wait with a timeout.
    pub(crate) fn wait_on_channels(&self, expected: u32, channels: u32, timeout: Duration) -> bool {
        let deadline = Some(now() + timeout);
        self.call(libc::FUTEX_WAIT_BITSET, expected, deadline, channels)
            || io::Error::last_os_error().kind() != io::ErrorKind::Interrupted
    }

    /// Wakes every thread that waits on one of `channels`.
    pub(crate) fn wake_channels(&self, channels: u32) {
        self.call(libc::FUTEX_WAKE_BITSET, i32::MAX as u32, None, channels);
    }

    fn call(&self, operation: libc::c_int, value: u32, time: Option<Duration>, bits: u32) -> bool {
        let (operation, time) = (operation | libc::FUTEX_PRIVATE_FLAG, time.map(timespec));
        let time = time.as_ref().map_or(ptr::null(), ptr::from_ref);
        let (word, unused) = (self.word.as_ptr(), ptr::null::<u32>());
        // SAFETY: the word and the time outlive the call, and none of these operations writes them.
        unsafe { libc::syscall(libc::SYS_futex, word, operation, value, time, unused, bits) >= 0 }
    }
}
