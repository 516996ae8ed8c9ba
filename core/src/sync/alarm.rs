//! What a blocking wait sleeps on, so that another thread or a signal handler can wake it at once.
//! Waking takes no lock and allocates nothing.
//!
//! The waits that name one `Cancel` share its alarm. Each listens on one of 32 channels, so a ring
//! for one of them wakes few others. Everything is in one word, and publishes nothing else.

use std::sync::Arc;
use std::time::Duration;

use super::Futex;
use super::atomic::Ordering::Relaxed;
use crate::sys;

/// The low bit says that the alarm is raised, and the other bits count rings.
const RAISED: u32 = 1;
const ONE_RING: u32 = 2;
const ALL_CHANNELS: u32 = u32::MAX;

pub(crate) struct Alarm(Futex);

impl Default for Alarm {
    fn default() -> Self {
        Self(Futex::new(0))
    }
}

impl Alarm {
    /// Wakes every sleeper, and lets none sleep until it is lowered.
    pub(crate) fn raise(&self) {
        self.0.word.fetch_or(RAISED, Relaxed);
        self.0.wake_channels(ALL_CHANNELS);
    }

    pub(crate) fn lower(&self) {
        self.0.word.fetch_and(!RAISED, Relaxed);
    }

    pub(crate) fn is_raised(&self) -> bool {
        self.0.word.load(Relaxed) & RAISED != 0
    }
}

/// One thread's part in an alarm.
#[derive(Clone)]
pub(crate) struct Sleeper {
    alarm: Arc<Alarm>,
    channel: u32,
}

impl Sleeper {
    pub(crate) fn new(alarm: Arc<Alarm>) -> Self {
        let channel = 1u32.rotate_left(sys::thread_number());
        Self { alarm, channel }
    }

    /// Sleeps for as long as `plan` says, or until a ring that follows the start of `plan`. Returns
    /// false if a signal cut the sleep short.
    pub(crate) fn sleep(&self, plan: impl FnOnce() -> Duration) -> bool {
        let futex = &self.alarm.0;
        let lowered = futex.word.load(Relaxed) & !RAISED;
        futex.wait_on_channels(lowered, self.channel, plan())
    }

    pub(crate) fn ring(&self) {
        self.alarm.0.word.fetch_add(ONE_RING, Relaxed);
        self.alarm.0.wake_channels(self.channel);
    }
}
