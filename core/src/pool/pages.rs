//! The virtual memory of a pool: its ranges of addresses, and which pages are mapped where.
//!
//! This is bookkeeping only. It runs under the pool's lock, on any thread, and calls no driver. To
//! change mappings a thread takes a [`Claim`] on their addresses, unlocks, makes the driver calls, and
//! gives the claim back.
//!
//! 1. A *slot* is the addresses of one mapping. A page *backs* one slot at most, and only backed
//!    addresses are in any arena's blocks.
//! 2. A slot whose page has moved to another keeps its mapping, and is *stale*. Pending work may still
//!    use that mapping, and if the page comes back, it needs no driver call.
//! 3. A mapping is removed only after the slot's last use, and a page is released with its last
//!    mapping.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::span::{Chunk, Span, Zone};
use crate::backend::RawPage;
use crate::sync::Counted;
use crate::timeline::{Tick, Timeline};

/// A physical page. Each mapping holds a reference. Nothing happens on drop: `Calls::unmap` releases
/// the page with its last reference.
pub(super) struct Page {
    pub(super) raw: RawPage,
    pub(super) size: usize,
}

impl Page {
    pub(super) fn new(raw: RawPage, size: usize) -> Counted<Self> {
        Counted::new(Self { raw, size })
    }

    /// Tells it from every other page that exists.
    pub(super) fn id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }
}

pub(super) enum Slot {
    Backed(Counted<Page>),
    /// With the last use through this mapping, if that was pending when the page left.
    Stale(Counted<Page>, Option<(Arc<Timeline>, Tick)>),
    /// A thread is changing the mappings of this many bytes.
    Claimed(usize),
    /// The driver failed to remove a mapping of this many bytes, so they are never used again.
    Lost(usize),
}

impl Slot {
    pub(super) fn size(&self) -> usize {
        match self {
            Self::Backed(page) | Self::Stale(page, _) => page.size,
            Self::Claimed(size) | Self::Lost(size) => *size,
        }
    }

    /// Whether it is stale, and may be unmapped.
    pub(super) fn is_unused(&self) -> bool {
        let is_over = |(timeline, tick): &(Arc<Timeline>, Tick)| timeline.has_completed(*tick);
        matches!(self, Self::Stale(_, last_use) if last_use.as_ref().is_none_or(is_over))
    }
}

/// Addresses that one thread has to itself.
#[derive(Default)]
pub(super) struct Claim {
    /// Where its placeholders are.
    starts: Vec<usize>,
    /// What is mapped there. What is left in this when the claim ends goes back in the table.
    pub(super) slots: BTreeMap<usize, Slot>,
}

#[derive(Default)]
pub(super) struct AddressSpace {
    pub(super) ranges: Vec<Span>,
    /// By address.
    slots: BTreeMap<usize, Slot>,
    /// The driver calls that have gone into moving pages, since memory last went back to the driver.
    pub(super) spent_on_moves: usize,
    /// What the pool and the driver had together when that was last asked.
    pub(super) reach: Option<usize>,
}

impl AddressSpace {
    pub(super) fn add_range(&mut self, zone: Zone, offset: usize, size: usize) {
        let newest = self.ranges.iter().map(|it| it.chunk.number()).max();
        let chunk = Chunk::new(zone, newest.map_or(0, |it| it + 1));
        self.ranges.push(Span {
            chunk,
            offset,
            size,
        });
    }

    /// Takes out the ranges in which nothing is mapped.
    pub(super) fn take_empty_ranges(&mut self) -> Vec<Span> {
        let is_empty = |range: &mut Span| {
            let mut slots = self.slots.range(range.offset..range.end());
            slots.all(|(_, it)| matches!(it, Slot::Lost(_)))
        };
        let empty: Vec<_> = self.ranges.extract_if(.., is_empty).collect();
        for range in &empty {
            (self.slots).retain(|at, _| !(range.offset..range.end()).contains(at));
        }
        empty
    }

    /// The slots that start in a span.
    pub(super) fn slots_from(&self, span: Span) -> impl Iterator<Item = (Span, &Slot)> {
        let all = self.slots.range(span.offset..span.end());
        all.map(move |(&at, slot)| (span.at(at, slot.size()), slot))
    }

    pub(super) fn slots(&self) -> impl Iterator<Item = (Span, &Slot)> {
        self.ranges.iter().flat_map(|&range| self.slots_from(range))
    }

    /// The pages that lie wholly within a backed span.
    pub(super) fn pages_in(&self, span: Span) -> impl Iterator<Item = (Span, &Page)> {
        self.slots_from(span)
            .filter_map(move |(at, slot)| match slot {
                Slot::Backed(page) if at.end() <= span.end() => Some((at, &**page)),
                _ => None,
            })
    }

    pub(super) fn is_backed(&self, span: Span) -> bool {
        let mut end = span.end();
        for (&at, slot) in self.slots.range(..end).rev() {
            if end <= span.offset || !matches!(slot, Slot::Backed(it) if at + it.size >= end) {
                break;
            }
            end = at;
        }
        end <= span.offset
    }

    /// Claims these spans, which must include the whole of each slot that they overlap.
    pub(super) fn claim(&mut self, mut spans: Vec<Span>) -> Claim {
        spans.sort_unstable();
        spans.dedup_by(|next, kept| {
            let joins = next.chunk == kept.chunk && next.offset <= kept.end();
            if joins {
                kept.size = kept.end().max(next.end()) - kept.offset;
            }
            joins
        });
        let mut claim = Claim::default();
        for span in spans {
            let starts: Vec<_> = self.slots_from(span).map(|(at, _)| at.offset).collect();
            (claim.slots).extend(starts.iter().filter_map(|it| self.slots.remove_entry(it)));
            self.slots.insert(span.offset, Slot::Claimed(span.size));
            claim.starts.push(span.offset);
        }
        claim
    }

    pub(super) fn end_claim(&mut self, claim: Claim) {
        claim.starts.iter().for_each(|it| _ = self.slots.remove(it));
        self.slots.extend(claim.slots);
    }
}
