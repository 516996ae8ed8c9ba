//! A point in a queue's work, and the four ways to wait for it (R8).

use std::fmt;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use crate::diagnostics::Origin;
use crate::lane::{Lane, Tick, Waiter};
use crate::marks::Access;
use crate::object::{Handle, Object};
use crate::shared::Phase;
use crate::sync::EventFd;
use crate::{Refused, Release, Result, Wait};

/// Completes when a submission, and all before it on its queue, have finished.
///
/// It owns no driver object and keeps nothing from being released, so it may outlive its queue and
/// its context. It can be awaited on any executor.
#[derive(Clone)]
pub struct Event {
    pub(crate) lane: Arc<Lane>,
    pub(crate) tick: Tick,
}

impl Event {
    #[inline]
    pub(crate) fn new(lane: Arc<Lane>, tick: Tick) -> Self {
        Self { lane, tick }
    }

    /// Whether the work has finished.
    ///
    /// *Non-blocking.*
    pub fn poll(&self) -> Result<bool> {
        self.lane.poll(self.tick)
    }

    /// Waits until the work has finished or the device has failed.
    ///
    /// *May block.*
    pub fn wait(&self) -> Result<()> {
        self.wait_with(Wait::forever())
    }

    /// Like [`wait`](Self::wait), for at most `timeout`.
    ///
    /// *May block.*
    pub fn wait_timeout(&self, timeout: Duration) -> Result<()> {
        self.wait_with(timeout)
    }

    /// Like [`wait`](Self::wait), within limits. A wait that ends early can be repeated.
    ///
    /// *May block.*
    pub fn wait_with(&self, limits: impl Into<Wait>) -> Result<()> {
        let (limits, lane) = (limits.into(), &self.lane);
        limits
            .start()
            .named(&lane.shared, "wait", lane.work(self.tick))
            .until(|| self.poll())
    }

    /// A new descriptor that becomes readable, and stays so, once [`poll`](Self::poll) has an answer
    /// other than `false`.
    ///
    /// *Non-blocking.*
    pub fn descriptor(&self) -> Result<Descriptor> {
        self.lane.shared.process.check()?;
        let descriptor = EventFd::new()?;
        self.lane
            .wake_at(self.tick, Waiter::Descriptor(Arc::downgrade(&descriptor)));
        Ok(Descriptor(descriptor))
    }

    /// Numbers that name the context and the queue within the process, and the tick. The events of one
    /// queue finish in the order of their ticks.
    ///
    /// *Finalizer-safe.*
    pub fn position(&self) -> (u64, u64, u64) {
        (self.lane.shared.id, self.lane.id, self.tick.0)
    }

    /// Says where the work was submitted, for a binding whose caller is not in Rust.
    ///
    /// *Non-blocking.*
    pub fn set_site(&self, site: &str) {
        if !crate::process::is_forked() {
            self.lane.set_site(self.tick, site);
        }
    }

    /// Keeps a value until the work has finished, and then drops it by its class.
    ///
    /// [`Error::Closed`](crate::Error::Closed) means that the context is gone and its work with it,
    /// so the value is safe to drop.
    ///
    /// *Non-blocking.*
    #[track_caller]
    pub fn keep_alive<T: Send + 'static>(
        &self,
        value: T,
        class: Release,
    ) -> Result<(), Refused<T>> {
        match self.lane.shared.admit_until(Phase::Stranded) {
            Ok(child) => {
                let mut object = Object::new(Box::new(value), Origin::of::<T>(), class, child);
                match self.lane.recording() {
                    Some(graph) => graph.hold(Handle::new(object)),
                    None => {
                        let marks = object.marks.get_mut();
                        marks.stamp(Access::Keep, None, &self.lane, self.tick);
                        drop(Handle::new(object));
                    }
                }
                Ok(())
            }
            Err(error) => Err(Refused { error, value }),
        }
    }
}

impl fmt::Debug for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Event")
            .field("queue", &self.lane.id)
            .field("tick", &self.tick.0)
            .finish()
    }
}

/// The future of an [`Event`]. Dropping it is free, and cancels nothing.
#[derive(Debug)]
#[must_use]
pub struct EventFuture {
    pub(crate) event: Event,
    /// Names this future among the lane's waiters, which hold its waker.
    token: Option<Arc<()>>,
}

impl IntoFuture for Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        EventFuture {
            event: self,
            token: None,
        }
    }
}

impl IntoFuture for &Event {
    type Output = Result<()>;
    type IntoFuture = EventFuture;

    fn into_future(self) -> EventFuture {
        self.clone().into_future()
    }
}

impl Future for EventFuture {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, task: &mut task::Context<'_>) -> Poll<Result<()>> {
        if self.event.poll()? {
            return Poll::Ready(Ok(()));
        }
        let token = Arc::downgrade(self.token.get_or_insert_default());
        self.event
            .lane
            .wake_at(self.event.tick, Waiter::Future(token, task.waker().clone()));
        Poll::Pending
    }
}

/// A file descriptor for `poll`, `epoll` or an event loop. Wait for it to be readable, and do not
/// read it.
#[derive(Debug)]
pub struct Descriptor(pub(crate) Arc<EventFd>);

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsRawFd for Descriptor {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}
