//! What another allocator's record says, beyond its requests.

/// The record from which a [`Trace`](super::Trace) was made.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Origin {
    /// What wrote it.
    pub format: Format,
    /// The device whose requests were read, if the record names one.
    pub device: Option<usize>,
    /// The other devices of which it has something.
    pub other_devices: Vec<usize>,
    /// The most that its allocator held from the driver while it recorded. RMM does not log this, and
    /// a snapshot lacks it if the events of its segments do not add up.
    pub peak_reserved_bytes: Option<usize>,
    /// Whether it has events. A snapshot without them shows only what was live when it was taken.
    pub has_history: bool,
    /// What was live before its first event. The trace starts by allocating that.
    pub earlier_bytes: usize,
    /// How many allocations failed. The trace leaves them out.
    pub failed_allocations: usize,
}

/// The records of other allocators that can be read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// The pickle that `torch.cuda.memory._dump_snapshot` writes.
    PyTorchSnapshot,
    /// The CSV that RMM's logging adaptor writes.
    RmmLog,
}

impl Origin {
    pub(super) fn new(format: Format) -> Self {
        Self {
            format,
            device: None,
            other_devices: Vec::new(),
            peak_reserved_bytes: None,
            has_history: true,
            earlier_bytes: 0,
            failed_allocations: 0,
        }
    }
}
