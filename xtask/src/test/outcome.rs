//! How one step of `cargo xtask test` went, as its lines in the summary.

use std::collections::BTreeSet;
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Passed,
    /// What could run has passed.
    PartlySkipped,
    Skipped,
    Failed,
}

/// What a step could not run.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Skips {
    pub reasons: BTreeSet<String>,
    /// Nothing of the step has run.
    pub is_whole: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub struct Outcome {
    pub status: Status,
    name: String,
    seconds: u64,
    /// The lines of a failed step's error, so that the end of a long log says what failed.
    error: Vec<String>,
    reasons: BTreeSet<String>,
}

const ERROR: &str = "  error: ";
const REASON: &str = "  skipped: ";

impl Status {
    const ALL: [Self; 4] = [
        Self::Passed,
        Self::PartlySkipped,
        Self::Skipped,
        Self::Failed,
    ];

    fn word(self) -> &'static str {
        match self {
            Self::Passed => "passed",
            Self::PartlySkipped => "partly skipped",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
        }
    }
}

impl Outcome {
    pub fn new(name: &str, error: Option<&str>, skips: Skips, seconds: u64) -> Self {
        let status = match (error.is_some(), skips.is_whole, skips.reasons.is_empty()) {
            (true, ..) => Status::Failed,
            (_, true, _) => Status::Skipped,
            (.., false) => Status::PartlySkipped,
            (.., true) => Status::Passed,
        };
        Self {
            status,
            name: name.into(),
            seconds,
            error: error.unwrap_or("").lines().map(Into::into).collect(),
            reasons: skips.reasons,
        }
    }

    /// Reads the summary of a run of one step.
    pub fn parse(summary: &str) -> Option<Self> {
        let mut lines = summary.lines();
        let (word, rest) = lines.next()?.split_once(": ")?;
        let (name, seconds) = rest.strip_suffix(" s)")?.rsplit_once(" (")?;
        let error = lines.clone().filter_map(|line| line.strip_prefix(ERROR));
        let reasons = lines.filter_map(|line| line.strip_prefix(REASON));
        Some(Self {
            status: Status::ALL.into_iter().find(|it| it.word() == word)?,
            name: name.into(),
            seconds: seconds.parse().ok()?,
            error: error.map(Into::into).collect(),
            reasons: reasons.map(Into::into).collect(),
        })
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "{}: {} ({} s)",
            self.status.word(),
            self.name,
            self.seconds
        )?;
        (self.error.iter()).try_for_each(|line| writeln!(f, "{ERROR}{line}"))?;
        (self.reasons.iter()).try_for_each(|reason| writeln!(f, "{REASON}{reason}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_step_that_skipped_nothing_has_passed_in_this_process_or_another() {
        for (error, is_whole, reasons, want) in [
            (None, false, &[][..], "passed: C (a) (3 s)\n"),
            (
                None,
                false,
                &["x"],
                "partly skipped: C (a) (3 s)\n  skipped: x\n",
            ),
            (None, true, &["x"], "skipped: C (a) (3 s)\n  skipped: x\n"),
            (
                Some("y\nz"),
                false,
                &["x"],
                "failed: C (a) (3 s)\n  error: y\n  error: z\n  skipped: x\n",
            ),
        ] {
            let reasons = reasons.iter().map(|&it| it.into()).collect();
            let outcome = Outcome::new("C (a)", error, Skips { reasons, is_whole }, 3);
            assert_eq!(outcome.to_string(), want);
            assert_eq!(Outcome::parse(want), Some(outcome));
        }
    }
}
