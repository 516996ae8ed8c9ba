//! A file's lines, one at a time, whatever encoded it.

use std::io::{BufRead, BufReader, Read};

use encoding_rs_io::DecodeReaderBytesBuilder;

use super::file::{Contents, unreadable};
use super::{Error, limits};

pub(super) struct Lines<'a> {
    text: BufReader<Box<dyn Read + 'a>>,
    is_gzip: bool,
    /// The last line, and its number.
    line: Vec<u8>,
    number: usize,
    bytes: usize,
    /// The last line ended with `\r`, so a `\n` that comes next is part of that ending.
    after_return: bool,
}

impl<'a> Lines<'a> {
    pub fn of(Contents { bytes, is_gzip }: Contents<'a>) -> Self {
        let text = DecodeReaderBytesBuilder::new()
            .encoding(Some(encoding_rs::UTF_8))
            .bom_override(true)
            .build(bytes);
        Self {
            text: BufReader::with_capacity(64 << 10, Box::new(text)),
            is_gzip,
            line: Vec::new(),
            number: 0,
            bytes: 0,
            after_return: false,
        }
    }

    /// The next line without its ending, and its number.
    pub fn next(&mut self) -> Result<Option<(usize, &str)>, Error> {
        self.line.clear();
        self.number += 1;
        loop {
            let chunk = match self.text.fill_buf() {
                Ok([]) if self.line.is_empty() => return Ok(None),
                Ok([]) => break,
                Ok(chunk) => chunk,
                Err(error) => return Err(unreadable(&error, self.is_gzip)),
            };
            let start = usize::from(std::mem::take(&mut self.after_return) && chunk[0] == b'\n');
            let ending = memchr::memchr2(b'\n', b'\r', &chunk[start..]).map(|at| start + at);
            self.line
                .extend_from_slice(&chunk[start..ending.unwrap_or(chunk.len())]);
            self.after_return = ending.is_some_and(|at| chunk[at] == b'\r');
            let used = ending.map_or(chunk.len(), |at| at + 1);
            self.text.consume(used);
            self.bytes += used;
            (limits::ROW.check(self.line.len()))
                .and_then(|()| limits::TEXT.check(self.bytes))
                .map_err(Error::at(self.number))?;
            if ending.is_some() {
                break;
            }
        }
        (limits::ROWS.check(self.number)).map_err(Error::at(self.number))?;
        let line = str::from_utf8(&self.line).expect("the decoder writes UTF-8");
        // Joined files have a byte order mark in the middle, and DOS tools end a file with 0x1a.
        let line = line.strip_prefix('\u{feff}').unwrap_or(line);
        let line = line.strip_suffix('\x1a').unwrap_or(line);
        Ok(Some((self.number, line)))
    }
}
