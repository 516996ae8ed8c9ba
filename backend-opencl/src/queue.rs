//! A command queue that learns how each of its commands ended, and its fences.
//!
//! OpenCL does not promise that a failure reaches later commands. So a queue numbers its commands,
//! and keeps the event of each until it has read there that the command succeeded. A fence is complete
//! once every command before it has been read. One that failed stays, and fails every later query.
//!
//! Other queues wait for one event of a fence. A marker after every launch would double the commands
//! that a driver handles, and the queue is in order, so the event of its last command will do.
//! [`Tail`] names that command only while these rules prove it last, with no lock held across a
//! driver call (R2):
//!
//! 1. Every command that can touch memory or wait goes through [`Queue::add`].
//! 2. An enqueue that begins discards the tail.
//! 3. An enqueue's command becomes the tail only if no other enqueue overlapped it, since the driver
//!    may have taken overlapping ones in either order.
//! 4. Once the native handle has been given out, or if it was adopted, rule 1 cannot be checked, so
//!    there is no tail.
//!
//! With no tail, a fence is a marker.
//!
//! A barrier for each wait would double the commands too. So a wait goes in the wait list of every
//! enqueue that begins, until one of those has returned. Under rule 4 it is a barrier at once.

use std::ptr;
use std::sync::Arc;

use gpu_tether::Result;
use gpu_tether::backend::{DriverResult, RawQueue};
use opencl3::command_queue::{
    self as cl, enqueue_barrier_with_wait_list, enqueue_marker_with_wait_list,
};
use opencl3::error_codes::CL_OUT_OF_HOST_MEMORY;
use opencl3::types::{cl_command_queue, cl_event, cl_int, cl_uint};
use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use crate::command::Command;
use crate::compiler::{self, Compiles, Shapes, Ticket};
use crate::error::{failed, fatal};
use crate::kernel::Entry;
use crate::log::{Enqueued, Log, Trace};
use crate::{Grid, Handle, notices};

/// A submission reads what has finished after each so many of its commands, since no fence will.
const READ_EVERY: u64 = 1024;
/// This many waits get a barrier of their own.
const MOST_WAITS: usize = 16;

/// Enqueues one command on a queue, with a wait list's length and start, and returns its event.
pub(crate) trait Enqueue:
    FnOnce(cl_command_queue, cl_uint, *const cl_event) -> Result<cl_event, cl_int>
{
}

impl<F> Enqueue for F where
    F: FnOnce(cl_command_queue, cl_uint, *const cl_event) -> Result<cl_event, cl_int>
{
}

/// What a [`RawQueue`] of this backend points to.
pub(crate) struct Queue {
    native: Handle,
    compiles: Compiles,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// Enqueues fill it, and whoever sees its first command succeed removes that.
    log: Log,
    /// The number of the first command that no fence follows.
    unfenced: u64,
    /// Other queues' commands that the next one here must wait for.
    waits: Vec<Enqueued>,
    tail: Tail,
    shapes: Shapes,
}

impl Queue {
    /// Takes over an in-order command queue.
    pub(crate) fn into_raw(native: Handle, compiles: Compiles) -> RawQueue {
        let queue = Box::new(Self {
            native,
            compiles,
            state: Mutex::default(),
        });
        RawQueue(Box::into_raw(queue).expose_provenance())
    }

    /// # Safety
    /// `raw` came from [`Self::into_raw`], and is not released during `'a`.
    pub(crate) unsafe fn from_raw<'a>(raw: RawQueue) -> &'a Self {
        // SAFETY: the caller's promise.
        unsafe { &*ptr::with_exposed_provenance(raw.0) }
    }

    /// # Safety
    /// `raw` came from [`Self::into_raw`], and this is its last use.
    pub(crate) unsafe fn release(raw: RawQueue) -> DriverResult {
        // SAFETY: the caller's promise.
        let queue = unsafe { Box::<Self>::from_raw(ptr::with_exposed_provenance_mut(raw.0)) };
        drop(queue.state);
        // SAFETY: the record owned this reference.
        unsafe { cl::release_command_queue(queue.native.0) }
            .map_err(failed("clReleaseCommandQueue"))
    }

    /// # Safety
    /// The event that `command` returns is the caller's to give.
    pub(crate) unsafe fn enqueue(&self, call: &'static str, command: impl Enqueue) -> DriverResult {
        // SAFETY: the caller's promise.
        unsafe { self.add(self.state.lock(), call, command, false, |_| ()) }
    }

    /// The same for a launch of `kernel` over `grid`, which the driver may have yet to compile.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    #[inline]
    pub(crate) unsafe fn launch(
        &self,
        kernel: &Arc<Entry>,
        grid: &Grid,
        command: impl Enqueue,
    ) -> Result<()> {
        let state = self.state.lock();
        let may_compile = match self.compiles {
            Compiles::Never => false,
            Compiles::EachShape => !state.shapes.contains(kernel, grid),
            Compiles::EachLaunch => true,
        };
        let call = "clEnqueueNDRangeKernel";
        if !may_compile {
            // SAFETY: the caller's promise.
            return Ok(unsafe { self.add(state, call, command, false, |_| ()) }?);
        }
        drop(state);
        let ticket = Ticket::take()?;
        // SAFETY: the caller's promise.
        ticket.redeem(unsafe { self.add(self.state.lock(), call, command, true, Log::last) }?);
        if self.compiles == Compiles::EachShape {
            self.state.lock().shapes.insert(kernel, grid);
        }
        Ok(())
    }

    /// `keep` runs under the lock, once the command is the log's last.
    ///
    /// # Safety
    /// As for [`Self::enqueue`].
    #[inline]
    unsafe fn add<R>(
        &self,
        mut state: MutexGuard<'_, State>,
        call: &'static str,
        command: impl Enqueue,
        may_compile: bool,
        keep: impl FnOnce(&Log) -> R,
    ) -> DriverResult<R> {
        state.tail.begin();
        // Outlives the lock, so that no event is released under it.
        let mut waits = SmallVec::<[Enqueued; 4]>::new();
        let mut events = SmallVec::<[cl_event; 4]>::new();
        for wait in &state.waits {
            waits.push(wait.clone());
            events.push(wait.event());
        }
        drop(state);
        let list = events.first().map_or(ptr::null(), |_| events.as_ptr());
        let event = notices::without_echo(|| command(self.native.0, events.len() as cl_uint, list))
            .map_err(failed(call))
            .inspect_err(|_| self.state.lock().tail.end(None))?;
        // SAFETY: the caller's promise.
        let command = unsafe { Command::new(event) };
        let mut state = self.state.lock();
        let number = state.log.end();
        state.tail.end(Some(number));
        if !waits.is_empty() {
            state.waits.retain(|it| !waits.contains(it));
        }
        Ok(self.push(state, command, may_compile, keep))
    }

    /// Takes a command that other code has put on this queue.
    pub(crate) fn watch(&self, command: Command) {
        self.push(self.state.lock(), command, false, |_| ());
    }

    #[inline]
    fn push<R>(
        &self,
        mut state: MutexGuard<'_, State>,
        command: Command,
        may_compile: bool,
        keep: impl FnOnce(&Log) -> R,
    ) -> R {
        let raw = RawQueue(ptr::from_ref(self).expose_provenance());
        state.log.push(raw, command, may_compile);
        let kept = keep(&state.log);
        let is_due = (state.log.end() - state.unfenced).is_multiple_of(READ_EVERY);
        drop(state);
        if is_due {
            // A failure stays where it is, for the next fence to report.
            let _ = self.read(u64::MAX, drop);
        }
        kept
    }

    /// Records a fence, and flushes the queue so that it will complete.
    #[inline]
    pub(crate) fn record_fence(&self) -> DriverResult<Trace> {
        let mut state = self.state.lock();
        state.unfenced = state.log.end();
        let tail = state.tail.number.filter(|_| state.waits.is_empty());
        let fence = match tail.and_then(|number| state.log.trace(number)) {
            Some(tail) => {
                drop(state);
                tail
            }
            // SAFETY: the queue and the events in the wait list are live, and the marker's is ours.
            None => unsafe {
                let marker = |it, count, list| enqueue_marker_with_wait_list(it, count, list);
                self.add(
                    state,
                    "clEnqueueMarkerWithWaitList",
                    marker,
                    false,
                    Log::last,
                )
            }?,
        };
        notices::without_echo(|| cl::flush(self.native.0)).map_err(failed("clFlush"))?;
        Ok(fence)
    }

    /// Makes later commands wait for another queue's fence.
    pub(crate) fn wait_for(&self, fence: Enqueued) -> DriverResult {
        let mut state = self.state.lock();
        if state.waits.len() >= MOST_WAITS {
            self.enqueue_waits(state)?;
            state = self.state.lock();
        }
        state.waits.push(fence);
        match state.tail.exposed {
            true => self.enqueue_waits(state),
            false => Ok(()),
        }
    }

    fn enqueue_waits(&self, state: MutexGuard<'_, State>) -> DriverResult {
        if state.waits.is_empty() {
            return Ok(());
        }
        // SAFETY: the queue and the events in the wait list are live, and the barrier's is ours.
        unsafe {
            let barrier = |it, count, list| enqueue_barrier_with_wait_list(it, count, list);
            self.add(
                state,
                "clEnqueueBarrierWithWaitList",
                barrier,
                false,
                |_| (),
            )
        }
    }

    /// Says whether all commands up to number `last` have succeeded, and lets go of those that have.
    /// The code with which a release is refused goes to `refused`.
    pub(crate) fn read(&self, last: u64, refused: impl Fn(cl_int)) -> DriverResult<bool> {
        // Outlives the lock, so that no event is released under it.
        let mut succeeded = None;
        loop {
            let mut state = self.state.lock();
            succeeded.iter().for_each(|it| state.log.mark_read(it));
            let next = state.log.first_unread_until(last);
            drop(state);
            if let Some(Err(code)) = succeeded.map(Enqueued::release) {
                refused(code);
            }
            let Some(next) = next else {
                return Ok(true);
            };
            let is_complete = next.with_command(Command::poll);
            if next.may_compile() {
                compiler::stay_first();
            }
            if !is_complete? {
                return Ok(false);
            }
            succeeded = Some(next);
        }
    }

    /// Waits for all work to end, and all that the queue was told to wait for.
    /// The error is fatal if it has ended, and some of it failed.
    pub(crate) fn finish(&self) -> DriverResult {
        self.enqueue_waits(self.state.lock())?;
        cl::finish(self.native.0).map_err(|code| match code {
            CL_OUT_OF_HOST_MEMORY => failed("clFinish")(code),
            // The handle is valid, so any other code is a driver's way to say that the work died.
            _ => fatal("clFinish")(code),
        })?;
        // `clFinish` succeeds after failed commands.
        let unread: Vec<_> = self.state.lock().log.unread().collect();
        let endings = unread.iter().map(|it| it.with_command(Command::wait));
        (endings.fold(Ok(()), Result::and)).map_err(fatal("clWaitForEvents"))
    }

    /// Gives out the native handle (rule 4).
    pub(crate) fn expose(&self) -> DriverResult<cl_command_queue> {
        let mut state = self.state.lock();
        state.tail.expose();
        self.enqueue_waits(state)?;
        notices::expect_foreign_enqueues();
        Ok(self.native.0)
    }

    pub(crate) fn native(&self) -> Handle {
        self.native
    }
}

/// Which command is a queue's last.
#[derive(Default)]
struct Tail {
    number: Option<u64>,
    /// Enqueues that have begun and not ended.
    active: usize,
    /// Whether `active` has been above one since it was last zero.
    overlapped: bool,
    exposed: bool,
}

impl Tail {
    fn begin(&mut self) {
        self.overlapped = self.active > 0;
        self.active += 1;
        self.number = None;
    }

    fn end(&mut self, number: Option<u64>) {
        self.active -= 1;
        if !self.overlapped && !self.exposed {
            self.number = number;
        }
    }

    fn expose(&mut self) {
        self.exposed = true;
        self.number = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps of three enqueues (begin, reach the driver, end), and of a foreign caller (take
    /// the handle, reach the driver).
    const STEPS: [usize; 4] = [3, 3, 3, 2];

    /// Checks every state of one interleaving, and counts the states that have a tail.
    fn check(schedule: &[usize]) -> usize {
        let (mut tail, mut done) = (Tail::default(), [0; 4]);
        let (mut last, mut with_tail) = (None, 0);
        for &thread in schedule {
            match (thread, done[thread]) {
                (3, 0) => tail.expose(),
                (_, 0) => tail.begin(),
                (_, 1) => last = Some(thread as u64),
                _ => tail.end(Some(thread as u64)),
            }
            done[thread] += 1;
            assert!(
                tail.number.is_none() || tail.number == last,
                "early fence in {schedule:?}"
            );
            with_tail += usize::from(tail.number.is_some());
        }
        with_tail
    }

    fn explore(schedule: &mut Vec<usize>) -> usize {
        if schedule.len() == STEPS.iter().sum() {
            return check(schedule);
        }
        let mut with_tail = 0;
        for (thread, steps) in STEPS.into_iter().enumerate() {
            if schedule.iter().filter(|&&t| t == thread).count() < steps {
                schedule.push(thread);
                with_tail += explore(schedule);
                schedule.pop();
            }
        }
        with_tail
    }

    #[test]
    fn the_tail_is_the_last_command_in_every_interleaving() {
        assert!(explore(&mut Vec::new()) > 0);
    }

    #[test]
    fn the_tail_comes_back_after_an_overlap() {
        assert_eq!(check(&[0, 1, 0, 1, 0, 1]), 0);
        assert_eq!(check(&[0, 1, 0, 1, 0, 1, 2, 2, 2]), 1);
    }
}
