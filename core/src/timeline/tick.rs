//! Positions in a queue's work.

/// A queue's count of submissions. Tick *n* stands for submission *n* and all before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub(crate) u64);

impl Tick {
    /// Before the first submission, and so always completed.
    pub(crate) const NONE: Self = Self(0);
    /// As an upper limit on ticks: no limit.
    pub(crate) const ANY: Self = Self(u64::MAX);
    /// How far a timeline has completed once nothing on it will run any more.
    pub(super) const STOPPED: Self = Self(u64::MAX);
    /// How far a capturing timeline has completed once its graph is gone.
    pub(super) const GRAPH_GONE: Self = Self(u64::MAX - 1);

    #[inline]
    pub(super) fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}
