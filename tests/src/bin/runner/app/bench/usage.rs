//! What the kernel has charged this process.

use std::io;
use std::mem::MaybeUninit;
use std::time::Duration;

use anyhow::{Result, ensure};

fn usage(whose: libc::c_int) -> Result<libc::rusage> {
    let mut usage = MaybeUninit::uninit();
    // SAFETY: the output is valid, and is read only if the call has filled it.
    unsafe {
        ensure!(
            libc::getrusage(whose, usage.as_mut_ptr()) == 0,
            io::Error::last_os_error()
        );
        Ok(usage.assume_init())
    }
}

pub fn processor_time() -> Result<Duration> {
    let usage = usage(libc::RUSAGE_SELF)?;
    let times = [usage.ru_utime, usage.ru_stime];
    Ok(times
        .iter()
        .map(|time| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000))
        .sum())
}

/// A thread that wakes goes back to sleep, which is a voluntary switch.
pub fn sleeps_of_other_threads() -> Result<libc::c_long> {
    Ok(usage(libc::RUSAGE_SELF)?.ru_nvcsw - usage(libc::RUSAGE_THREAD)?.ru_nvcsw)
}
