//! One attempt to get memory that an arena does not have at hand.

use super::arena::{Arena, Backing, State};
use super::blocks::{BlockId, Blocks};
use super::segments::{HeldSegment, Segments};
use super::{Lease, Request};
use crate::backend::{Backend, Capturing, RawMemory, Scheme, Severity};
use crate::diagnostics::{Gauge, Site};
use crate::lane::Tick;
use crate::marks::Points;
use crate::{Error, Result};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    /// Look at a few neighbours, and add no dependency between queues.
    Ordinary,
    /// The ordinary attempt has failed: take whatever can be had without a host wait.
    Shortage,
}

#[must_use]
pub(super) enum Attempt {
    Got(Lease),
    OverBudget,
    /// The budget has room, and the driver does not.
    DriverRefused,
}

impl Attempt {
    pub(super) fn failed(error: Error) -> Result<Self> {
        if error.is_driver_shortage() {
            Ok(Self::DriverRefused)
        } else {
            Err(error)
        }
    }
}

impl Error {
    pub(super) fn is_driver_shortage(&self) -> bool {
        matches!(self, Self::Driver(error) if error.severity() == Severity::OutOfMemory)
    }
}

impl State {
    pub(super) fn segments(&mut self) -> (&mut Segments, &mut Blocks) {
        match &mut self.backing {
            Backing::Segments(segments) => (segments, &mut self.blocks),
            Backing::Pages(_) => unreachable!("this arena has pages"),
        }
    }
}

impl Arena {
    /// The caller holds this arena's queue.
    pub(super) fn grow(&self, request: Request, urgency: Urgency) -> Result<Attempt> {
        match self.store().info.scheme {
            Scheme::Pages(page) => self.fill(request, page, urgency),
            Scheme::Segments => self.add_segment(request, urgency),
        }
    }

    fn add_segment(&self, request: Request, urgency: Urgency) -> Result<Attempt> {
        let store = self.store();
        let largest = match urgency {
            Urgency::Ordinary => store.sizing.largest_to_adopt(request.size),
            Urgency::Shortage => store.sizing.largest_to_split(request.size),
        };
        let survey = store.survey(self, urgency);
        let mut held = store.take_spare(request.size..=largest);
        for neighbour in &survey.neighbours {
            // Other devices may be using a keyed lane's segment unseen.
            if held.is_none() && !neighbour.lane.is_keyed() {
                neighbour.catch_up(1)?;
                held = neighbour.give_segment(request.size, largest);
            }
        }
        let held = match held {
            Some(held) => held,
            None => {
                let wanted = match urgency {
                    Urgency::Ordinary => {
                        let state = self.state.lock();
                        let free = state.held() - state.totals.used;
                        store.sizing.new_segment(request.size, state.held(), free)
                    }
                    // The driver may have less than the budget, so ask for no more than is needed.
                    Urgency::Shortage => request.size,
                };
                let mut grant = store.grant(request.size..=wanted, store.limit());
                let size = grant.bytes() & !(store.info.alignment - 1);
                if size == 0 {
                    return Ok(Attempt::OverBudget);
                }
                // SAFETY: the caller's queue is a child of the context.
                match unsafe {
                    self.shared()
                        .memory_call("create_segment", self.kind, |it| {
                            it.create_segment(self.kind, size)
                        })
                } {
                    Ok(segment) => {
                        grant.spend(size);
                        self.note(Gauge::Reserved, size as isize);
                        HeldSegment::new(segment, size)
                    }
                    Err(error) => return Attempt::failed(error),
                }
            }
        };
        let mut state = self.state.lock();
        let (segments, blocks) = state.segments();
        let whole = segments.add(blocks, held);
        let block = blocks.take(whole, request.size);
        Ok(Attempt::Got(state.issue(self, block, request)))
    }

    fn give_segment(&self, least: usize, most: usize) -> Option<HeldSegment> {
        let mut state = self.state.lock();
        let (segments, blocks) = state.segments();
        let id = *segments.idle(blocks, least, self.lane.passed()).first()?;
        (blocks[id].size <= most).then(|| segments.remove(blocks, id))
    }

    /// Allocates from any free block that has memory behind it, for whichever queue asks. The
    /// buffer's marks order its first use after the block's last.
    pub(super) fn lend(&self, request: Request, asker: &Self) -> Option<Lease> {
        let until = if std::ptr::eq(self, asker) {
            Tick::ANY
        } else if !self.lane.can_follow() || !asker.lane.can_follow() {
            return None;
        } else {
            self.lane.followable()
        };
        let mut state = self.state.lock();
        state.child.as_ref()?;
        state.wake_segments();
        let id = state
            .blocks
            .at_least(request.size)
            .filter(|&id| state.blocks[id].tick <= until)
            .find(|&id| match &state.backing {
                Backing::Pages(space) => space.covers(state.blocks[id].offset, request.size),
                Backing::Segments(_) => true,
            })?;
        let block = state.blocks.take(id, request.size);
        Some(state.issue(self, block, request))
    }

    /// Makes this arena's queue, which the caller holds, wait for `points`. Returns a tick that
    /// follows them.
    pub(super) fn follow(&self, points: &Points) -> Result<Tick> {
        if points.is_empty() {
            return Ok(Tick::NONE);
        }
        let touch = (!self.lane.is_own())
            .then(|| self.lane.touch())
            .transpose()?;
        if touch
            .as_ref()
            .is_some_and(|it| it.capturing != Capturing::No)
        {
            return Err(Error::Capturing);
        }
        let pass = self.lane.gate.enter()?;
        points
            .iter()
            .try_for_each(|(lane, tick)| lane.order_before(*tick, &self.lane))?;
        let (tick, recorded) = self.lane.record(&pass, Site::default());
        recorded.map(|()| tick)
    }

    /// Replaces the segment in a new buffer's region with a window on its block. The buffer may be
    /// from another arena.
    #[inline(never)]
    pub(super) fn attach_window(&self, lease: Lease) -> Result<Lease> {
        // Held, because the buffer's own arena could end as soon as the buffer is retired.
        let lender =
            (!std::ptr::eq(lease.arena(), self)).then(|| self.store().arena_of(lease.home()));
        let arena = lender.as_deref().unwrap_or(self);
        let mut node = lease.into_node();
        match arena.window_on(node.block) {
            Ok(window) => {
                (node.region.memory, node.region.offset) = (window, 0);
                Ok(Lease::new(node))
            }
            Err(error) => {
                // Not through the inbox, from which it could be taken again as it is.
                arena.retire_now(node);
                self.shared().reaper.ring();
                Err(error)
            }
        }
    }

    fn window_on(&self, id: BlockId) -> Result<RawMemory> {
        let mut state = self.state.lock();
        let (segments, blocks) = state.segments();
        let block = blocks[id];
        if let Some(window) = segments.reuse_window(&block, block.size) {
            return Ok(window);
        }
        let segment = segments.region(&block).memory;
        drop(state);
        let create = |backend: &dyn Backend| {
            // SAFETY: the block is taken, so its segment is held.
            unsafe { backend.create_window(segment, block.offset, block.size) }
        };
        // SAFETY: an arena with a buffer is a child of the context.
        let window = unsafe {
            self.shared()
                .memory_call("create_window", self.kind, create)
        }?;
        self.state.lock().segments().0.add_window(&block, window);
        Ok(window)
    }
}
