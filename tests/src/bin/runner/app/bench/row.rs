//! One line of the benchmark table, and the way that every timed line is measured.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

/// A figure of ours beside its baseline from the same run.
#[derive(Debug, serde::Serialize)]
pub struct Row {
    /// `group: what`, which the sheet fills in.
    pub name: String,
    pub ours: f64,
    pub baseline: f64,
    /// Ours over the baseline.
    pub ratio: f64,
    /// Absent, like `met`, for a row that is only reported.
    pub target: Option<f64>,
    pub met: Option<bool>,
    pub unit: &'static str,
    /// Whether the ratio must be at least the target, rather than at most.
    pub higher_is_better: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub note: Option<String>,
}

#[derive(Clone, Copy)]
pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    /// A cost that is only reported.
    None,
}

impl Row {
    /// Fails if the figures have no ratio, since a baseline of nothing shows a broken instrument.
    pub fn new([ours, baseline]: [f64; 2], unit: &'static str, target: Target) -> Result<Self> {
        let ratio = ours / baseline;
        ensure!(
            ratio.is_finite() && baseline.is_finite(),
            "{ours} against {baseline} {unit} is no measurement"
        );
        let (target, higher_is_better, met) = match target {
            Target::AtMost(most) => (Some(most), false, Some(ratio <= most)),
            Target::AtLeast(least) => (Some(least), true, Some(ratio >= least)),
            Target::None => (None, false, None),
        };
        Ok(Self {
            name: String::new(),
            ours,
            baseline,
            ratio,
            target,
            met,
            unit,
            higher_is_better,
            note: None,
        })
    }

    pub fn note(self, note: impl Into<String>) -> Self {
        Self {
            note: Some(note.into()),
            ..self
        }
    }

    /// Marks the target as missed, whatever the ratio, if there is a `reason`.
    pub fn spoilt_by(self, reason: Option<&str>) -> Self {
        match reason {
            Some(reason) => Self {
                met: Some(false),
                ..self.note(reason)
            },
            None => self,
        }
    }
}

/// One sample of one side of a comparison.
pub type Side<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// Samples ours and the baseline in turn, so that a change in the machine's speed falls on both
/// alike, and returns their medians.
pub fn interleave(turns: usize, sides: [Side<'_>; 2]) -> Result<[f64; 2]> {
    let medians = interleave_many(turns, 2, |side| sides[side]())?;
    Ok([medians[0], medians[1]])
}

/// The same for any number of sides. The first turn warms up, and is not counted.
pub fn interleave_many(
    turns: usize,
    sides: usize,
    mut sample: impl FnMut(usize) -> Result<f64>,
) -> Result<Vec<f64>> {
    let mut samples = vec![Vec::new(); sides];
    for _ in 0..=turns {
        for (side, samples) in samples.iter_mut().enumerate() {
            samples.push(sample(side)?);
        }
    }
    Ok(samples
        .iter_mut()
        .map(|samples| median(&mut samples[1..]))
        .collect())
}

pub fn median(samples: &mut [f64]) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[samples.len() / 2]
}

/// Runs `work`, which does `count` operations, and returns the nanoseconds for each.
#[inline]
pub fn ns_each(count: usize, work: impl FnOnce() -> Result<()>) -> Result<f64> {
    let start = Instant::now();
    work()?;
    Ok(nanoseconds(start.elapsed()) / count as f64)
}

pub fn nanoseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e9
}

#[cfg(test)]
mod tests {
    use super::Target::{AtLeast, AtMost};
    use super::*;

    #[test]
    fn a_target_is_met_only_on_its_own_side() {
        let met = |ours, target| Row::new([ours, 10.0], "ns", target).unwrap().met;
        assert_eq!(
            [20.0, 21.0].map(|ours| met(ours, AtMost(2.0))),
            [Some(true), Some(false)]
        );
        assert_eq!(
            [20.0, 19.0].map(|ours| met(ours, AtLeast(2.0))),
            [Some(true), Some(false)]
        );
        assert_eq!(
            [0.0, 1.0].map(|ours| met(ours, AtMost(0.0))),
            [Some(true), Some(false)]
        );
    }

    #[test]
    fn a_baseline_of_nothing_makes_no_row() {
        assert!(Row::new([0.0, 0.0], "ns", AtMost(0.0)).is_err());
        assert!(Row::new([1.0, 0.0], "ns", AtLeast(1.0)).is_err());
    }

    #[test]
    fn sides_take_turns_and_the_first_turn_is_not_counted() {
        let mut samples = [900.0, 900.0, 1.0, 30.0, 3.0, 10.0, 2.0, 20.0].into_iter();
        let medians = interleave_many(3, 2, |_| Ok(samples.next().unwrap()));
        assert_eq!(medians.unwrap(), [2.0, 20.0]);
    }
}
