//! A buffer that any number of handles share. What Rust's borrow checker does for the core is done
//! here by a count of claims, and a conflict is an error instead of a wait.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use gpu_tether::backend::{MemoryKind, Region};
use gpu_tether::{Error, Event, Host, HostBuffer, Queue, Result, View, ViewMut, Wait};

/// The count of claims while one of them writes.
const WRITING: usize = usize::MAX;

/// How a submission, or the host, uses a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Access {
    /// Only reads it.
    Read,
    /// May read and write it.
    Write,
}

/// Bytes on the device or in pinned memory. Clones share them, and dropping one is free (R1).
#[derive(Clone)]
pub struct Buffer(Arc<Shared>);

struct Shared {
    claims: AtomicUsize,
    memory: UnsafeCell<Memory>,
    /// A copy, which can be read with no claim.
    region: Region,
    kind: MemoryKind,
}

// SAFETY: `memory` is reached only through a claim, which excludes others as a lock would.
unsafe impl Sync for Shared {}

enum Memory {
    Device(gpu_tether::Buffer<u8>),
    Host(HostBuffer<u8>),
}

/// A view of either kind of memory.
pub(crate) enum Either<D, H> {
    Device(D),
    Host(H),
}

impl From<gpu_tether::Buffer<u8>> for Buffer {
    fn from(buffer: gpu_tether::Buffer<u8>) -> Self {
        Self::new(buffer.region(), MemoryKind::Device, Memory::Device(buffer))
    }
}

impl From<HostBuffer<u8>> for Buffer {
    fn from(buffer: HostBuffer<u8>) -> Self {
        Self::new(buffer.region(), MemoryKind::Host, Memory::Host(buffer))
    }
}

impl Buffer {
    fn new(region: Region, kind: MemoryKind, memory: Memory) -> Self {
        Self(Arc::new(Shared {
            claims: AtomicUsize::new(0),
            memory: memory.into(),
            region,
            kind,
        }))
    }

    /// The number of bytes.
    ///
    /// *Finalizer-safe.*
    pub fn len(&self) -> usize {
        self.0.region.len
    }

    /// Whether there are none.
    ///
    /// *Finalizer-safe.*
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether this is device or pinned memory.
    ///
    /// *Finalizer-safe.*
    pub fn kind(&self) -> MemoryKind {
        self.0.kind
    }

    /// Where the bytes are, for work on adopted queues. On OpenCL, `memory` is a `cl_mem`. On CUDA
    /// and for pinned memory, `address` is a pointer.
    ///
    /// *Finalizer-safe.*
    pub fn region(&self) -> Region {
        self.0.region
    }

    /// As [`Queue::record_use`]. An open submission that writes the buffer makes it
    /// [`Error::InUse`].
    ///
    /// *Non-blocking.*
    pub fn record_use(&self, queue: &Queue) -> Result<()> {
        match self.claim(Access::Read)?.memory() {
            Memory::Device(buffer) => queue.record_use(buffer),
            Memory::Host(buffer) => queue.record_use(buffer),
        }
    }

    /// As [`Queue::record_use_unordered`], with the errors of [`record_use`](Self::record_use).
    ///
    /// *Non-blocking.*
    pub fn record_use_unordered(&self, queue: &Queue) -> Result<()> {
        match self.claim(Access::Read)?.memory() {
            Memory::Device(buffer) => queue.record_use_unordered(buffer),
            Memory::Host(buffer) => queue.record_use_unordered(buffer),
        }
    }

    /// As [`gpu_tether::Buffer::set_label`]. Any open submission that uses the buffer makes it
    /// [`Error::InUse`].
    ///
    /// *Non-blocking.*
    pub fn set_label(&self, label: &str) -> Result<()> {
        match self.claim(Access::Write)?.memory_mut() {
            Memory::Device(buffer) => buffer.set_label(label),
            Memory::Host(buffer) => buffer.set_label(label),
        }
        Ok(())
    }

    /// As [`gpu_tether::Buffer::set_site`], with the errors of [`set_label`](Self::set_label).
    ///
    /// *Non-blocking.*
    pub fn set_site(&self, site: &str) -> Result<()> {
        match self.claim(Access::Write)?.memory_mut() {
            Memory::Device(buffer) => buffer.set_site(site),
            Memory::Host(buffer) => buffer.set_site(site),
        }
        Ok(())
    }

    /// Enqueues a copy of `data`, which has been staged when this returns, to `offset`.
    ///
    /// *May block*, as [`Queue::upload_into`] does.
    pub fn upload(&self, queue: &Queue, offset: usize, data: &[u8]) -> Result<Event> {
        queue.upload_into(
            data,
            self.claim(Access::Write)?
                .view_mut(offset..offset.saturating_add(data.len()))?
                .device()?,
        )
    }

    /// Enqueues a copy of `range` to a new pinned buffer.
    ///
    /// *May block*, as [`Queue::download`] does.
    pub fn download(&self, queue: &Queue, range: Range<usize>) -> Result<gpu_tether::Download<u8>> {
        queue.download(self.claim(Access::Read)?.view(range)?.device()?)
    }

    /// Enqueues a copy of `range` to `offset` in another buffer. One of them may be pinned.
    ///
    /// *May block*, as [`Queue::copy`] does.
    pub fn copy(
        &self,
        queue: &Queue,
        range: Range<usize>,
        destination: &Self,
        offset: usize,
    ) -> Result<Event> {
        let (source, mut destination) =
            (self.claim(Access::Read)?, destination.claim(Access::Write)?);
        let end = offset.saturating_add(range.len());
        match (source.view(range)?, destination.view_mut(offset..end)?) {
            (Either::Device(from), Either::Device(to)) => queue.copy(from, to),
            (Either::Device(from), Either::Host(to)) => queue.copy(from, to),
            (Either::Host(from), Either::Device(to)) => queue.copy(from, to),
            (Either::Host(_), Either::Host(_)) => Err(Error::Invalid(
                "a queue cannot copy between two pinned buffers".into(),
            )),
        }
    }

    /// Enqueues a fill of `range` with a pattern of 1, 2, 4, 8 or 16 bytes.
    ///
    /// *May block*, as [`Queue::fill`] does.
    pub fn fill(&self, queue: &Queue, range: Range<usize>, pattern: &[u8]) -> Result<Event> {
        fn with<const N: usize>(
            queue: &Queue,
            view: ViewMut<'_, u8>,
            pattern: &[u8],
        ) -> Result<Event>
        where
            [u8; N]: bytemuck::Pod,
        {
            queue.fill(
                view.cast::<[u8; N]>()?,
                bytemuck::pod_read_unaligned(pattern),
            )
        }
        let fill = match pattern.len() {
            1 => with::<1>,
            2 => with::<2>,
            4 => with::<4>,
            8 => with::<8>,
            16 => with::<16>,
            other => {
                return Err(Error::Invalid(format!(
                    "a pattern has 1, 2, 4, 8 or 16 bytes, not {other}"
                )));
            }
        };
        fill(
            queue,
            self.claim(Access::Write)?.view_mut(range)?.device()?,
            pattern,
        )
    }

    /// Waits for the uses of a pinned buffer that conflict with `access`, and returns its bytes.
    /// The host may use them so until it drops the buffer or submits a conflicting use.
    ///
    /// *May block.*
    pub fn map(&self, access: Access, limits: Wait) -> Result<*mut [u8]> {
        let not_pinned = || {
            Err(Error::Invalid(
                "only a pinned buffer can be mapped; download this one".into(),
            ))
        };
        let mut claim = self.claim(access)?;
        match access {
            Access::Read => match claim.memory() {
                Memory::Host(buffer) => {
                    Ok(std::ptr::from_ref(buffer.read_with(limits)?).cast_mut())
                }
                Memory::Device(_) => not_pinned(),
            },
            Access::Write => match claim.memory_mut() {
                Memory::Host(buffer) => Ok(&raw mut *buffer.write_with(limits)?),
                Memory::Device(_) => not_pinned(),
            },
        }
    }

    /// Gives up the handle as a pointer, for C.
    ///
    /// *Finalizer-safe.*
    pub fn into_raw(self) -> *const () {
        Arc::into_raw(self.0).cast()
    }

    /// Takes a handle back.
    ///
    /// *Finalizer-safe.*
    ///
    /// # Safety
    /// The pointer is from [`into_raw`](Self::into_raw), and only one of the results is dropped.
    pub unsafe fn from_raw(pointer: *const ()) -> Self {
        // SAFETY: as the caller promises.
        Self(unsafe { Arc::from_raw(pointer.cast()) })
    }

    /// How many handles share the bytes at this moment.
    ///
    /// *Finalizer-safe.*
    pub fn handle_count(&self) -> usize {
        Arc::strong_count(&self.0)
    }

    /// Whether both are handles to one buffer.
    ///
    /// *Finalizer-safe.*
    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }

    pub(crate) fn claim(&self, access: Access) -> Result<Claim> {
        let add = |claims: usize| match access {
            Access::Read => claims.checked_add(1).filter(|&claims| claims != WRITING),
            Access::Write => (claims == 0).then_some(WRITING),
        };
        // Acquire: pairs with the drop of each earlier claim.
        self.0
            .claims
            .fetch_update(Acquire, Relaxed, add)
            .map_err(|_| Error::InUse)?;
        Ok(Claim {
            buffer: self.clone(),
            access,
        })
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Buffer")
            .field("kind", &self.kind())
            .field("len", &self.len())
            .finish()
    }
}

/// A borrow of a buffer that also keeps it alive.
pub(crate) struct Claim {
    pub(crate) buffer: Buffer,
    pub(crate) access: Access,
}

impl Claim {
    fn memory(&self) -> &Memory {
        // SAFETY: no other claim writes, and this one does so only through `&mut self`.
        unsafe { &*self.buffer.0.memory.get() }
    }

    fn memory_mut(&mut self) -> &mut Memory {
        assert_eq!(self.access, Access::Write);
        // SAFETY: a claim to write is the only claim.
        unsafe { &mut *self.buffer.0.memory.get() }
    }

    pub(crate) fn view(
        &self,
        range: Range<usize>,
    ) -> Result<Either<View<'_, u8>, View<'_, u8, Host>>> {
        match self.memory() {
            Memory::Device(buffer) => buffer.view(range).map(Either::Device),
            Memory::Host(buffer) => buffer.view(range).map(Either::Host),
        }
    }

    pub(crate) fn view_mut(
        &mut self,
        range: Range<usize>,
    ) -> Result<Either<ViewMut<'_, u8>, ViewMut<'_, u8, Host>>> {
        match self.memory_mut() {
            Memory::Device(buffer) => buffer.view_mut(range).map(Either::Device),
            Memory::Host(buffer) => buffer.view_mut(range).map(Either::Host),
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let claims = if self.access == Access::Write {
            WRITING
        } else {
            1
        };
        // Release: pairs with `Buffer::claim`.
        self.buffer.0.claims.fetch_sub(claims, Release);
    }
}

impl<D, H> Either<D, H> {
    fn device(self) -> Result<D> {
        match self {
            Self::Device(view) => Ok(view),
            Self::Host(_) => Err(Error::Invalid(
                "this needs a device buffer, and was given a pinned one".into(),
            )),
        }
    }
}
