//! Every driver call that the pool makes, with the accounting that goes with it.
//!
//! The caller holds no lock (R2), and has decided that the call is due. A release has nobody to return
//! its error to, so that is logged.

use super::Pool;
use super::budget::Grant;
use super::pages::{AddressRange, Hole, Mapping, Page};
use super::segments::HeldSegment;
use crate::backend::{self, Backend, RawMemory};
use crate::device::Driver;
use crate::probe::{Gauge, Subject};
use crate::sync::Counted;
use crate::sync::atomic::Ordering::Relaxed;
use crate::types::{DriverResult, MemoryKind, Result};

const CHECKED: &str = "a context is built only if its backend offers what its `Info` names";

#[derive(Clone, Copy)]
pub(super) struct Calls<'a> {
    pool: &'a Pool,
    driver: Driver<'a>,
}

impl<'a> Calls<'a> {
    pub(super) fn new(pool: &'a Pool, driver: Driver<'a>) -> Self {
        Self { pool, driver }
    }

    fn call<R>(
        self,
        name: &'static str,
        call: impl FnOnce(&dyn Backend, MemoryKind) -> DriverResult<R>,
    ) -> Result<R> {
        let kind = self.pool.kind;
        self.pool.driver_calls.fetch_add(1, Relaxed);
        (self.driver).call(name, Subject::Memory(kind), |it| call(it, kind))
    }

    fn on_pages<R>(
        self,
        name: &'static str,
        call: impl FnOnce(&dyn backend::Pages, MemoryKind) -> DriverResult<R>,
    ) -> Result<R> {
        self.call(name, |it, kind| call(it.pages().expect(CHECKED), kind))
    }

    fn note_reserved(self, change: isize) {
        (self.driver.device().probe()).note_gauge(Gauge::Reserved, self.pool.kind, change);
    }

    fn note_release(self, result: Result<()>, bytes: usize) {
        self.driver.device().log_if_failed(result);
        self.pool.state.lock().reserved -= bytes;
        self.note_reserved(-(bytes as isize));
    }

    /// What the driver says that it has left, for anybody.
    pub(super) fn available_bytes(self) -> Result<Option<usize>> {
        let kind = self.pool.kind;
        // SAFETY: the call takes no handle.
        let ask = |it: &dyn Backend| unsafe { it.available_bytes(kind) };
        (self.driver).call("available_bytes", Subject::Memory(kind), ask)
    }

    /// `size` is not zero.
    pub(super) fn create_segment(self, size: usize, grant: &mut Grant<'_>) -> Result<HeldSegment> {
        // SAFETY: the size is not zero.
        let segment = self.call("create_segment", |it, kind| unsafe {
            it.segments().expect(CHECKED).create_segment(kind, size)
        })?;
        grant.spend(size);
        self.note_reserved(size as isize);
        Ok(HeldSegment::new(segment, size))
    }

    /// Releases a segment, after its windows (R5). It left its arena only once its uses had completed.
    pub(super) fn release_segment(self, held: HeldSegment) {
        // SAFETY: the segment is idle, and is consumed with its list of windows.
        (held.windows()).for_each(|it| unsafe { self.release_window(it) });
        // SAFETY: the segment is idle, and has no window left.
        let released = self.call("release_segment", |it, kind| unsafe {
            (it.segments().expect(CHECKED)).release_segment(kind, held.segment)
        });
        self.note_release(released, held.size);
    }

    /// Creates a window on a block that the caller has taken.
    pub(super) fn create_window(self, on: RawMemory, at: usize, size: usize) -> Result<RawMemory> {
        // SAFETY: a segment is not released while one of its blocks is taken.
        self.call("create_window", |it, _| unsafe {
            it.windows().expect(CHECKED).create_window(on, at, size)
        })
    }

    /// # Safety
    /// Its uses have completed, and no segment lists it any more.
    pub(super) unsafe fn release_window(self, window: RawMemory) {
        // SAFETY: as the caller promises.
        let released = self.call("release_window", |it, _| unsafe {
            it.windows().expect(CHECKED).release_window(window)
        });
        self.driver.device().log_if_failed(released);
    }

    /// `len` is a whole number of pages, and not zero.
    pub(super) fn reserve_range(self, len: usize) -> Result<usize> {
        // SAFETY: the length is not zero.
        self.on_pages("reserve_range", |it, kind| unsafe {
            it.reserve_range(kind, len)
        })
    }

    /// Releases a range that its arena has given up, which it does only with nothing mapped there.
    pub(super) fn release_range(self, range: AddressRange) {
        // SAFETY: nothing is mapped in the range.
        let released = self.on_pages("release_range", |it, kind| unsafe {
            it.release_range(kind, range.address, range.len)
        });
        self.driver.device().log_if_failed(released);
    }

    pub(super) fn create_page(self, size: usize, grant: &mut Grant<'_>) -> Result<Counted<Page>> {
        // SAFETY: the call takes no handle.
        let raw = self.on_pages("create_page", |it, kind| unsafe {
            it.create_page(kind, size)
        })?;
        grant.spend(size);
        self.note_reserved(size as isize);
        Ok(Page::new(raw))
    }

    /// Maps the page that each hole has been given. A hole loses its page if that fails.
    pub(super) fn map(self, holes: &mut [Hole], page_size: usize) -> Result<()> {
        let mut result = Ok(());
        for hole in holes {
            let Some(page) = hole.page.take() else {
                continue;
            };
            let mapped = match &hole.mapping {
                Mapping::To(old) if Counted::ptr_eq(old, &page) => Ok(()),
                _ => self.unmap(hole, page_size).and_then(|()| {
                    // SAFETY: the reference keeps the page, and the hole is vacant and this thread's.
                    self.on_pages("map_page", |it, kind| unsafe {
                        it.map_page(kind, hole.address, page_size, page.raw)
                    })
                }),
            };
            match mapped {
                Ok(()) => hole.page = Some(page),
                Err(_) => self.discard_page(page, page_size),
            }
            result = result.and(mapped);
        }
        result
    }

    /// Removes a hole's old mapping. If the driver fails, that address is never used again.
    pub(super) fn unmap(self, hole: &mut Hole, page_size: usize) -> Result<()> {
        if let Mapping::To(old) = std::mem::replace(&mut hole.mapping, Mapping::Busy) {
            // SAFETY: a mapped slot is opened as a hole only once its last use has completed.
            let unmapped = self.on_pages("unmap_page", |it, kind| unsafe {
                it.unmap_page(kind, hole.address, page_size)
            });
            self.drop_page(old, page_size);
            unmapped?;
        }
        hole.mapping = Mapping::Vacant;
        Ok(())
    }

    /// Gives up a page that backs no slot. Work may be pending through its old mappings, so the
    /// reaper removes those, and the last to go releases the page.
    pub(super) fn discard_page(self, page: Counted<Page>, page_size: usize) {
        page.awaits_release.store(true, Relaxed);
        self.drop_page(page, page_size);
        self.pool.ask_for_unmapping();
        self.driver.device().bells().reaper.ring();
    }

    /// Drops one reference to a page, and releases the page if that was the last.
    fn drop_page(self, page: Counted<Page>, page_size: usize) {
        if let Some(Page { raw, .. }) = Counted::into_inner(page) {
            // SAFETY: each mapping held a reference, so the page is mapped nowhere.
            let released = self.on_pages("release_page", |it, kind| unsafe {
                it.release_page(kind, raw)
            });
            self.note_release(released, page_size);
        }
    }
}
