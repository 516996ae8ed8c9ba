//! The monotonic clock, and a sleep.

use std::ptr;
use std::time::Duration;

/// The time since an arbitrary start.
pub(crate) fn now() -> Duration {
    let mut time = timespec(Duration::ZERO);
    // SAFETY: `time` is valid for writing, and this clock always exists.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Sleeps, until a signal at the latest.
pub(crate) fn sleep(duration: Duration) {
    // SAFETY: the request is a valid `timespec`, and the remainder may be null.
    unsafe { libc::nanosleep(&timespec(duration), ptr::null_mut()) };
}

pub(super) fn timespec(duration: Duration) -> libc::timespec {
    libc::timespec {
        tv_sec: duration.as_secs().try_into().unwrap_or(libc::time_t::MAX),
        tv_nsec: duration.subsec_nanos().into(),
    }
}

/// A fast clock in unspecified units. On x86-64 it costs a third of what [`now`] does.
#[inline]
pub(crate) fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every such processor has the instruction.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    return now().as_nanos() as u64;
}
