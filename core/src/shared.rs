//! The state of one context, which its handles, lanes and workers share.
//!
//! The backend lives until the context has no *children*: queues, arenas, objects, and calls that
//! were admitted through [`Shared::admit`]. A thread may call the backend only while it holds one.
//! Once the backend is gone, all that remains here is plain memory, so any drop may free it (R1).

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::Arc;

use crate::backend::{Backend, DriverError, DriverResult, Info, MemoryKind, Severity};
use crate::builder::{CollectHook, Options};
use crate::diagnostics::{Diagnostics, Subject};
use crate::graph::Recordings;
use crate::lane::Lane;
use crate::maintenance::Reaping;
use crate::object::Objects;
use crate::pool::Store;
use crate::process::Process;
use crate::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use crate::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, AtomicUsize};
use crate::sync::thread::ThreadId;
use crate::sync::{self, Bell, Gate, Mutex, Pass};
use crate::{Error, Result};

const CLOSED: u8 = 1;
const FAILED: u8 = 2;
const EXITING: u8 = 4;

pub(crate) struct Shared {
    pub(crate) id: u64,
    pub(crate) info: Info,
    pub(crate) options: Options,
    pub(crate) process: Arc<Process>,
    backend: BackendPointer,
    /// For driver calls that belong to no lane.
    pub(crate) gate: Gate,
    /// A quick view of facts that `family` and `failure` hold under their locks.
    status: AtomicU8,
    failure: Mutex<Option<DriverError>>,
    /// The live `Context` handles. A child can raise it from zero, so it is read under `family`.
    handles: AtomicUsize,
    pub(crate) family: Mutex<Family>,
    /// Indexed by [`MemoryKind`].
    pub(crate) stores: [Store; 2],
    pub(crate) objects: Objects,
    pub(crate) recordings: Recordings,
    pub(crate) reaping: Mutex<Reaping>,
    /// The lanes with pending work or waiters. Commit fills it, and the watcher drains it.
    pub(crate) watch_list: Mutex<Vec<Arc<Lane>>>,
    pub(crate) watcher: Arc<Bell>,
    pub(crate) reaper: Arc<Bell>,
    pub(crate) collector: Mutex<Collector>,
    pub(crate) pressure: AtomicBool,
    pub(crate) signs: Mutex<crate::retry::Signs>,
    pub(crate) counters: Counters,
    pub(crate) diagnostics: Diagnostics,
}

#[derive(Default)]
pub(crate) struct Family {
    /// The queues that have not been handed to their release class.
    pub(crate) lanes: BTreeMap<u64, (Arc<Lane>, Child)>,
    pub(crate) children: usize,
    /// The releases that wait in an owner's mailbox, or are running there.
    pub(crate) awaiting_owner: usize,
    /// The threads that run user code with the backend on loan, once for each loan.
    pub(crate) borrowers: Vec<ThreadId>,
    pub(crate) phase: Phase,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Phase {
    #[default]
    Open,
    /// No new child is admitted.
    Closed,
    /// All that is left waits for a trim. The workers have ended unless an idle one is to come.
    Stranded,
    /// The last child is gone, and the native context is with its release class.
    Ended,
    Released,
}

/// The collect hook, which one thread runs at a time.
pub(crate) struct Collector {
    pub(crate) hook: Option<Arc<CollectHook>>,
    pub(crate) running_on: Option<ThreadId>,
    pub(crate) rounds_done: u64,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) memory_calls: AtomicU64,
    pub(crate) host_waits: AtomicU64,
    pub(crate) failed_releases: AtomicU64,
    pub(crate) undetached_queues: AtomicUsize,
}

/// A leaked box, which only [`Shared::take_backend`] frees.
struct BackendPointer(NonNull<dyn Backend>);

// SAFETY: it stands for a `Box<dyn Backend>`, and backends are `Send` and `Sync`.
unsafe impl Send for BackendPointer {}
// SAFETY: as for `Send`.
unsafe impl Sync for BackendPointer {}

/// Returns a number that nothing else in this process has had (R5).
pub(crate) fn new_id() -> u64 {
    // No protocol rests on this counter, so the checkers need not see it.
    static NEXT: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

impl Shared {
    pub(crate) fn new(
        backend: Box<dyn Backend>,
        info: Info,
        options: Options,
        diagnostics: Diagnostics,
        hook: Option<Arc<CollectHook>>,
        [watcher, reaper]: [Arc<Bell>; 2],
    ) -> Arc<Self> {
        Arc::new(Self {
            id: new_id(),
            process: Process::current(),
            backend: BackendPointer(NonNull::from(Box::leak(backend))),
            gate: Gate::new(),
            status: AtomicU8::new(0),
            failure: Mutex::default(),
            handles: AtomicUsize::new(0),
            family: Mutex::default(),
            stores: [MemoryKind::Device, MemoryKind::Host]
                .map(|it| Store::new(it, &info, &options)),
            objects: Objects::new(reaper.clone()),
            recordings: Mutex::default(),
            reaping: Mutex::new(Reaping::new()),
            watch_list: Mutex::default(),
            watcher,
            reaper,
            collector: Mutex::new(Collector {
                hook,
                running_on: None,
                rounds_done: 0,
            }),
            pressure: AtomicBool::new(false),
            signs: Mutex::default(),
            counters: Counters::default(),
            diagnostics,
            info,
            options,
        })
    }

    /// # Safety
    /// The caller holds a child of this context for as long as it uses the result.
    #[inline]
    pub(crate) unsafe fn backend<'a>(&'a self, _pass: &'a Pass<'_>) -> &'a dyn Backend {
        sync::outside();
        // SAFETY: the backend is freed only after the last child.
        unsafe { self.backend.0.as_ref() }
    }

    /// # Safety
    /// Called once, after the phase has become `Ended`.
    pub(crate) unsafe fn take_backend(&self) -> Box<dyn Backend> {
        // SAFETY: it is a leaked box, and there is no child left to use it.
        unsafe { Box::from_raw(self.backend.0.as_ptr()) }
    }

    /// Passes the gate, unless an earlier release of this pass has forked and this is the child.
    pub(crate) fn enter(&self) -> Result<Pass<'_>> {
        if crate::process::is_forked() {
            return Err(Error::Forked);
        }
        self.gate.enter()
    }

    /// Makes one driver call, which a stall report knows by `name`, and latches a fatal error.
    ///
    /// # Safety
    /// The caller holds a child of this context.
    pub(crate) unsafe fn call<R>(
        &self,
        name: &'static str,
        subject: Subject,
        call: impl FnOnce(&dyn Backend) -> DriverResult<R>,
    ) -> Result<R> {
        let _activity = self.track(name, subject);
        // SAFETY: the caller holds a child.
        unsafe { self.call_untracked(call) }
    }

    /// # Safety
    /// The caller holds a child of this context.
    pub(crate) unsafe fn call_untracked<R>(
        &self,
        call: impl FnOnce(&dyn Backend) -> DriverResult<R>,
    ) -> Result<R> {
        let pass = self.enter()?;
        // SAFETY: the caller holds a child.
        call(unsafe { self.backend(&pass) }).map_err(|error| self.judge(error.into()))
    }

    /// The same for a call that creates, maps or releases memory, which is counted.
    ///
    /// # Safety
    /// The caller holds a child of this context.
    pub(crate) unsafe fn memory_call<R>(
        &self,
        name: &'static str,
        kind: MemoryKind,
        call: impl FnOnce(&dyn Backend) -> DriverResult<R>,
    ) -> Result<R> {
        self.counters.memory_calls.fetch_add(1, Relaxed);
        // SAFETY: the caller holds a child.
        unsafe { self.call(name, Subject::Memory(kind), call) }
    }

    /// Takes the result of a release, whose error has no caller to return to.
    pub(crate) fn note_release(&self, result: Result<()>) {
        if let Err(error) = result.map_err(|error| self.judge(error))
            && !matches!(error, Error::Exiting | Error::Forked)
        {
            self.counters.failed_releases.fetch_add(1, Relaxed);
            sync::run_unattended("a tracing subscriber", || {
                tracing::warn!("a release failed: {error}")
            });
        }
    }

    #[inline]
    pub(crate) fn store(&self, kind: MemoryKind) -> &Store {
        &self.stores[kind as usize]
    }

    pub(crate) fn lanes(&self) -> Vec<Arc<Lane>> {
        self.family
            .lock()
            .lanes
            .values()
            .map(|(lane, _)| lane.clone())
            .collect()
    }

    /// The caller holds a handle or a child, whose drop will publish this.
    pub(crate) fn add_handle(&self) {
        self.handles.fetch_add(1, Relaxed);
    }

    pub(crate) fn remove_handle(&self) {
        // Release: pairs with `has_handles`, so that the native context outlives the handle's uses.
        if self.handles.fetch_sub(1, Release) == 1 {
            self.reaper.ring();
        }
    }

    /// The caller holds `family`, and has looked at the children first.
    pub(crate) fn has_handles(&self) -> bool {
        // Acquire: pairs with `remove_handle`.
        self.handles.load(Acquire) > 0
    }

    pub(crate) fn ring_workers(&self) {
        self.watcher.ring();
        self.reaper.ring();
    }

    /// Whether new work may start.
    #[inline]
    pub(crate) fn is_open(&self) -> bool {
        !crate::process::is_forked() & (self.status.load(Relaxed) == 0)
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        if self.is_open() {
            return Ok(());
        }
        self.process.check()?;
        Err(self.refusal())
    }

    #[cold]
    fn refusal(&self) -> Error {
        let status = self.status.load(Relaxed);
        let other = if status & EXITING == 0 {
            Error::Closed
        } else {
            Error::Exiting
        };
        self.failure().map_or(other, Error::DeviceFailed)
    }

    pub(crate) fn mark_exiting(&self) {
        self.status.fetch_or(EXITING, Relaxed);
    }

    pub(crate) fn check_failure(&self) -> Result<()> {
        if self.status.load(Relaxed) & FAILED == 0 {
            Ok(())
        } else {
            Err(self.refusal())
        }
    }

    pub(crate) fn failure(&self) -> Option<DriverError> {
        self.failure.lock().clone()
    }

    /// Latches a fatal error from this context's driver (R11), and passes any other error on.
    #[cold]
    pub(crate) fn judge(&self, error: Error) -> Error {
        match error {
            Error::Driver(error)
                if error.severity() == Severity::Fatal && !crate::process::is_forked() =>
            {
                let first = self.failure.lock().get_or_insert(error).clone();
                self.status.fetch_or(FAILED, Relaxed);
                self.ring_workers();
                Error::DeviceFailed(first)
            }
            other => other,
        }
    }

    pub(crate) fn mark_closed(&self) {
        let mut family = self.family.lock();
        family.phase = family.phase.max(Phase::Closed);
        self.status.fetch_or(CLOSED, Relaxed);
    }

    /// Counts a new child, unless the context is closed or has failed.
    pub(crate) fn admit(self: &Arc<Self>) -> Result<Child> {
        self.check()?;
        self.admit_until(Phase::Closed)
    }

    /// Counts a new child, unless the context has reached `phase`.
    pub(crate) fn admit_until(self: &Arc<Self>, phase: Phase) -> Result<Child> {
        self.process.check()?;
        let mut family = self.family.lock();
        if family.phase >= phase {
            return Err(Error::Closed);
        }
        family.children += 1;
        Ok(Child(self.clone()))
    }
}

/// Keeps the native context from being released (R5). Never held by a public handle, since dropping
/// one takes a lock.
pub(crate) struct Child(Arc<Shared>);

impl Child {
    pub(crate) fn shared(&self) -> &Arc<Shared> {
        &self.0
    }

    pub(crate) fn sibling(&self) -> Self {
        self.0.family.lock().children += 1;
        Self(self.0.clone())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // User code may have forked while this was held, and then no lock is safe.
        if crate::process::is_forked() {
            return;
        }
        let mut family = self.0.family.lock();
        family.children -= 1;
        let may_end = family.phase == Phase::Closed || !self.0.has_handles();
        drop(family);
        if may_end {
            self.0.reaper.ring();
        }
    }
}
