//! Asking the reaper for stalling releases, and waiting for it under a deadline (R6): trim and close.

use std::sync::Arc;
use std::time::Duration;

use crate::backend::MemoryKind;
use crate::diagnostics::{LARGEST, Subject};
use crate::lane::Lane;
use crate::pool::Store;
use crate::shared::{Phase, Shared};
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::thread;
use crate::wait::Waiting;
use crate::{CloseReport, Error, Result, Wait};

/// How long a trim waits for a fence that it has recorded itself.
const FENCE_GRACE: Duration = Duration::from_millis(1);

/// What a trim gives back.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Scope(u8);

impl Scope {
    /// Both kinds of memory, stalling objects, and what siblings have left.
    pub(crate) const EVERYTHING: Self = Self(0b1111);
    /// The same without the siblings, for a sibling.
    pub(super) const OWN: Self = Self(0b0111);
    pub(crate) const OBJECTS: Self = Self(0b0100);
    pub(super) const KINDS: [Self; 2] = [Self::of(MemoryKind::Device), Self::of(MemoryKind::Host)];

    pub(crate) const fn of(kind: MemoryKind) -> Self {
        Self(1 << kind as u8)
    }

    pub(crate) fn union(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        first
            .into_iter()
            .chain(second)
            .reduce(|first, second| Self(first.0 | second.0))
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    pub(super) fn is_empty(self) -> bool {
        self.0 == 0
    }
}

/// Names a trim that has been asked for.
#[derive(Clone, Copy)]
pub(crate) struct Ticket(u64);

impl Shared {
    /// Returns `None` if the caller must not wait for the trim, because it is the reaper itself,
    /// inside a release.
    pub(crate) fn ask_for_trim(&self, scope: Scope) -> Option<Ticket> {
        let ticket = self.file_trim(scope);
        self.reaper.ring();
        ticket
    }

    /// The same without ringing the reaper, for a caller that will run the pass itself.
    pub(super) fn file_trim(&self, scope: Scope) -> Option<Ticket> {
        let me = thread::current().id();
        let mut reaping = self.reaping.lock();
        reaping.scope.0 |= scope.0;
        reaping.asked += 1;
        (reaping.running_on != Some(me)).then_some(Ticket(reaping.asked))
    }

    /// Whether dropped contexts on the same native context may have memory for a trim.
    pub(crate) fn has_unused_siblings(&self) -> bool {
        let siblings = self.process.siblings(self);
        siblings.iter().any(|it| super::teardown::is_unused(it))
    }

    /// Whether this thread is the reaper, inside a release. It must not wait for itself (R2).
    pub(crate) fn is_reaping_here(&self) -> bool {
        let me = thread::current().id();
        self.reaping.lock().running_on == Some(me)
    }

    /// Whether a trim has been asked for, and an earlier pass is in its way.
    pub(crate) fn trim_is_held_up(&self) -> bool {
        let reaping = self.reaping.lock();
        reaping.running_on.is_some() && !reaping.scope.is_empty()
    }

    /// Whether a trim is running or will. None may run once the context or its workers have ended.
    pub(crate) fn is_trimming(&self) -> bool {
        let has_ended = self.family.lock().phase >= Phase::Ended;
        let reaping = self.reaping.lock();
        let is_served = reaping.running_on.is_some() || !has_ended && !reaping.is_orphaned;
        reaping.done < reaping.asked && is_served
    }

    pub(crate) fn is_done(&self, ticket: Ticket) -> bool {
        self.reaping.lock().done >= ticket.0
    }

    /// Returns false if the caller is the reaper, which will trim once the caller has returned.
    fn trim_and_wait(self: &Arc<Self>, waiting: &mut Waiting<'_>) -> Result<bool> {
        let Some(ticket) = self.ask_for_trim(Scope::EVERYTHING) else {
            return Ok(false);
        };
        waiting.until(|| {
            self.process.check()?;
            if self.reaping.lock().is_orphaned {
                _ = super::reap::step(self);
            }
            self.drive();
            let phase = self.family.lock().phase;
            // A context ends in a pass, or in an owner's drain, and no pass need follow.
            Ok(self.is_done(ticket)
                || phase >= Phase::Ended && self.reaping.lock().running_on.is_none())
        })?;
        Ok(true)
    }

    /// Records the fences that adopted queues and lost work lack, and returns those queues.
    pub(crate) fn record_missing_fences(&self) -> Result<Vec<Arc<Lane>>> {
        let mut lanes = self.lanes();
        if lanes.iter().any(|lane| lane.is_adopted()) {
            self.stores.iter().for_each(Store::settle);
        }
        lanes.retain(|lane| lane.awaits_fence());
        lanes.iter().try_for_each(Lane::pay_if_possible)?;
        Ok(lanes)
    }

    pub(crate) fn trim(self: &Arc<Self>, limits: &Wait) -> Result<()> {
        self.check()?;
        for lane in self.record_missing_fences()? {
            // On an idle queue a new fence passes in moments, and the trim should count that.
            let newest = lane.newest();
            match Wait::from(FENCE_GRACE).until(|| lane.poll(newest)) {
                Ok(()) | Err(Error::TimedOut) => {}
                Err(error) => return Err(error),
            }
        }
        self.lanes().iter().try_for_each(|lane| lane.refresh())?;
        self.trim_and_wait(&mut limits.start().named(self, "trim", Subject::Context))
            .map(drop)
    }

    pub(crate) fn close(self: &Arc<Self>, limits: &Wait) -> Result<CloseReport> {
        self.process.check()?;
        self.mark_closed();
        let me = thread::current().id();
        let is_borrower = self.family.lock().borrowers.contains(&me);
        let mut waiting = limits.start().named(self, "close", Subject::Context);
        loop {
            // The reaper waits in the driver for a dropped queue that takes no fence.
            let fenced = self.record_missing_fences().and_then(|lanes| {
                let mut live = lanes.iter().filter(|lane| !lane.is_dropped());
                live.try_for_each(Lane::pay)
            });
            match fenced {
                Ok(()) | Err(Error::DeviceFailed(_)) => {}
                Err(error) => return Err(error),
            }
            for lane in self.lanes() {
                let newest = lane.horizon();
                match waiting.until(|| lane.poll(newest)) {
                    Ok(()) | Err(Error::DeviceFailed(_)) => {}
                    Err(error) => return Err(error),
                }
            }
            let could_wait = self.trim_and_wait(&mut waiting)?;
            // A poll that pins a fence keeps its queue, and so the quarantine. What a dropped graph
            // or object there holds would be reported as live.
            let is_held_up = self.reaping.lock().awaits_fences;
            let report = self.report();
            // With nothing to report, only a call or a drop that raced with the trim is in the way.
            let is_final = report != CloseReport::default() || is_borrower;
            if is_final && !is_held_up || !could_wait {
                return Ok(report);
            }
            waiting.pause()?;
        }
    }

    fn report(&self) -> CloseReport {
        let family = self.family.lock();
        let (awaiting_owner, released) = (family.awaiting_owner, family.phase == Phase::Released);
        drop(family);
        CloseReport {
            live_buffers: self
                .stores
                .iter()
                .map(|store| store.snapshot(false).0.live_buffers)
                .sum(),
            live_queues: self
                .lanes()
                .iter()
                .filter(|lane| !lane.is_dropped() && lane.host().is_none())
                .count(),
            live_objects: self.objects.live(),
            awaiting_owner,
            undetached_queues: self.counters.undetached_queues.load(Relaxed),
            released,
            holders: self.diagnostics.holders(None, LARGEST),
        }
    }
}
