//! Working with what other code made: its queues, its memory, and the captures that it starts.

use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::{Capturing, MemoryKind, RawQueue, Region};
use crate::diagnostics::Origin;
use crate::graph::{Recording, Tenancy};
use crate::lane::{Kind, Lane, Touch};
use crate::marks::{Access, Points};
use crate::object::{Handle, Object};
use crate::pool::{Lease, Patience};
use crate::view::Span;
use crate::{Buffer, Context, Error, Event, Memory, Queue, Refused, Release, Result, View, Wait};

/// Who releases a native context or queue that has been adopted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ownership {
    /// The caller does.
    Borrowed,
    /// This library does, as if it had made it.
    Owned,
}

impl Context {
    /// Makes a [`Queue`] of a native one, on which other code may go on enqueuing. Each backend's
    /// crate has a typed form of this.
    ///
    /// That work is never seen, so a device buffer that is allocated or imported here counts as used
    /// by all that is enqueued here until it is dropped. Its memory can be reused here at once, and
    /// elsewhere once some call has recorded a later fence: a submission, an allocation that finds
    /// nothing at hand or 1 MiB waiting, a trim, a close or a [`detach`](Queue::detach). Declare the
    /// other queues that use it with [`record_use`](Queue::record_use).
    ///
    /// If other code captures a graph on the queue, that graph holds the buffers that are allocated,
    /// submitted or declared here meanwhile. Ordering its launches is left to that code.
    ///
    /// *Non-blocking.*
    ///
    /// # Errors
    /// An out-of-order queue, or a handle that means another queue on each thread, is
    /// [`Error::Unsupported`]. After any error the queue is still the caller's.
    ///
    /// # Safety
    /// `queue` is a live queue of this backend. A borrowed one stays so until `detach` has returned,
    /// and an owned one is not used after the last handle has been dropped.
    pub unsafe fn adopt_queue(&self, queue: RawQueue, ownership: Ownership) -> Result<Queue> {
        let shared = self.shared();
        let child = shared.admit()?;
        let pass = shared.enter()?;
        // SAFETY: `child` is held, and the caller vouches for the queue.
        let adopted = unsafe { shared.backend(&pass).adopt_queue(queue, ownership) };
        let (raw, ownership) = adopted.map_err(|error| shared.judge(error))?;
        let queue = Queue::assemble(child, raw, Kind::Adopted(ownership));
        // SAFETY: the queue is a child of the context.
        if unsafe { shared.backend(&pass) }.disturbs_captures(raw) {
            queue.lane.spare_from_reaper();
        }
        Ok(queue)
    }
}

impl Queue {
    /// Declares that other code will use a buffer on this adopted queue. What is enqueued here from
    /// now on runs after all the buffer's uses so far, and counts as a use until the buffer is dropped.
    ///
    /// *Non-blocking*, unless the driver's own queue is full.
    pub fn record_use<'a, T: Pod, M: Memory>(
        &self,
        buffer: impl Into<View<'a, T, M>>,
    ) -> Result<()> {
        self.declare(buffer.into().span, true)
    }

    /// Like [`record_use`](Self::record_use), but orders nothing: the caller has seen to that. This
    /// is PyTorch's `record_stream`.
    ///
    /// *Non-blocking.*
    pub fn record_use_unordered<'a, T: Pod, M: Memory>(
        &self,
        buffer: impl Into<View<'a, T, M>>,
    ) -> Result<()> {
        self.declare(buffer.into().span, false)
    }

    pub(crate) fn declare(&self, span: Span<'_>, is_ordered: bool) -> Result<()> {
        self.check_adopted()?;
        self.lane.shared.check()?;
        if span.shared.id != self.lane.shared.id {
            return Err(Error::WrongContext);
        }
        let touch = self.route()?;
        let touch = if is_ordered {
            touch.for_enqueue()?
        } else {
            touch
        };
        let (lane, mut points) = (touch.lane(), Points::new());
        let mut marks = span.marks.lock();
        if let Some(recording) = lane.recording() {
            if marks.is_on_loan {
                return Err(Error::Capturing);
            }
            let link = marks.link(recording);
            link.access = Access::Write;
            if is_ordered {
                link.uses.add_all_uses(None, lane, &mut points)?;
            }
            link.uses.declare(lane, None);
        } else if is_ordered {
            marks.add_all_uses(span.home, lane, &mut points)?;
        }
        marks.declare(&self.lane, span.home);
        for graph in marks.rival_graphs(Access::Write) {
            graph.follow_unseen(&self.lane);
        }
        drop(marks);
        points
            .iter()
            .try_for_each(|(other, tick)| other.order_before(*tick, lane))
    }

    /// Ends the use of an adopted queue. It records a last fence, whose event it returns, and waits
    /// for other threads' calls on the native queue, but not for the device. From then on the
    /// library never touches a borrowed queue, and its owner may destroy it.
    ///
    /// Buffers stay usable, though not by unseen work on that queue. If a borrowed queue is dropped
    /// without this, the memory that its unfenced work may use is quarantined for good.
    ///
    /// *May block.* If it ends early or the driver refuses the fence, call it again.
    pub fn detach(&self, limits: impl Into<Wait>) -> Result<Event> {
        self.check_adopted()?;
        let last = self.lane.detach(&limits.into())?;
        Ok(Event::new(self.lane.clone(), last))
    }

    /// Whether work on this queue would now go into a graph, or be refused for a capture's sake.
    /// For an adopted queue this asks the driver.
    ///
    /// *Non-blocking.*
    pub fn is_capturing(&self) -> Result<bool> {
        self.lane.shared.process.check()?;
        if self.lane.is_own() {
            return Ok(false);
        }
        Ok(self.lane.touch()?.capturing != Capturing::No || self.lane.is_capturing())
    }

    fn check_adopted(&self) -> Result<()> {
        if self.lane.is_adopted() {
            return Ok(());
        }
        Err(Error::invalid(
            "this needs an adopted queue; on any other, name the buffer in a submission",
        ))
    }

    /// Makes a buffer of device memory that other code allocated. It counts towards no budget.
    /// `owner` is dropped, by its class, once the buffer has been dropped and its uses have finished.
    ///
    /// The buffer's first use follows all that this queue holds now.
    ///
    /// *May block*, as [`submit`](Self::submit) does.
    ///
    /// # Safety
    /// `region` is device memory of this native context, and stays so until `owner` is dropped. Its
    /// other users are ordered before this queue's work, or use adopted queues that are declared.
    #[track_caller]
    pub unsafe fn import<T: Pod, V: Send + 'static>(
        &self,
        region: Region,
        owner: V,
        class: Release,
    ) -> Result<Buffer<T>, Refused<V>> {
        let made = || {
            let len = region.count::<T>()?;
            let child = self.lane.shared.admit()?;
            let arena = &self.arenas[MemoryKind::Device as usize];
            let mut buffer = Buffer::<T>::new(arena.allocate(0, Patience::None)?, 0);
            let submission = self.begin()?;
            let lane = submission.lane().clone();
            submission.claim(&mut buffer)?;
            submission.commit()?;
            let mut lease = buffer.into_lease();
            if self.lane.is_adopted() {
                let marks = lease.marks_mut();
                marks.declare(&self.lane, Some(&self.lane));
                if let Some(recording) = lane.recording() {
                    marks.link(recording).uses.declare(&lane, None);
                }
            }
            Ok((lease, len, child))
        };
        match made() {
            Ok((mut lease, len, child)) => {
                let owner = Handle::new(Object::new(
                    Box::new(owner),
                    Origin::of::<V>(),
                    class,
                    child,
                ));
                lease.stand_for(region, owner);
                Ok(Buffer::new(lease, len))
            }
            Err(error) => Err(Refused {
                error,
                value: owner,
            }),
        }
    }

    /// Finds the lane that takes work for a queue that is not simply ours.
    pub(crate) fn route(&self) -> Result<Touch> {
        let mut touch = self.lane.touch()?;
        if let (Capturing::Into(id), None) = (touch.capturing, &touch.shadow) {
            let child = self.lane.shared.admit()?;
            let kind = Kind::Capturing {
                recording: self.recording_of(id)?,
                host: Some(self.lane.clone()),
            };
            touch.cast(Self::assemble(child, self.lane.raw, kind));
        }
        Ok(touch)
    }

    /// The caller has a touch on this queue, which is in the adopter's capture `id`.
    fn recording_of(&self, id: u64) -> Result<Arc<Recording>> {
        let Lane { shared, raw, .. } = &*self.lane;
        if let Some(known) = shared.recordings.lock().get(&id) {
            return Ok(known.clone());
        }
        let child = shared.admit()?;
        let tenancy = Tenancy::new(shared, Some(id));
        let recording = tenancy.recording.clone();
        let origin = Origin::called("an adopter's graph");
        let token = Handle::new(Object::new(
            Box::new(tenancy),
            origin,
            Release::Prompt,
            child,
        ));
        // SAFETY: the queue is a child of the context, and is capturing.
        unsafe {
            shared.call("attach_to_capture", self.lane.subject(), |it| {
                it.attach_to_capture(*raw, Box::new(token))
            })
        }?;
        // Entered only now, so that nobody allocates for a recording that the graph does not hold.
        let mut all = shared.recordings.lock();
        Ok(all.entry(id).or_insert(recording).clone())
    }

    /// Allocates on a queue that is not simply ours.
    #[inline(never)]
    pub(crate) fn allocate_foreign(
        &self,
        kind: MemoryKind,
        bytes: usize,
        patience: Patience,
    ) -> Result<Lease> {
        self.lane.shared.check()?;
        let shadow = self.route()?.shadow.take();
        let queue = shadow.as_ref().unwrap_or(self);
        let arena = &queue.arenas[kind as usize];
        if shadow.is_some() {
            arena.reclaim_in_capture(&self.lane);
        }
        let mut lease = match arena.allocate_warm(bytes) {
            Some(lease) => lease,
            None => arena.allocate(bytes, patience)?,
        };
        if kind == MemoryKind::Host {
            return Ok(lease);
        }
        let lane = &queue.lane;
        match lane.recording() {
            Some(recording) => lease.marks_mut().enter_capture(lane, recording),
            None if lease.home().id == lane.id => lease.marks_mut().declare(lane, Some(lane)),
            // The block is another queue's, whose work on it may be pending.
            None => self.declare(lease.span(), true)?,
        }
        Ok(lease)
    }

    /// The same with no driver call.
    #[inline(never)]
    pub(crate) fn reuse_foreign(&self, bytes: usize) -> Option<Lease> {
        // Only the driver can say whether a queue is capturing.
        if self.lane.shared.info.graphs {
            return None;
        }
        let _touch = self.lane.touch().ok()?;
        let mut lease = self.arenas[MemoryKind::Device as usize].allocate_warm(bytes)?;
        lease.marks_mut().declare(&self.lane, Some(&self.lane));
        Some(lease)
    }
}
