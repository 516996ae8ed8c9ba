//! An allocation that finds nothing at hand: back-pressure (R10), growth, and the ladder that is
//! climbed before memory is said to be out (R9).

use std::ops::ControlFlow::{self, Break, Continue};

use super::arena::{Arena, STEPS};
use super::grow::{Attempt, Urgency};
use super::lease::Node;
use super::{Lease, Patience, Request};
use crate::backend::{MemoryKind, Scheme};
use crate::diagnostics::{LARGEST, Subject};
use crate::lane::Lane;
use crate::maintenance::{Scope, Ticket};
use crate::marks::{Points, add_point};
use crate::object::Unreleased;
use crate::retry::COLLECT_ROUNDS;
use crate::shared::Shared;
use crate::sync::atomic::Ordering::Relaxed;
use crate::sync::{self, thread};
use crate::wait::Waiting;
use crate::{Context, Error, MemoryStats, Result, Shortage};

/// A queue or a reaper that gets nowhere in this many pauses, about a tenth of a second, is not worth
/// waiting for if there is another way. Pauses and not time, which a busy host would use up.
const STANDSTILL: u32 = if sync::MODELLED { 2 } else { 200 };

impl Arena {
    #[cold]
    pub(super) fn allocate_slowly(&self, request: Request, patience: Patience) -> Result<Lease> {
        let mut ladder = Ladder {
            arena: self,
            shared: self.shared(),
            request,
            waiting: self.shared().options.wait_limit.start().named(
                self.shared(),
                "alloc",
                Subject::Memory(self.kind),
            ),
            has_waited: false,
            driver_refused: false,
            waiting_can_help: false,
        };
        if request.size > self.store().limit() {
            return Err(ladder.out_of_memory());
        }
        let lease = ladder.climb(patience)?;
        self.look_at_pressure();
        Ok(lease)
    }

    /// Frees the retired blocks now, by making this queue wait for their uses on other queues.
    fn follow_retired(&self) -> Result<bool> {
        let can_follow = |lane: &Lane, tick| tick <= lane.followable();
        let mut nodes = self.state.lock().retired.take(usize::MAX, can_follow);
        let can_follow_all = |node: &mut Box<Node>| {
            let mut uses = node.marks.get_mut().pending_away();
            uses.all(|(lane, tick)| can_follow(lane, tick))
        };
        let mut chosen: Vec<_> = nodes.extract_if(.., can_follow_all).collect();
        let mut points = Points::new();
        for node in &mut chosen {
            let uses = node.marks.get_mut().pending_away();
            uses.for_each(|(lane, tick)| add_point(&mut points, lane, tick));
        }
        let followed = self.follow(&points).map(|tick| {
            let follow = |node: &mut Box<Node>| node.marks.get_mut().come_home(tick);
            chosen.iter_mut().for_each(follow);
            !chosen.is_empty()
        });
        let mut state = self.state.lock();
        for node in chosen.into_iter().chain(nodes) {
            state.sort_again(self, node);
        }
        followed
    }
}

/// One allocation that found nothing at hand.
struct Ladder<'a> {
    arena: &'a Arena,
    shared: &'a std::sync::Arc<Shared>,
    request: Request,
    /// All the waits of one allocation share one deadline.
    waiting: Waiting<'a>,
    has_waited: bool,
    driver_refused: bool,
    /// The last wait for memory had hope when its time was up.
    waiting_can_help: bool,
}

impl Ladder<'_> {
    fn climb(&mut self, patience: Patience) -> Result<Lease> {
        if let Some(lease) = self.grow_ordinarily(patience)? {
            return Ok(lease);
        }
        if patience == Patience::UpToLimit
            && let Some(lease) = self.remake_segments()?
        {
            return Ok(lease);
        }
        if let Some(lease) = self.scrape()? {
            return Ok(lease);
        }
        if patience == Patience::UpToLimit {
            for round in 0..=COLLECT_ROUNDS {
                if let Some(lease) = self.wait_for_memory(false)? {
                    return Ok(lease);
                }
                if round == COLLECT_ROUNDS {
                    break;
                }
                match self.collect(round)? {
                    Continue(()) => {}
                    Break(Some(lease)) => return Ok(lease),
                    Break(None) => break,
                }
            }
            if let Some(lease) = self.wait_for_memory(true)? {
                return Ok(lease);
            }
        }
        // This readies a second try, and returns what a hopeless one has gathered.
        let objects = self.unreleased();
        let (stats, in_flux) = self.stats();
        let stalling = objects.stalling.then_some(Scope::OBJECTS);
        let trim = Scope::union(self.trim_scope(&stats), stalling);
        if patience == Patience::None {
            let is_changing = in_flux || trim.is_some();
            self.waiting_can_help = is_changing && self.device_could_fit(&stats)?
                || self.driver_refused && self.shared.has_unused_siblings()
                || stalling.is_some()
                || objects.in_transit;
        }
        if let Some(scope) = trim {
            _ = self.shared.ask_for_trim(scope);
        }
        self.shared.pressure.store(true, Relaxed);
        Err(self.out_of_memory())
    }

    fn grow_ordinarily(&mut self, patience: Patience) -> Result<Option<Lease>> {
        loop {
            self.arena.catch_up(STEPS)?;
            if let Some(lease) = self.arena.take(self.request) {
                return Ok(Some(lease));
            }
            if self.arena.state.lock().totals.retired <= self.arena.store().max_retired {
                return self.grow(Urgency::Ordinary);
            }
            if patience == Patience::None || !self.pause()? {
                return Err(Error::BackPressure);
            }
        }
    }

    fn grow(&mut self, urgency: Urgency) -> Result<Option<Lease>> {
        let attempt = self.arena.grow(self.request, urgency)?;
        self.driver_refused |= matches!(attempt, Attempt::DriverRefused);
        Ok(if let Attempt::Got(lease) = attempt {
            Some(lease)
        } else {
            None
        })
    }

    /// Releases the free segments and makes one of the right size, if the device soon runs dry.
    ///
    /// Cutting the request from a large free segment would need no wait, but would keep that segment
    /// from ever being released, and a later request would fail. Behind work that is held or long,
    /// that is still the lesser evil.
    fn remake_segments(&mut self) -> Result<Option<Lease>> {
        let store = self.arena.store();
        if store.info.scheme != Scheme::Segments || self.stats().0.free_bytes < self.request.size {
            return Ok(None);
        }
        for (lane, newest) in self.horizon() {
            let (mut passed, mut still) = (lane.passed(), 0);
            while !lane.poll(newest)? {
                lane.refresh()?;
                let before = std::mem::replace(&mut passed, lane.passed());
                still = if passed == before { still + 1 } else { 0 };
                if still > STANDSTILL || !self.pause()? {
                    return Ok(None);
                }
            }
        }
        let (trim, mut still) = (self.shared.ask_for_trim(Scope::of(store.kind)), 0);
        while trim.is_some_and(|ticket| !self.shared.is_done(ticket)) {
            self.shared.drive();
            still += u32::from(self.shared.trim_is_held_up());
            if still > STANDSTILL || !self.pause()? {
                break;
            }
        }
        self.grow(Urgency::Ordinary)
    }

    /// The newest work of each queue.
    fn horizon(&self) -> Points {
        let newest = |lane: std::sync::Arc<Lane>| (lane.clone(), lane.horizon());
        self.shared.lanes().into_iter().map(newest).collect()
    }

    /// Whether the limit has room for the request beside the buffers that will not go by themselves.
    fn could_fit(&self, stats: &MemoryStats) -> bool {
        needed(stats) + self.request.size <= stats.limit_bytes
    }

    /// The same, within what the driver has left if it has refused.
    fn device_could_fit(&self, stats: &MemoryStats) -> Result<bool> {
        let available = match self.driver_refused {
            true => self.arena.available_bytes()?,
            false => None,
        };
        let room = available.map_or(usize::MAX, |it| it.saturating_add(stats.reserved_bytes));
        Ok(self.could_fit(stats) && needed(stats) + self.request.size <= room)
    }

    /// Whether the pool has the memory for the request, if all of it could be had.
    fn could_reclaim(&self, stats: &MemoryStats) -> bool {
        stats.retired_bytes - stats.graph_bytes + stats.free_bytes >= self.request.size
    }

    /// Makes this queue wait for the uses of its retired blocks, unless that cannot help: it ties
    /// all its later work to other queues (R4).
    fn follow_retired(&self) -> Result<bool> {
        let arena = self.arena;
        let has_retired = arena.kind == MemoryKind::Device
            && arena.lane.can_follow()
            && !arena.state.lock().retired.is_empty();
        Ok(has_retired && self.could_reclaim(&self.stats().0) && arena.follow_retired()?)
    }

    /// Tries everything that needs no host wait.
    fn scrape(&mut self) -> Result<Option<Lease>> {
        let (arena, request) = (self.arena, self.request);
        // A block waits under one of its queues, and can be followed only once all have a fence.
        self.shared.record_missing_fences()?;
        arena.store().catch_up()?;
        for followed in [false, true] {
            if followed && !self.follow_retired()? {
                break;
            }
            if let Some(lease) = arena.lend(request, arena) {
                return Ok(Some(lease));
            }
            if let Some(lease) = self.grow(Urgency::Shortage)? {
                return Ok(Some(lease));
            }
            if let Some(lease) = arena
                .store()
                .arenas()
                .iter()
                .find_map(|it| it.lend(request, arena))
            {
                return Ok(Some(lease));
            }
        }
        Ok(None)
    }

    /// Trims and waits, for as long as that might help and the deadline allows.
    ///
    /// Other threads can keep memory in flux for ever, so once the work that was pending at the start
    /// has passed, one more trim ends the wait. Only the `last_resort` goes on while there is hope.
    /// It also releases dropped objects, which may hold buffers.
    fn wait_for_memory(&mut self, last_resort: bool) -> Result<Option<Lease>> {
        let horizon = self.horizon();
        let wants_objects = last_resort && !self.shared.is_reaping_here();
        let mut trim: Option<Ticket> = None;
        // How things stood before the last trim, so that another follows only if they change.
        let mut trimmed = None;
        let (mut trimmed_late, mut trimmed_stalling) = (false, false);
        self.waiting_can_help = false;
        loop {
            let Some(turn) = self.arena.store().take_turn() else {
                if self.pause()? {
                    continue;
                }
                self.waiting_can_help = true;
                return self.scrape();
            };
            // Read before the attempt: only a failure with nothing on its way is final.
            trim = trim.filter(|ticket| !self.shared.is_done(*ticket));
            let is_late = horizon.iter().all(|(lane, tick)| lane.has_passed(*tick));
            let is_spent = trimmed_late && trim.is_none();
            let unreleased = match wants_objects {
                true => self.unreleased(),
                false => Default::default(),
            };
            let in_transit = !is_spent && unreleased.in_transit;
            let stalling = !trimmed_stalling && unreleased.stalling;
            let (before, was_in_flux) = self.stats();
            if let Some(lease) = self.scrape()? {
                return Ok(Some(lease));
            }
            let (stats, in_flux) = self.stats();
            drop(turn);
            if is_spent && (!last_resort || self.driver_refused && !self.could_reclaim(&stats)) {
                return Ok(None);
            }

            let could_fit = self.could_fit(&stats);
            if trim.is_none() {
                let outlook = Some((needed(&stats), stats.retired_bytes, self.progress()));
                let is_news = could_fit
                    && std::mem::replace(&mut trimmed, outlook) != outlook
                    && (self.device_could_fit(&stats)? || self.shared.has_unused_siblings());
                let memory = self.trim_scope(&stats).filter(|_| is_news);
                let objects = (stalling || in_transit && is_late).then_some(Scope::OBJECTS);
                trim = Scope::union(memory, objects).and_then(|it| self.shared.ask_for_trim(it));
                trimmed_late |= is_late;
                trimmed_stalling |= stalling;
            }
            // In a capture, what is still in flux may be waiting for a fence that must follow it.
            let is_cut_off = is_late && self.arena.lane.is_capturing();
            // The reaper may have taken pages and released them, all during the attempt.
            let has_shrunk =
                needed(&stats) < needed(&before) || stats.reserved_bytes < before.reserved_bytes;
            let changing = (was_in_flux || in_flux) && !is_cut_off || has_shrunk;
            if !(trim.is_some() || in_transit || changing && self.device_could_fit(&stats)?) {
                return Ok(None);
            }
            self.shared.drive();
            if !self.pause()? {
                self.waiting_can_help = true;
                return Ok(None);
            }
        }
    }

    /// The dropped objects that may hold buffers, with the owners of dropped imports.
    fn unreleased(&self) -> Unreleased {
        let has_imports = |arena: &std::sync::Arc<Arena>| {
            arena.settle(usize::MAX);
            arena.state.lock().totals.retired_imports > 0
        };
        let store = self.shared.store(MemoryKind::Device);
        (self.shared.objects).unreleased(|| store.arenas().iter().any(has_imports))
    }

    /// What a trim could gain. Under a budget, free pages are within reach without one.
    fn trim_scope(&self, stats: &MemoryStats) -> Option<Scope> {
        let store = self.arena.store();
        if self.driver_refused {
            return Some(Scope::EVERYTHING);
        }
        (store.info.scheme == Scheme::Segments && stats.free_bytes > 0)
            .then(|| Scope::of(store.kind))
    }

    /// Rises whenever work that uses this store's free memory passes.
    fn progress(&self) -> u64 {
        let passed = |arena: &Arena| arena.lane.passed().min(arena.state.lock().newest_tick).0;
        self.arena
            .store()
            .arenas()
            .iter()
            .map(|arena| passed(arena))
            .sum()
    }

    /// Runs one round of the collect hook, or waits out another thread's. Breaks if there can be no
    /// round, or with memory that came free meanwhile.
    fn collect(&mut self, round: u32) -> Result<ControlFlow<Option<Lease>>> {
        let me = thread::current().id();
        let mut collector = self.shared.collector.lock();
        let (Some(hook), rounds_done) = (collector.hook.clone(), collector.rounds_done) else {
            return Ok(Break(None));
        };
        match collector.running_on {
            // The hook itself is short of memory.
            Some(thread) if thread == me => return Ok(Break(None)),
            Some(_) => {
                drop(collector);
                while self.shared.collector.lock().rounds_done == rounds_done {
                    if !self.pause()? {
                        return Ok(Break(None));
                    }
                    // The hook may have freed enough already, and be waiting for this thread (F4).
                    if self.could_fit(&self.stats().0)
                        && let Some(lease) = self.wait_for_memory(false)?
                    {
                        return Ok(Break(Some(lease)));
                    }
                }
            }
            None => {
                collector.running_on = Some(me);
                drop(collector);
                let _round = Round(self.shared);
                let shortage = Shortage {
                    round,
                    ..self.shortage()
                };
                sync::outside();
                hook(&Context::from_child(self.shared), &shortage);
            }
        }
        self.shared.check().map(Continue)
    }

    /// Returns false once the deadline has passed.
    fn pause(&mut self) -> Result<bool> {
        if !std::mem::replace(&mut self.has_waited, true) {
            self.shared.counters.host_waits.fetch_add(1, Relaxed);
        }
        match self.waiting.pause() {
            Err(Error::TimedOut) => Ok(false),
            paused => paused.and_then(|()| self.shared.check()).map(|()| true),
        }
    }

    fn stats(&self) -> (MemoryStats, bool) {
        self.arena.store().snapshot(false)
    }

    fn shortage(&self) -> Shortage {
        let (kind, requested_bytes) = (self.arena.kind, self.request.bytes);
        Shortage {
            kind,
            requested_bytes,
            memory: self.stats().0,
            driver_refused: self.driver_refused,
            waiting_can_help: self.waiting_can_help,
            round: 0,
            holders: self.shared.diagnostics.holders(Some(kind), LARGEST),
        }
    }

    fn out_of_memory(&self) -> Error {
        Error::OutOfMemory(Box::new(self.shortage()))
    }
}

fn needed(stats: &MemoryStats) -> usize {
    stats.live_bytes + stats.padding_bytes + stats.quarantined_bytes
}

/// Ends a round of collection, even if the hook unwinds.
struct Round<'a>(&'a Shared);

impl Drop for Round<'_> {
    fn drop(&mut self) {
        if !crate::process::is_forked() {
            let mut collector = self.0.collector.lock();
            collector.running_on = None;
            collector.rounds_done += 1;
        }
    }
}
