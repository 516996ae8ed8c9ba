//! A foreign object under the same deferred release as the pool's memory.

use std::fmt;
use std::ops::Deref;
use std::ptr::NonNull;
use std::sync::Arc;

use bytemuck::Pod;

use crate::backend::Region;
use crate::diagnostics::Origin;
use crate::maintenance::Scope;
use crate::object::{Handle, Object};
use crate::shared::Child;
use crate::sync::Counted;
use crate::view::Span;
use crate::{Context, Release, Result, ViewMut};

/// A value whose drop releases something of a driver's: a module, or a library handle.
///
/// Dropping the last clone is free (R1). The value itself is dropped later, by its [`Release`] class,
/// after every submission that named it has finished and before its context is released.
///
/// A value that holds a [`Context`] or a [`Queue`](crate::Queue) keeps that context in use, so if it
/// is [`Stalling`](Release::Stalling), only a trim or close releases it.
pub struct Tethered<T> {
    pub(crate) handle: Counted<Handle>,
    /// Points into the handle's object.
    value: NonNull<T>,
}

// SAFETY: this shares a `T` as an `Arc` would.
unsafe impl<T: Send + Sync> Send for Tethered<T> {}
// SAFETY: as for `Send`.
unsafe impl<T: Send + Sync> Sync for Tethered<T> {}

impl<T: Send + Sync + 'static> Tethered<T> {
    pub(crate) fn new(value: T, origin: Origin, class: Release, child: Child) -> Self {
        // An `Arc`, since moving a box would invalidate the pointer to its contents.
        let owner = Arc::new(value);
        let value = NonNull::from(&*owner);
        Self {
            handle: Counted::new(Handle::new(Object::new(
                Box::new(owner),
                origin,
                class,
                child,
            ))),
            value,
        }
    }
}

impl<T> Tethered<T> {
    /// The context that the object belongs to.
    ///
    /// *Finalizer-safe.*
    pub fn context(&self) -> Context {
        Context::from_child(&self.handle.shared)
    }

    /// Presents device memory that the object owns as an operand. Its uses are ordered like a
    /// buffer's, and the object is released after them.
    ///
    /// # Safety
    /// `region` is device memory of this context, aligned for `E` and a whole number of them long,
    /// and it stays valid until the work submitted on the view has finished.
    pub(crate) unsafe fn view_mut<E: Pod>(&self, region: Region) -> ViewMut<'_, E> {
        let span = Span {
            marks: self.handle.marks(),
            home: None,
            shared: &self.handle.shared,
            region,
        };
        ViewMut::new(span, region.len.checked_div(size_of::<E>()).unwrap_or(0))
    }
}

impl Context {
    /// Has the reaper run the [`Stalling`](Release::Stalling) releases of the objects that have been
    /// dropped. Unlike a [`trim`](Self::trim), it leaves the pools their memory, and does not wait.
    ///
    /// *Non-blocking.*
    pub fn start_stalling_releases(&self) -> Result<()> {
        self.shared().check()?;
        self.shared().ask_for_trim(Scope::OBJECTS);
        Ok(())
    }

    /// Whether a trim, or [`start_stalling_releases`](Self::start_stalling_releases), has been asked
    /// for and has not ended. Until it has, it may release what is dropped, and stall the device again.
    ///
    /// *Non-blocking.*
    pub fn is_trimming(&self) -> Result<bool> {
        self.shared().process.check()?;
        Ok(self.shared().is_trimming())
    }
}

impl<T> Deref for Tethered<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the object is not released while its handle lives.
        unsafe { self.value.as_ref() }
    }
}

impl<T> Clone for Tethered<T> {
    fn clone(&self) -> Self {
        Self {
            handle: self.handle.clone(),
            value: self.value,
        }
    }
}

impl<T: fmt::Debug> fmt::Debug for Tethered<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tethered").field(&**self).finish()
    }
}
