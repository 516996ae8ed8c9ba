//! What an arena does with dropped buffers.
//!
//! A drop only pushes the buffer's node on the arena's inbox. The next allocation there, or the
//! reaper, takes the node, asks [`Uses::decide`](crate::usage::Uses::decide) whether its block may be
//! reused, and acts on the answer. A block that must wait for another queue is *retired* until then.
//!
//! All this runs under the arena's lock, and never waits. Only `refresh` and `wait_on_device_for_retired`
//! call the driver, with the lock released.

use std::sync::Arc;

use super::Arena;
use super::allocation::{Allocation, Node};
use super::arena::State;
use super::blocks::NONE;
use super::span::Span;
use crate::backend::Region;
use crate::probe::Gauge;
use crate::sync::{Chain, MODELLED};
use crate::timeline::{Points, QueueHandle, Tick, Timeline, add_point};
use crate::types::{MemoryKind, Result};
use crate::usage::{NextUser, Verdict};

/// How many nodes are handled under one hold of the arena's lock.
const STEP: usize = if MODELLED { 2 } else { 1024 };
/// How many such steps a call takes if it need not get through everything.
pub(crate) const FEW_STEPS: usize = 4;
/// How many nodes are kept for later buffers.
const SPARE_NODES: usize = 4096;

impl Arena {
    /// Handles new drops, and frees the retired blocks whose uses are known to have completed. It
    /// empties the inbox only once, so it ends however fast other threads drop. Returns false if it
    /// ran out of `steps` first.
    pub(crate) fn process_drops(&self, steps: usize) -> bool {
        let mut has_taken_inbox = false;
        (0..steps).any(|_| {
            let mut state = self.state.lock();
            if state.backlog.is_empty() && !std::mem::replace(&mut has_taken_inbox, true) {
                state.backlog = self.inbox.take_all();
            }
            let backlog = std::mem::take(&mut state.backlog);
            state.retire_some(self, backlog);
            let ready = state.retired.take_ready(STEP);
            let is_done = has_taken_inbox && state.backlog.is_empty() && ready.len() < STEP;
            for node in ready {
                state.reconsider(self, node);
            }
            state.unlock_fairly();
            is_done
        })
    }

    /// The same, after asking the driver how far the queues that this arena waits for have got. It
    /// records the fences that adopted queues lack, so it is not for the library's own threads.
    pub(crate) fn refresh(&self, steps: usize) -> Result<()> {
        self.process_drops(steps);
        let mut state = self.state.lock();
        state.unfenced = 0;
        let mut timelines: Vec<_> = state.retired.timelines().cloned().collect();
        if !self.timeline().has_completed(state.last_free_use) {
            timelines.push(self.timeline().clone());
        }
        let any_retired = !state.retired.is_empty();
        drop(state);
        for timeline in timelines {
            timeline.try_record_missing_fence()?;
            timeline.refresh()?;
        }
        if any_retired {
            self.process_drops(steps);
        }
        Ok(())
    }

    pub(crate) fn has_retired(&self) -> bool {
        !self.state.lock().retired.is_empty()
    }

    /// Frees the blocks that wait only for `timeline`, which the caller knows has not used them.
    pub(crate) fn forget_uses_on(&self, timeline: &Timeline) {
        self.process_drops(FEW_STEPS);
        let mut state = self.state.lock();
        for mut node in (state.retired).take(usize::MAX, |it, _| it.id() == timeline.id()) {
            node.uses.get_mut().forget_uses_on(timeline);
            state.reconsider(self, node);
        }
    }

    /// Frees retired blocks at once, by making this arena's `queue` wait on the device for their uses
    /// on other queues. Returns whether it freed any.
    pub(crate) fn wait_on_device_for_retired(&self, queue: &QueueHandle) -> Result<bool> {
        let is_waitable = |timeline: &Timeline, tick| tick <= timeline.newest_waitable();
        let mut nodes = self.state.lock().retired.take(usize::MAX, is_waitable);
        let are_all_waitable = |node: &mut Box<Node>| {
            let mut uses = node.uses.get_mut().pending_elsewhere();
            uses.all(|(timeline, tick)| is_waitable(timeline, tick))
        };
        let mut chosen: Vec<_> = nodes.extract_if(.., are_all_waitable).collect();
        let mut points = Points::new();
        for node in &mut chosen {
            let uses = node.uses.get_mut().pending_elsewhere();
            uses.for_each(|(timeline, tick)| add_point(&mut points, timeline, tick));
        }
        let freed_any = queue.tick_after(&points).map(|tick| {
            (chosen.iter_mut()).for_each(|node| node.uses.get_mut().replace_others(tick));
            !chosen.is_empty()
        });
        let mut state = self.state.lock();
        for node in chosen.into_iter().chain(nodes) {
            state.reconsider(self, node);
        }
        freed_any
    }

    fn note_retired(&self, change: isize) {
        (self.device().probe()).note_gauge(Gauge::Retired, self.kind, change);
    }
}

impl State {
    /// Handles one step's worth of dropped buffers, and leaves the rest as the backlog.
    #[inline(always)]
    pub(super) fn retire_some(&mut self, arena: &Arena, mut dropped: Chain<Node>) {
        for _ in 0..STEP {
            let Some(node) = dropped.pop() else { return };
            self.retire(arena, node);
        }
        self.backlog = dropped;
    }

    #[inline(always)]
    fn retire(&mut self, arena: &Arena, mut node: Box<Node>) {
        if node.uses.get_mut().is_imported() {
            // It was counted as the empty buffer that it began as.
            node.region = Region::default();
        }
        self.totals.remove_live(&node);
        self.route(arena, node);
    }

    /// Decides again about a node that has been taken out of `retired`.
    fn reconsider(&mut self, arena: &Arena, mut node: Box<Node>) {
        self.totals.retired -= node.size;
        self.totals.retired_imports -= usize::from(node.uses.get_mut().is_imported());
        arena.note_retired(-(node.size as isize));
        self.route(arena, node);
    }

    /// Frees or keeps the block of a dropped buffer, which is in none of the totals.
    #[inline(always)]
    pub(super) fn route(&mut self, arena: &Arena, mut node: Box<Node>) {
        let next_user = match arena.kind {
            MemoryKind::Device => NextUser::HomeQueue(arena.timeline()),
            MemoryKind::Host => NextUser::Host(arena.timeline()),
        };
        match node.uses.get_mut().decide(next_user) {
            Verdict::Free => self.free(arena, node),
            Verdict::WaitFor(timeline, tick) => self.add_retired(arena, node, timeline, tick),
            Verdict::GiveTo(holder) => {
                self.totals.add_live(&node);
                holder.keep(Box::new(Allocation::new(node)));
            }
            Verdict::Quarantine | Verdict::Leak => {
                self.totals.quarantined += node.size;
                self.quarantine.push(node);
            }
        }
    }

    #[inline(never)]
    fn add_retired(&mut self, arena: &Arena, mut node: Box<Node>, on: Arc<Timeline>, tick: Tick) {
        if on.awaits_fence_from(arena.timeline(), tick) {
            self.unfenced = self.unfenced.saturating_add(node.size);
        }
        self.totals.retired += node.size;
        self.totals.retired_imports += usize::from(node.uses.get_mut().is_imported());
        arena.note_retired(node.size as isize);
        self.retired.add(on, tick, node);
    }

    /// Notes that work may use free memory until `tick`.
    #[inline(never)]
    pub(super) fn note_last_use(&mut self, span: Span, tick: Tick) {
        self.last_free_use = self.last_free_use.max(tick);
        self.last_uses.note(span, tick);
    }

    /// Coalesces the block with its free neighbours. It keeps its pending use on this arena's queue.
    #[inline(always)]
    fn free(&mut self, arena: &Arena, mut node: Box<Node>) {
        if node.block != NONE {
            let mut tick = node.uses.get_mut().last_at_home();
            let span = self.blocks[node.block].span();
            if arena.timeline().has_completed(tick) {
                tick = Tick::NONE;
            } else {
                self.note_last_use(span, tick);
            }
            if let Some(segments) = &mut self.segments {
                segments.vacate_window(span, tick);
            }
            self.blocks.free(node.block, tick);
        }
        if self.spare_nodes.len() < SPARE_NODES {
            self.spare_nodes.push(node);
        }
    }
}
