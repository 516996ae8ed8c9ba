//! Virtual memory from Linux: a page is a part of a file in memory, which `mmap` can show at any
//! number of addresses.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use gpu_tether::backend::{DriverError, DriverResult, MemoryKind, Pages, RawPage, Severity};
use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED, c_int};

/// The smallest page, as on NVIDIA's devices.
pub const PAGE: usize = 2 << 20;
/// Addresses with nothing behind them. To touch one is a segmentation fault.
const VACANT: c_int = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// One file has all the pages, since a process may open only so many. A raw page is a `Box<Part>`.
pub struct Memory {
    file: File,
    next_offset: AtomicI64,
}

struct Part {
    offset: i64,
    bytes: i64,
}

impl Memory {
    pub fn open() -> DriverResult<Self> {
        // SAFETY: the name is a C string.
        let descriptor = unsafe { libc::memfd_create(c"cpu-pages".as_ptr(), libc::MFD_CLOEXEC) };
        check("memfd_create", descriptor >= 0)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        let file = unsafe { File::from_raw_fd(descriptor) };
        // Only what is touched takes memory, so no offset need ever be used twice.
        (file.set_len(1 << 62)).map_err(|error| driver_error("ftruncate", &error))?;
        let next_offset = AtomicI64::new(0);
        Ok(Self { file, next_offset })
    }
}

pub fn driver_error(call: &'static str, error: &io::Error) -> DriverError {
    let severity = match error.kind() {
        io::ErrorKind::OutOfMemory => Severity::OutOfMemory,
        _ => Severity::Plain,
    };
    let code = error.raw_os_error().unwrap_or(0).into();
    DriverError::new(severity, call, code, error.to_string())
}

fn check(call: &'static str, has_succeeded: bool) -> DriverResult {
    match has_succeeded {
        true => Ok(()),
        false => Err(driver_error(call, &io::Error::last_os_error())),
    }
}

/// # Safety
/// Nothing uses the addresses, now or later.
unsafe fn give_up(address: usize, bytes: usize) -> DriverResult {
    // SAFETY: as the caller promises.
    let is_gone = bytes == 0 || unsafe { libc::munmap(address as *mut _, bytes) } == 0;
    check("munmap", is_gone)
}

// SAFETY: ranges are distinct and aligned, each page has a part of the file to itself, and every
// shared mapping of that part is the same memory. No call waits for a stream.
unsafe impl Pages for Memory {
    unsafe fn reserve_range(&self, _: MemoryKind, bytes: usize) -> DriverResult<usize> {
        // SAFETY: the kernel chooses addresses that nothing uses.
        let start = unsafe {
            libc::mmap(
                std::ptr::null_mut(),
                bytes + PAGE,
                libc::PROT_NONE,
                VACANT,
                -1,
                0,
            )
        };
        check("mmap", start != libc::MAP_FAILED)?;
        let (start, address) = (start as usize, (start as usize).next_multiple_of(PAGE));
        // SAFETY: these are the two ends of the new range, which were only room to align it.
        unsafe {
            give_up(start, address - start)?;
            give_up(address + bytes, start + PAGE - address)?;
        }
        Ok(address)
    }

    unsafe fn release_range(&self, _: MemoryKind, address: usize, bytes: usize) -> DriverResult {
        // SAFETY: the core releases each range once, with nothing mapped in it.
        unsafe { give_up(address, bytes) }
    }

    unsafe fn create_page(&self, _: MemoryKind, bytes: usize) -> DriverResult<RawPage> {
        let bytes = bytes as i64;
        let offset = self.next_offset.fetch_add(bytes, Relaxed);
        Ok(RawPage(Box::into_raw(Box::new(Part { offset, bytes })) as _))
    }

    unsafe fn release_page(&self, _: MemoryKind, page: RawPage) -> DriverResult {
        const DISCARD: c_int = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        // SAFETY: the core releases each page once, when it is mapped nowhere.
        let outcome = unsafe {
            let part = Box::from_raw(page.0 as *mut Part);
            libc::fallocate(self.file.as_raw_fd(), DISCARD, part.offset, part.bytes)
        };
        check("fallocate", outcome == 0)
    }

    unsafe fn map_page(
        &self,
        _: MemoryKind,
        address: usize,
        bytes: usize,
        page: RawPage,
    ) -> DriverResult {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, MAP_SHARED | MAP_FIXED);
        // SAFETY: the core passes a live page, and vacant addresses of one of our ranges.
        let mapped = unsafe {
            let (file, offset) = (self.file.as_raw_fd(), (*(page.0 as *const Part)).offset);
            libc::mmap(address as *mut _, bytes, access, flags, file, offset)
        };
        check("mmap", mapped != libc::MAP_FAILED)
    }

    unsafe fn unmap_page(&self, _: MemoryKind, address: usize, bytes: usize) -> DriverResult {
        // `munmap` would leave a hole in the range, which other code could be given.
        // SAFETY: the core passes one of our mappings, which no pending work uses.
        let vacant = unsafe {
            libc::mmap(
                address as *mut _,
                bytes,
                libc::PROT_NONE,
                VACANT | MAP_FIXED,
                -1,
                0,
            )
        };
        check("mmap", vacant != libc::MAP_FAILED)
    }
}
