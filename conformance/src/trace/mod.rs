//! Allocation traces: one row for each request, as `op,id,bytes,stream`.
//!
//! `op` is `alloc` or `free`. An `id` names one live buffer, and may be used again after its free.
//! `stream` is optional, and so is `bytes` on a free. A trace may be gzipped, and may have been
//! through a spreadsheet.
//!
//! What [`History::write_trace`](gpu_tether::History::write_trace) writes is such a trace, with a
//! version above the header and two more columns: a buffer's `label` and `site`, percent-encoded.
//!
//! PyTorch's memory snapshots and RMM's logs are read too, and are told apart by their contents.

mod addresses;
mod cells;
mod file;
mod ledger;
mod limits;
mod lines;
mod names;
mod number;
mod origin;
mod pickle;
mod preamble;
mod rmm;
mod snapshot;
mod table;
#[cfg(test)]
mod tests;

use std::io::{Cursor, Read, Seek};

use file::Contents;
use ledger::Ledger;
use names::Names;
use number::Notation;
pub use origin::{Format, Origin};

/// The most text that a trace may have, once it is decompressed.
pub const MOST_TEXT_BYTES: usize = 2 << 30;

/// A sequence of requests in which every free matches an earlier allocation.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub(crate) requests: Vec<Request>,
    pub(crate) buffers: usize,
    /// The most buffers that are live at once.
    pub(crate) slots: usize,
    pub(crate) streams: usize,
    pub(crate) names: Names,
    overwritten_events: usize,
    origin: Option<Origin>,
}

/// Buffers and streams are numbered from zero, in order of appearance. A live buffer also has a
/// *slot*, which a later one gets again, so that a replay's tables do not grow with the trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    Alloc {
        slot: u32,
        bytes: usize,
        stream: u16,
    },
    Free {
        slot: u32,
        buffer: usize,
        stream: u16,
    },
}

/// Why a file is not a trace.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file as a whole is at fault.
    #[error("{0}")]
    File(String),
    /// One row is.
    #[error("line {line}: {problem}")]
    Row {
        /// Where, counting from 1.
        line: usize,
        /// What is wrong with it.
        problem: String,
    },
}

impl Error {
    fn at(line: usize) -> impl Fn(String) -> Self {
        move |problem| Self::Row { line, problem }
    }
}

/// Reads a trace from the contents of a file. One that passes a limit of size, rows or streams is
/// refused, with the limit's name.
///
/// ```
/// let trace = gpu_tether_conformance::trace::read(b"op,id,bytes\nalloc,0,100\nalloc,1,28\nfree,0\n")?;
/// assert_eq!(trace.peak_live_bytes(), 128);
/// # Ok::<(), gpu_tether_conformance::trace::Error>(())
/// ```
///
/// *Non-blocking.*
pub fn read(contents: &[u8]) -> Result<Trace, Error> {
    read_from(Cursor::new(contents))
}

/// The same as [`read`], with no need to have the file in memory. It reads `file` more than once,
/// each time from its start.
///
/// *May block*, as `file` does.
pub fn read_from(file: impl Read + Seek) -> Result<Trace, Error> {
    read_device(file, None)
}

/// The same as [`read_from`], for one `device` of a PyTorch snapshot. With none, it reads the device
/// that has the most allocations. Other files name no devices, and are refused if one is given.
///
/// *May block*, as `file` does.
pub fn read_device(mut file: impl Read + Seek, device: Option<usize>) -> Result<Trace, Error> {
    if let Some(pickle) = Contents::of(&mut file)?.into_pickle()? {
        return snapshot::read(&pickle, device).map_err(Error::File);
    }
    if device.is_some() {
        let problem = "only a PyTorch snapshot has devices to choose from, and this is none";
        return Err(Error::File(problem.into()));
    }
    // The last row may settle how the first is read. This pass also refuses a file that is too long
    // before any memory has gone to it.
    let (mut notation, mut rows) = (Notation::default(), 0);
    let preamble = table::scan(&mut file, |row| {
        rows += 1;
        for cell in [row.id, row.bytes, row.stream] {
            notation.learn(cell);
        }
        Ok(())
    })?;
    if rows == 0 {
        return Err(Error::File("there are no requests below the header".into()));
    }
    if preamble.is_rmm {
        return rmm::read(file, notation);
    }
    Ok(Trace {
        overwritten_events: preamble.overwritten_events,
        ..Ledger::read(file, notation, rows)?
    })
}

/// Makes a [`Trace`], a request at a time.
#[derive(Default)]
pub(crate) struct Writer {
    pub trace: Trace,
    vacant: Vec<u32>,
}

/// A buffer that a [`Writer`] has yet to free.
pub(crate) struct Live {
    slot: u32,
    buffer: usize,
}

impl Writer {
    pub fn alloc(&mut self, bytes: usize, stream: u16) -> Live {
        let slot = self.vacant.pop().unwrap_or(self.trace.slots as u32);
        let buffer = self.trace.buffers;
        self.trace.push(Request::Alloc {
            slot,
            bytes,
            stream,
        });
        Live { slot, buffer }
    }

    pub fn free(&mut self, Live { slot, buffer }: Live, stream: u16) {
        self.vacant.push(slot);
        self.trace.push(Request::Free {
            slot,
            buffer,
            stream,
        });
    }
}

impl Trace {
    fn push(&mut self, request: Request) {
        let (Request::Alloc { slot, stream, .. } | Request::Free { slot, stream, .. }) = request;
        self.buffers += usize::from(matches!(request, Request::Alloc { .. }));
        self.slots = self.slots.max(slot as usize + 1);
        self.streams = self.streams.max(usize::from(stream) + 1);
        self.requests.push(request);
    }

    /// The first `count` requests, with no names.
    pub(crate) fn start(&self, count: usize) -> Self {
        let mut start = Self::default();
        self.requests[..count].iter().for_each(|&it| start.push(it));
        start
    }

    /// How many events the recorder had overwritten before the first request. Unless that is zero,
    /// the trace is only the end of a run.
    ///
    /// *Finalizer-safe.*
    pub fn overwritten_events(&self) -> usize {
        self.overwritten_events
    }

    /// What the file says of its own allocator, if it is the record of another.
    ///
    /// *Finalizer-safe.*
    pub fn origin(&self) -> Option<&Origin> {
        self.origin.as_ref()
    }

    /// How many allocations and frees there are.
    ///
    /// *Finalizer-safe.*
    pub fn requests(&self) -> usize {
        self.requests.len()
    }

    /// Each request in order, for a replay on some other allocator: a number that names its buffer,
    /// and the size if it is an allocation.
    ///
    /// *Finalizer-safe.*
    pub fn iter(&self) -> impl Iterator<Item = (usize, Option<usize>)> {
        let mut next = 0..;
        (self.requests.iter()).filter_map(move |&request| match request {
            Request::Alloc { bytes, .. } => Some((next.next()?, Some(bytes))),
            Request::Free { buffer, .. } => Some((buffer, None)),
        })
    }

    /// The stream of each buffer, in the order of their allocation. Streams are numbered from zero.
    ///
    /// *Finalizer-safe.*
    pub fn streams_of_buffers(&self) -> impl Iterator<Item = usize> {
        (self.requests.iter()).filter_map(|&request| match request {
            Request::Alloc { stream, .. } => Some(stream.into()),
            Request::Free { .. } => None,
        })
    }

    /// The most bytes that are ever allocated and not yet freed.
    ///
    /// *Non-blocking.*
    pub fn peak_live_bytes(&self) -> usize {
        self.peak_when_divided_by(1).1
    }

    /// The request that first reaches the peak, and the live bytes then.
    pub(crate) fn peak_when_divided_by(&self, factor: usize) -> (usize, usize) {
        let (mut sizes, mut live, mut peak) = (vec![0; self.slots], 0, (0, 0));
        for (index, &request) in self.requests.iter().enumerate() {
            match request {
                Request::Alloc { slot, bytes, .. } => {
                    sizes[slot as usize] = bytes.div_ceil(factor);
                    live += sizes[slot as usize];
                    if live > peak.1 {
                        peak = (index, live);
                    }
                }
                Request::Free { slot, .. } => live -= sizes[slot as usize],
            }
        }
        peak
    }

    pub(crate) fn largest(&self) -> usize {
        let sizes = self.requests.iter().map(|request| match request {
            Request::Alloc { bytes, .. } => *bytes,
            Request::Free { .. } => 0,
        });
        sizes.max().unwrap_or(0)
    }

    /// Whether request `index` ends a run of allocations, as any peak does.
    pub(crate) fn crests_at(&self, index: usize) -> bool {
        let allocates = |index| matches!(self.requests.get(index), Some(Request::Alloc { .. }));
        allocates(index) && !allocates(index + 1)
    }
}
