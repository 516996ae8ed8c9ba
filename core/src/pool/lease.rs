//! A buffer's hold on a block, and the node that its drop pushes (R1).

use std::ptr::NonNull;
use std::sync::Arc;

use super::Arena;
use super::blocks::{BlockId, NONE};
use crate::backend::Region;
use crate::diagnostics::{Card, Diagnostics, Site};
use crate::inbox::{Inbox, Link, Linked};
use crate::lane::Lane;
use crate::marks::Marks;
use crate::object::Handle;
use crate::process;
use crate::sync::Mutex;
use crate::view::Span;

pub(super) struct Node {
    link: Link<Node>,
    /// An arena is not freed while it counts a buffer, and counts one until it has drained its node.
    arena: NonNull<Arena>,
    /// `NONE` for an empty or imported buffer.
    pub(super) block: BlockId,
    /// The block's size.
    pub(super) size: usize,
    /// Its length is the size that was asked for.
    pub(super) region: Region,
    pub(super) marks: Mutex<Marks>,
    /// Made for the first buffer here that has a label or a site.
    card: Option<Arc<Card>>,
}

// SAFETY: the pointer stands for a shared reference to an arena, which is `Sync`.
unsafe impl Send for Node {}
// SAFETY: as for `Send`.
unsafe impl Sync for Node {}

impl Node {
    #[cold]
    pub(super) fn new(arena: &Arena) -> Box<Self> {
        Box::new(Self {
            link: Link::default(),
            arena: arena.into(),
            block: NONE,
            size: 0,
            region: Region::default(),
            marks: Mutex::default(),
            card: None,
        })
    }
}

impl Linked for Node {
    #[inline]
    fn link(&self) -> &Link<Self> {
        &self.link
    }
}

/// A live buffer, untyped.
pub(crate) struct Lease(NonNull<Node>);

// SAFETY: a lease owns its node as a box would, and nodes are `Send` and `Sync`.
unsafe impl Send for Lease {}
// SAFETY: as for `Send`.
unsafe impl Sync for Lease {}

impl Lease {
    /// The node's arena must have counted it as a buffer.
    #[inline]
    pub(super) fn new(node: Box<Node>) -> Self {
        Self(Box::leak(node).into())
    }

    #[inline]
    pub(super) fn node(&self) -> &Node {
        // SAFETY: the lease owns the node.
        unsafe { self.0.as_ref() }
    }

    pub(super) fn into_node(self) -> Box<Node> {
        // SAFETY: the lease owns the node, which was a box, and will not push it.
        unsafe { Box::from_raw(std::mem::ManuallyDrop::new(self).0.as_ptr()) }
    }

    #[inline]
    pub(super) fn arena(&self) -> &Arena {
        // SAFETY: the arena counts this buffer.
        unsafe { self.node().arena.as_ref() }
    }

    #[inline]
    pub(crate) fn region(&self) -> Region {
        self.node().region
    }

    /// The block's size.
    pub(crate) fn size(&self) -> usize {
        self.node().size
    }

    #[inline]
    pub(crate) fn span(&self) -> Span<'_> {
        let (node, home) = (self.node(), self.home());
        Span {
            marks: &node.marks,
            home: Some(home),
            shared: &home.shared,
            region: node.region,
        }
    }

    fn node_mut(&mut self) -> &mut Node {
        // SAFETY: the lease owns the node.
        unsafe { self.0.as_mut() }
    }

    pub(crate) fn marks_mut(&mut self) -> &mut Marks {
        self.node_mut().marks.get_mut()
    }

    /// Enters a new buffer among the holders, if diagnostics are on.
    #[inline]
    pub(crate) fn made_at(&mut self, site: Site) {
        if self.home().shared.diagnostics.settings.is_detailed {
            self.fill_card(site);
        }
    }

    #[inline(never)]
    fn fill_card(&mut self, site: Site) {
        // SAFETY: the arena counts this buffer.
        let (arena, node) = (unsafe { self.node().arena.as_ref() }, self.node_mut());
        let diagnostics = &arena.shared().diagnostics;
        let place = if arena.store().windows && node.block != NONE {
            let block = arena.state.lock().blocks[node.block];
            (block.chunk + 1, block.offset)
        } else {
            (0, node.region.address)
        };
        // Imported memory is not the pool's.
        let bytes = node.region.len.min(node.size);
        let card = node
            .card
            .get_or_insert_with(|| diagnostics.new_card(arena.kind, arena.lane.number));
        diagnostics.fill(card, bytes, place, site);
    }

    /// The buffer's card, with the context's diagnostics. A forked child gets none (R12).
    pub(crate) fn card(&mut self) -> Option<(&Diagnostics, &Card)> {
        if process::is_forked() {
            return None;
        }
        if !self
            .node()
            .card
            .as_ref()
            .is_some_and(|card| card.is_filled())
        {
            self.fill_card(Site::default());
        }
        Some((
            &self.home().shared.diagnostics,
            self.node().card.as_deref()?,
        ))
    }

    #[inline(never)]
    fn clear_card(&self, card: &Card) {
        self.home().shared.diagnostics.clear(card);
    }

    /// Turns an empty buffer into one of imported memory.
    pub(crate) fn stand_for(&mut self, region: Region, owner: Handle) {
        self.node_mut().region = region;
        self.marks_mut().set_owner(owner);
    }

    /// The queue whose arena holds the block.
    #[inline]
    pub(crate) fn home(&self) -> &Arc<Lane> {
        &self.arena().lane
    }
}

impl Drop for Lease {
    #[inline]
    fn drop(&mut self) {
        if let Some(card) = &self.node().card {
            self.clear_card(card);
        }
        let arena = self.node().arena.as_ptr();
        // SAFETY: the lease owns the node, and its arena lives until it has drained it.
        unsafe { Inbox::push(&raw const (*arena).inbox, self.0) }
    }
}
