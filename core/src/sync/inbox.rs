//! A lock-free list of dropped resources, which is what makes a drop free (R1). One
//! compare-and-swap pushes a node that was allocated together with its resource. Nothing here
//! locks, allocates or calls a driver.
//!
//! The *reaper* is the background job that releases resources, and its [`Bell`] wakes it.
//!
//! 1. Any thread may push. After its push it accesses nothing that the node kept alive.
//! 2. One thread at a time calls `take_all` or `arm`. The inbox's owner ensures that.
//! 3. The reaper *arms* an empty inbox before it sleeps, and the push that finds it armed rings the
//!    bell. Both change the same word, so no wake-up is lost, and a busy inbox never rings.

use std::ptr::{self, NonNull};
use std::sync::Arc;

use super::atomic::AtomicPtr;
use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::{Bell, Cell, guess};

/// A boxed value with room for a link.
pub(crate) trait Linked: Sized {
    fn link(&self) -> &Link<Self>;
}

pub(crate) struct Link<T>(Cell<*mut T>);

impl<T> Default for Link<T> {
    fn default() -> Self {
        Self(Cell::new(ptr::null_mut()))
    }
}

// SAFETY: only a node's sole owner accesses its link: the thread that pushes it, and then the one
// that holds its chain.
unsafe impl<T> Send for Link<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Link<T> {}

pub(crate) struct Inbox<T> {
    head: AtomicPtr<T>,
    reaper: Arc<Bell>,
}

impl<T: Linked> Inbox<T> {
    const ARMED: *mut T = ptr::without_provenance_mut(1);

    pub(crate) fn new(reaper: Arc<Bell>) -> Self {
        Self {
            head: AtomicPtr::new(Self::ARMED),
            reaper,
        }
    }

    /// Pushes a node. The inbox is a raw pointer because it may be freed before this returns.
    ///
    /// # Safety
    /// `node` is a leaked box that the caller owns, and the inbox lives until the node has been
    /// taken from it.
    #[inline]
    pub(crate) unsafe fn push(inbox: *const Self, node: NonNull<T>) {
        // SAFETY: the node has not been pushed yet, so the inbox is alive.
        let mut head = guess(unsafe { &(*inbox).head });
        loop {
            if head == Self::ARMED {
                // SAFETY: the caller's conditions still hold.
                return unsafe { Self::push_and_ring(inbox, node) };
            }
            // SAFETY: likewise, and nothing is accessed after a successful exchange.
            match unsafe { Self::exchange(inbox, node, head) } {
                Ok(_) => return,
                Err(actual) => head = actual,
            }
        }
    }

    /// # Safety
    /// As for `push`.
    #[cold]
    unsafe fn push_and_ring(inbox: *const Self, node: NonNull<T>) {
        // SAFETY: the node has not been pushed yet, so the inbox is alive. The clone keeps the bell
        // alive after the push, when the inbox may be gone (rule 1).
        let reaper = unsafe { (*inbox).reaper.clone() };
        let mut head = Self::ARMED;
        // SAFETY: the caller's conditions hold until an exchange succeeds.
        while let Err(actual) = unsafe { Self::exchange(inbox, node, head) } {
            head = actual;
        }
        reaper.ring();
    }

    /// # Safety
    /// As for `push`.
    #[inline]
    unsafe fn exchange(
        inbox: *const Self,
        node: NonNull<T>,
        head: *mut T,
    ) -> Result<*mut T, *mut T> {
        // SAFETY: the caller owns the node, which keeps the inbox alive.
        unsafe {
            node.as_ref().link().0.set(Self::untagged(head));
            // Release: pairs with `take_all`, and hands over the node and its uses.
            (*inbox)
                .head
                .compare_exchange(head, node.as_ptr(), Release, Relaxed)
        }
    }

    #[inline]
    fn untagged(head: *mut T) -> *mut T {
        const { assert!(align_of::<T>() > 1) };
        head.map_addr(|it| it & !Self::ARMED.addr())
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.head.load(Relaxed).addr() <= Self::ARMED.addr()
    }

    /// Takes every node, newest first (rule 2).
    #[inline]
    pub(crate) fn take_all(&self) -> Chain<T> {
        if self.is_empty() {
            return Chain::default();
        }
        // Acquire: pairs with `exchange`.
        Chain(Self::untagged(self.head.swap(ptr::null_mut(), Acquire)))
    }

    /// Makes the next push ring the bell (rule 3). Fails if the inbox is not empty.
    #[must_use]
    pub(crate) fn arm(&self) -> bool {
        match self
            .head
            .compare_exchange(ptr::null_mut(), Self::ARMED, Relaxed, Relaxed)
        {
            Ok(_) => true,
            Err(head) => head == Self::ARMED,
        }
    }
}

/// Nodes that were taken from an inbox, newest first. Dropping a chain leaks them.
pub(crate) struct Chain<T>(*mut T);

// SAFETY: a chain owns its nodes, as boxes would.
unsafe impl<T: Send> Send for Chain<T> {}

impl<T> Default for Chain<T> {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

impl<T: Linked> Chain<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_null()
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<Box<T>> {
        let node = NonNull::new(self.0)?;
        // SAFETY: each node is a leaked box, which this chain alone owns.
        let node = unsafe { Box::from_raw(node.as_ptr()) };
        self.0 = node.link().0.get();
        Some(node)
    }
}
