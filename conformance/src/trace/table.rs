//! Finds a trace's rows among a file's lines, however they are laid out.

use std::io::{Read, Seek};

use super::cells::{Cells, bare};
use super::file::Contents;
use super::lines::Lines;
use super::preamble::Preamble;
use super::{Error, limits};

/// One request's cells, trimmed. A missing cell is empty.
pub(super) struct Row<'a> {
    pub line: usize,
    pub op: &'a str,
    pub id: &'a str,
    pub bytes: &'a str,
    pub stream: &'a str,
    pub label: &'a str,
    pub site: &'a str,
    pub thread: &'a str,
}

#[derive(PartialEq, Eq)]
pub(super) enum Op {
    Alloc,
    Free,
}

impl Op {
    pub fn of(cell: &str) -> Option<Self> {
        let is = |word| cell.eq_ignore_ascii_case(word);
        (is("alloc").then_some(Self::Alloc)).or(is("free").then_some(Self::Free))
    }
}

/// How the header row lays the table out.
struct Layout {
    delimiter: char,
    width: usize,
    op: usize,
    id: usize,
    bytes: usize,
    stream: Option<usize>,
    label: Option<usize>,
    site: Option<usize>,
    thread: Option<usize>,
    is_rmm: bool,
}

/// What our traces and RMM's logs call the columns `op`, `id` and `bytes`.
const OURS: [&str; 3] = ["op", "id", "bytes"];
const RMM: [&str; 3] = ["action", "pointer", "size"];

/// Reads `file` from its start, and shows each row to `visit`. It keeps only one at a time.
pub(super) fn scan(
    file: impl Read + Seek,
    mut visit: impl FnMut(&Row<'_>) -> Result<(), String>,
) -> Result<Preamble, Error> {
    let (mut lines, mut cells) = (Lines::of(Contents::of(file)?), Cells::default());
    let (preamble, layout) = header(&mut lines, &mut cells)?;
    while let Some((line, text)) = lines.next()? {
        if text.trim_start().starts_with('#') {
            continue;
        }
        let bytes = text.len();
        (cells.split(text, layout.delimiter)).map_err(Error::at(line))?;
        layout.close_quote(&mut cells, &mut lines, line, bytes)?;
        if let Some(row) = layout.row(&cells, line).map_err(Error::at(line))? {
            visit(&row).map_err(Error::at(line))?;
        }
    }
    Ok(preamble)
}

fn header(lines: &mut Lines<'_>, cells: &mut Cells) -> Result<(Preamble, Layout), Error> {
    let mut preamble = Preamble::default();
    while let Some((line, text)) = lines.next()? {
        let mut delimiters = ",;\t|".chars();
        let lowercase = text.to_ascii_lowercase();
        if (lowercase.contains("bytes") || lowercase.contains("pointer"))
            && let Some(layout) = delimiters.find_map(|it| Layout::of(text, it, cells))
        {
            let bytes = text.len();
            layout.close_quote(cells, lines, line, bytes)?;
            let width = cells.len();
            preamble.is_rmm = layout.is_rmm;
            return Ok((preamble, Layout { width, ..layout }));
        }
        preamble.enter(text).map_err(Error::at(line))?;
    }
    let problem = "no header here or below has the columns `op`, `id` and `bytes`, or RMM's \
                   `Action`, `Pointer`, `Size` and `Stream`, and the file is no pickle; text must \
                   be UTF-8, or UTF-16 with a byte order mark";
    Err(Error::at(1)(problem.into()))
}

impl Layout {
    fn of(line: &str, delimiter: char, cells: &mut Cells) -> Option<Self> {
        cells.split(line, delimiter).ok()?;
        let column = |name| (0..cells.len()).find(|&it| cells.get(it).eq_ignore_ascii_case(name));
        let is_rmm = OURS.map(column).contains(&None);
        let [op, id, bytes] = if is_rmm { RMM } else { OURS }.map(column);
        let stream = column("stream");
        Some(Self {
            delimiter,
            width: cells.len(),
            op: op?,
            id: id?,
            bytes: bytes?,
            stream: if is_rmm { Some(stream?) } else { stream },
            label: column("label"),
            site: column("site"),
            thread: column("thread"),
            is_rmm,
        })
    }

    /// Reads on to the end of a row that began on line `first`, with so many `bytes`. A note may
    /// have line breaks, but a quote that would swallow a request is a broken one.
    fn close_quote(
        &self,
        cells: &mut Cells,
        lines: &mut Lines<'_>,
        first: usize,
        mut bytes: usize,
    ) -> Result<(), Error> {
        let unclosed = |until: String| {
            Error::at(first)(format!("a quote opens here, and is not closed {until}"))
        };
        while cells.is_open() {
            let Some((line, text)) = lines.next()? else {
                return Err(unclosed("by the end of the file".into()));
            };
            let is_op = |cell| Op::of(bare(cell)).is_some();
            if text.contains(self.delimiter) && text.split(self.delimiter).any(is_op) {
                return Err(unclosed(format!("before the request on line {line}")));
            }
            bytes += text.len() + 1;
            (limits::ROW.check(bytes)).map_err(|it| unclosed(format!("until it is {it}")))?;
            (cells.extend(text, self.delimiter)).map_err(Error::at(first))?;
        }
        Ok(())
    }

    /// `None` for a row that is empty, a comment, or the header again.
    fn row<'a>(&self, cells: &'a Cells, line: usize) -> Result<Option<Row<'a>>, String> {
        let cell = |column| cells.get(column);
        let is_empty_from = |column| (column..cells.len()).all(|it| cell(it).is_empty());
        let op = cell(self.op);
        let is_header = op.eq_ignore_ascii_case(if self.is_rmm { RMM } else { OURS }[0]);
        if is_header || is_empty_from(0) || cell(0).starts_with('#') {
            return Ok(None);
        }
        if !is_empty_from(self.width) {
            return Err(format!(
                "{} cells under a header of {}; quote any number that contains `{}`",
                cells.len(),
                self.width,
                self.delimiter.escape_default(),
            ));
        }
        let row = Row {
            line,
            op,
            id: cell(self.id),
            bytes: cell(self.bytes),
            stream: self.stream.map_or("", cell),
            label: self.label.map_or("", cell),
            site: self.site.map_or("", cell),
            thread: self.thread.map_or("", cell),
        };
        let short = [row.op, row.id, row.bytes, row.stream];
        (short.iter()).try_for_each(|it| limits::CELL.check(it.len()))?;
        // Two ids or streams that differ only in undecodable bytes would be read as one.
        if let Some(cell) = short.iter().find(|it| it.contains('\u{fffd}')) {
            return Err(format!("`{cell}` is not UTF-8; save the file as UTF-8"));
        }
        Ok(Some(row))
    }
}
