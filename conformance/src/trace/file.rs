//! A file's bytes, whatever compressed them, and the kind of file that they start like.

use std::io::{self, Cursor, Read, Seek};

use flate2::read::MultiGzDecoder;

use super::{Error, limits, pickle};

/// A file's contents from their start, decompressed.
pub(super) struct Contents<'a> {
    pub bytes: Box<dyn Read + 'a>,
    pub is_gzip: bool,
}

impl<'a> Contents<'a> {
    pub fn of(mut file: impl Read + Seek + 'a) -> Result<Self, Error> {
        let (start, file) = (file.rewind())
            .and_then(|()| peek(file))
            .map_err(|error| unreadable(&error, false))?;
        if start == b"PK\x03\x04" {
            let problem = "this is a zip archive, as a workbook is and what `torch.save` writes; \
                           unpack it, or save it as CSV";
            return Err(Error::File(problem.into()));
        }
        let is_gzip = start.starts_with(&[0x1f, 0x8b]);
        let bytes: Box<dyn Read> = match is_gzip {
            true => Box::new(MultiGzDecoder::new(file)),
            false => Box::new(file),
        };
        Ok(Self { bytes, is_gzip })
    }

    /// All of the contents, if they are a pickle.
    pub fn into_pickle(self) -> Result<Option<Vec<u8>>, Error> {
        let unreadable = |error| unreadable(&error, self.is_gzip);
        let (start, bytes) = peek(self.bytes).map_err(unreadable)?;
        if start.first() != Some(&pickle::FIRST_BYTE) {
            return Ok(None);
        }
        let (mut pickle, most) = (Vec::new(), limits::PICKLE.most as u64);
        (bytes.take(most + 1).read_to_end(&mut pickle)).map_err(unreadable)?;
        limits::PICKLE.check(pickle.len()).map_err(Error::File)?;
        Ok(Some(pickle))
    }
}

/// The first few bytes of `file`, and all of it.
fn peek(mut file: impl Read) -> io::Result<(Vec<u8>, impl Read)> {
    let mut start = Vec::new();
    file.by_ref().take(4).read_to_end(&mut start)?;
    Ok((start.clone(), Cursor::new(start).chain(file)))
}

pub(super) fn unreadable(error: &io::Error, is_gzip: bool) -> Error {
    Error::File(match is_gzip && error.raw_os_error().is_none() {
        true => format!("the gzip data is damaged: {error}"),
        false => format!("it cannot be read: {error}"),
    })
}
