//! Reads a pickle as plain data. The library runs nothing, but it would take an object for a
//! dictionary, so a pickle that names code is refused before the library sees it.

use std::fmt;

use serde::de::{Deserialize, DeserializeOwned, Deserializer, Visitor};
use serde_pickle::{DeOptions, Error, ErrorCode};

/// Every protocol from 2 on starts with this, and no text does.
pub(super) const FIRST_BYTE: u8 = 0x80;

/// The error says what is wrong, for a pickle that should have been `what`.
pub(super) fn read<T: DeserializeOwned>(pickle: &[u8], what: &str) -> Result<T, String> {
    if let Some(at) = first_code(pickle) {
        return Err(format!(
            "the pickle names a class or function at byte {at}, and {what} is plain data; \
             nothing in it was run"
        ));
    }
    serde_pickle::from_slice(pickle, DeOptions::new()).map_err(|error| match error {
        Error::Eval(ErrorCode::EOFWhileParsing, _) => {
            format!("the pickle is cut short after {} bytes", pickle.len())
        }
        Error::Syntax(why) => format!("the pickle is not {what}: {why}"),
        Error::Eval(why, at) => format!("the pickle is damaged near byte {at}: {why}"),
        Error::Io(why) => format!("the pickle cannot be read: {why}"),
    })
}

/// Where the first opcode is that imports something. The search ends at one that it does not know,
/// and leaves damage for the library to name.
fn first_code(pickle: &[u8]) -> Option<usize> {
    let mut at = 0;
    loop {
        let (opcode, rest) = pickle.get(at..)?.split_first()?;
        let counted = |width: usize| {
            let count = rest.get(..width)?.iter().rev();
            width.checked_add(count.fold(0, |sum, &byte| sum << 8 | usize::from(byte)))
        };
        let argument = match opcode {
            b'c' | b'i' | 0x82..=0x84 | 0x93 => return Some(at),
            b'(' | b')' | b'0'..=b'2' | b'N' | b']' | b'}' | 0x85..=0x89 | 0x8f..=0x91 | 0x94 => 0,
            b'a' | b'd' | b'e' | b'l' | b's' | b't' | b'u' => 0,
            b'K' | b'h' | b'q' | 0x80 => 1,
            b'M' => 2,
            b'J' | b'j' | b'r' => 4,
            b'G' | 0x95 => 8,
            b'C' | b'U' | 0x8a | 0x8c => counted(1)?,
            b'B' | b'T' | b'X' | 0x8b => counted(4)?,
            0x8d | 0x8e | 0x96 => counted(8)?,
            b'F' | b'I' | b'L' | b'S' | b'V' | b'g' | b'p' => memchr::memchr(b'\n', rest)? + 1,
            _ => return None,
        };
        at = (at + 1).checked_add(argument)?;
    }
}

/// A value that is passed over without a look inside. To ignore it in serde's way would copy each
/// thing that it shares with others, once for every mention.
#[derive(Default)]
pub(super) struct Unread;

impl<'de> Deserialize<'de> for Unread {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_option(Self)
    }
}

impl<'de> Visitor<'de> for Unread {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("anything")
    }

    fn visit_none<E>(self) -> Result<Self, E> {
        Ok(self)
    }

    fn visit_some<D: Deserializer<'de>>(self, _: D) -> Result<Self, D::Error> {
        Ok(self)
    }
}
