//! Python objects that are kept until work has finished.
//!
//! 1. No reference count changes on a library thread, or inside the library. The core keeps only a
//!    [`Ticket`], whose release marks its object as due, for a Python thread to drop.
//! 2. Whoever learns that work has finished may count on its objects being gone, and so drops them
//!    itself, ahead of the core. An object stays in the table until its drop has ended.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::{Duration, Instant};

use gpu_tether::backend::check_process;
use gpu_tether::{Error, Event, Owner, Queue, Release};
use gpu_tether_dynamic::Buffer;
use pyo3::prelude::*;

use crate::error::Raise;

/// How long another thread's drop is waited for. Its finalizer may want a lock that the waiter holds.
const DROP_LIMIT: Duration = Duration::from_secs(1);
/// Where the owners of imported memory are filed, for which no event stands.
const NO_QUEUE: u64 = u64::MAX;

static OWNER: LazyLock<Owner> = LazyLock::new(Owner::new);
static TABLE: Mutex<Table> = Mutex::new(Table {
    entries: BTreeMap::new(),
    due: BTreeSet::new(),
    witnesses: Vec::new(),
    serial: 0,
});

/// A queue, a tick and a serial number, so that each queue's objects lie in the order of its work.
type Key = (u64, u64, u64);

struct Table {
    entries: BTreeMap<Key, Entry>,
    /// Draining the owner fills these two, and `drop_due` drains them.
    due: BTreeSet<Key>,
    witnesses: Vec<Py<Witness>>,
    serial: u64,
}

struct Entry {
    event: Option<Event>,
    /// A callable that may know of the end of the work before the event does.
    probe: Option<Py<PyAny>>,
    state: State,
}

enum State {
    Held { _object: Py<PyAny> },
    Dropping(ThreadId, Instant),
}

fn table() -> MutexGuard<'static, Table> {
    TABLE.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Made on the thread that keeps an object. With no GIL, its own end shows when that thread has
/// dealt with the references that other threads have passed back to it.
#[pyclass(frozen, weakref, module = "gpu_tether._native")]
pub struct Witness;

struct Ticket(Key, Option<Py<Witness>>);

impl Ticket {
    fn file(
        py: Python<'_>,
        object: Py<PyAny>,
        event: Option<&Event>,
        probe: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let witness = Py::new(py, Witness)?;
        let (queue, tick) = event.map_or((NO_QUEUE, 0), Event::position);
        let mut table = table();
        table.serial += 1;
        let key = (queue, tick, table.serial);
        let entry = Entry {
            event: event.cloned(),
            probe,
            state: State::Held { _object: object },
        };
        table.entries.insert(key, entry);
        Ok(Self(key, Some(witness)))
    }

    /// For a ticket that the core has refused.
    fn cancel(mut self, py: Python<'_>) -> PyResult<()> {
        self.1 = None;
        let key = ManuallyDrop::new(self).0;
        end(py, key)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        let mut table = table();
        table.witnesses.extend(self.1.take());
        if table.entries.contains_key(&self.0) {
            table.due.insert(self.0);
        }
    }
}

/// Keeps `object` until `event`, or for good if the end of the work cannot be known.
pub fn keep(
    py: Python<'_>,
    event: &Event,
    object: Py<PyAny>,
    probe: Option<Py<PyAny>>,
) -> PyResult<()> {
    let object = ManuallyDrop::new(object);
    check_process().raise()?;
    let ticket = Ticket::file(py, ManuallyDrop::into_inner(object), Some(event), probe)?;
    match event.keep_alive(ticket, Release::ByOwner(OWNER.clone())) {
        Ok(()) => Ok(()),
        Err(refused) if refused.error == Error::Closed => refused.value.cancel(py),
        Err(refused) => {
            std::mem::forget(refused.value);
            Err(refused.error).raise()
        }
    }
}

/// Imports memory, and keeps `owner` until its last use. A refusal drops the reference.
///
/// # Safety
/// As for [`Buffer::import`].
pub unsafe fn import(
    py: Python<'_>,
    queue: &Queue,
    handle: usize,
    len: usize,
    owner: Py<PyAny>,
) -> PyResult<Buffer> {
    check_process().raise()?;
    let ticket = Ticket::file(py, owner, None, None)?;
    let class = Release::ByOwner(OWNER.clone());
    // SAFETY: the caller's promise.
    let imported = py.detach(|| unsafe { Buffer::import(queue, handle, len, ticket, class) });
    imported.or_else(|refused| {
        refused.value.cancel(py)?;
        Err(refused.error).raise()
    })
}

/// Drops an object, or waits for the thread that is dropping it.
fn end(py: Python<'_>, key: Key) -> PyResult<()> {
    let me = thread::current().id();
    loop {
        let mut guard = table();
        let Some(Entry { state, .. }) = guard.entries.get_mut(&key) else {
            return Ok(());
        };
        if let State::Dropping(by, since) = *state {
            drop(guard);
            if by == me || since.elapsed() > DROP_LIMIT {
                return Ok(());
            }
            py.detach(|| thread::sleep(Duration::from_micros(50)));
            py.check_signals()?;
            continue;
        }
        let held = std::mem::replace(state, State::Dropping(me, Instant::now()));
        drop(guard);
        drop(held);
        // A finalizer may have forked.
        check_process().raise()?;
        let mut guard = table();
        guard.due.remove(&key);
        let _entry = guard.entries.remove(&key);
        drop(guard);
        return Ok(());
    }
}

/// Drops every object whose work has finished, on any queue: one event can vouch for many (2).
#[pyfunction]
pub fn drop_finished(py: Python<'_>) -> PyResult<()> {
    // In a forked child they are abandoned.
    if check_process().is_err() {
        return Ok(());
    }
    let mut from = (0, 0, 0);
    while let Some((key @ (queue, tick, serial), event, probe)) = first_from(py, from) {
        let is_finished = py.detach(|| event.poll()) == Ok(true)
            || probe.map_or(Ok(false), |it| it.bind(py).call0()?.is_truthy())?;
        from = if is_finished {
            end(py, key)?;
            (queue, tick, serial + 1)
        } else {
            (queue + 1, 0, 0)
        };
    }
    Ok(())
}

fn first_from(py: Python<'_>, from: Key) -> Option<(Key, Event, Option<Py<PyAny>>)> {
    // The caller goes on to run Python code.
    crate::exit::guard_thread();
    let table = table();
    let (key, entry) = table.entries.range(from..).next()?;
    let probe = entry.probe.as_ref().map(|it| it.clone_ref(py));
    Some((*key, entry.event.clone()?, probe))
}

/// A descriptor that is readable while objects are due. The owner keeps it open for good.
#[pyfunction]
pub fn due_descriptor() -> PyResult<RawFd> {
    check_process().raise()?;
    Ok(OWNER.descriptor().raise()?.as_raw_fd())
}

/// Drops the objects that the core has released, and returns their witnesses.
#[pyfunction]
pub fn drop_due(py: Python<'_>) -> PyResult<Vec<Py<Witness>>> {
    check_process().raise()?;
    // The last release of a context ends it, which may wait for its driver.
    py.detach(|| OWNER.drain()).raise()?;
    let due = table().due.clone();
    // Nothing would announce the rest again, so a signal has to wait for them.
    let mut outcome = Ok(());
    for key in due {
        outcome = outcome.and(check_process().raise().and_then(|()| end(py, key)));
    }
    outcome?;
    Ok(std::mem::take(&mut table().witnesses))
}
