//! Memory that a framework holds, and the other streams that use it.

use std::fmt;
use std::sync::Arc;

use super::GraphPool;
use crate::lane::Lane;
use crate::marks::Access;
use crate::pool::Lease;
use crate::{Queue, Result};

/// Memory from a [`StreamCache`](super::StreamCache).
///
/// Dropping it is free (R1), and ignores what has been [recorded](Self::record).
/// [`StreamCache::free`](super::StreamCache::free) does not.
pub struct Block {
    lease: Lease,
    pub(super) stream: u64,
    /// It lies in a graph pool.
    pub(super) is_private: bool,
    recorded: Vec<Queue>,
    /// A capture has used it on another stream, so it is not reused within that capture.
    is_captured_elsewhere: bool,
    /// The pool of the graph in whose capture it was freed.
    pub(super) heir: Option<GraphPool>,
}

impl Block {
    pub(super) fn new(lease: Lease, stream: u64, is_private: bool) -> Self {
        Self {
            lease,
            stream,
            is_private,
            recorded: Vec::new(),
            is_captured_elsewhere: false,
            heir: None,
        }
    }

    /// Where it starts on the device.
    ///
    /// *Finalizer-safe.*
    pub fn address(&self) -> usize {
        self.lease.region().address
    }

    /// The bytes that were asked for, padded to the alignment.
    ///
    /// *Finalizer-safe.*
    pub fn size(&self) -> usize {
        self.lease.size()
    }

    /// Counts it as used by all that a queue, of any context, holds when it is
    /// [freed](super::StreamCache::free). This is PyTorch's `record_stream`.
    ///
    /// *Non-blocking.*
    pub fn record(&mut self, queue: &Queue) {
        if !self.recorded.contains(queue) {
            self.recorded.push(queue.clone());
        }
    }

    /// The same for a stream that is capturing, which needs no fence.
    ///
    /// *Finalizer-safe.*
    pub fn record_in_capture(&mut self) {
        self.is_captured_elsewhere = true;
    }

    /// The same for a block that will simply be dropped: see [`Queue::record_use_unordered`].
    ///
    /// *Non-blocking.*
    pub fn record_until_dropped(&self, queue: &Queue) -> Result<()> {
        queue.declare(self.lease.span(), false)
    }

    /// Whether only its own stream has used it.
    pub(super) fn is_plain(&self) -> bool {
        self.recorded.is_empty() && !self.is_captured_elsewhere && self.heir.is_none()
    }

    /// Drops it behind a fence on each recorded queue. Returns its home if there was one.
    pub(super) fn retire(mut self) -> Option<Arc<Lane>> {
        for Queue { lane, .. } in &self.recorded {
            let tick = lane.open_tick();
            self.lease.marks_mut().stamp(Access::Read, None, lane, tick);
            // A fence that is refused stays owed, and whoever needs the block records it.
            _ = lane.pay();
        }
        let home = (!self.recorded.is_empty()).then(|| self.lease.home().clone());
        if let Some(pool) = self.heir {
            pool.hold(self.lease);
        }
        home
    }
}

impl fmt::Debug for Block {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block")
            .field("region", &self.lease.region())
            .field("stream", &self.stream)
            .finish_non_exhaustive()
    }
}
