//! A queue's commands, numbered and in order, from the first that is not known to have succeeded.
//!
//! Consecutive commands share one allocation, a *run*, whose last holder releases their events. An
//! allocation for each would contend with the threads of a driver such as PoCL, which free what the
//! enqueuing thread has allocated. Nothing but that release calls the driver.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, Weak};

use gpu_tether::backend::{RawFence, RawQueue};
use opencl3::types::{cl_event, cl_int};

use crate::command::Command;

/// The low bits of a run's address are free to say which of its commands a fence is.
const LENGTH: usize = align_of::<Run>();

/// A place is filled once, under its queue's lock, before any [`Enqueued`] names it. That lock orders
/// the atomics, which only let the others be read meanwhile.
#[derive(Default)]
#[repr(align(16))]
struct Run {
    queue: usize,
    first: u64,
    events: [AtomicPtr<c_void>; 16],
    may_compile: [AtomicBool; 16],
}

impl Run {
    fn release(&mut self) -> Result<(), cl_int> {
        let events = self
            .events
            .iter_mut()
            .map(|it| std::mem::take(it.get_mut()));
        // SAFETY: the run owned each, and no longer has it.
        let commands = (events.filter(|it| !it.is_null())).map(|it| unsafe { Command::new(it) });
        commands.map(Command::release).fold(Ok(()), Result::and)
    }
}

impl Drop for Run {
    fn drop(&mut self) {
        // Nobody is left to tell of a failure.
        let _ = self.release();
    }
}

/// Keeps a command's event alive, so it must not be dropped under a lock.
#[derive(Clone)]
pub(crate) struct Enqueued {
    run: Arc<Run>,
    place: usize,
}

impl Enqueued {
    pub(crate) fn queue(&self) -> RawQueue {
        RawQueue(self.run.queue)
    }

    pub(crate) fn number(&self) -> u64 {
        self.run.first + self.place as u64
    }

    pub(crate) fn with_command<R>(&self, call: impl FnOnce(&Command) -> R) -> R {
        // SAFETY: the run keeps its reference to the event, and this value gives up none.
        call(&ManuallyDrop::new(unsafe { Command::new(self.event()) }))
    }

    pub(crate) fn event(&self) -> cl_event {
        self.run.events[self.place].load(Relaxed)
    }

    /// Whether it is a launch that exit waits for.
    pub(crate) fn may_compile(&self) -> bool {
        self.run.may_compile[self.place].load(Relaxed)
    }

    /// Drops it, and tells of a refusal.
    pub(crate) fn release(self) -> Result<(), cl_int> {
        Arc::into_inner(self.run).map_or(Ok(()), |mut run| run.release())
    }
}

impl PartialEq for Enqueued {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.run, &other.run) && self.place == other.place
    }
}

/// Names a command without keeping it, and is what a [`RawFence`] stands for. A fence answers for its
/// command and all before it. While its queue lives, a command that is gone has succeeded.
#[derive(Clone)]
pub(crate) struct Trace(Weak<Run>, usize);

impl Trace {
    pub(crate) fn is_gone(&self) -> bool {
        self.0.strong_count() == 0
    }

    pub(crate) fn upgrade(&self) -> Option<Enqueued> {
        let (run, place) = (self.0.upgrade()?, self.1);
        Some(Enqueued { run, place })
    }

    pub(crate) fn into_raw(self) -> RawFence {
        RawFence(Weak::into_raw(self.0).expose_provenance() + self.1)
    }

    /// # Safety
    /// `raw` came from [`Self::into_raw`], and is not used again once the result has been dropped.
    pub(crate) unsafe fn from_raw(raw: RawFence) -> ManuallyDrop<Self> {
        let place = raw.0 % LENGTH;
        // SAFETY: the caller's promise.
        let run = unsafe { Weak::from_raw(ptr::with_exposed_provenance(raw.0 - place)) };
        ManuallyDrop::new(Self(run, place))
    }
}

#[derive(Default)]
pub(crate) struct Log {
    /// All but the last are full, and the first holds command number `read`.
    runs: VecDeque<Arc<Run>>,
    /// How many commands are known to have succeeded.
    read: u64,
    /// The number that the next command will have.
    end: u64,
}

impl Log {
    pub(crate) fn end(&self) -> u64 {
        self.end
    }

    #[inline]
    pub(crate) fn push(&mut self, queue: RawQueue, command: Command, may_compile: bool) {
        let first = self.end;
        if (self.runs.back()).is_none_or(|last| first - last.first == LENGTH as u64) {
            let mut run = Run::default();
            (run.queue, run.first) = (queue.0, first);
            self.runs.push_back(Arc::new(run));
        }
        let run = &self.runs[self.runs.len() - 1];
        let place = (first - run.first) as usize;
        run.events[place].store(ManuallyDrop::new(command).event(), Relaxed);
        run.may_compile[place].store(may_compile, Relaxed);
        self.end += 1;
    }

    /// `None` if that command has been read, or is yet to come.
    #[inline]
    fn find(&self, number: u64) -> Option<(&Arc<Run>, usize)> {
        (self.read..self.end).contains(&number).then(|| {
            let offset = (number - self.runs[0].first) as usize;
            (&self.runs[offset / LENGTH], offset % LENGTH)
        })
    }

    fn get(&self, number: u64) -> Option<Enqueued> {
        let (run, place) = self.find(number)?;
        let run = run.clone();
        Some(Enqueued { run, place })
    }

    #[inline]
    pub(crate) fn trace(&self, number: u64) -> Option<Trace> {
        (self.find(number)).map(|(run, place)| Trace(Arc::downgrade(run), place))
    }

    /// The command that has just been pushed.
    pub(crate) fn last(&self) -> Trace {
        self.trace(self.end - 1).expect("it has not been read")
    }

    pub(crate) fn first_unread_until(&self, last: u64) -> Option<Enqueued> {
        (self.read <= last).then(|| self.get(self.read))?
    }

    pub(crate) fn unread(&self) -> impl Iterator<Item = Enqueued> {
        (self.read..self.end).filter_map(|number| self.get(number))
    }

    /// Notes a success, unless another reader has. An idle queue keeps no event.
    pub(crate) fn mark_read(&mut self, succeeded: &Enqueued) {
        if succeeded.number() == self.read {
            self.read += 1;
            if self.read == self.end || succeeded.place + 1 == LENGTH {
                self.runs.pop_front();
            }
        }
    }
}
