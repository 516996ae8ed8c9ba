//! What the core asks of a driver. Only the author of a backend needs this module.
//!
//! A backend makes driver calls and holds no policy: it never defers, orders or retries.

mod error;
mod gl;
mod host;
mod info;

use std::any::Any;

pub use error::{DriverError, DriverResult, Severity};
pub use gl::GlSharing;
pub(crate) use host::addresses_are_limited;
pub use host::pinnable_bytes;
pub use info::{Info, MemoryInfo, MemoryKind, Scheme};

pub use crate::operand::{ArgKind, Scalar};
pub use crate::process::{check_process, enter_driver, first_at_exit};
use crate::{Error, Ownership, Result};

/// A driver's in-order stream. The value means something to its backend alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawQueue(pub usize);

/// A driver's event, recorded once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawFence(pub usize);

/// A driver's memory object: a segment, or a window on one. Zero stands for none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct RawMemory(pub usize);

/// A page of physical memory, which can be mapped at several addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawPage(pub usize);

/// A graph that is ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawGraph(pub usize);

/// What would become of work that is put on a queue now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Capturing {
    /// It would run.
    No,
    /// It would join the capture with this number, which no other capture in the process has.
    Into(u64),
    /// It would do neither: it would break another queue's capture, as on CUDA's legacy stream, or
    /// this queue's capture is broken already.
    Nearby,
}

/// One plain allocation from the driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Segment {
    /// The driver's object.
    pub memory: RawMemory,
    /// Where it starts: a host pointer for pinned memory, else a device pointer, or zero if the
    /// driver has none.
    pub address: usize,
}

/// A range of memory, in both of the ways that drivers name one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    /// The window that holds the range, or else its segment. Zero for pages and empty ranges.
    pub memory: RawMemory,
    /// Bytes from the start of `memory` to the range.
    pub offset: usize,
    /// The address of the range's first byte. Meaningless if the driver has no addresses.
    pub address: usize,
    /// Its length in bytes.
    pub len: usize,
}

/// One native context on one device.
///
/// # What the core promises
///
/// These are the safety conditions of every `unsafe` method.
///
/// - Each handle came from this backend and has not been released, and no size is zero.
/// - Each object is released once, after the device has finished with it and after its children.
///   It counts as released even if the call fails.
/// - No lock of the core is held. Calls come from any thread, several at a time, on one queue too.
/// - [`release_context`](Self::release_context) is the last call. The backend is then dropped on
///   the same thread. A backend that never reaches a context is dropped without that call.
///
/// # Safety
///
/// - A queue runs its work in order, and nothing that was enqueued runs after a fence recorded
///   later on that queue has been reported complete.
/// - Memory is as large as was asked, aligned as [`Info`] says, and overlaps no other. Pinned memory
///   is initialized, and the host may read and write it at its address.
/// - A call that fails has created nothing, and no method unwinds.
/// - Each method leaves the calling thread's driver state as it found it, and does not disturb a
///   graph capture on any thread (R13).
pub unsafe trait Backend: Any + Send + Sync {
    /// Describes the device. Called once.
    fn info(&self) -> Info;

    /// Creates an in-order queue.
    fn create_queue(&self) -> DriverResult<RawQueue>;

    /// Releases a queue whose fences have all been released.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_queue(&self, queue: RawQueue) -> DriverResult;

    /// Blocks until nothing enqueued on `queue` can touch memory any more. If that is because the
    /// device has died, or if some of that work has failed, the answer is a [`Severity::Fatal`]
    /// error. After any other error the core asks again. Only the teardown of a context that has
    /// lost track of its work calls this.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn quiesce(&self, queue: RawQueue) -> DriverResult;

    /// Records a fence behind all that `queue` holds, and flushes the queue. The fence answers for
    /// the commands there that no earlier fence does.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn record_fence(&self, queue: RawQueue) -> DriverResult<RawFence>;

    /// Says, without waiting, whether a fence has completed. After `true`, the calling thread sees
    /// what the work wrote to pinned memory.
    ///
    /// Once a command that the fence answers for has failed, each query gives a
    /// [`Severity::Fatal`] error, as does any error that would recur. Later fences need not tell of
    /// it: the core queries every one, unless [`Info::failures_persist`].
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn query_fence(&self, fence: RawFence) -> DriverResult<bool>;

    /// Makes later work on `queue` wait for another queue's fence. The host does not wait.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn wait_for_fence(&self, queue: RawQueue, fence: RawFence) -> DriverResult;

    /// Releases a fence, or keeps it for a later [`record_fence`](Self::record_fence). One that was
    /// recorded in a capture, or as a capture began, is released without having been queried.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_fence(&self, fence: RawFence) -> DriverResult;

    /// Enqueues a copy from pinned memory.
    ///
    /// # Safety
    /// As [promised](Backend#what-the-core-promises); `source` is pinned memory of this backend,
    /// `destination.len` bytes long, and stays as it is until the copy has finished.
    unsafe fn upload(
        &self,
        queue: RawQueue,
        source: *const u8,
        destination: Region,
    ) -> DriverResult;

    /// Enqueues a copy to pinned memory.
    ///
    /// # Safety
    /// As [promised](Backend#what-the-core-promises); `destination` is pinned memory of this
    /// backend, `source.len` bytes long, and is left alone until the copy has finished.
    unsafe fn download(
        &self,
        queue: RawQueue,
        source: Region,
        destination: *mut u8,
    ) -> DriverResult;

    /// Enqueues a copy within the device.
    ///
    /// # Safety
    /// As [promised](Backend#what-the-core-promises); the regions have one length and do not
    /// overlap, though they may lie in one memory object.
    unsafe fn copy(&self, queue: RawQueue, source: Region, destination: Region) -> DriverResult;

    /// Enqueues a fill of device memory. `pattern` is read before this returns.
    ///
    /// # Safety
    /// As [promised](Backend#what-the-core-promises); `pattern` has 1, 2 or 4 bytes, and that
    /// number divides the region's start and length.
    unsafe fn fill(&self, queue: RawQueue, destination: Region, pattern: &[u8]) -> DriverResult;

    /// Gives up the backend's one reference to the native context (R5).
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_context(&self) -> DriverResult;

    /// The calls that share buffers with OpenGL, or why this context has none. The answer never
    /// changes.
    fn gl_sharing(&self) -> crate::Result<&dyn GlSharing> {
        let why = "this backend cannot share buffers with OpenGL";
        Err(crate::Error::Unsupported(why.into()))
    }

    /// How many more bytes the driver could give out now, to anybody, if it can tell. The core asks
    /// before it takes many pages, so that a request which cannot fit takes none.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn available_bytes(&self, _kind: MemoryKind) -> DriverResult<Option<usize>> {
        Ok(None)
    }

    /// Allocates a segment. Needed for [`Scheme::Segments`].
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn create_segment(&self, _kind: MemoryKind, _bytes: usize) -> DriverResult<Segment> {
        Err(DriverError::missing("create_segment"))
    }

    /// Releases a segment. Needed for [`Scheme::Segments`].
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_segment(&self, _kind: MemoryKind, _segment: Segment) -> DriverResult {
        Err(DriverError::missing("release_segment"))
    }

    /// Creates a memory object for an aligned part of a device segment, such as an OpenCL
    /// sub-buffer. Needed if [`Info::windows`] is set. Windows may overlap, but the core orders
    /// their uses.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn create_window(
        &self,
        _segment: RawMemory,
        _offset: usize,
        _bytes: usize,
    ) -> DriverResult<RawMemory> {
        Err(DriverError::missing("create_window"))
    }

    /// Releases a window, which must be prompt. Needed if [`Info::windows`] is set.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_window(&self, _window: RawMemory) -> DriverResult {
        Err(DriverError::missing("release_window"))
    }

    /// Reserves addresses, a whole number of pages and aligned to one. This and the five methods
    /// after it are needed for [`Scheme::Pages`], and must all be prompt.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn reserve_range(&self, _kind: MemoryKind, _bytes: usize) -> DriverResult<usize> {
        Err(DriverError::missing("reserve_range"))
    }

    /// Releases a whole range, in which nothing is mapped.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_range(
        &self,
        _kind: MemoryKind,
        _address: usize,
        _bytes: usize,
    ) -> DriverResult {
        Err(DriverError::missing("release_range"))
    }

    /// Creates one page.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn create_page(&self, _kind: MemoryKind) -> DriverResult<RawPage> {
        Err(DriverError::missing("create_page"))
    }

    /// Releases a page that is mapped nowhere.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_page(&self, _kind: MemoryKind, _page: RawPage) -> DriverResult {
        Err(DriverError::missing("release_page"))
    }

    /// Maps a page at a vacant address, for reading and writing. It may be mapped elsewhere too,
    /// with work pending there.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn map_page(&self, _kind: MemoryKind, _address: usize, _page: RawPage) -> DriverResult {
        Err(DriverError::missing("map_page"))
    }

    /// Removes one mapping, through which no work is pending.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn unmap_page(&self, _kind: MemoryKind, _address: usize) -> DriverResult {
        Err(DriverError::missing("unmap_page"))
    }

    /// Checks a queue that other code made, and returns the handle for the core to use. It refuses,
    /// taking nothing, one that is out of order, is another context's, or differs between threads.
    ///
    /// The core releases the queue if the answer is `Owned`, so a backend that can take a reference
    /// of its own always says that. To say `Borrowed` is to promise that a fatal error ends all work.
    ///
    /// # Safety
    /// `queue` is a live queue of this backend's driver.
    unsafe fn adopt_queue(
        &self,
        _queue: RawQueue,
        _ownership: Ownership,
    ) -> Result<(RawQueue, Ownership)> {
        Err(Error::Unsupported(
            "this backend cannot adopt queues".into(),
        ))
    }

    /// Whether work on an adopted queue can break other queues' captures, as on CUDA's legacy stream.
    /// Such a queue's last fence is left to callers' threads (R13). This calls no driver.
    fn disturbs_captures(&self, _queue: RawQueue) -> bool {
        false
    }

    /// Blocks until all that any queue of the native context holds has finished, whoever made the
    /// queue. Unlike the other methods, it may break a capture. Needed for a
    /// [`StreamCache`](crate::StreamCache).
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn wait_for_device(&self) -> DriverResult {
        Err(DriverError::missing("wait_for_device"))
    }

    /// Says whether a queue is capturing, without disturbing that. This and the five methods after
    /// it are needed if [`Info::graphs`] is set.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn capture_of(&self, _queue: RawQueue) -> DriverResult<Capturing> {
        Err(DriverError::missing("capture_of"))
    }

    /// Starts a capture that any thread may add to or end, and that restricts no other call. Another
    /// queue joins it by waiting for one of its fences.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn begin_capture(&self, _queue: RawQueue) -> DriverResult {
        Err(DriverError::missing("begin_capture"))
    }

    /// Ends the capture that began on `queue`, even if this fails, and builds its graph.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn end_capture(&self, _queue: RawQueue) -> DriverResult<RawGraph> {
        Err(DriverError::missing("end_capture"))
    }

    /// Enqueues a graph's work.
    ///
    /// # Safety
    /// As [promised](Backend#what-the-core-promises); all that the graph touches is live.
    unsafe fn launch_graph(&self, _queue: RawQueue, _graph: RawGraph) -> DriverResult {
        Err(DriverError::missing("launch_graph"))
    }

    /// Releases a graph, which must be prompt.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn release_graph(&self, _graph: RawGraph) -> DriverResult {
        Err(DriverError::missing("release_graph"))
    }

    /// Gives `token` to the graph that other code is capturing on `queue`. It is dropped once that
    /// graph, all that was made from it and their launches are gone. The drop is finalizer-safe.
    ///
    /// # Safety
    /// See [the core's promises](Backend#what-the-core-promises).
    unsafe fn attach_to_capture(&self, _queue: RawQueue, _token: Box<dyn Send>) -> DriverResult {
        Err(DriverError::missing("attach_to_capture"))
    }
}
