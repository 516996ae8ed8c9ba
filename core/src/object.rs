//! Deferred release of anything that is not pool memory: from the last drop, past the last use, to
//! the release class (R6).

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use crate::Release;
use crate::diagnostics::{Key, Origin, Subject};
use crate::inbox::{Chain, Inbox, Link, Linked};
use crate::maintenance::Outcome;
use crate::marks::Marks;
use crate::pending::Pending;
use crate::shared::{Child, Shared};
use crate::sync::atomic::AtomicUsize;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{self, Bell, Mutex};

/// A value whose drop is a release.
pub(crate) struct Object {
    link: Link<Object>,
    pub(crate) marks: Mutex<Marks>,
    class: Release,
    value: Box<dyn Send>,
    pub(crate) origin: Origin,
    pub(crate) shared: Arc<Shared>,
    /// Absent for the native context itself.
    child: Option<Child>,
}

impl Linked for Object {
    fn link(&self) -> &Link<Self> {
        &self.link
    }
}

impl Object {
    pub(crate) fn new(
        value: Box<dyn Send>,
        origin: Origin,
        class: Release,
        child: Child,
    ) -> Box<Self> {
        let mut object = Self::for_context(value, child.shared().clone());
        (object.origin, object.class, object.child) = (origin, class, Some(child));
        object
    }

    pub(crate) fn for_context(value: Box<dyn Send>, shared: Arc<Shared>) -> Box<Self> {
        let (link, marks) = Default::default();
        Box::new(Self {
            link,
            marks,
            class: Release::Prompt,
            value,
            origin: Origin::called("the native context"),
            shared,
            child: None,
        })
    }

    /// Drops the value on this thread, or abandons it at exit or in a forked child (R12).
    /// The `earlier` entry closes after the release's own has opened, or the watcher could end.
    #[allow(clippy::boxed_local, reason = "objects are only ever boxed")]
    pub(crate) fn release(self: Box<Self>, earlier: Option<Key>) {
        let Self {
            value,
            origin,
            shared,
            child,
            ..
        } = *self;
        let _activity = shared.track("release", Subject::Object(origin));
        earlier.and_then(|key| shared.close_entry(key));
        match shared.enter() {
            Ok(_pass) => sync::run_unattended("a release", || drop(value)),
            Err(_) => std::mem::forget((value, child)),
        }
    }
}

/// Where a context's objects go when they are dropped.
pub(crate) struct Objects {
    inbox: Inbox<Object>,
    /// For reports alone.
    live: AtomicUsize,
    /// Dropped, and not yet seen by the reaper.
    unseen: AtomicUsize,
    /// An object joins a count before it leaves the last, and what its release drops is counted or
    /// pushed before it leaves. So whoever finds none under this lock has missed nothing (R9).
    seen: Mutex<Seen>,
}

#[derive(Default)]
struct Seen {
    /// Waiting for the device, or being released.
    waiting: usize,
    /// Ready, and waiting for a trim.
    stalling: usize,
    /// How many times an object has left either count.
    departures: u64,
}

/// The dropped objects that have not been released, any of which may hold buffers.
#[derive(Default)]
pub(crate) struct Unreleased {
    /// Some will be released with no trim.
    pub(crate) in_transit: bool,
    pub(crate) stalling: bool,
}

impl Objects {
    pub(crate) fn new(reaper: Arc<Bell>) -> Self {
        Self {
            inbox: Inbox::new(reaper),
            live: AtomicUsize::new(0),
            unseen: AtomicUsize::new(0),
            seen: Mutex::default(),
        }
    }

    pub(crate) fn live(&self) -> usize {
        self.live.load(Relaxed)
    }

    pub(crate) fn unseen(&self) -> usize {
        self.unseen.load(Relaxed)
    }

    /// Unlike `unseen`, this leaves out a drop that another thread has not finished.
    pub(crate) fn any_in_inbox(&self) -> bool {
        !self.inbox.is_empty()
    }

    /// `has_imports` says whether a dropped import has yet to drop its owner. Imports and objects can
    /// hold each other and are counted apart, so an object that leaves during it counts as in transit.
    pub(crate) fn unreleased(&self, has_imports: impl FnOnce() -> bool) -> Unreleased {
        let departures = self.seen.lock().departures;
        let has_imports = has_imports();
        let seen = self.seen.lock();
        let has_changed = seen.departures != departures;
        Unreleased {
            in_transit: has_imports || has_changed || seen.waiting > 0 || self.unseen() > 0,
            stalling: seen.stalling > 0,
        }
    }
}

/// The one owner of a live object. Dropping it retires the object (R1).
pub(crate) struct Handle {
    object: NonNull<Object>,
    pub(crate) shared: Arc<Shared>,
}

// SAFETY: it owns the object as a box would, and objects are `Send`.
unsafe impl Send for Handle {}
// SAFETY: a shared handle gives access to the marks alone, which are behind a lock.
unsafe impl Sync for Handle {}

impl Handle {
    pub(crate) fn new(object: Box<Object>) -> Self {
        let shared = object.shared.clone();
        shared.objects.live.fetch_add(1, Relaxed);
        Self {
            object: Box::leak(object).into(),
            shared,
        }
    }

    pub(crate) fn marks(&self) -> &Mutex<Marks> {
        // SAFETY: the handle owns the object.
        unsafe { &(*self.object.as_ptr()).marks }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let objects = &self.shared.objects;
        objects.unseen.fetch_add(1, Relaxed);
        objects.live.fetch_sub(1, Relaxed);
        // SAFETY: the handle owns the object, whose reference to the context keeps the inbox alive.
        unsafe { Inbox::push(&objects.inbox, self.object) }
    }
}

/// The retired objects, which only the reaper touches.
#[derive(Default)]
pub(crate) struct Yard {
    backlog: Chain<Object>,
    pending: Pending<Box<Object>>,
    quarantine: VecDeque<Box<Object>>,
    stalling: VecDeque<Box<Object>>,
}

impl Yard {
    pub(crate) fn stalling_count(&self) -> usize {
        self.stalling.len()
    }

    /// Moves up to `limit` new objects, and as many waiting ones, as far as they can go.
    pub(crate) fn tend(&mut self, shared: &Shared, limit: usize, outcome: &mut Outcome) {
        let objects = &shared.objects;
        let ready = self.pending.take_ready(limit);
        let mut moved = ready.len();
        ready
            .into_iter()
            .for_each(|object| self.sort(object, objects));
        if self.backlog.is_empty() {
            self.backlog = objects.inbox.detach();
        }
        let batch: Vec<_> = std::iter::from_fn(|| self.backlog.pop())
            .take(limit)
            .collect();
        moved += batch.len();
        // Oldest first, as users would expect, though no order among objects is promised.
        for object in batch.into_iter().rev() {
            objects.seen.lock().waiting += 1;
            objects.unseen.fetch_sub(1, Relaxed);
            self.sort(object, objects);
        }
        // With no queue left, no use can still be running.
        if !self.quarantine.is_empty() && shared.family.lock().lanes.is_empty() {
            moved += self.quarantine.len();
            std::mem::take(&mut self.quarantine)
                .into_iter()
                .for_each(|object| self.dispose(object));
        }
        if moved > 0 {
            outcome.note_progress();
        } else if !objects.inbox.arm() {
            outcome.again_in(Duration::ZERO);
        }
    }

    fn sort(&mut self, mut object: Box<Object>, objects: &Objects) {
        let marks = object.marks.get_mut();
        let graph = marks.untie(None);
        let pending = marks
            .pending_away()
            .next()
            .map(|(lane, tick)| (lane.clone(), tick));
        match (graph, pending) {
            (Some(graph), _) => graph.hold(Handle::new(object)),
            (_, Some((lane, tick))) if lane.forsakes(tick) => std::mem::forget(object),
            _ if marks.is_unknowable() => self.quarantine.push_back(object),
            (_, Some((lane, tick))) => return self.pending.file(lane, tick, object),
            (None, None) => self.dispose(object),
        }
        let mut seen = objects.seen.lock();
        seen.waiting -= 1;
        seen.departures += 1;
    }

    /// Hands an object whose uses have all passed to its release class.
    pub(crate) fn dispose(&mut self, mut object: Box<Object>) {
        match std::mem::replace(&mut object.class, Release::Prompt) {
            Release::Prompt => object.release(None),
            Release::Stalling => {
                object.shared.objects.seen.lock().stalling += 1;
                self.stalling.push_back(object);
            }
            Release::ByOwner(owner) => owner.post(object),
        }
    }

    pub(crate) fn release_stalling(&mut self, outcome: &mut Outcome) {
        while let Some(object) = self.stalling.pop_front() {
            let shared = object.shared.clone();
            object.release(None);
            let mut seen = shared.objects.seen.lock();
            seen.stalling -= 1;
            seen.departures += 1;
            drop(seen);
            outcome.note_progress();
        }
    }
}
