//! What a context's arenas share for one kind of memory: the budget, the list of arenas, and
//! segments that have outlived their arena.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::Request;
use super::arena::Arena;
use super::grow::Urgency;
use super::segments::HeldSegment;
use super::sizing::Sizing;
use crate::backend::{Info, MemoryInfo, MemoryKind};
use crate::builder::Options;
use crate::lane::Lane;
use crate::shared::Child;
use crate::sync::Mutex;
use crate::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use crate::{MemoryStats, Result};

/// How many other arenas an ordinary allocation looks at, so that its cost does not grow with them.
const NEIGHBOURS: usize = 16;
/// The pool grows by this fraction beyond the most ever used before it would rather move pages.
const MARGIN: usize = 32;
/// Pressure is looked at each time this fraction of the limit has been allocated.
const PRESSURE_STEPS: usize = 32;

pub(crate) struct Store {
    pub(super) kind: MemoryKind,
    pub(super) info: MemoryInfo,
    pub(super) windows: bool,
    /// The most that may ever be reserved, and the most that may be now. The second orders nothing.
    pub(super) budget: usize,
    limit: AtomicUsize,
    pub(super) sizing: Sizing,
    /// The largest buffer that there can be.
    pub(super) largest: usize,
    pub(super) max_retired: usize,
    /// Whether a [`Turn`] is out. It orders nothing.
    turn_taken: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    reserved: usize,
    /// Promised to driver calls that are under way.
    granted: usize,
    peak_reserved: usize,
    /// By lane id, each with what it used when last surveyed.
    arenas: BTreeMap<u64, (Arc<Arena>, usize)>,
    /// The sum of those figures, and the highest that an allocation has found it.
    used: usize,
    peak_used: usize,
    /// The last arena surveyed.
    cursor: u64,
    /// Free segments that are stalling to release. Ending arenas fill it, and others or a trim
    /// drain it.
    spare: Vec<(HeldSegment, Child)>,
    /// Some arena may have a stale mapping of a condemned page.
    sweep_wanted: bool,
}

pub(super) struct Survey {
    pub(super) neighbours: Vec<Arc<Arena>>,
    /// By all arenas, as far as is known.
    pub(super) used: usize,
}

/// Room in the budget for a driver call. What is not spent goes back when this is dropped.
pub(super) struct Grant<'a> {
    store: &'a Store,
    bytes: usize,
    spent: usize,
}

/// Allocations that wait for memory try one at a time. Each takes another's attempt for memory on
/// its way, so many of them at once would keep each other waiting for nothing (R9).
pub(super) struct Turn<'a>(&'a Store);

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.turn_taken.swap(false, Relaxed);
    }
}

impl Store {
    pub(crate) fn new(kind: MemoryKind, info: &Info, options: &Options) -> Self {
        let (memory, budget, retired_share) = match kind {
            MemoryKind::Device => (&info.device, options.budget, 4),
            MemoryKind::Host => (&info.host, options.host_budget, 16),
        };
        let aligned = memory.max_allocation.min(isize::MAX as usize) & !(memory.alignment - 1);
        let limit = budget.unwrap_or(usize::MAX).min(memory.capacity);
        Self {
            kind,
            info: memory.clone(),
            windows: info.windows && kind == MemoryKind::Device,
            budget: limit,
            limit: AtomicUsize::new(limit),
            sizing: Sizing::new(limit, budget.is_some(), memory.alignment, aligned),
            largest: aligned,
            max_retired: options
                .max_retired_bytes
                .unwrap_or(memory.capacity / retired_share),
            turn_taken: AtomicBool::new(false),
            state: Mutex::default(),
        }
    }

    pub(super) fn limit(&self) -> usize {
        self.limit.load(Relaxed)
    }

    /// What is reserved beyond the new limit stays until a trim.
    pub(crate) fn set_limit(&self, bytes: usize) {
        self.limit.store(bytes.min(self.budget), Relaxed);
    }

    pub(crate) fn is_over_limit(&self) -> bool {
        self.reserved_bytes() > self.limit()
    }

    pub(crate) fn reserved_bytes(&self) -> usize {
        self.state.lock().reserved
    }

    pub(crate) fn retired_bytes(&self) -> usize {
        let retired = |arena: &Arc<Arena>| arena.state.lock().totals.retired;
        self.arenas().iter().map(retired).sum()
    }

    /// Retires what has been dropped in a lane's arena, unless that has ended.
    pub(crate) fn note_drops_of(&self, lane: &Lane) {
        let arena = self.state.lock().arenas.get(&lane.id).cloned();
        arena.inspect(|(arena, _)| arena.note_drops());
    }

    /// Pads a size, unless no buffer can be that large.
    #[inline]
    pub(super) fn request(&self, bytes: usize) -> Option<Request> {
        let mask = self.info.alignment - 1;
        (bytes <= self.largest).then(|| Request {
            bytes,
            size: (bytes + mask) & !mask,
        })
    }

    pub(super) fn add(&self, arena: Arc<Arena>) {
        self.state.lock().arenas.insert(arena.lane.id, (arena, 0));
    }

    pub(super) fn remove(&self, arena: &Arena) {
        let mut state = self.state.lock();
        state.used -= state
            .arenas
            .remove(&arena.lane.id)
            .map_or(0, |(_, used)| used);
    }

    pub(crate) fn arenas(&self) -> Vec<Arc<Arena>> {
        self.state
            .lock()
            .arenas
            .values()
            .map(|(arena, _)| arena.clone())
            .collect()
    }

    /// The arena of a lane that has a buffer.
    pub(super) fn arena_of(&self, lane: &Lane) -> Arc<Arena> {
        self.state.lock().arenas[&lane.id].0.clone()
    }

    pub(super) fn arena_count(&self) -> usize {
        self.state.lock().arenas.len()
    }

    /// Picks other arenas for `asker` to take memory from, and brings their figures up to date.
    pub(super) fn survey(&self, asker: &Arena, urgency: Urgency) -> Survey {
        let count = if urgency == Urgency::Shortage {
            usize::MAX
        } else {
            NEIGHBOURS
        };
        let mut state = self.state.lock();
        let in_turn = state
            .arenas
            .range(state.cursor + 1..)
            .chain(state.arenas.range(..=state.cursor));
        let others = in_turn.filter(|(id, _)| **id != asker.lane.id).take(count);
        let neighbours: Vec<_> = others.map(|(_, (arena, _))| arena.clone()).collect();
        state.cursor = neighbours.last().map_or(0, |last| last.lane.id);
        drop(state);

        let figure = |arena: &Arena| (arena.lane.id, arena.state.lock().totals.used);
        let settled = neighbours.iter().inspect(|arena| _ = arena.settle(1));
        let figures: Vec<_> = settled
            .map(|arena| figure(arena))
            .chain([figure(asker)])
            .collect();

        let mut state = self.state.lock();
        for (id, used) in figures {
            if let Some(entry) = state.arenas.get_mut(&id) {
                let before = std::mem::replace(&mut entry.1, used);
                state.used = state.used - before + used;
            }
        }
        Survey {
            neighbours,
            used: state.used,
        }
    }

    /// Notes that `used` bytes are in use, and returns how far the pool may grow without trying
    /// to move pages first.
    pub(super) fn roomy_until(&self, used: usize) -> usize {
        let mut state = self.state.lock();
        state.peak_used = state.peak_used.max(used);
        (state.peak_used + state.peak_used / MARGIN).min(self.limit())
    }

    /// Grants as much of `bytes` as fits under `ceiling`, or nothing if the least does not.
    pub(super) fn grant(&self, bytes: RangeInclusive<usize>, ceiling: usize) -> Grant<'_> {
        let mut state = self.state.lock();
        let room = ceiling.saturating_sub(state.reserved + state.granted);
        let bytes = if room < *bytes.start() {
            0
        } else {
            room.min(*bytes.end())
        };
        state.granted += bytes;
        Grant {
            store: self,
            bytes,
            spent: 0,
        }
    }

    /// How much more the limit allows.
    pub(super) fn room(&self) -> usize {
        let state = self.state.lock();
        self.limit().saturating_sub(state.reserved + state.granted)
    }

    pub(super) fn take_turn(&self) -> Option<Turn<'_>> {
        (!self.turn_taken.swap(true, Relaxed)).then(|| Turn(self))
    }

    pub(super) fn note_released(&self, bytes: usize) {
        self.state.lock().reserved -= bytes;
    }

    pub(super) fn keep_spare(&self, segment: HeldSegment, child: Child) {
        self.state.lock().spare.push((segment, child));
    }

    /// The caller holds a child of the context.
    pub(super) fn take_spare(&self, sizes: RangeInclusive<usize>) -> Option<HeldSegment> {
        let mut state = self.state.lock();
        let fitting = state
            .spare
            .iter()
            .enumerate()
            .filter(|(_, (it, _))| sizes.contains(&it.size));
        let (index, _) = fitting.min_by_key(|(_, (it, _))| it.size)?;
        let (segment, _child) = state.spare.swap_remove(index);
        drop(state);
        Some(segment)
    }

    pub(super) fn take_all_spare(&self) -> Vec<(HeldSegment, Child)> {
        let mut state = self.state.lock();
        // After a trim the pool should be as tight as a new one.
        state.peak_used = 0;
        std::mem::take(&mut state.spare)
    }

    pub(crate) fn releases_promptly(&self) -> bool {
        !self.info.release_stalls
    }

    pub(crate) fn spare_count(&self) -> usize {
        self.state.lock().spare.len()
    }

    pub(super) fn ask_for_sweep(&self) {
        self.state.lock().sweep_wanted = true;
    }

    pub(super) fn take_sweep_request(&self) -> bool {
        std::mem::take(&mut self.state.lock().sweep_wanted)
    }

    pub(super) fn pressure_step(&self) -> usize {
        self.budget / PRESSURE_STEPS + 1
    }

    pub(crate) fn settle(&self) {
        self.arenas()
            .iter()
            .for_each(|arena| _ = arena.settle(usize::MAX));
    }

    /// Settles every arena, asking the driver how far their queues have got.
    pub(crate) fn catch_up(&self) -> Result<()> {
        self.arenas()
            .iter()
            .try_for_each(|arena| arena.catch_up(usize::MAX))
    }

    /// A consistent picture of all arenas, and whether memory is on its way to being free.
    pub(crate) fn snapshot(&self, has_failed: bool) -> (MemoryStats, bool) {
        let arenas = self.arenas();
        arenas.iter().for_each(|arena| _ = arena.settle(usize::MAX));
        let states: Vec<_> = arenas.iter().map(|arena| arena.state.lock()).collect();
        let store = self.state.lock();
        let spare: usize = store.spare.iter().map(|(segment, _)| segment.size).sum();
        let mut stats = MemoryStats {
            reserved_bytes: store.reserved,
            peak_reserved_bytes: store.peak_reserved,
            limit_bytes: self.limit(),
            free_bytes: spare,
            ..MemoryStats::default()
        };
        let (mut in_transit, mut in_flux) = (store.reserved - spare, store.granted > 0);
        for (arena, state) in arenas.iter().zip(&states) {
            let totals = &state.totals;
            let free = state.held() - totals.used - totals.retired - totals.quarantined;
            let free_is_in_use = free > 0 && !arena.lane.has_passed(state.newest_tick);
            in_transit -= state.held();
            in_flux |= state.fills > 0;
            stats.live_buffers += totals.buffers;
            stats.live_bytes += totals.live;
            stats.padding_bytes += totals.used - totals.live;
            stats.quarantined_bytes += totals.quarantined;
            if arena.lane.serves_graph() && !has_failed {
                // What is retired here will come free for the capture alone.
                stats.graph_bytes += free + totals.retired;
                in_flux |= totals.retired > 0;
                continue;
            }
            stats.retired_bytes += totals.retired;
            if !free_is_in_use {
                stats.free_bytes += free;
            } else if has_failed || arena.lane.forsakes(state.newest_tick) {
                stats.quarantined_bytes += free;
            } else {
                stats.free_bytes += free;
                // A keyed lane does not get on by itself.
                in_flux |= !arena.lane.is_keyed();
            }
        }
        if has_failed {
            stats.quarantined_bytes += std::mem::take(&mut stats.retired_bytes);
        }
        stats.retired_bytes += in_transit;
        in_flux |= stats.retired_bytes > 0;
        stats.retired_bytes += stats.graph_bytes;
        (stats, in_flux)
    }
}

impl Arena {
    /// Raises the early signal for hosts that collect garbage (R9).
    #[cold]
    pub(super) fn look_at_pressure(&self) {
        let (shared, store) = (self.shared(), self.store());
        let used = store.survey(self, Urgency::Ordinary).used;
        if used as f64 >= store.limit() as f64 * shared.options.pressure_threshold {
            shared.pressure.store(true, Relaxed);
        }
    }
}

impl Grant<'_> {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn spend(&mut self, bytes: usize) {
        self.spent += bytes;
    }
}

impl Drop for Grant<'_> {
    fn drop(&mut self) {
        if self.bytes > 0 {
            let mut state = self.store.state.lock();
            state.granted -= self.bytes;
            state.reserved += self.spent;
            state.peak_reserved = state.peak_reserved.max(state.reserved);
            self.store.sizing.note_reserved(state.reserved);
        }
    }
}
