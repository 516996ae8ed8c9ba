//! What the core costs the host, on a backend that does nothing.

use std::hint::black_box;
use std::sync::{Barrier, mpsc};
use std::thread;
use std::time::Instant;

use anyhow::{Context as _, Result, ensure};
use gpu_tether::{Buffer, Queue};
use offset_allocator::Allocator;
use parking_lot::Mutex;

use super::null::Null;
use super::row::{Row, Target::AtLeast, Target::AtMost, interleave, nanoseconds, ns_each};
use super::script::Script;
use super::sheet::Sheet;

/// Small enough for glibc's fastest path.
const BYTES: usize = 1024;
const TURNS: usize = 101;
const BATCH: usize = 10_000;

pub fn rows(sheet: &mut Sheet, scripts: &[Script]) {
    sheet.row("host: warm pair with the recorder on / off", recorded_pair);
    sheet.row(
        "host: allocate, submit and drop / trace replay's pair",
        || with_submit(scripts),
    );
    sheet.row("host: drop alone / lock and unlock", drop_alone);
    for script in scripts {
        sheet.row(
            &format!("host: replay of {} / offset-allocator", script.name),
            || replay(script),
        );
    }
    sheet.row("host: drop on another thread / malloc used so", handed_over);
    sheet.row(
        "host: two threads' scaling / two independent locks'",
        two_threads,
    );
    sheet.row(
        "host: warm pair among a million live / a thousand",
        million_live,
    );
    sheet.row(
        "host: first allocation after a million drops / 100,000",
        backlog,
    );
}

fn queue() -> Result<Queue> {
    Ok(Null::context()?.queue()?)
}

/// A block from glibc, whatever Rust's global allocator is.
struct Malloced(*mut libc::c_void);

// SAFETY: any thread may free a block.
unsafe impl Send for Malloced {}

impl Malloced {
    fn new() -> Self {
        // SAFETY: `malloc` has no conditions.
        Self(black_box(unsafe { libc::malloc(black_box(BYTES)) }))
    }
}

impl Drop for Malloced {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `malloc`, and is freed once.
        unsafe { libc::free(self.0) }
    }
}

fn pairs(queue: &Queue, count: usize) -> Result<f64> {
    ns_each(count, || {
        for _ in 0..count {
            black_box(&queue.alloc::<u8>(black_box(BYTES))?);
        }
        Ok(())
    })
}

fn locks(mutex: &Mutex<u64>, count: usize) -> Result<f64> {
    ns_each(count, || {
        (0..count).for_each(|_| *black_box(mutex).lock() += 1);
        Ok(())
    })
}

fn buffers(queue: &Queue, count: usize) -> Result<Vec<Buffer<u8>>> {
    Ok((0..count)
        .map(|_| queue.alloc(BYTES))
        .collect::<Result<_, _>>()?)
}

/// The ring has the size that `GPU_TETHER_RECORD` gives it, and so does not fit in a cache.
fn recorded_pair() -> Result<Row> {
    let recorded = Null::builder().record(1 << 20).build()?.queue()?;
    let plain = Null::builder().diagnostics(false).build()?;
    ensure!(
        !plain.has_diagnostics(),
        "GPU_TETHER_RECORD is set, so there is no baseline"
    );
    let plain = plain.queue()?;
    let times = interleave(
        TURNS,
        [&mut || pairs(&recorded, BATCH), &mut || {
            pairs(&plain, BATCH)
        }],
    )?;
    Row::new(times, "ns", AtMost(3.0))
}

/// The mixed sizes are the traces' own, so the two sides differ only in the submit.
fn with_submit(scripts: &[Script]) -> Result<Row> {
    let all = |submits: bool| -> Result<_> {
        let queues = scripts
            .iter()
            .map(|_| queue())
            .collect::<Result<Vec<_>>>()?;
        Ok(move || {
            let mut sum = 0.0;
            for (script, queue) in scripts.iter().zip(&queues) {
                let alloc = |bytes| {
                    let mut buffer = queue.alloc::<u8>(bytes)?;
                    if submits {
                        queue.submit(&mut buffer, |_, bound| {
                            black_box(bound.address());
                            Ok(())
                        })?;
                    }
                    Ok(buffer)
                };
                sum += script.time(alloc, drop)?;
            }
            Ok(sum / scripts.len() as f64)
        })
    };
    let times = interleave(21, [&mut all(true)?, &mut all(false)?])?;
    Row::new(times, "ns", AtMost(3.0))
}

fn drop_alone() -> Result<Row> {
    const COUNT: usize = 1000;
    let (queue, mutex) = (queue()?, Mutex::new(0));
    let mut ours = || {
        let mut buffers = buffers(&queue, COUNT)?;
        ns_each(COUNT, || {
            buffers.clear();
            Ok(())
        })
    };
    let times = interleave(10 * TURNS, [&mut ours, &mut || locks(&mutex, COUNT)])?;
    Row::new(times, "ns", AtMost(1.5))
}

fn replay(script: &Script) -> Result<Row> {
    // It counts in `u32`, so it is given units of the same alignment as ours.
    const UNIT: usize = 256;
    let queue = queue()?;
    let peer = Mutex::new(Allocator::<u32>::new(u32::MAX));
    let mut ours = || script.time(|bytes| Ok(queue.alloc::<u8>(bytes)?), drop);
    let mut theirs = || {
        let alloc = |bytes: usize| {
            peer.lock()
                .allocate(bytes.div_ceil(UNIT) as u32)
                .context("the peer is full")
        };
        script.time(alloc, |block| peer.lock().free(block))
    };
    let turns = (2_000_000 / script.pairs()).max(21);
    let times = interleave(turns, [&mut ours, &mut theirs])?;
    Row::new(times, "ns", AtMost(1.15))
}

/// Allocates here and drops on another thread, handing over in batches so that the channel costs
/// next to nothing.
fn hand_over<T: Send>(mut make: impl FnMut() -> Result<T>) -> Result<f64> {
    const PARCEL: usize = 256;
    const PARCELS: usize = 400;
    let (sender, receiver) = mpsc::sync_channel::<Vec<T>>(8);
    ns_each(PARCEL * PARCELS, || {
        thread::scope(|scope| {
            scope.spawn(move || receiver.into_iter().for_each(drop));
            for _ in 0..PARCELS {
                let mut parcel = Vec::with_capacity(PARCEL);
                for _ in 0..PARCEL {
                    parcel.push(make()?);
                }
                sender
                    .send(parcel)
                    .ok()
                    .context("the dropping thread has ended")?;
            }
            drop(sender);
            Ok(())
        })
    })
}

fn handed_over() -> Result<Row> {
    let queue = queue()?;
    let mut ours = || hand_over(|| Ok(queue.alloc::<u8>(BYTES)?));
    let times = interleave(21, [&mut ours, &mut || hand_over(|| Ok(Malloced::new()))])?;
    Row::new(times, "ns", AtMost(1.5))
}

/// How many times as much two threads get done as one.
fn scaling<T: Sync>(own: &[T; 2], work: impl Fn(&T) -> Result<f64> + Sync) -> Result<f64> {
    let alone = work(&own[0])?;
    let start = Barrier::new(2);
    let run = |index: usize| {
        start.wait();
        work(&own[index])
    };
    thread::scope(|scope| {
        let other = scope.spawn(|| run(1));
        let (here, there) = (run(0)?, other.join().ok().context("a thread panicked")??);
        Ok(alone / here + alone / there)
    })
}

fn two_threads() -> Result<Row> {
    #[repr(align(128))]
    struct Apart(Mutex<u64>);

    let context = Null::context()?;
    let queues = [context.queue()?, context.queue()?];
    let mutexes = [0; 2].map(|count| Apart(Mutex::new(count)));
    let mut ours = || scaling(&queues, |queue| pairs(queue, 20 * BATCH));
    let mut theirs = || scaling(&mutexes, |mutex| locks(&mutex.0, 40 * BATCH));
    let gains = interleave(31, [&mut ours, &mut theirs])?;
    Row::new(gains, "times", AtLeast(0.85))
}

fn million_live() -> Result<Row> {
    let (many, few) = (queue()?, queue()?);
    let _live = (buffers(&many, 1_000_000)?, buffers(&few, 1000)?);
    let times = interleave(
        TURNS,
        [&mut || pairs(&many, BATCH), &mut || pairs(&few, BATCH)],
    )?;
    Row::new(times, "ns", AtMost(1.2))
}

/// If one call drained a whole backlog, its time would grow tenfold with it.
fn backlog() -> Result<Row> {
    let after_dropping = |count: usize| {
        let queue = queue()?;
        drop(buffers(&queue, count)?);
        let start = Instant::now();
        black_box(queue.alloc::<u8>(64 << 20)?);
        Ok(nanoseconds(start.elapsed()))
    };
    let times = interleave(
        5,
        [&mut || after_dropping(1_000_000), &mut || {
            after_dropping(100_000)
        }],
    )?;
    Row::new(times, "ns", AtMost(2.0))
}
