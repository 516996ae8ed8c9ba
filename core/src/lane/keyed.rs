//! Lanes of a [`StreamCache`](crate::StreamCache), which stand for a stream that is only a key.
//!
//! Such a lane has no native queue and no fence. Its open tick stands for all that the whole device
//! has been given, and passes only when a caller has waited for that.

use super::{Kind, Lane, Tick};
use crate::sync::atomic::Ordering::Relaxed;

impl Lane {
    pub(crate) fn is_keyed(&self) -> bool {
        matches!(self.kind, Kind::Keyed { .. })
    }

    /// Whether the queue can be made to wait for another queue's work.
    pub(crate) fn can_follow(&self) -> bool {
        !self.is_keyed() && !self.is_capturing()
    }

    /// Ends the open tick, before a wait for the device. What is dropped later gets the next one.
    pub(crate) fn close_tick(&self) -> Tick {
        let _line = self.line.lock();
        Tick(self.issued.fetch_add(1, Relaxed) + 1)
    }

    /// Notes that the wait which followed `close_tick` has ended.
    pub(crate) fn pass(&self, closed: Tick) {
        self.advance(closed);
    }
}
