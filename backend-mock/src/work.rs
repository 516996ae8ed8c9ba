//! Queues, the operations that they hold, and the fences between them.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use gpu_tether::backend::{RawFence, RawQueue};

use crate::Kernel;
use crate::access::Span;
use crate::clock::{Clock, LaneId, Mark};
use crate::graph::{Branch, Frontier};
use crate::kernel::Argument;
use crate::state::{ContextId, State, kernel_fault};
use crate::sync::ThreadId;
use crate::verdict::{Misuse, Outcome, Refusal};

/// A queue. Its counts obey `seen <= done <= flushed <= enqueued`.
pub(crate) struct Lane {
    pub(crate) handle: RawQueue,
    pub(crate) context: ContextId,
    pub(crate) unit: usize,
    pub(crate) operations: VecDeque<Operation>,
    pub(crate) enqueued: u64,
    pub(crate) flushed: u64,
    pub(crate) done: u64,
    /// How far the host has been told that it has got.
    pub(crate) seen: u64,
    /// What its next operation is ordered after, on other queues.
    pub(crate) clock: Clock,
    /// Its last operation that does more than order others.
    pub(crate) last_work: u64,
    /// Its last fence, leaving out other libraries'.
    last_fence: u64,
    /// Its commands that have failed.
    pub(crate) failed: Vec<u64>,
    /// How often its fences have been queried.
    pub(crate) polls: u64,
    pub(crate) pending_fences: usize,
    /// Its fences that have not been released.
    live_fences: usize,
    /// The thread that has taken its oldest operation away, to run it unlocked.
    pub(crate) running: Option<ThreadId>,
    pub(crate) released: bool,
    pub(crate) origin: Origin,
    pub(crate) references: usize,
    /// Its part in a capture, while it has one.
    pub(crate) branch: Option<Branch>,
}

/// Who made a queue, and as what.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    Backend,
    Foreign,
    Legacy,
    OutOfOrder,
}

pub(crate) struct Operation {
    /// Its place among the operations of all queues.
    pub(crate) order: u64,
    pub(crate) action: Action,
}

pub(crate) type Body = Arc<dyn Fn(&Kernel<'_>) + Send + Sync>;

pub(crate) enum Action {
    Nothing,
    Fail,
    Fence,
    Wait(Mark),
    Gate(u64),
    Copy(Box<(Span, Span)>),
    Fill(Box<Span>, [u8; 4]),
    Kernel(Vec<Argument>, Body),
    Callback(Box<dyn FnOnce() + Send>),
}

pub(crate) struct Fence {
    pub(crate) mark: Mark,
    /// The operations of its queue whose failure it reports.
    pub(crate) answers_for: Range<u64>,
    /// All that its completion proves complete, itself included.
    pub(crate) clock: Clock,
    /// How many fences the device had recorded, this one included.
    pub(crate) number: u64,
    pub(crate) polls: u32,
    /// Its queue's count of queries when it was recorded.
    pub(crate) earlier_polls: u64,
    /// The capture that it was recorded in, and where.
    pub(crate) captured: Option<(u64, Frontier)>,
}

impl Lane {
    /// Ends its work where it stands, and hands out what never ran.
    pub(crate) fn kill(&mut self) -> VecDeque<Operation> {
        (self.seen, self.done, self.flushed) = (self.enqueued, self.enqueued, self.enqueued);
        (self.pending_fences, self.running) = (0, None);
        std::mem::take(&mut self.operations)
    }

    pub(crate) fn is_spent(&self) -> bool {
        self.released && self.done == self.enqueued
    }
}

impl State {
    pub(crate) fn create_queue(&mut self, context: ContextId, origin: Origin) -> RawQueue {
        let id = LaneId(self.fresh_id());
        let handle = RawQueue(self.queues.insert(context, id));
        let lane = Lane {
            handle,
            context,
            unit: context.unit(),
            operations: VecDeque::new(),
            enqueued: 0,
            flushed: 0,
            done: 0,
            seen: 0,
            clock: Clock::default(),
            last_work: 0,
            last_fence: 0,
            failed: Vec::new(),
            polls: 0,
            pending_fences: 0,
            live_fences: 0,
            running: None,
            released: false,
            origin,
            references: 1,
            branch: None,
        };
        self.lanes.insert(id, lane);
        handle
    }

    /// Gives up a reference, and with the last frees the handle at once. As on real drivers, what
    /// the queue holds still runs (K7). Only the core has promised to wait for that.
    pub(crate) fn release_queue(
        &mut self,
        context: ContextId,
        queue: RawQueue,
        foreign: bool,
    ) -> Outcome {
        let id = *self.queues.doomed(context, queue.0)?;
        let lane = self.lane_mut(id);
        lane.references -= 1;
        if lane.references > 0 {
            return Ok(());
        }
        self.queues.remove(context, queue.0)?;
        if self.abandon_capture(id) {
            self.flag(Misuse::CrossedCapture, "the queue is capturing");
        }
        self.flush(id);
        let lane = self.lane_mut(id);
        lane.released = true;
        let (work, spent) = (
            Mark {
                lane: id,
                seq: lane.last_work,
            },
            lane.is_spent(),
        );
        // An adopter's work may come after the core's last fence.
        if lane.origin == Origin::Backend {
            self.check_idle([work].into_iter());
        }
        if !foreign && self.lanes[&id].live_fences > 0 {
            self.flag(
                Misuse::OutlivedParent,
                &format!("queue{} still has fences", queue.0),
            );
        }
        if spent {
            self.lanes.remove(&id);
        }
        Ok(())
    }

    pub(crate) fn lane(&self, context: ContextId, queue: RawQueue) -> Outcome<LaneId> {
        self.queues.get(context, queue.0).copied()
    }

    pub(crate) fn lane_of(&self, queue: RawQueue) -> Option<LaneId> {
        self.queues.peek(queue.0).copied()
    }

    pub(crate) fn lane_mut(&mut self, id: LaneId) -> &mut Lane {
        self.lanes
            .get_mut(&id)
            .expect("a queue that is live or has work has a lane")
    }

    pub(crate) fn push(&mut self, id: LaneId, action: Action) -> Mark {
        let (order, needs_flush) = (self.fresh_id(), self.config.needs_flush);
        let lane = self.lane_mut(id);
        lane.enqueued += 1;
        if !needs_flush {
            lane.flushed = lane.enqueued;
        }
        match action {
            Action::Fence => lane.pending_fences += 1,
            Action::Wait(_) => {}
            _ => lane.last_work = lane.enqueued,
        }
        lane.operations.push_back(Operation { order, action });
        Mark {
            lane: id,
            seq: lane.enqueued,
        }
    }

    pub(crate) fn flush(&mut self, id: LaneId) {
        let lane = self.lane_mut(id);
        lane.flushed = lane.enqueued;
    }

    /// The oldest pending fence of a queue that is full.
    pub(crate) fn backlog(&self, queue: RawQueue) -> Option<Mark> {
        let id = self.lane_of(queue)?;
        let lane = self
            .lanes
            .get(&id)
            .filter(|l| l.pending_fences >= self.config.queue_depth)?;
        let ahead = lane
            .operations
            .iter()
            .position(|op| matches!(op.action, Action::Fence))?;
        let first = lane.enqueued - lane.operations.len() as u64 + 1;
        Some(Mark {
            lane: id,
            seq: first + ahead as u64,
        })
    }

    pub(crate) fn record_fence(
        &mut self,
        context: ContextId,
        queue: RawQueue,
        foreign: bool,
    ) -> Outcome<RawFence> {
        let id = self.lane(context, queue)?;
        if let Some(branch) = self.branch_to_extend(id)? {
            let fence = self.captured_fence(branch);
            return Ok(self.add_fence(context, fence));
        }
        let mark = self.push(id, Action::Fence);
        self.flush(id);
        let lane = self.lane_mut(id);
        let (answers_for, earlier_polls) = (lane.last_fence..mark.seq, lane.polls);
        if !foreign {
            lane.last_fence = mark.seq;
        }
        let mut clock = self.lanes[&id].clock.clone();
        clock.raise(mark, &self.lanes);
        let unit = &mut self.units[context.unit()];
        unit.fences_recorded += 1;
        unit.idle_polls = 0;
        let fence = Fence {
            mark,
            answers_for,
            clock,
            number: unit.fences_recorded,
            polls: 0,
            earlier_polls,
            captured: None,
        };
        Ok(self.add_fence(context, fence))
    }

    fn add_fence(&mut self, context: ContextId, fence: Fence) -> RawFence {
        if let Some(lane) = self.lanes.get_mut(&fence.mark.lane) {
            lane.live_fences += 1;
        }
        RawFence(self.fences.insert(context, fence))
    }

    pub(crate) fn release_fence(&mut self, context: ContextId, fence: RawFence) -> Outcome {
        let fence = self.fences.remove(context, fence.0)?;
        if let Some(lane) = self.lanes.get_mut(&fence.mark.lane) {
            lane.live_fences -= 1;
        }
        Ok(())
    }

    pub(crate) fn query_fence(&mut self, context: ContextId, fence: RawFence) -> Outcome<bool> {
        self.uncaptured(context, fence)?;
        let fence = self.fences.get(context, fence.0)?;
        let failed = self.lanes.get(&fence.mark.lane).map(|lane| &lane.failed);
        if failed.is_some_and(|it| it.iter().any(|seq| fence.answers_for.contains(seq))) {
            return Err(self.report_fault(context));
        }
        let done = fence.mark.is_done(&self.lanes);
        if done {
            let clock = fence.clock.clone();
            self.see(&clock);
        }
        Ok(done)
    }

    /// Judges a queue that has been drained.
    pub(crate) fn quiesce(&mut self, context: ContextId, queue: RawQueue) -> Outcome {
        let lane = self.lane(context, queue)?;
        if !self.lanes[&lane].failed.is_empty() {
            return Err(self.report_fault(context));
        }
        self.outside_capture(lane)
    }

    fn report_fault(&mut self, context: ContextId) -> Refusal {
        self.fault(context, &kernel_fault());
        Refusal::Fault
    }

    /// Notes that the host knows all of `clock` to be complete.
    pub(crate) fn see(&mut self, clock: &Clock) {
        for mark in clock.marks() {
            if let Some(lane) = self.lanes.get_mut(&mark.lane) {
                lane.seen = lane.seen.max(mark.seq);
            }
        }
    }

    pub(crate) fn wait_for_fence(
        &mut self,
        context: ContextId,
        queue: RawQueue,
        fence: RawFence,
    ) -> Outcome {
        let id = self.lane(context, queue)?;
        if self.wait_in_capture(id, fence)? {
            return Ok(());
        }
        self.order_after(id, context, fence)
    }

    /// Makes a queue that is not capturing wait for a fence of the context `owner`.
    pub(crate) fn order_after(&mut self, id: LaneId, owner: ContextId, fence: RawFence) -> Outcome {
        let fence = self.fences.get(owner, fence.0)?;
        let (target, mut clock) = (fence.mark, self.lanes[&id].clock.clone());
        for mark in fence.clock.marks() {
            clock.raise(mark, &self.lanes);
        }
        self.lane_mut(id).clock = clock;
        self.push(id, Action::Wait(target));
        Ok(())
    }
}
