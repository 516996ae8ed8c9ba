//! Where a buffer could go for which no free block is large enough: on addresses that have no page,
//! together with the arena's free blocks beside those.
//!
//! This only reads, under the locks of the arena and the pool. It takes time in proportion to the
//! pool's holes and stale mappings, which are few because pages grow with the pool.

use std::collections::BTreeMap;

use super::blocks::{BlockId, Blocks};
use super::pages::{AddressSpace, Slot};
use super::span::{Span, Zone};

/// Addresses that a new buffer could use.
#[derive(Clone, Copy)]
pub(super) struct Piece {
    pub(super) span: Span,
    pub(super) kind: Kind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Free(BlockId),
    Vacant,
    /// A stale slot. Its page `is_free_at` this index of the arena's free pages, or no work uses the
    /// mapping, or both.
    Stale {
        is_free_at: Option<usize>,
        is_unused: bool,
    },
}

impl Kind {
    /// What this many bytes of it cost in driver calls, roughly.
    fn cost(self, bytes: usize) -> u128 {
        bytes as u128
            * match self {
                Self::Free(_) => 0,
                Self::Stale {
                    is_free_at: Some(_),
                    ..
                } => 1,
                Self::Vacant => 4,
                Self::Stale { .. } => 6,
            }
    }
}

/// The usable addresses of a zone, in order. `free_pages` has the index of each by its id.
pub(super) fn pieces(
    space: &AddressSpace,
    blocks: &Blocks,
    zone: Zone,
    free_pages: &BTreeMap<usize, usize>,
) -> Vec<Piece> {
    let mut all: Vec<Piece> = Vec::new();
    let mut add = |span: Span, kind| {
        let free = |id| Piece {
            span: blocks[id].span(),
            kind: Kind::Free(id),
        };
        let is_new = |it: &Piece| all.last().is_none_or(|last| last.span != it.span);
        let before = blocks
            .free_until(span.chunk, span.offset)
            .map(free)
            .filter(is_new);
        all.extend(before.into_iter().chain([Piece { span, kind }]));
        all.extend(blocks.free_from(span.chunk, span.end()).map(free));
    };
    for hole in space.holes().filter(|it| it.chunk.zone() == zone) {
        let mut end = hole.offset;
        for (span, slot) in space.slots_from(hole) {
            (hole.within(end, span.offset)).inspect(|&it| add(it, Kind::Vacant));
            end = span.end();
            if let Slot::Stale(page, _) = slot {
                let (is_free_at, is_unused) =
                    (free_pages.get(&page.id()).copied(), slot.is_unused());
                if is_unused || is_free_at.is_some() {
                    add(
                        span,
                        Kind::Stale {
                            is_free_at,
                            is_unused,
                        },
                    );
                }
            }
        }
        (hole.within(end, hole.end())).inspect(|&it| add(it, Kind::Vacant));
    }
    all
}

/// A place for a buffer, with the adjoining pieces from the one in which it starts.
#[derive(Clone, Copy)]
pub(super) struct Site<'a> {
    pub(super) span: Span,
    pub(super) pieces: &'a [Piece],
}

/// The places for `size` bytes, the cheapest first, and of equals that in the shortest run of pieces. One
/// starts with each piece, and one ends within a `page` of the end of each free block.
pub(super) fn sites(pieces: &[Piece], size: usize, page: usize) -> Vec<Site<'_>> {
    let mut all = Vec::new();
    let adjoin =
        |a: &Piece, b: &Piece| (a.span.chunk, a.span.end()) == (b.span.chunk, b.span.offset);
    for run in pieces.chunk_by(adjoin) {
        let (first, end) = (run[0].span, run[run.len() - 1].span.end());
        let index = |at: usize| run.partition_point(|it| it.span.offset <= at) - 1;
        let mut costs = vec![0];
        for piece in run {
            costs.push(costs[costs.len() - 1] + piece.kind.cost(piece.span.size));
        }
        let cost_until = |at| {
            let (before, piece) = (costs[index(at)], run[index(at)]);
            before + piece.kind.cost(at - piece.span.offset)
        };
        let ending_with = |piece: &Piece| {
            let before = size.saturating_sub(piece.span.size).next_multiple_of(page);
            let start = piece.span.offset.checked_sub(before)?;
            (matches!(piece.kind, Kind::Free(_)) && start > first.offset).then_some(start)
        };
        let starts =
            (run.iter().map(|it| it.span.offset)).chain(run.iter().filter_map(ending_with));
        for start in starts.filter(|start| size <= end - start) {
            // A buffer in the middle of a run splits it, which costs about two pages later on.
            let split = Kind::Vacant.cost(usize::from(start > first.offset) * 2 * page);
            let cost = cost_until(start + size) - cost_until(start) + split;
            let (span, pieces) = (first.at(start, size), &run[index(start)..]);
            all.push(((cost, end - first.offset), Site { span, pieces }));
        }
    }
    all.sort_by_key(|&(cost, site)| (cost, site.span));
    all.into_iter().map(|(_, site)| site).collect()
}
