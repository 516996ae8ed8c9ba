//! Simulates pinned memory with real host memory. Pages live in one anonymous file, so that each
//! can be mapped at several addresses.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::FileExt;
use std::ptr;

use crate::misuse::{Outcome, Refusal};

const PRIVATE: i32 = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

pub(crate) fn system_page_size() -> usize {
    // SAFETY: `sysconf` has no conditions.
    usize::try_from(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }).unwrap_or(4096)
}

fn refused(error: io::Error) -> Refusal {
    Refusal::OutOfMemory(format!("the host refused pinned memory: {error}"))
}

/// Host addresses that are ours until this is dropped.
pub(crate) struct Reservation {
    base: usize,
    size: usize,
    /// The aligned start of the usable part.
    pub(crate) address: usize,
    len: usize,
}

impl Reservation {
    /// Reserves `len` bytes. Unless `accessible`, touching them is a segmentation fault.
    pub(crate) fn new(len: usize, alignment: usize, accessible: bool) -> Outcome<Self> {
        let size = len.saturating_add(alignment.saturating_sub(system_page_size()));
        let protection = if accessible {
            READ_WRITE
        } else {
            libc::PROT_NONE
        };
        // SAFETY: a new mapping at an address of the kernel's choice disturbs nothing.
        let base = unsafe { libc::mmap(ptr::null_mut(), size, protection, PRIVATE, -1, 0) };
        if base == libc::MAP_FAILED {
            return Err(refused(io::Error::last_os_error()));
        }
        let base = base.expose_provenance();
        Ok(Self {
            base,
            size,
            address: base.next_multiple_of(alignment),
            len,
        })
    }

    fn pointer(&self, offset: usize, len: usize) -> *mut u8 {
        assert!(
            offset <= self.len && len <= self.len - offset,
            "outside the reservation"
        );
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    /// Reads from an accessible reservation.
    pub(crate) fn read(&self, offset: usize, out: &mut [u8]) {
        // SAFETY: the range is mapped, and the host does not write what the device reads (R3).
        unsafe { ptr::copy(self.pointer(offset, out.len()), out.as_mut_ptr(), out.len()) };
    }

    /// Writes to an accessible reservation.
    pub(crate) fn write(&self, offset: usize, data: &[u8]) {
        // SAFETY: the range is mapped, and the host leaves alone what the device writes (R3).
        unsafe { ptr::copy(data.as_ptr(), self.pointer(offset, data.len()), data.len()) };
    }

    /// Puts a page of `file` at `offset`, or with `None` makes that place inaccessible again.
    pub(crate) fn map(&self, offset: usize, len: usize, page: Option<(&PageFile, u64)>) -> Outcome {
        let (protection, flags, fd, at) = match page {
            Some((pages, at)) => (
                READ_WRITE,
                libc::MAP_SHARED,
                pages.file.as_raw_fd(),
                at as libc::off_t,
            ),
            None => (libc::PROT_NONE, PRIVATE, -1, 0),
        };
        let address = self.pointer(offset, len).cast();
        // SAFETY: the range that is replaced lies inside this reservation.
        let mapped =
            unsafe { libc::mmap(address, len, protection, flags | libc::MAP_FIXED, fd, at) };
        if mapped == libc::MAP_FAILED {
            Err(refused(io::Error::last_os_error()))
        } else {
            Ok(())
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: this is the range that `new` mapped.
        unsafe { libc::munmap(ptr::with_exposed_provenance_mut(self.base), self.size) };
    }
}

/// The physical side of pinned pages. A page is an offset in the file, which is sparse.
pub(crate) struct PageFile {
    file: File,
    len: u64,
    /// The offsets of released pages, by size.
    vacant: BTreeMap<usize, Vec<u64>>,
}

impl PageFile {
    pub(crate) fn new() -> Outcome<Self> {
        // SAFETY: the name is a C string.
        let fd = unsafe { libc::memfd_create(c"gpu-tether-mock".as_ptr(), libc::MFD_CLOEXEC) };
        if fd < 0 {
            return Err(refused(io::Error::last_os_error()));
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        Ok(Self {
            file,
            len: 0,
            vacant: BTreeMap::new(),
        })
    }

    pub(crate) fn take(&mut self, size: usize) -> Outcome<u64> {
        if let Some(page) = self.vacant.entry(size).or_default().pop() {
            return Ok(page);
        }
        self.file.set_len(self.len + size as u64).map_err(refused)?;
        self.len += size as u64;
        Ok(self.len - size as u64)
    }

    /// Gives a page's memory back to the operating system.
    pub(crate) fn give_back(&mut self, page: u64, size: usize) {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let (at, len) = (page as libc::off_t, size as libc::off_t);
        // SAFETY: the descriptor is open. If this fails, the page merely keeps its bytes.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, at, len) };
        self.vacant.entry(size).or_default().push(page);
    }

    pub(crate) fn read(&self, at: u64, out: &mut [u8]) -> io::Result<()> {
        self.file.read_exact_at(out, at)
    }

    pub(crate) fn write(&self, at: u64, data: &[u8]) -> io::Result<()> {
        self.file.write_all_at(data, at)
    }
}
