//! The pool against its peers on a GPU. The row is a rate, so ten times faster is a ratio of 10.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};

use super::super::report::number;
use super::super::row::{Row, Target::AtLeast, interleave_many, nanoseconds};
use super::Gpu;
use super::peers::{Allocator, THREADS};

/// Millions of allocations, each with its free, in a second.
const RATE: &str = "M/s";

/// Compares the first allocator with the fastest of the rest, and notes the rate of each.
pub fn many_threads(gpu: &Gpu, sides: &[Allocator<'_>]) -> Result<Row> {
    let rates = interleave_many(gpu.turns(9), sides.len(), |side| {
        Ok(1e3 / all_at_once(&sides[side])?)
    })?;
    let fastest = rates[1..].iter().copied().fold(0.0, f64::max);
    let peers = sides.iter().zip(&rates).skip(1);
    let peers: Vec<_> = peers
        .map(|(peer, &rate)| format!("{} {}", peer.name, number(rate)))
        .collect();
    Ok(Row::new([rates[0], fastest], RATE, AtLeast(100.0))?.note(peers.join(", ")))
}

/// The threads run for a time rather than a count, since the sides may differ a thousandfold.
fn all_at_once(side: &Allocator<'_>) -> Result<f64> {
    const LENGTH: Duration = Duration::from_millis(100);
    const BATCH: usize = 256;
    let ready = Barrier::new(THREADS);
    let run = &|thread| -> Result<_> {
        ready.wait();
        let (start, mut pairs) = (Instant::now(), 0);
        while start.elapsed() < LENGTH {
            (side.pairs)(thread, BATCH)?;
            pairs += BATCH;
        }
        Ok((start, Instant::now(), pairs))
    };
    let runs = thread::scope(|scope| {
        let threads: Vec<_> = (0..THREADS)
            .map(|thread| scope.spawn(move || run(thread)))
            .collect();
        threads
            .into_iter()
            .map(|thread| thread.join().ok().context("a thread panicked")?)
            .collect::<Result<Vec<_>>>()
    })?;
    let whole = runs
        .into_iter()
        .reduce(|all, one| (all.0.min(one.0), all.1.max(one.1), all.2 + one.2));
    let (start, end, pairs) = whole.context("no thread ran")?;
    Ok(nanoseconds(end - start) / pairs as f64)
}
