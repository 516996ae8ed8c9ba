//! The lines that the recorder writes above the header. Any other line there is a title.

use super::number::Notation;

/// The newest version that can be read.
const VERSION: usize = 1;

#[derive(Default)]
pub(super) struct Preamble {
    pub overwritten_events: usize,
    /// The header that follows is that of RMM's log.
    pub is_rmm: bool,
}

impl Preamble {
    pub fn enter(&mut self, line: &str) -> Result<(), String> {
        let number = |text: &str| Notation::default().parse("the number", text);
        if let Some(text) = value(line, ["gpu-tether", "trace"]) {
            match number(&text) {
                Ok(1..=VERSION) => {}
                Ok(0) | Err(_) => return Err(format!("`{text}` is no version of a trace")),
                Ok(newer) => {
                    return Err(format!(
                        "this trace has version {newer}, and this release reads up to version \
                         {VERSION}; replay it with the gpu-tether that recorded it, or a later one"
                    ));
                }
            }
        } else if let Some(text) = value(line, ["overwritten", "events"]) {
            self.overwritten_events = number(&text)?;
        }
        Ok(())
    }
}

/// The number after `words`, if the line is just that, however a spreadsheet quoted or split it.
fn value(line: &str, words: [&str; 2]) -> Option<String> {
    let is_filler = |it: char| it.is_whitespace() || ",;|\"'=#".contains(it);
    let mut rest = line;
    for word in words {
        let (start, after) = rest
            .trim_start_matches(is_filler)
            .split_at_checked(word.len())?;
        rest = start.eq_ignore_ascii_case(word).then_some(after)?;
    }
    let rest = rest.trim_matches(is_filler);
    let is_number = rest.starts_with(|it: char| it.is_ascii_digit());
    is_number.then(|| rest.into())
}
