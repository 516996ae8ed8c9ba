//! Hands out the same `pyopencl.Buffer` object again, for small arrays.
//!
//! Making that object costs more than all else in a reuse. So the latest ones are held here, and one
//! that nobody else holds has been dropped. The pool takes them for live until they are let go.
//!
//! A buffer with any attribute but its lease never comes again from here. Its next owner would find
//! a user's, and the Python half sets one to mark a buffer that has escaped or been released. Where it
//! might miss a release, none of this is used.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{mem, ptr};

use gpu_tether_opencl::whole::count_references;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use pyo3::{PyTraverseError, PyVisit, ffi, intern};

const LARGEST: usize = 64 << 10;
const MOST_BYTES: usize = 4 << 20;
const MOST_ENTRIES: usize = 1024;
/// How many entries one allocation looks at.
const TRIES: usize = 4;
/// An entry that is found in use this often in a row is let go.
const MOST_MISSES: u8 = 8;
/// One free entry in this many is set aside, so that only as many go round as are needed. Those
/// stay in the processor's caches.
const SPARE_PERIOD: u32 = 8;

/// An entry is dropped only with nothing locked, since that can run a user's finalizers.
#[derive(Default)]
pub struct Recent(Mutex<Rows>);

#[derive(Default)]
struct Rows {
    sizes: BTreeMap<usize, Row>,
    bytes: usize,
    entries: usize,
}

/// The entries of one size.
#[derive(Default)]
struct Row {
    /// In the order in which they were handed out.
    round: VecDeque<Entry>,
    /// Known to be free.
    spare: Vec<Entry>,
    turns: u32,
}

struct Entry {
    buffer: Py<PyAny>,
    attributes: Py<PyDict>,
    /// The `cl_mem`, unless one queue's order makes its count needless.
    counted: Option<usize>,
    misses: u8,
}

impl Recent {
    fn rows(&self) -> MutexGuard<'_, Rows> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(
        &self,
        buffer: &Bound<'_, PyAny>,
        counted: Option<usize>,
        bytes: usize,
    ) -> PyResult<()> {
        if bytes > LARGEST {
            return Ok(());
        }
        let attributes = buffer.getattr(intern!(buffer.py(), "__dict__"))?;
        let entry = Entry {
            buffer: buffer.clone().unbind(),
            attributes: attributes.cast_into::<PyDict>()?.unbind(),
            counted,
            misses: 0,
        };
        let mut rows = self.rows();
        let is_full =
            rows.bytes + bytes > MOST_BYTES || rows.entries.max(rows.sizes.len()) >= MOST_ENTRIES;
        let old = is_full.then(|| mem::take(&mut *rows));
        rows.gaining(bytes).round.push_back(entry);
        drop(rows);
        drop(old);
        Ok(())
    }

    pub fn take<'py>(&self, py: Python<'py>, bytes: usize) -> Option<Bound<'py, PyAny>> {
        for _ in 0..TRIES {
            let mut entry = self.rows().take(bytes)?;
            // SAFETY: the entry holds the object. With the GIL, a count of one can only be raised here.
            let is_dropped = unsafe { ffi::Py_REFCNT(entry.buffer.as_ptr()) } == 1;
            if entry.attributes.bind(py).len() != 1 {
                continue;
            }
            // SAFETY: the buffer has not been released. The two references are its own and the pool's.
            let is_unused =
                |it| unsafe { count_references(ptr::with_exposed_provenance_mut(it)) } == Some(2);
            let is_free = is_dropped && entry.counted.is_none_or(is_unused);
            if !is_free && entry.misses == MOST_MISSES {
                continue;
            }
            let mut rows = self.rows();
            let row = rows.gaining(bytes);
            if is_free {
                row.turns = row.turns.wrapping_add(1);
                if row.turns.is_multiple_of(SPARE_PERIOD) && !row.round.is_empty() {
                    row.spare.push(entry);
                    continue;
                }
            } else if is_dropped && let Some(spare) = row.spare.pop() {
                // Its work is pending, and so that of the later ones is likely to be.
                row.round.push_front(mem::replace(&mut entry, spare));
            } else {
                entry.misses += 1;
                row.round.push_back(entry);
                continue;
            }
            let buffer = entry.buffer.bind(py).clone();
            entry.misses = 0;
            row.round.push_back(entry);
            return Some(buffer);
        }
        let mut rows = self.rows();
        let row = rows.sizes.get_mut(&bytes)?;
        row.round.push_back(row.spare.pop()?);
        Some(row.round.back()?.buffer.bind(py).clone())
    }

    /// Lets all go, so that the pool hears of those that have been dropped.
    pub fn clear(&self, _: Python<'_>) {
        let old = mem::take(&mut *self.rows());
        drop(old);
    }

    /// A user's attribute on a buffer may lead back to the allocator.
    pub fn traverse(&self, visit: &PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Ok(rows) = self.0.try_lock() else {
            return Ok(());
        };
        let mut entries = rows
            .sizes
            .values()
            .flat_map(|row| row.round.iter().chain(&row.spare));
        entries.try_for_each(|entry| {
            visit.call(&entry.buffer)?;
            visit.call(&entry.attributes)
        })
    }
}

impl Rows {
    /// The row to which the caller adds one entry.
    fn gaining(&mut self, bytes: usize) -> &mut Row {
        (self.bytes, self.entries) = (self.bytes + bytes, self.entries + 1);
        self.sizes.entry(bytes).or_default()
    }

    fn take(&mut self, bytes: usize) -> Option<Entry> {
        let row = self.sizes.get_mut(&bytes)?;
        let entry = row.round.pop_front().or_else(|| row.spare.pop())?;
        (self.bytes, self.entries) = (self.bytes - bytes, self.entries - 1);
        Some(entry)
    }
}
