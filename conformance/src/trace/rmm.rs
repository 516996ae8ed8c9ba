//! The log of RMM's logging adaptor: CSV with the columns `Thread,Time,Action,Pointer,Size,Stream`.
//!
//! RMM logs an allocation after it is made and a free before, so the rows of several threads are
//! in an order that makes sense for each pointer.

use std::io::{Read, Seek};

use super::addresses::{Block, Earlier, Stream};
use super::number::Notation;
use super::table::{self, Row};
use super::{Error, Format, Origin, Trace};

enum Event {
    Allocate(Block),
    Free(Block),
    Failure,
    /// An empty buffer has no memory, and all of them have the null pointer.
    Empty,
}

pub(super) fn read(mut file: impl Read + Seek, notation: Notation) -> Result<Trace, Error> {
    let (mut earlier, mut origin) = (Earlier::default(), Origin::new(Format::RmmLog));
    table::scan(&mut file, |row| {
        match event(row, notation)? {
            Event::Allocate(block) => earlier.allocated(block),
            Event::Free(block) => earlier.was_live(block)?,
            Event::Failure => origin.failed_allocations += 1,
            Event::Empty => {}
        }
        Ok(())
    })?;
    let mut addresses = earlier.start_trace().map_err(Error::File)?;
    table::scan(file, |row| match event(row, notation)? {
        Event::Allocate(block) => addresses.alloc(block),
        Event::Free(block) => addresses.free(block),
        Event::Failure | Event::Empty => Ok(()),
    })?;
    match addresses.finish(origin) {
        trace if trace.buffers == 0 => Err(Error::File(
            "every allocation in this RMM log is empty or failed".into(),
        )),
        trace => Ok(trace),
    }
}

fn event(row: &Row<'_>, notation: Notation) -> Result<Event, String> {
    if row.stream.is_empty() {
        return Err(
            "the row is cut short, as when a program ends before RMM has flushed \
                    its log; remove the line"
                .into(),
        );
    }
    let is = |action| row.op.eq_ignore_ascii_case(action);
    let event = match row.op {
        _ if is("allocate") => Event::Allocate,
        _ if is("free") => Event::Free,
        _ if is("allocate failure") => return Ok(Event::Failure),
        other => {
            return Err(format!(
                "unknown Action `{}`; expected `allocate`, `allocate failure` or `free`",
                other.escape_debug()
            ));
        }
    };
    let block = Block {
        address: pointer("Pointer", row.id)?,
        bytes: notation.parse("Size", row.bytes)?,
        stream: stream(row, notation)?,
    };
    Ok(match block.bytes == 0 || block.address == 0 {
        true => Event::Empty,
        false => event(block),
    })
}

/// CUDA's default stream has two names, and each thread has a stream of its own under a third.
fn stream(row: &Row<'_>, notation: Notation) -> Result<Stream, String> {
    Ok(match pointer("Stream", row.stream)? {
        0 | 1 => (0, None),
        2 if !row.thread.is_empty() => (2, Some(notation.parse("Thread", row.thread)?)),
        handle => (handle, None),
    })
}

/// RMM's releases have written null as `0x0`, `0` and `(nil)`.
fn pointer(column: &str, cell: &str) -> Result<usize, String> {
    if cell == "(nil)" {
        return Ok(0);
    }
    let digits = cell.strip_prefix("0x").or(cell.strip_prefix("0X"));
    usize::from_str_radix(digits.unwrap_or(cell), 16)
        .map_err(|_| format!("{column} `{}` is no address", cell.escape_debug()))
}
