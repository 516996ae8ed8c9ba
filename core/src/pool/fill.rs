//! Finding pages for a block that has landed on a hole, with no host wait.
//!
//! A move costs driver time and growth costs memory. So the pool grows while it is within a small
//! margin of the most that was ever in use, and beyond that moves free pages before it makes new
//! ones. A warm program that packs well therefore moves nothing.

use std::sync::Arc;

use super::Request;
use super::arena::{Arena, Backing, State};
use super::blocks::Blocks;
use super::grow::{Attempt, Urgency};
use super::pages::{Hole, Mapping, Page, Placement, Space};
use crate::Result;
use crate::backend::addresses_are_limited;
use crate::diagnostics::{Gauge, Subject};
use crate::lane::Tick;
use crate::marks::Points;
use crate::sync::Counted;
use crate::sync::atomic::Ordering::Relaxed;

/// Outside a shortage a neighbour keeps this many pages, so that queues with small needs do not
/// pass one page back and forth.
const NEIGHBOUR_KEEPS: usize = 4;
/// The most addresses that are reserved ahead of need.
const LARGEST_RANGE: usize = 1 << 40;
/// The fewest pages of addresses that are reserved at once, while the driver grants that.
const SMALLEST_RANGE: usize = 16;
/// Outside a shortage, this many pages are made without asking the driver what it has left.
const FEW_PAGES: usize = 8;

impl State {
    pub(super) fn pages(&mut self) -> (&mut Space, &mut Blocks) {
        match &mut self.backing {
            Backing::Pages(space) => (space, &mut self.blocks),
            Backing::Segments(_) => unreachable!("this arena has segments"),
        }
    }
}

fn lacking(holes: &[Hole]) -> usize {
    holes.iter().filter(|hole| hole.page.is_none()).count()
}

impl Arena {
    /// The caller holds this arena's queue.
    pub(super) fn fill(&self, request: Request, page: usize, urgency: Urgency) -> Result<Attempt> {
        let Placement {
            block,
            mut holes,
            mut tick,
        } = loop {
            let mut state = self.state.lock();
            let (space, blocks) = state.pages();
            let frugal = urgency == Urgency::Shortage;
            let addresses = space.addresses();
            if let Some(placement) = space.place(blocks, request.size, self.lane.passed(), frugal) {
                state.fills += 1;
                break placement;
            }
            drop(state);
            if let Err(error) = self.reserve_addresses(request.size, addresses, page) {
                return Attempt::failed(error);
            }
        };

        let mut result = Ok(Attempt::OverBudget);
        if !holes.is_empty() {
            let gathered = self.gather(request, &mut holes, &mut tick, page, urgency);
            // What was gathered is mapped even after an error: it is free memory here.
            result = self.map(&mut holes, page).and(gathered);
        }

        let mut state = self.state.lock();
        state.fills -= 1;
        state.newest_tick = state.newest_tick.max(tick);
        if holes.iter().any(Hole::keeps_condemned_page) {
            // A sweep that came while the hole was open has passed it over.
            self.store().ask_for_sweep();
        }
        let (space, blocks) = state.pages();
        if space.close(holes, tick) {
            let block = blocks.shrink(block, request.size, tick);
            return Ok(Attempt::Got(state.issue(self, block, request)));
        }
        blocks.free(block, tick);
        // No drop will tell the reaper about the free pages that this leaves.
        state.totals.allocations += 1;
        drop(state);
        self.release_scarce_addresses();
        self.shared().reaper.ring();
        result.or_else(Attempt::failed)
    }

    /// Addresses are plentiful, but not endless: each further queue starts with fewer. Where they
    /// are scarce, the rest of the process needs them too, so a range is sized by its request.
    fn reserve_addresses(&self, size: usize, has: usize, page: usize) -> Result<()> {
        let store = self.store();
        let least = size.next_multiple_of(page);
        // With room to grow, or each larger request would need a range of its own.
        let modest = least.saturating_mul(2).max(SMALLEST_RANGE * page);
        let share = store.budget.saturating_mul(4).min(LARGEST_RANGE) / store.arena_count();
        let ample = share.max(has).max(least).next_multiple_of(page);
        let mut len = match addresses_are_limited() {
            true => ample.min(modest),
            false => ample,
        };
        loop {
            // SAFETY: the caller's queue is a child of the context.
            match unsafe {
                self.shared().memory_call("reserve_range", self.kind, |it| {
                    it.reserve_range(self.kind, len)
                })
            } {
                Ok(address) => {
                    let mut state = self.state.lock();
                    let (space, blocks) = state.pages();
                    space.add_range(blocks, address, len);
                    return Ok(());
                }
                Err(error) if len > least && error.is_driver_shortage() => {
                    len = if len > modest { modest } else { least };
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Gives as many holes a page as it can, and raises `tick` to follow those pages' last uses.
    /// Returns what the attempt comes to if some are left without.
    fn gather(
        &self,
        request: Request,
        holes: &mut [Hole],
        tick: &mut Tick,
        page: usize,
        urgency: Urgency,
    ) -> Result<Attempt> {
        let store = self.store();
        let survey = store.survey(self, urgency);
        if survey.used.saturating_add(request.size) > store.limit() {
            return Ok(Attempt::OverBudget);
        }
        if urgency == Urgency::Shortage || holes.len() > FEW_PAGES {
            // A request that cannot fit must not take all that the device has left, even briefly.
            let available = self.available_bytes()?.unwrap_or(usize::MAX);
            let to_move = holes.len().saturating_sub(available / page);
            if to_move > 0 && self.movable_pages(&survey.neighbours) < to_move {
                return Ok(match available < store.room() {
                    true => Attempt::DriverRefused,
                    false => Attempt::OverBudget,
                });
            }
        }
        let take_idle_pages = |holes: &mut [Hole], keep: usize| {
            for neighbour in &survey.neighbours {
                if lacking(holes) > 0 {
                    neighbour.donate(holes, keep, neighbour.lane.passed(), page, urgency);
                }
            }
        };

        // Pages that the holes map already cost nothing to take back.
        take_idle_pages(holes, usize::MAX);
        let mut created =
            self.create_pages(holes, store.roomy_until(survey.used + request.size), page);
        if lacking(holes) > 0 {
            *tick = (self.donate(holes, 0, self.movable_until(urgency), page, urgency)).max(*tick);
        }
        if lacking(holes) > 0 {
            survey
                .neighbours
                .iter()
                .try_for_each(|neighbour| neighbour.catch_up(1))?;
            take_idle_pages(holes, NEIGHBOUR_KEEPS);
        }
        if created.is_ok() {
            created = self.create_pages(holes, store.limit(), page);
        }
        take_idle_pages(holes, 0);
        if urgency == Urgency::Shortage && lacking(holes) > 0 && self.lane.can_follow() {
            *tick = self
                .take_busy_pages(&survey.neighbours, holes, page)?
                .max(*tick);
        }
        created.map(|()| Attempt::OverBudget)
    }

    /// What the driver says that it has left. The caller holds this arena's queue.
    pub(super) fn available_bytes(&self) -> Result<Option<usize>> {
        let subject = Subject::Memory(self.kind);
        // SAFETY: the caller's queue is a child of the context.
        unsafe {
            self.shared().call("available_bytes", subject, |it| {
                it.available_bytes(self.kind)
            })
        }
    }

    /// How many free pages could be moved here with no host wait.
    fn movable_pages(&self, neighbours: &[Arc<Self>]) -> usize {
        let spare = |it: &Arc<Self>| match self.lane.can_follow() {
            true => it.free_pages(it.lane.followable()),
            false => it.free_pages(it.lane.passed()),
        };
        self.free_pages(self.movable_until(Urgency::Shortage))
            + neighbours.iter().map(spare).sum::<usize>()
    }

    /// The latest use that a page may have and still move within this arena.
    ///
    /// A move leaves a mapping that stays until that use has passed, which on a keyed lane may be
    /// never. There the pool grows instead, once such mappings are many.
    fn movable_until(&self, urgency: Urgency) -> Tick {
        let passed = self.lane.passed();
        // A graph cannot wait for the device, and its moves end with its capture.
        let is_last_hope = urgency == Urgency::Shortage && self.lane.serves_graph();
        if !self.lane.is_keyed() || is_last_hope {
            return Tick::ANY;
        }
        match self.state.lock().pages().0.has_many_stale(passed) {
            true => passed,
            false => Tick::ANY,
        }
    }

    fn free_pages(&self, until: Tick) -> usize {
        let mut state = self.state.lock();
        let (space, blocks) = state.pages();
        space.free_pages(blocks, until)
    }

    fn donate(
        &self,
        holes: &mut [Hole],
        keep: usize,
        until: Tick,
        page: usize,
        urgency: Urgency,
    ) -> Tick {
        let mut state = self.state.lock();
        let others = (state.held() / page).saturating_sub(keep);
        let (space, blocks) = state.pages();
        if urgency == Urgency::Shortage {
            space.free.expire();
        }
        space.donate(blocks, holes, others, until)
    }

    /// Takes free pages that other queues still use, and makes this queue wait for those uses.
    fn take_busy_pages(
        &self,
        neighbours: &[Arc<Self>],
        holes: &mut [Hole],
        page: usize,
    ) -> Result<Tick> {
        let spare = |it: &Arc<Self>| it.free_pages(it.lane.followable());
        // Taking too few would only renew their uses, and two starved queues could do so for ever.
        if neighbours.iter().map(spare).sum::<usize>() < lacking(holes) {
            return Ok(Tick::NONE);
        }
        let lacked: Vec<_> = holes.iter().map(|hole| hole.page.is_none()).collect();
        let latest = |it: &Arc<Self>| {
            (
                it.lane.clone(),
                it.donate(holes, 0, it.lane.followable(), page, Urgency::Shortage),
            )
        };
        let uses = neighbours.iter().map(latest);
        let points: Points = uses
            .filter(|(lane, tick)| !lane.has_passed(*tick))
            .collect();
        self.follow(&points).inspect_err(|_| {
            let unordered = holes.iter_mut().zip(lacked).filter(|(_, lacked)| *lacked);
            unordered
                .filter_map(|(hole, _)| hole.page.take())
                .for_each(|it| self.condemn(it, page));
        })
    }

    /// Creates pages for the holes that lack one, while the pool stays within `ceiling` bytes.
    fn create_pages(&self, holes: &mut [Hole], ceiling: usize, page: usize) -> Result<()> {
        let mut grant = self.store().grant(0..=lacking(holes) * page, ceiling);
        for hole in holes
            .iter_mut()
            .filter(|hole| hole.page.is_none())
            .take(grant.bytes() / page)
        {
            // SAFETY: the caller's queue is a child of the context.
            let raw = unsafe {
                self.shared()
                    .memory_call("create_page", self.kind, |it| it.create_page(self.kind))
            }?;
            grant.spend(page);
            self.note(Gauge::Reserved, page as isize);
            hole.page = Some(Page::new(raw));
        }
        Ok(())
    }

    /// Afterwards each hole that still has a page maps it.
    fn map(&self, holes: &mut [Hole], page_size: usize) -> Result<()> {
        let mut result = Ok(());
        for hole in holes {
            let Some(page) = hole.page.take() else {
                continue;
            };
            let mapped = match &hole.mapping {
                Mapping::To(old) if Counted::ptr_eq(old, &page) => Ok(()),
                _ => self.unmap(hole, page_size).and_then(|()| {
                    let (kind, address) = (self.kind, hole.address);
                    // SAFETY: the caller's queue is a child of the context, the reference keeps the
                    // page from being released, and the slot is vacant and this thread's.
                    unsafe {
                        self.shared().memory_call("map_page", self.kind, |it| {
                            it.map_page(kind, address, page.raw)
                        })
                    }
                }),
            };
            match mapped {
                Ok(()) => hole.page = Some(page),
                Err(_) => self.condemn(page, page_size),
            }
            result = result.and(mapped);
        }
        result
    }

    /// Vacates a hole whose last use has passed. If the driver fails, the slot stays out of use.
    ///
    /// The arena has not ended.
    pub(super) fn unmap(&self, hole: &mut Hole, page_size: usize) -> Result<()> {
        if let Mapping::To(old) = std::mem::replace(&mut hole.mapping, Mapping::Busy) {
            // SAFETY: the arena is a child of the context, and no work is pending through the slot.
            let unmapped = unsafe {
                self.shared().memory_call("unmap_page", self.kind, |it| {
                    it.unmap_page(self.kind, hole.address)
                })
            };
            self.let_go(old, page_size);
            unmapped?;
        }
        hole.mapping = Mapping::Vacant;
        Ok(())
    }

    /// Gives up a page that backs no slot. Its stale mappings keep it until their work has passed.
    fn condemn(&self, page: Counted<Page>, page_size: usize) {
        page.condemned.store(true, Relaxed);
        self.let_go(page, page_size);
        self.store().ask_for_sweep();
        self.shared().reaper.ring();
    }

    fn let_go(&self, page: Counted<Page>, page_size: usize) {
        if let Some(Page { raw, .. }) = Counted::into_inner(page) {
            let shared = self.shared();
            // SAFETY: the arena is a child of the context, and each mapping held a reference.
            shared.note_release(unsafe {
                shared.memory_call("release_page", self.kind, |it| {
                    it.release_page(self.kind, raw)
                })
            });
            self.store().note_released(page_size);
            self.note(Gauge::Reserved, -(page_size as isize));
        }
    }
}
