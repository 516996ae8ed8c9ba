//! One queue's share of the pool, and the path of a warm allocation.
//!
//! A dropped buffer's node goes from the inbox to the backlog, and is then *retired*:
//!
//! 1. If it has a use whose end cannot be known, it is quarantined.
//! 2. If its pending uses are all on this arena's queue, its block is free at once and keeps their
//!    tick for the next buffer. Pinned and imported memory are the exceptions, since their next
//!    user obeys no queue.
//! 3. Otherwise it waits until those uses have passed, and is retired again.
//!
//! Before all that, a graph that has captured it takes it over as a live buffer.
//!
//! Always: held = used + retired + quarantined + free, and used = live + padding.

use std::sync::Arc;

use super::blocks::{BlockId, Blocks, NONE};
use super::lease::{Lease, Node};
use super::pages::Space;
use super::segments::Segments;
use super::tend::Tending;
use super::{Request, Store};
use crate::Result;
use crate::backend::{MemoryKind, Region, Scheme};
use crate::diagnostics::Gauge;
use crate::inbox::{Chain, Inbox};
use crate::lane::{Lane, Tick};
use crate::pending::Pending;
use crate::shared::{Child, Shared};
use crate::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use crate::sync::{MODELLED, Mutex};

/// How many nodes are retired under one hold of the lock.
const STEP: usize = if MODELLED { 2 } else { 1024 };
/// How many steps a call may take that has not been asked to settle everything.
pub(super) const STEPS: usize = 4;
/// How many nodes are kept for later buffers.
const SPARE_NODES: usize = 4096;
/// How many retired bytes may lack their fence on an adopted queue before an allocation records it.
/// A fence that came only with a miss would still be pending, so each miss would grow the pool.
const MOST_UNFENCED: usize = 1 << 20;

// Aligned so that threads on their own queues share no cache line.
#[repr(align(128))]
pub(crate) struct Arena {
    pub(super) inbox: Inbox<Node>,
    /// The address and size of the newest device buffer's node. Hints, which `take_again` checks.
    newest: (AtomicUsize, AtomicUsize),
    pub(crate) lane: Arc<Lane>,
    pub(super) kind: MemoryKind,
    pub(super) state: Mutex<State>,
}

pub(super) struct State {
    pub(super) blocks: Blocks,
    pub(super) backing: Backing,
    /// Detached from the inbox, and not yet retired.
    pub(super) backlog: Chain<Node>,
    pub(super) retired: Pending<Box<Node>>,
    #[expect(clippy::vec_box, reason = "a node keeps its address")]
    pub(super) quarantine: Vec<Box<Node>>,
    #[expect(clippy::vec_box, reason = "a node keeps its address")]
    pub(super) spare_nodes: Vec<Box<Node>>,
    pub(super) totals: Totals,
    /// No free block or vacated address has a later use.
    pub(super) newest_tick: Tick,
    /// The allocations that hold a block and are away fetching its pages.
    pub(super) fills: usize,
    /// How many more bytes may be allocated before the next look at memory pressure.
    pub(super) calm_for: usize,
    /// The bytes that have been retired behind an open tick since the last `catch_up`.
    unfenced: usize,
    pub(super) tending: Tending,
    /// Gone once the arena has ended.
    pub(super) child: Option<Child>,
}

pub(super) enum Backing {
    Pages(Space),
    Segments(Segments),
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    /// Those that took the lock, with or without success.
    pub(super) allocations: u64,
    /// The nodes that have not been retired. Until then they count as live.
    pub(super) buffers: usize,
    pub(super) live: usize,
    pub(super) used: usize,
    /// The most that was used since the reaper last reset this.
    pub(super) peak_used: usize,
    pub(super) retired: usize,
    /// How many of the retired nodes are imports, which have no size here.
    pub(super) retired_imports: usize,
    pub(super) quarantined: usize,
}

impl Arena {
    /// Makes an arena, and enters it in its store.
    pub(crate) fn new(lane: Arc<Lane>, kind: MemoryKind, child: Child) -> Arc<Self> {
        let store = lane.shared.store(kind);
        let state = State {
            blocks: Blocks::new(),
            backing: match store.info.scheme {
                Scheme::Pages(size) => Backing::Pages(Space::new(size)),
                Scheme::Segments => Backing::Segments(Segments::default()),
            },
            backlog: Chain::default(),
            retired: Pending::default(),
            quarantine: Vec::new(),
            spare_nodes: Vec::new(),
            totals: Totals::default(),
            newest_tick: Tick::NONE,
            fills: 0,
            calm_for: store.pressure_step(),
            unfenced: 0,
            tending: Tending::default(),
            child: Some(child),
        };
        let inbox = Inbox::new(lane.shared.reaper.clone());
        let arena = Arc::new(Self {
            inbox,
            newest: Default::default(),
            lane,
            kind,
            state: Mutex::new(state),
        });
        arena.store().add(arena.clone());
        arena
    }

    #[inline]
    pub(super) fn shared(&self) -> &Arc<Shared> {
        &self.lane.shared
    }

    #[inline]
    pub(super) fn store(&self) -> &Store {
        self.shared().store(self.kind)
    }

    pub(super) fn note(&self, gauge: Gauge, bytes: isize) {
        self.shared().note_gauge(gauge, self.kind, bytes);
    }

    /// Gives out the newest buffer again, if it alone has been dropped and this is its size. No
    /// total changes, so this takes no lock.
    #[inline]
    pub(super) fn take_again(&self, bytes: usize) -> Option<Lease> {
        if self.newest.1.load(Relaxed) != bytes {
            return None;
        }
        let mut node = self.inbox.take_back(self.newest.0.load(Relaxed))?;
        if node.region.len == bytes && node.marks.get_mut().is_plain() {
            // Its marks stay, as the uses that the new buffer inherits.
            return Some(Lease::new(node));
        }
        self.retire_now(node);
        None
    }

    #[cold]
    pub(super) fn retire_now(&self, node: Box<Node>) {
        self.state.lock().retire(self, node);
    }

    /// Allocates from what the arena has, with no driver call.
    #[inline(always)]
    pub(super) fn take(&self, request: Request) -> Option<Lease> {
        self.take_if(request, |_, _| true)
    }

    /// The same, unless it is time to `catch_up`.
    #[inline(always)]
    pub(super) fn take_at_once(&self, request: Request) -> Option<Lease> {
        self.take_if(request, |state, _| state.unfenced < MOST_UNFENCED)
    }

    /// The same, if an earlier buffer has left a window on the block, which the new one then has.
    #[inline(never)]
    pub(super) fn take_with_window(&self, request: Request) -> Option<Lease> {
        let mut window = None;
        let lease = self.take_if(request, |state, id| {
            if state.unfenced >= MOST_UNFENCED {
                return false;
            }
            let (segments, blocks) = state.segments();
            window = segments.reuse_window(&blocks[id], request.size);
            window.is_some()
        })?;
        let mut node = lease.into_node();
        (node.region.memory, node.region.offset) = (window.unwrap_or_default(), 0);
        Some(Lease::new(node))
    }

    /// Allocates from the best free block, if that `suits`.
    #[inline(always)]
    fn take_if(
        &self,
        request: Request,
        suits: impl FnOnce(&mut State, BlockId) -> bool,
    ) -> Option<Lease> {
        let mut state = self.state.lock();
        let dropped = if state.backlog.is_empty() {
            self.inbox.detach()
        } else {
            std::mem::take(&mut state.backlog)
        };
        if !dropped.is_empty() {
            state.drain(self, dropped);
        }
        let block = if request.size == 0 {
            NONE
        } else {
            let free = state.find_block(self, request.size)?;
            suits(&mut state, free).then_some(())?;
            state.blocks.take(free, request.size)
        };
        let lease = state.issue(self, block, request);
        if state.calm_for == 0 {
            state.calm_for = self.store().pressure_step();
            drop(state);
            self.look_at_pressure();
        }
        Some(lease)
    }

    /// Retires what has been dropped and frees what has passed, in at most `steps` holds of the
    /// lock. It takes the inbox once, so it ends however fast others drop. Returns whether it
    /// finished.
    pub(super) fn settle(&self, steps: usize) -> bool {
        let mut detached = false;
        (0..steps).any(|_| {
            let mut state = self.state.lock();
            if state.backlog.is_empty() && !std::mem::replace(&mut detached, true) {
                state.backlog = self.inbox.detach();
            }
            let backlog = std::mem::take(&mut state.backlog);
            state.drain(self, backlog);
            let ready = state.retired.take_ready(STEP);
            let finished = detached && state.backlog.is_empty() && ready.len() < STEP;
            for node in ready {
                state.sort_again(self, node);
            }
            state.hand_over();
            finished
        })
    }

    /// Retires what has been dropped, so that the queue's next fence counts for it.
    pub(crate) fn note_drops(&self) {
        self.settle(STEPS);
    }

    /// Frees what has been dropped in an adopter's capture that is still open. Nothing that `host`
    /// has run can have used it, though once the capture has ended that can no longer be known.
    pub(crate) fn reclaim_in_capture(&self, host: &Lane) {
        self.note_drops();
        let mut state = self.state.lock();
        for mut node in state.retired.take(usize::MAX, |lane, _| lane.id == host.id) {
            node.marks.get_mut().acquit(host);
            state.sort_again(self, node);
        }
    }

    /// Asks the driver how far the queues that this arena waits for have got, and settles. It fences
    /// adopted ones, so it is not for library threads.
    pub(super) fn catch_up(&self, steps: usize) -> Result<()> {
        self.settle(steps);
        let mut state = self.state.lock();
        state.unfenced = 0;
        let mut lanes: Vec<_> = state.retired.lanes().cloned().collect();
        if !self.lane.has_passed(state.newest_tick) {
            lanes.push(self.lane.clone());
        }
        let any_retired = !state.retired.is_empty();
        drop(state);
        for lane in lanes {
            lane.pay_if_possible()?;
            lane.refresh()?;
        }
        if any_retired {
            self.settle(steps);
        }
        Ok(())
    }

    /// Frees the retired blocks whose uses have finished, if there are any.
    pub(crate) fn reclaim(&self) -> Result<()> {
        if self.state.lock().retired.is_empty() {
            return Ok(());
        }
        self.catch_up(STEPS)
    }

    pub(crate) fn is_empty(&self) -> bool {
        let totals = self.state.lock().totals;
        totals.buffers + totals.retired == 0
    }

    /// Whether memory could leave this arena, or come free, but for uses that have not passed.
    pub(crate) fn has_tied_memory(&self) -> bool {
        let (mut state, passed) = (self.state.lock(), self.lane.passed());
        let State {
            backing,
            blocks,
            totals,
            ..
        } = &mut *state;
        let mut spare = |until| match backing {
            Backing::Pages(space) => space.free_pages(blocks, until),
            Backing::Segments(segments) => segments.idle(blocks, 1, until).len(),
        };
        totals.retired > 0 || spare(Tick::ANY) > spare(passed)
    }

    pub(crate) fn validate(&self) {
        let mut state = self.state.lock();
        state.wake_segments();
        let taken = state.blocks.validate();
        let Totals {
            live,
            used,
            retired,
            quarantined,
            ..
        } = state.totals;
        assert!(live <= used);
        if state.fills > 0 {
            return;
        }
        let free = state.blocks.at_least(1).map(|id| &state.blocks[id]);
        let free: usize = match &state.backing {
            Backing::Pages(space) => {
                assert!(
                    taken
                        .iter()
                        .all(|block| space.covers(block.offset, block.size))
                );
                free.map(|block| space.backed_bytes_in(block)).sum()
            }
            Backing::Segments(_) => free.map(|block| block.size).sum(),
        };
        assert_eq!(
            taken.iter().map(|it| it.size).sum::<usize>(),
            used + retired + quarantined
        );
        assert_eq!(state.held(), used + retired + quarantined + free);
    }
}

impl State {
    /// Puts every free block in its bin, for a caller that looks through them all.
    pub(super) fn wake_segments(&mut self) {
        if let Backing::Segments(segments) = &mut self.backing {
            segments.wake_all(&mut self.blocks);
        }
    }

    pub(super) fn held(&self) -> usize {
        match &self.backing {
            Backing::Pages(space) => space.held(),
            Backing::Segments(segments) => segments.held(),
        }
    }

    #[inline(always)]
    fn find_block(&mut self, arena: &Arena, size: usize) -> Option<BlockId> {
        let Self {
            blocks,
            backing,
            totals,
            ..
        } = self;
        match backing {
            Backing::Pages(space) => blocks
                .find(size)
                .filter(|&id| space.covers(blocks[id].offset, size)),
            Backing::Segments(segments) => {
                let is_empty = totals.used + totals.retired + totals.quarantined == 0;
                segments.find(blocks, &arena.store().sizing, size, is_empty)
            }
        }
    }

    /// Makes a buffer of a block that has been taken, or of `NONE`.
    #[inline(always)]
    pub(super) fn issue(&mut self, arena: &Arena, id: BlockId, request: Request) -> Lease {
        let mut node = self.spare_nodes.pop().unwrap_or_else(|| Node::new(arena));
        let (start, tick) = if id == NONE {
            (Region::default(), Tick::NONE)
        } else {
            let block = &self.blocks[id];
            let start = match &self.backing {
                Backing::Pages(space) => space.region(block),
                Backing::Segments(segments) => segments.region(block),
            };
            (start, block.tick)
        };
        (node.block, node.size, node.region) = (
            id,
            request.size,
            Region {
                len: request.bytes,
                ..start
            },
        );
        node.marks.get_mut().inherit(tick);
        let totals = &mut self.totals;
        totals.allocations += 1;
        totals.buffers += 1;
        totals.live += request.bytes;
        totals.used += request.size;
        totals.peak_used = totals.peak_used.max(totals.used);
        self.calm_for = self.calm_for.saturating_sub(request.size);
        if arena.kind == MemoryKind::Device {
            arena.newest.0.store((&raw const *node).addr(), Relaxed);
            arena.newest.1.store(request.bytes, Relaxed);
        }
        Lease::new(node)
    }

    /// Retires one step's worth of nodes, and leaves the rest as the backlog.
    #[inline(always)]
    fn drain(&mut self, arena: &Arena, mut dropped: Chain<Node>) {
        for _ in 0..STEP {
            let Some(node) = dropped.pop() else { return };
            self.retire(arena, node);
        }
        self.backlog = dropped;
    }

    #[inline(always)]
    fn retire(&mut self, arena: &Arena, mut node: Box<Node>) {
        let marks = node.marks.get_mut();
        marks.close_at_home(&arena.lane);
        if marks.is_plain() && arena.kind == MemoryKind::Device {
            self.uncount(&node);
            self.free(arena, node);
        } else {
            self.retire_slowly(arena, node);
        }
    }

    #[inline(always)]
    fn uncount(&mut self, node: &Node) {
        self.totals.buffers -= 1;
        self.totals.live -= node.region.len;
        self.totals.used -= node.size;
    }

    #[inline(never)]
    fn retire_slowly(&mut self, arena: &Arena, mut node: Box<Node>) {
        let marks = node.marks.get_mut();
        if let Some(graph) = marks.untie((arena.kind == MemoryKind::Device).then_some(&arena.lane))
        {
            return graph.hold(Lease::new(node));
        }
        if marks.is_imported() {
            node.region = Region::default();
        }
        self.uncount(&node);
        self.sort(arena, node);
    }

    /// Sorts a node that has been waiting as retired.
    pub(super) fn sort_again(&mut self, arena: &Arena, mut node: Box<Node>) {
        self.totals.retired -= node.size;
        self.totals.retired_imports -= usize::from(node.marks.get_mut().is_imported());
        arena.note(Gauge::Retired, -(node.size as isize));
        self.sort(arena, node);
    }

    /// Puts a node that counts in no total where rules 1 to 3 say.
    pub(super) fn sort(&mut self, arena: &Arena, mut node: Box<Node>) {
        let marks = node.marks.get_mut();
        let home = (&arena.lane, marks.last_at_home());
        let leaves_queue = arena.kind == MemoryKind::Host || marks.is_imported();
        let waits_at_home = leaves_queue && !arena.lane.has_passed(home.1);
        let pending = marks
            .pending_away()
            .next()
            .or(waits_at_home.then_some(home));
        let pending = pending.map(|(lane, tick)| (lane.clone(), tick));
        if marks.is_unknowable()
            || pending
                .as_ref()
                .is_some_and(|(lane, it)| lane.forsakes(*it))
        {
            self.totals.quarantined += node.size;
            return self.quarantine.push(node);
        }
        if let Some((lane, tick)) = pending {
            if lane.is_adopted() && !arena.lane.is_capturing() && tick > lane.newest() {
                self.unfenced = self.unfenced.saturating_add(node.size);
            }
            self.totals.retired += node.size;
            self.totals.retired_imports += usize::from(marks.is_imported());
            arena.note(Gauge::Retired, node.size as isize);
            return self.retired.file(lane, tick, node);
        }
        marks.reset();
        self.free(arena, node);
    }

    #[inline(always)]
    fn free(&mut self, arena: &Arena, mut node: Box<Node>) {
        if node.block != NONE {
            let mut tick = node.marks.get_mut().last_at_home();
            if arena.lane.has_passed(tick) {
                tick = Tick::NONE;
            } else {
                self.newest_tick = self.newest_tick.max(tick);
            }
            let block = &self.blocks[node.block];
            match &mut self.backing {
                Backing::Pages(space) => space.note_use(block, tick),
                Backing::Segments(segments) => segments.vacate_window(block, tick),
            }
            self.blocks.free(node.block, tick);
        }
        if self.spare_nodes.len() < SPARE_NODES {
            self.spare_nodes.push(node);
        }
    }
}
