//! What a long wait and an idle context cost the whole process, on the mock.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, ensure};
use gpu_tether::{Context, Event, Queue};
use gpu_tether_mock::{Gate, Mock, hold};

use super::row::{Row, Target::AtMost, median};
use super::sheet::Sheet;
use super::usage::{processor_time, sleeps_of_other_threads};

const WAIT: Duration = Duration::from_secs(1);
const WAITS: usize = 5;
/// Long enough for the library's threads to finish with the last work.
const SETTLING: Duration = Duration::from_millis(200);

pub fn rows(sheet: &mut Sheet) {
    let names = [
        "wait: processor time of a 1 s wait / its length",
        "wait: lateness of a 1 s wait / 1 ms",
    ];
    sheet.rows(names, long_wait);
    sheet.row("wait: wake-ups of an idle context / a busy one", idle);
}

/// Work on a buffer that cannot finish until the gate opens.
fn held_work(queue: &Queue) -> Result<(Gate, Event)> {
    let mut buffer = queue.alloc::<u8>(1024)?;
    let gate = hold(queue)?;
    Ok((gate, queue.fill(&mut buffer, 1)?))
}

fn long_wait() -> Result<[Row; 2]> {
    let queue = Context::new(Mock::new())?.queue()?;
    let mut samples = [const { Vec::new() }; 3];
    for _ in 0..WAITS {
        let (gate, event) = held_work(&queue)?;
        let (start, busy_before) = (Instant::now(), processor_time()?);
        let opener = thread::spawn(move || {
            thread::sleep(WAIT);
            let opened = Instant::now();
            gate.open();
            opened
        });
        event.wait()?;
        let (end, busy) = (Instant::now(), processor_time()? - busy_before);
        let opened = opener.join().ok().context("a thread panicked")?;
        ensure!(end >= opened, "the wait ended before its work");
        for (samples, time) in samples.iter_mut().zip([busy, end - start, end - opened]) {
            samples.push(time.as_secs_f64() * 1e3);
        }
    }
    let [busy, length, lateness] = samples.map(|mut samples| median(&mut samples));
    Ok([
        Row::new([busy, length], "ms", AtMost(0.02))?
            .note(format!("bare 1 ms sleeps take {:.1} ms", bare_sleeps()?)),
        Row::new([lateness, 1.0], "ms", AtMost(1.0))?,
    ])
}

/// The milliseconds of processor time that this machine charges for waking once a millisecond
/// throughout a wait. No wait that polls can be in time for less.
fn bare_sleeps() -> Result<f64> {
    let mut samples = Vec::new();
    for _ in 0..WAITS {
        let (start, busy_before) = (Instant::now(), processor_time()?);
        while start.elapsed() < WAIT {
            thread::sleep(Duration::from_millis(1));
        }
        samples.push((processor_time()? - busy_before).as_secs_f64() * 1e3);
    }
    Ok(median(&mut samples))
}

/// The baseline shows that the count sees the library's threads when they do wake.
fn idle() -> Result<Row> {
    let queue = Context::new(Mock::new())?.queue()?;
    let _live = queue.alloc::<u8>(1024)?;
    let wake_ups = || -> Result<f64> {
        thread::sleep(SETTLING);
        let before = sleeps_of_other_threads()?;
        thread::sleep(2 * WAIT);
        Ok((sleeps_of_other_threads()? - before) as f64)
    };
    let (gate, event) = held_work(&queue)?;
    let busy = wake_ups()?;
    gate.open();
    event.wait()?;
    Row::new([wake_ups()?, busy], "in 2 s", AtMost(0.0))
}
