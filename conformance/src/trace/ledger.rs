//! Matches each free with its allocation. It remembers only the buffers that are live.

use std::collections::HashMap;
use std::io::{Read, Seek};

use super::names::Index;
use super::number::Notation;
use super::table::{self, Op, Row};
use super::{Error, Live, Trace, Writer, limits};

/// An id or a stream: a number however it is spelled, or else a word such as an address.
#[derive(PartialEq, Eq, Hash)]
enum Name {
    Number(usize),
    Word(Box<str>),
}

impl Name {
    fn of(notation: Notation, column: &str, cell: &str) -> Result<Self, String> {
        if cell.starts_with("0x") || cell.starts_with(char::is_alphabetic) {
            return Ok(Self::Word(cell.into()));
        }
        notation.parse(column, cell).map(Self::Number)
    }
}

struct Entry {
    buffer: Live,
    bytes: usize,
    stream: u16,
    line: usize,
}

/// What the rows so far have established.
#[derive(Default)]
pub(super) struct Ledger {
    notation: Notation,
    writer: Writer,
    names: Index,
    live: HashMap<Name, Entry>,
    streams: HashMap<Name, u16>,
    tally: limits::Tally,
    /// The id of a free that matched no live buffer, and how it was spelled.
    stray: Option<(Name, String)>,
}

impl Ledger {
    pub fn read(
        mut file: impl Read + Seek,
        notation: Notation,
        rows: usize,
    ) -> Result<Trace, Error> {
        let mut ledger = Self {
            notation,
            ..Self::default()
        };
        ledger.writer.trace.requests.reserve_exact(rows);
        let outcome = table::scan(&mut file, |row| ledger.enter(row));
        if let (Err(Error::Row { line, .. }), Some((name, id))) = (&outcome, &ledger.stray)
            && let Some(earlier) = last_free(file, notation, name, *line)
        {
            let problem = format!("double free of id {id}: it was freed on line {earlier}");
            return Err(Error::at(*line)(problem));
        }
        outcome?;
        Ok(Trace {
            names: ledger.names.names,
            ..ledger.writer.trace
        })
    }

    fn enter(&mut self, row: &Row<'_>) -> Result<(), String> {
        match Op::of(row.op) {
            Some(Op::Alloc) => self.alloc(row),
            Some(Op::Free) => self.free(row),
            None if row.op.is_empty() => Err("op is missing".into()),
            None => Err(format!(
                "unknown op `{}`; expected `alloc` or `free`",
                row.op.escape_debug()
            )),
        }
    }

    fn alloc(&mut self, row: &Row<'_>) -> Result<(), String> {
        let id = Name::of(self.notation, "id", row.id)?;
        let bytes = self.notation.parse("bytes", row.bytes)?;
        let stream = self.stream(if row.stream.is_empty() {
            "0"
        } else {
            row.stream
        })?;
        let buffer = self.writer.alloc(bytes, stream);
        self.names.enter(buffer.buffer, row.label, row.site)?;
        let entry = Entry {
            buffer,
            bytes,
            stream,
            line: row.line,
        };
        if let Some(Entry { line, .. }) = self.live.insert(id, entry) {
            let id = row.id;
            return Err(format!(
                "duplicate id {id}: it is still live from line {line}"
            ));
        }
        self.tally.alloc(bytes, self.live.len())
    }

    fn free(&mut self, row: &Row<'_>) -> Result<(), String> {
        let (name, id) = (Name::of(self.notation, "id", row.id)?, row.id);
        let Some(entry) = self.live.remove(&name) else {
            self.stray = Some((name, id.into()));
            return Err(format!("free of id {id}, which was never allocated"));
        };
        let (bytes, freed, line) = (entry.bytes, row.bytes, entry.line);
        // Some recorders write no size on a free, and some write zero.
        if !freed.is_empty() && ![0, bytes].contains(&self.notation.parse("bytes", freed)?) {
            return Err(format!(
                "id {id} is freed with {freed} bytes, but line {line} allocated {bytes}"
            ));
        }
        self.tally.free(bytes);
        let stream = match row.stream {
            "" => entry.stream,
            cell => self.stream(cell)?,
        };
        self.writer.free(entry.buffer, stream);
        Ok(())
    }

    fn stream(&mut self, cell: &str) -> Result<u16, String> {
        const { assert!(limits::STREAMS.most <= u16::MAX as usize) };
        let (name, next) = (Name::of(self.notation, "stream", cell)?, self.streams.len());
        let stream = *self.streams.entry(name).or_insert(next as u16);
        limits::STREAMS.check(self.streams.len()).map(|()| stream)
    }
}

/// The last line that frees `id`, of those `before` this one.
fn last_free(
    file: impl Read + Seek,
    notation: Notation,
    id: &Name,
    before: usize,
) -> Option<usize> {
    let mut last = None;
    let scanned = table::scan(file, |row| {
        let is_earlier_free = row.line < before && Op::of(row.op) == Some(Op::Free);
        if is_earlier_free && Name::of(notation, "id", row.id)? == *id {
            last = Some(row.line);
        }
        Ok(())
    });
    scanned.ok().and(last)
}
