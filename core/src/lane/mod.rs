//! A queue's timeline: its ticks, the fences behind them, and how far the device has got.
//!
//! A lane outlives its queue for as long as an event or a mark names it.
//!
//! 1. A tick is taken after its work is enqueued and before its fence is recorded, so the fence of
//!    tick *n* covers every tick up to *n*, though submitters hold no lock.
//! 2. A tick is in an event only once its fence is in the line. One whose fence the driver refused
//!    is *lost*. It is in marks all the same, and any later fence *covers* it.
//! 3. A fence is pinned while a thread is in a driver call on it.
//! 4. Only the reaper removes a fence, once it has passed and is not pinned. The native queue, and
//!    so the backend, outlives the last one.

mod foreign;
mod front;
mod keyed;
mod progress;
mod waiters;
mod waits;

use std::collections::VecDeque;
use std::sync::Arc;

use crate::backend::{Backend, Capturing, DriverResult, RawFence, RawQueue};
use crate::diagnostics::Site;
use crate::shared::Shared;
use crate::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicU64, AtomicUsize};
use crate::sync::{self, Gate, Mutex, Pass};
use crate::{Error, Result, process};

pub(crate) use foreign::{Kind, Touch};
pub(crate) use waiters::{Attention, Waiter};

/// A queue's count of submissions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Tick(pub(crate) u64);

impl Tick {
    /// Before the first submission, and so always passed.
    pub(crate) const NONE: Self = Self(0);
    /// Where a lane stands once the driver has said that nothing on it will run any more.
    const STOPPED: Self = Self(u64::MAX);
    /// Where a capturing lane stands once its graph is gone.
    const GONE: Self = Self(u64::MAX - 1);
    /// As a limit on ticks: none.
    pub(crate) const ANY: Self = Self(u64::MAX);

    #[inline]
    fn next(self) -> Self {
        Self(self.0.saturating_add(1))
    }
}

// Aligned so that threads on their own queues share no cache line.
#[repr(align(128))]
pub(crate) struct Lane {
    pub(crate) id: u64,
    /// Counts the context's queues from 1, for reports.
    pub(crate) number: usize,
    /// A [`Name`](crate::diagnostics::Name), which orders nothing.
    label: std::sync::atomic::AtomicU32,
    pub(crate) raw: RawQueue,
    kind: Kind,
    pub(crate) shared: Arc<Shared>,
    pub(crate) gate: Gate,
    /// The live `Queue` handles. It never rises from zero.
    pub(crate) handles: AtomicUsize,
    /// The tick at which submit next looks at the backlog (R10).
    pub(crate) next_check: AtomicU64,
    issued: AtomicU64,
    passed: AtomicU64,
    line: Mutex<Line>,
}

#[derive(Default)]
struct Line {
    /// Sorted by tick. Commit fills it, and the reaper drains it.
    fences: VecDeque<Fence>,
    newest: Tick,
    /// The last tick that got no fence. Any later fence covers its work.
    lost: Tick,
    /// Once stopped: the last tick that is known to have run to its end.
    vouched: Tick,
    watch: waiters::Watch,
    tenure: foreign::Tenure,
    waits: waits::Waits,
    recorded: progress::Recorded,
}

struct Fence {
    tick: Tick,
    /// The last tick that had been taken when this fence had been recorded.
    raced_until: Tick,
    raw: RawFence,
    pins: u32,
    site: Site,
}

/// The fences that a lane holds.
#[derive(Default)]
pub(crate) struct Backlog {
    pub(crate) pending: usize,
    /// Passed, and not yet released.
    pub(crate) spent: usize,
}

impl Lane {
    pub(crate) fn new(id: u64, raw: RawQueue, kind: Kind, shared: Arc<Shared>) -> Arc<Self> {
        Arc::new(Self {
            id,
            number: shared.diagnostics.queues.fetch_add(1, Relaxed) + 1,
            label: Default::default(),
            raw,
            kind,
            gate: Gate::new(),
            handles: AtomicUsize::new(1),
            next_check: AtomicU64::new(shared.options.first_check()),
            issued: AtomicU64::new(0),
            passed: AtomicU64::new(0),
            line: Mutex::default(),
            shared,
        })
    }

    fn handles(&self) -> usize {
        // Acquire: pairs with the drop of each `Queue`.
        self.handles.load(Acquire)
    }

    pub(crate) fn is_dropped(&self) -> bool {
        self.handles() == 0
    }

    pub(crate) fn has_one_handle(&self) -> bool {
        self.handles() == 1
    }

    #[inline]
    pub(crate) fn issued(&self) -> u64 {
        self.issued.load(Relaxed)
    }

    #[inline]
    pub(crate) fn passed(&self) -> Tick {
        // Acquire: pairs with `advance`, so that what the device wrote is visible here too.
        Tick(self.passed.load(Acquire))
    }

    /// Whether the device is known to be done with `tick`. Asks no driver.
    #[inline]
    pub(crate) fn has_passed(&self, tick: Tick) -> bool {
        tick == Tick::NONE || tick <= self.passed()
    }

    fn advance(&self, tick: Tick) {
        // Release: pairs with `passed`.
        sync::raise(&self.passed, tick.0, Release);
    }

    pub(crate) fn newest(&self) -> Tick {
        self.line.lock().newest
    }

    /// The newest tick that the device will pass by itself.
    pub(crate) fn horizon(&self) -> Tick {
        if self.is_capturing() {
            Tick::NONE
        } else {
            self.newest()
        }
    }

    pub(crate) fn backlog(&self) -> Backlog {
        if self.is_capturing() {
            return Backlog::default();
        }
        let line = self.line.lock();
        let passed = self.passed();
        let spent = line.fences.partition_point(|fence| fence.tick <= passed);
        Backlog {
            pending: line.fences.len() - spent,
            spent,
        }
    }

    /// Records a fence behind what the caller has enqueued. The tick stands for that work even if
    /// the fence is refused (2).
    ///
    /// The caller holds a handle to this queue, or a touch.
    #[inline]
    pub(crate) fn record(self: &Arc<Self>, pass: &Pass<'_>, site: Site) -> (Tick, Result<()>) {
        // Where open ticks are handed out, the lock puts the work that they stand for first.
        let turn = (!self.is_own() && !process::is_forked()).then(|| self.line.lock());
        // AcqRel: pairs with itself. The enqueues of earlier ticks come before this fence (1).
        let tick = Tick(self.issued.fetch_add(1, AcqRel) + 1);
        drop(turn);
        let recorded = self.shared.process.check().and_then(|()| {
            // SAFETY: the caller's handle keeps the native queue, and so the backend, alive.
            let fence = unsafe { self.shared.backend(pass).record_fence(self.raw) };
            let fence = fence.map_err(|error| self.shared.judge(error.into()))?;
            if self.is_own() {
                Ok(fence)
            } else {
                self.vet(fence, pass)
            }
        });
        let raw = match recorded {
            Ok(raw) => raw,
            Err(error) => return (tick, Err(self.lose(tick, error, pass))),
        };
        let raced_until = match self.shared.info.failures_persist {
            true => tick,
            // Unlike a load, this sees the tick of every fence that the driver took before this one.
            false => Tick(self.issued.fetch_add(0, Relaxed)),
        };
        let fence = Fence {
            tick,
            raced_until,
            raw,
            pins: 0,
            site,
        };
        let mut line = self.line.lock();
        line.recorded.add(tick);
        if tick > line.newest {
            line.newest = tick;
            line.fences.push_back(fence);
        } else {
            let index = line.fences.partition_point(|fence| fence.tick < tick);
            line.fences.insert(index, fence);
        }
        let ring = !self.is_capturing() && line.watch.note_work(self);
        drop(line);
        if ring {
            self.shared.watcher.ring();
        }
        (tick, Ok(()))
    }

    #[cold]
    fn lose(&self, tick: Tick, error: Error, pass: &Pass<'_>) -> Error {
        if process::is_forked() {
            return error;
        }
        // What a capture has taken does not run.
        let was_captured = self.is_capturing()
            && (error == Error::Exiting || self.ask_capturing(pass) != Ok(Capturing::No));
        let mut line = self.line.lock();
        line.recorded.add(tick);
        line.tenure.owe(tick);
        if !was_captured {
            line.lost = line.lost.max(tick);
            drop(line);
            // A shadow's work runs on its host, whose next fence will follow it.
            if let Some(host) = self.host() {
                let mut line = host.line.lock();
                line.lost = Tick(host.issued()).next();
            }
        }
        error
    }

    /// If a shadow's capture has ended under its work: the host, where that work runs, and a tick
    /// there that follows it.
    pub(crate) fn spilled(&self) -> Option<(&Arc<Self>, Tick)> {
        let host = self.host().filter(|_| self.line.lock().has_lost_work())?;
        Some((host, host.line.lock().lost))
    }

    /// Calls the driver on the first pending fence at or after `tick` (3). Returns `None` if there
    /// is none, because `tick` has passed.
    fn with_fence<R>(
        &self,
        name: &'static str,
        tick: Tick,
        call: impl FnOnce(&dyn Backend, RawFence) -> DriverResult<R>,
    ) -> Result<Option<(Tick, R)>> {
        let (tick, raw) = {
            let mut line = self.line.lock();
            match line.fence_from(tick) {
                Some(fence) if !self.has_passed(tick) => {
                    fence.pins += 1;
                    (fence.tick, fence.raw)
                }
                _ => return Ok(None),
            }
        };
        let result = self.gate.enter().and_then(|pass| {
            let _activity = self.track_closely(name);
            // SAFETY: the pin keeps the fence, and so the backend, alive (4).
            let result = call(unsafe { self.shared.backend(&pass) }, raw);
            result.map_err(|error| self.shared.judge(error.into()))
        });
        let mut line = self.line.lock();
        line.fence_from(tick)
            .expect("a pinned fence stays in its line")
            .pins -= 1;
        let ring = std::mem::take(&mut line.watch.reaper_met_pin);
        drop(line);
        if ring {
            self.shared.reaper.ring();
        }
        Ok(Some((tick, result?)))
    }

    /// Makes later work on `queue` wait for `tick` of this lane. The caller holds `queue`.
    pub(crate) fn order_before(self: &Arc<Self>, tick: Tick, queue: &Lane) -> Result<()> {
        if self.has_passed(tick) {
            return Ok(());
        }
        if self.recording().map(Arc::as_ptr) != queue.recording().map(Arc::as_ptr) {
            return Err(Error::Capturing);
        }
        self.cover(tick)?;
        // SAFETY: the fence is pinned, and the caller's handle keeps the other queue alive.
        let waited = self.with_fence("wait_for_fence", tick, |backend, raw| unsafe {
            backend.wait_for_fence(queue.raw, raw)
        })?;
        queue.note_wait(self, tick);
        // Only a shadow whose queue was dropped in mid-capture gives up fences that have not passed.
        match waited {
            None if !self.has_passed(tick) => Err(Error::Detached),
            _ => Ok(()),
        }
    }

    /// Removes up to `limit` fences for the reaper to release (4). If a pin is in the way, the
    /// reaper is rung when it goes.
    pub(crate) fn take_spent(&self, limit: usize) -> Vec<RawFence> {
        let mut line = self.line.lock();
        // The fences of a capture are never queried, and serve only while it is open.
        let is_over = self.is_capturing() && self.is_dropped();
        let passed = if is_over { Tick::ANY } else { self.passed() };
        let spent = line
            .fences
            .partition_point(|fence| fence.tick <= passed)
            .min(limit);
        let (mut taken, mut pinned) = (Vec::with_capacity(spent), Vec::new());
        for fence in line.fences.drain(..spent) {
            if fence.pins == 0 {
                taken.push(fence.raw)
            } else {
                pinned.push(fence)
            }
        }
        line.waits.prune(passed);
        line.watch.reaper_met_pin |= !pinned.is_empty();
        pinned
            .into_iter()
            .rev()
            .for_each(|fence| line.fences.push_front(fence));
        if limit == usize::MAX {
            // A trim, which also gives back the room of the longest backlog so far.
            line.fences.shrink_to_fit();
            line.waits.shrink();
        }
        taken
    }

    /// What keeps a dropped queue from being released.
    pub(crate) fn remains(&self) -> Remains {
        let line = self.line.lock();
        if line.is_being_fenced() {
            return Remains::Fences;
        }
        if self.passed() != Tick::STOPPED {
            // With no handle and no fence to pin, only a forgotten submission holds a pass.
            let forgotten = line.fences.is_empty() && !self.gate.is_empty();
            let has_lost = line.has_lost_work() && self.host().is_none();
            let is_unfenced = has_lost || self.lacks_last_fence(&line);
            if is_unfenced || forgotten || self.shared.check_failure().is_err() {
                return Remains::Unknowable;
            }
        }
        if line.fences.is_empty() {
            Remains::Nothing
        } else {
            Remains::Fences
        }
    }

    /// Notes that the driver has vouched that nothing on this queue will run any more.
    pub(crate) fn stop(&self) {
        let mut line = self.line.lock();
        if self.passed() != Tick::STOPPED {
            line.vouched = self.passed();
            self.advance(Tick::STOPPED);
        }
    }
}

#[must_use]
#[derive(PartialEq, Eq)]
pub(crate) enum Remains {
    Nothing,
    Fences,
    /// Work that no fence will report.
    Unknowable,
}

impl Line {
    /// Whether work may be running that no fence follows.
    fn has_lost_work(&self) -> bool {
        self.lost > self.newest
    }

    fn fence_from(&mut self, tick: Tick) -> Option<&mut Fence> {
        let index = self.fences.partition_point(|fence| fence.tick < tick);
        self.fences.get_mut(index)
    }
}
