//! Lanes that are not simply ours: adopted queues, which carry work that the core never sees, and
//! queues that are capturing a graph.
//!
//! 1. An *open* tick is the one that the lane's next fence will have, so it stands for all that has
//!    been enqueued. It is handed out under the line's lock, where such a lane also takes its ticks.
//!    Whoever needs it to pass, or to be waited for, first *covers* it with a fence. A lost
//!    tick, on a lane of any kind, is covered in the same way.
//! 2. The native queue is used only under a [`Touch`]. A borrowed one gives none to a library
//!    thread, nor to anybody after its last handle. Its uncovered ticks are then *forsaken*.
//! 3. Once a detach has begun, its tick is the only open one. Its fence ends all touching, unless a
//!    fence that raced with it was refused, and left lost work to cover.
//! 4. The ticks of a capturing lane order work within the graph, and pass when the graph is gone.
//!    While an adopted queue captures, such a lane on the same native queue is its *shadow*.
//! 5. An owned queue whose fence can break any capture is *spared*. No question can rule out a capture
//!    that begins a moment later, so callers record its last fence, unless the context is ending.

use std::sync::Arc;

use super::{Lane, Line, Tick};
use crate::backend::{Capturing, RawFence};
use crate::diagnostics::Site;
use crate::graph::Recording;
use crate::sync::Pass;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::thread::{self, ThreadId};
use crate::{Error, Ownership, Queue, Result, Wait, process};

/// After this many refusals of its last fence, a dropped queue is left to the teardown.
const LAST_FENCE_TRIES: u32 = 8;

pub(crate) enum Kind {
    Own,
    Adopted(Ownership),
    Capturing {
        recording: Arc<Recording>,
        /// The adopted lane that this one shadows. Without one, the native queue is the capture's.
        host: Option<Arc<Lane>>,
    },
    /// See `keyed`.
    Keyed {
        /// It holds a graph pool's memory, for as long as it has a handle.
        is_private: bool,
    },
}

#[derive(Default)]
pub(super) struct Tenure {
    /// The latest open or lost tick that has been handed out.
    owed: Tick,
    /// Set when a detach begins, or a capture of our own ends.
    last: Option<Tick>,
    /// Indexed by [`Purpose`].
    touches: [usize; 2],
    /// The threads that have begun a submission here, once for each that is open.
    submitters: Vec<ThreadId>,
    shadow: Option<Queue>,
    has_forsaken: bool,
    is_spared: bool,
    /// How often the reaper has failed to record a dropped queue's last fence.
    refusals: u32,
}

impl Tenure {
    pub(super) fn owe(&mut self, tick: Tick) {
        self.owed = self.owed.max(tick);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Purpose {
    Work,
    Fence,
}

/// Leave to use a native queue (2).
pub(crate) struct Touch {
    lane: Arc<Lane>,
    purpose: Purpose,
    submitter: Option<ThreadId>,
    pub(crate) capturing: Capturing,
    /// The lane's shadow, if it has one for the capture that is in progress.
    pub(crate) shadow: Option<Queue>,
}

impl Touch {
    /// The lane that takes the work.
    pub(crate) fn lane(&self) -> &Arc<Lane> {
        self.shadow.as_ref().map_or(&self.lane, |it| &it.lane)
    }

    /// Fails if anything enqueued now would break another queue's capture (R13).
    pub(crate) fn for_enqueue(self) -> Result<Self> {
        match self.capturing {
            Capturing::Nearby => Err(Error::Capturing),
            _ => Ok(self),
        }
    }

    /// The same for a submission, in which user code runs.
    pub(crate) fn for_submission(mut self) -> Result<Self> {
        if self.lane.is_adopted() {
            let me = thread::current().id();
            self.lane.line.lock().tenure.submitters.push(me);
            self.submitter = Some(me);
        }
        self.for_enqueue()
    }

    /// Makes `shadow` the lane's shadow, unless another thread has been quicker.
    pub(crate) fn cast(&mut self, shadow: Queue) {
        let mut line = self.lane.line.lock();
        let slot = &mut line.tenure.shadow;
        slot.take_if(|known| !known.lane.expects(self.capturing));
        self.shadow = Some(slot.get_or_insert(shadow).clone());
    }
}

impl Drop for Touch {
    fn drop(&mut self) {
        if process::is_forked() {
            return;
        }
        let mut line = self.lane.line.lock();
        let tenure = &mut line.tenure;
        tenure.touches[self.purpose as usize] -= 1;
        if let Some(index) = (tenure.submitters.iter()).position(|it| Some(*it) == self.submitter) {
            tenure.submitters.swap_remove(index);
        }
        let is_sealed = tenure.last.is_some();
        drop(line);
        if let Some(recording) = self.lane.recording().filter(|_| is_sealed) {
            recording.end_if_idle();
        }
        if self.lane.is_dropped() {
            self.lane.shared.reaper.ring();
        }
    }
}

impl Line {
    fn is_detached(&self) -> bool {
        self.tenure.last.is_some_and(|last| last <= self.newest)
    }

    fn is_touched(&self) -> bool {
        self.tenure.touches != [0; 2]
    }

    /// Once the queue is dropped, any other touch is that of a forgotten submission.
    pub(super) fn is_being_fenced(&self) -> bool {
        self.tenure.touches[Purpose::Fence as usize] > 0
    }
}

impl Lane {
    #[inline]
    pub(crate) fn is_own(&self) -> bool {
        matches!(self.kind, Kind::Own)
    }

    pub(crate) fn is_adopted(&self) -> bool {
        matches!(self.kind, Kind::Adopted(_))
    }

    fn is_borrowed(&self) -> bool {
        matches!(self.kind, Kind::Adopted(Ownership::Borrowed))
    }

    #[inline]
    pub(crate) fn recording(&self) -> Option<&Arc<Recording>> {
        match &self.kind {
            Kind::Capturing { recording, .. } => Some(recording),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_capturing(&self) -> bool {
        self.recording().is_some()
    }

    /// Whether this lane holds memory for a graph that is not gone yet (4).
    pub(crate) fn serves_graph(&self) -> bool {
        match self.kind {
            Kind::Keyed { is_private } => is_private && !self.is_dropped(),
            _ => self.is_capturing() && !self.has_passed(Tick::GONE),
        }
    }

    pub(crate) fn host(&self) -> Option<&Arc<Self>> {
        match &self.kind {
            Kind::Capturing { host, .. } => host.as_ref(),
            _ => None,
        }
    }

    /// Whether a shadow is left, with fences that must go before the native queue.
    pub(crate) fn is_shadowed(&self) -> bool {
        let shadows = |it: &Arc<Self>| it.host().is_some_and(|host| host.id == self.id);
        self.is_adopted() && self.shared.lanes().iter().any(shadows)
    }

    /// Whether the native queue is the core's to wait for and to release.
    pub(crate) fn owns_native_queue(&self) -> bool {
        !self.is_borrowed() && self.host().is_none() && !self.is_keyed()
    }

    /// A tick that follows all that has been enqueued, seen or not (1).
    #[cold]
    pub(crate) fn open_tick(&self) -> Tick {
        let mut line = self.line.lock();
        if self.is_keyed() {
            return Tick(self.issued()).next();
        }
        if !self.is_adopted() && self.host().is_none() {
            return line.newest.max(line.tenure.owed);
        }
        let tick = line.tenure.last.unwrap_or(Tick(self.issued()).next());
        line.tenure.owe(tick);
        tick
    }

    /// The latest tick that another queue can be made to wait for with no call on this one.
    pub(crate) fn followable(&self) -> Tick {
        match self.kind {
            Kind::Own => Tick::ANY,
            Kind::Adopted(_) => self.newest(),
            Kind::Capturing { .. } | Kind::Keyed { .. } => self.passed(),
        }
    }

    /// Whether an adopted queue has been detached, and all its work has passed.
    pub(crate) fn has_finished(&self) -> bool {
        let last = self.line.lock().tenure.last;
        last.is_some_and(|last| self.has_passed(last))
    }

    pub(crate) fn awaits_fence(&self) -> bool {
        let line = self.line.lock();
        !self.is_capturing() && line.tenure.owed.max(line.lost) > line.newest
    }

    /// Whether `tick` will never pass (2).
    pub(crate) fn forsakes(&self, tick: Tick) -> bool {
        if !self.is_borrowed() || self.has_passed(tick) {
            return false;
        }
        let line = self.line.lock();
        let is_forsaken = tick > line.newest && self.is_dropped() && !line.is_being_fenced();
        drop(line);
        if is_forsaken {
            self.note_forsaken();
        }
        is_forsaken
    }

    /// Counts the queue, once, for the report of a close.
    pub(crate) fn note_forsaken(&self) {
        if !std::mem::replace(&mut self.line.lock().tenure.has_forsaken, true) {
            self.shared.counters.undetached_queues.fetch_add(1, Relaxed);
        }
    }

    /// Gets leave to put work on a queue whose handle the caller holds.
    pub(crate) fn touch(self: &Arc<Self>) -> Result<Touch> {
        self.touch_for(Purpose::Work)
    }

    fn touch_for(self: &Arc<Self>, purpose: Purpose) -> Result<Touch> {
        self.shared.process.check()?;
        let mut line = self.line.lock();
        let is_ending = purpose == Purpose::Work && line.tenure.last.is_some();
        // A queue of our own needs a touch only for lost work, and without that may be gone.
        let is_needless = self.is_own() && !line.has_lost_work();
        let is_over = line.is_detached() && !(self.is_adopted() && line.has_lost_work());
        if is_ending || is_needless || is_over || self.passed() == Tick::STOPPED {
            return Err(Error::Detached);
        }
        if self.is_borrowed() && self.is_dropped() {
            return Err(Error::Quarantined);
        }
        line.tenure.touches[purpose as usize] += 1;
        let mut touch = Touch {
            lane: self.clone(),
            purpose,
            submitter: None,
            capturing: Capturing::No,
            shadow: line.tenure.shadow.clone(),
        };
        drop(line);
        if self.is_adopted() {
            touch.capturing = self.ask_capturing(&self.gate.enter()?)?;
            let is_stale = |shadow: &mut Queue| !shadow.lane.expects(touch.capturing);
            if let Some(stale) = touch.shadow.take_if(is_stale) {
                self.forget_shadow(&stale.lane);
            }
        }
        Ok(touch)
    }

    fn forget_shadow(&self, shadow: &Self) {
        let mut line = self.line.lock();
        line.tenure.shadow.take_if(|it| it.lane.id == shadow.id);
    }

    /// The caller holds a touch.
    pub(super) fn ask_capturing(&self, pass: &Pass<'_>) -> Result<Capturing> {
        if !self.shared.info.graphs {
            return Ok(Capturing::No);
        }
        // SAFETY: the touch keeps the native queue, and so the backend, alive.
        let answer = unsafe { self.shared.backend(pass).capture_of(self.raw) };
        answer.map_err(|error| self.shared.judge(error.into()))
    }

    /// Whether a fence that is recorded in this state is one of this lane's.
    fn expects(&self, capturing: Capturing) -> bool {
        match (self.recording(), capturing) {
            (None, Capturing::No) => true,
            (Some(recording), Capturing::Into(id)) => recording.adopters.is_none_or(|it| it == id),
            _ => false,
        }
    }

    /// Discards a fence if a capture may have begun or ended before it was recorded. Querying a
    /// captured fence would break that capture (R13).
    #[cold]
    pub(super) fn vet(&self, fence: RawFence, pass: &Pass<'_>) -> Result<RawFence> {
        let capturing = self.ask_capturing(pass);
        if capturing.as_ref().is_ok_and(|&it| self.expects(it)) {
            return Ok(fence);
        }
        // SAFETY: the caller's touch keeps the backend alive, and nothing else knows the fence.
        let released = unsafe { self.shared.backend(pass).release_fence(fence) };
        self.shared.note_release(released.map_err(Into::into));
        capturing.and(Err(Error::Capturing))
    }

    /// Sees that `tick` has a fence (1). Not for library threads, unless the queue is owned.
    pub(crate) fn cover(self: &Arc<Self>, tick: Tick) -> Result<()> {
        let is_covered = || self.has_passed(tick) || tick <= self.newest();
        if is_covered() {
            return Ok(());
        }
        self.shared.check_failure()?;
        let touch = match self.host().unwrap_or(self).touch_for(Purpose::Fence) {
            Err(_) if !process::is_forked() && is_covered() => return Ok(()),
            touched => touched?,
        };
        let is_expected = !touch.lane.is_adopted() || self.expects(touch.capturing);
        if touch.lane().id != self.id || !is_expected {
            return Err(Error::Capturing);
        }
        let _activity = self.shared.track("record_fence", self.subject());
        self.record(&self.gate.enter()?, Site::default()).1
    }

    /// Covers the open and lost ticks, if that can be done now. For callers' threads.
    pub(crate) fn pay(self: &Arc<Self>) -> Result<()> {
        if self.is_capturing() {
            return Ok(());
        }
        let line = self.line.lock();
        let owed = line.tenure.owed.max(line.lost);
        drop(line);
        match self.cover(owed) {
            Err(Error::Capturing | Error::Quarantined | Error::Detached) => Ok(()),
            covered => covered,
        }
    }

    /// The same for a caller that wants only memory, and so need not fail for another's lost work.
    pub(crate) fn pay_if_possible(self: &Arc<Self>) -> Result<()> {
        match self.pay() {
            Err(Error::Driver(_)) if self.is_own() => Ok(()),
            paid => paid,
        }
    }

    /// Refuses new work, and returns the tick that follows all the old (3).
    fn begin_detach(&self) -> Tick {
        let mut line = self.line.lock();
        line.tenure.shadow = None;
        let last = *line.tenure.last.get_or_insert(Tick(self.issued()).next());
        line.tenure.owe(last);
        last
    }

    pub(crate) fn detach(self: &Arc<Self>, limits: &Wait) -> Result<Tick> {
        self.shared.process.check()?;
        let me = thread::current().id();
        if self.line.lock().tenure.submitters.contains(&me) {
            // It would wait for its own caller.
            return Err(Error::InUse);
        }
        // Asked first, so that a refusal in mid-capture changes nothing.
        if self.touch().is_ok_and(|it| it.capturing != Capturing::No) {
            return Err(Error::Capturing);
        }
        let last = self.begin_detach();
        let mut waiting = limits.start().named(&self.shared, "detach", self.subject());
        loop {
            let lost = self.line.lock().lost;
            let covered = self.cover(last.max(lost));
            if let Err(Error::DeviceFailed(_)) = covered
                && self.is_borrowed()
            {
                self.stop();
            }
            let mut has_lost_more = false;
            waiting.until(|| {
                self.shared.process.check()?;
                let line = self.line.lock();
                has_lost_more = line.lost > lost && line.has_lost_work();
                Ok(!line.is_touched())
            })?;
            covered?;
            if !has_lost_more {
                return Ok(last);
            }
        }
    }

    /// Spares a queue that has just been adopted (5). Those that were spared before it and have been
    /// dropped get their last fence now, so that they do not pile up (R10).
    pub(crate) fn spare_from_reaper(&self) {
        for lane in self.shared.lanes() {
            if lane.is_dropped() && lane.line.lock().tenure.is_spared {
                lane.begin_detach();
                // The next caller tries again, and a fatal error has been latched.
                _ = lane.pay();
            }
        }
        self.line.lock().tenure.is_spared = !self.is_borrowed();
    }

    /// The reaper's first step on a dropped queue. An owned one has become the core's alone.
    pub(crate) fn wind_up(self: &Arc<Self>, is_ending: bool) {
        if self.is_capturing() {
            return;
        }
        let mut line = self.line.lock();
        line.tenure.shadow = None;
        let is_unfenced = self.lacks_last_fence(&line) || self.is_own() && line.has_lost_work();
        let is_due = is_unfenced && line.tenure.refusals < LAST_FENCE_TRIES;
        let (is_spared, lost) = (line.tenure.is_spared && !is_ending, line.lost);
        drop(line);
        if is_due && is_spared {
            self.begin_detach();
        } else if is_due && self.shared.check_failure().is_ok() {
            let last = if self.is_own() {
                lost
            } else {
                self.begin_detach().max(lost)
            };
            let covered = self.cover(last);
            self.line.lock().tenure.refusals += u32::from(covered.is_err());
            self.shared.note_release(covered);
        }
    }

    /// Whether a dropped, owned queue may carry work that no fence follows.
    pub(super) fn lacks_last_fence(&self, line: &Line) -> bool {
        matches!(self.kind, Kind::Adopted(Ownership::Owned))
            && (!line.is_detached() || line.has_lost_work())
    }

    /// Refuses new work on a lane of our own capture.
    pub(crate) fn seal(&self) {
        self.line.lock().tenure.last = Some(Tick::NONE);
    }

    /// Whether some thread is using the native queue, or has forgotten a submission there.
    pub(crate) fn is_touched(&self) -> bool {
        self.line.lock().is_touched()
    }

    /// Notes that the graph which this lane captured is gone, with all its replays (4).
    pub(crate) fn outlive_graph(&self) {
        self.advance(Tick::GONE);
        if let Some(host) = self.host() {
            host.forget_shadow(self);
        }
    }
}
