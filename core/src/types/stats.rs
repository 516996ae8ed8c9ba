//! A context's statistics, the details of an allocation that failed, and the report of a close.

use std::fmt;

use super::{Holder, MemoryKind, write_holders};

/// A context at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stats {
    /// Device memory.
    pub device: MemoryStats,
    /// Pinned host memory.
    pub host: MemoryStats,
    /// Submissions that have not been seen to finish.
    pub pending_submissions: usize,
    /// Stalling releases that wait for a trim, a shortage, a close or the context's end (R6).
    pub awaiting_trim: usize,
    /// By-owner releases that wait to be drained.
    pub awaiting_owner: usize,
    /// Queues that wait for some call to record a fence there: adopted ones with dropped buffers,
    /// and any whose last fence the driver refused.
    pub queues_awaiting_fence: usize,
    /// How often a page or a segment has been created, mapped, unmapped or released. Ranges of addresses
    /// and OpenCL's sub-buffers hold no memory, and do not count.
    pub driver_memory_calls: u64,
    /// Allocations and submissions so far that had to wait.
    pub host_waits: u64,
    /// Releases so far that the driver answered with an error. Each is also logged with `tracing`.
    pub failed_releases: u64,
}

/// One kind of memory. Always: reserved = live + padding + retired + free + quarantined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryStats {
    /// Held from the driver.
    pub reserved_bytes: usize,
    /// Asked for by the buffers that have a handle.
    pub live_bytes: usize,
    /// Added to those for alignment.
    pub padding_bytes: usize,
    /// Dropped and waiting for the device, or on its way between queues or back to the driver.
    pub retired_bytes: usize,
    /// Of the retired bytes, those that graphs keep as their private memory. A dropped buffer that a
    /// graph holds whole counts as live.
    pub graph_bytes: usize,
    /// Reusable now, at least by the queue that used it last.
    pub free_bytes: usize,
    /// Never to be reused, because the end of its last use cannot be known.
    pub quarantined_bytes: usize,
    /// The most that was ever reserved.
    pub peak_reserved_bytes: usize,
    /// The most that may be reserved: the budget, or all that the device has.
    pub limit_bytes: usize,
    /// The buffers that have a handle.
    pub live_buffers: usize,
}

impl MemoryStats {
    /// The bytes that no amount of waiting will free: live buffers, their padding, and quarantine.
    pub(crate) fn unreclaimable_bytes(&self) -> usize {
        self.live_bytes + self.padding_bytes + self.quarantined_bytes
    }

    pub(crate) fn breakdown(&self) -> String {
        format!(
            "{} of at most {} are reserved ({} live in {} buffers, {} padding, {} retired, {} free, \
             {} quarantined)",
            self.reserved_bytes,
            self.limit_bytes,
            self.live_bytes,
            self.live_buffers,
            self.padding_bytes,
            self.retired_bytes,
            self.free_bytes,
            self.quarantined_bytes,
        )
    }
}

/// An allocation for which no memory has been found.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Shortage {
    /// The kind of memory.
    pub kind: MemoryKind,
    /// The size asked for.
    pub requested_bytes: usize,
    /// Where that kind of memory has gone.
    pub memory: MemoryStats,
    /// Whether the driver ran out below the limit, as when other programs use the device.
    pub driver_refused: bool,
    /// Whether the allocation ran out of time while memory was on its way, so that the same call
    /// may succeed later. If not, only dropping something can help.
    pub waiting_can_help: bool,
    /// For the collect hook: how often it has run for this allocation already.
    pub round: u32,
    /// The largest holders of that kind of memory, among the buffers with a label or a site.
    pub holders: Vec<Holder>,
}

impl fmt::Display for Shortage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let memory = &self.memory;
        let kind = if self.kind == MemoryKind::Device {
            "device"
        } else {
            "pinned"
        };
        let (bytes, breakdown) = (self.requested_bytes, memory.breakdown());
        write!(f, "out of {kind} memory for {bytes} bytes: {breakdown}; ")?;
        f.write_str(if self.requested_bytes > memory.limit_bytes {
            "the request alone is over the limit"
        } else if self.driver_refused {
            "the driver has no more, so drop buffers or see what else uses the device"
        } else if memory.reserved_bytes == 0 {
            "the limit has no room for it in whole pages, so raise the budget"
        } else if memory.retired_bytes > memory.graph_bytes {
            "wait for pending work, drop buffers or raise the budget"
        } else if memory.graph_bytes > 0 {
            "drop buffers or graphs, or raise the budget"
        } else {
            "drop buffers or raise the budget"
        })?;
        write_holders(f, &self.holders, memory.live_buffers)
    }
}

/// What [`close`](crate::Context::close) had to leave.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct CloseReport {
    /// Device and pinned buffers that still have a handle, downloads included.
    pub live_buffers: usize,
    /// Queues that still have a handle.
    pub live_queues: usize,
    /// Tethered objects that still have a handle.
    pub live_objects: usize,
    /// By-owner releases that wait to be drained.
    pub awaiting_owner: usize,
    /// Borrowed queues that were dropped without a [`detach`](crate::Queue::detach), and whose
    /// memory can therefore never be released.
    pub undetached_queues: usize,
    /// Whether the native context has been released.
    pub released: bool,
    /// The largest holders of the live buffers, among those with a label or a site.
    pub holders: Vec<Holder>,
}

impl CloseReport {
    /// Whether nothing is left.
    ///
    /// *Finalizer-safe.*
    pub fn is_clean(&self) -> bool {
        self.released
    }
}

impl fmt::Display for CloseReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_clean() {
            return f.write_str("the context has been released");
        }
        f.write_str("the context is closed, and is still held by")?;
        let counts = [
            (self.live_buffers, "live buffers"),
            (self.live_queues, "live queues"),
            (self.live_objects, "live objects"),
            (self.awaiting_owner, "releases for an owner to drain"),
            (
                self.undetached_queues,
                "borrowed queues that were never detached",
            ),
        ];
        let held = counts.iter().filter(|(count, _)| *count > 0);
        let held: Vec<_> = held
            .map(|(count, what)| format!(" {what}: {count}"))
            .collect();
        f.write_str(if held.is_empty() {
            " the call or release that is closing it"
        } else {
            ""
        })?;
        f.write_str(&held.join(","))?;
        write_holders(f, &self.holders, self.live_buffers)
    }
}
