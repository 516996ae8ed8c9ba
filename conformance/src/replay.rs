//! Replays an allocation trace through the pool: to check that no buffer is ever overwritten, or to
//! measure what the pool reserves and how fast it is.

use std::time::{Duration, Instant};

use gpu_tether::{Buffer, Builder, Context, History, Queue, Result};

use crate::lab::{Inspector, scramble};
use crate::outcome::Outcome;
use crate::session::Session;
use crate::trace::{Request, Trace};
use crate::{Failure, Options, Report, Rig};

/// How many words of a buffer are stamped at most, on a real device and on a simulated one.
const STAMPS: usize = 1024;
const SIMULATED_STAMPS: usize = 8;
/// How many requests a checked replay makes behind held work. It is well within any launch queue.
const HELD_REQUESTS: usize = 64;
/// The recorder's room: so many events for each request, more for the pool's growth, and a limit.
const EVENTS_PER_REQUEST: usize = 6;
const EVENTS_FOR_GROWTH: usize = 1 << 18;
const MOST_EVENTS: usize = 1 << 21;
/// A trace with more requests than this takes so much memory itself that the limit is halved.
const LONG: usize = 4_000_000;
/// The timed passes go on for about this long, and the median counts. A pass that takes longer has
/// no need of another to warm it up.
const TIMING: Duration = Duration::from_millis(200);

/// A replay of one trace, with a queue for each of its streams.
///
/// Where the trace's peak is over a third of the device, or one buffer is larger than the device
/// allows, every size is divided by the least whole factor that fits. The result names the factor.
#[derive(Clone, Copy, Debug)]
pub struct Replay<'a> {
    trace: &'a Trace,
    options: Options,
    budget: Option<usize>,
    full_size: bool,
}

/// What [`Replay::measure`] found.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Figures {
    /// What every size was divided by.
    pub scaled_down_by: usize,
    /// The most bytes that the pool's statistics showed as live.
    pub peak_live_bytes: usize,
    /// The most bytes that the pool held from the driver.
    pub peak_reserved_bytes: usize,
    /// How often a page or segment was created, mapped, unmapped or released.
    pub driver_memory_calls: u64,
    /// How often the pool made the host wait for the device.
    pub host_waits: u64,
    /// The time to allocate and drop one buffer in a warm pool, with no work submitted.
    pub ns_per_pair: f64,
}

impl<'a> Replay<'a> {
    /// Prepares a replay of `trace`.
    ///
    /// *Finalizer-safe.*
    pub fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            options: Options::default(),
            budget: None,
            full_size: false,
        }
    }

    /// Sets the patience. The size is the trace's own.
    ///
    /// *Finalizer-safe.*
    #[must_use]
    pub fn options(self, options: Options) -> Self {
        Self { options, ..self }
    }

    /// Limits the pool to `bytes` of device memory. A budget implies full size.
    ///
    /// *Finalizer-safe.*
    #[must_use]
    pub fn budget(self, bytes: usize) -> Self {
        Self {
            budget: Some(bytes),
            ..self.full_size()
        }
    }

    /// Never scales the trace down, and so runs out of memory on a device that is too small.
    ///
    /// *Finalizer-safe.*
    #[must_use]
    pub fn full_size(self) -> Self {
        Self {
            full_size: true,
            ..self
        }
    }

    /// Stamps each buffer when it is allocated, and checks it on the device before it is dropped.
    /// A large buffer is stamped at evenly spaced words. A rig that cannot
    /// [afford](Rig::affordable_submissions) a launch for each request gets the start of the trace.
    /// The run ends as a workload's does.
    ///
    /// *May block.*
    pub fn check(&self, rig: &dyn Rig) -> Result<Report, Failure> {
        let (all, affordable) = (self.trace.requests(), rig.affordable_submissions());
        if all <= affordable {
            return Session::run(rig, self.options, |session| self.check_in(session));
        }
        let trace = &self.trace.start(affordable.max(1));
        let start = Replay { trace, ..*self };
        let report = Session::run(rig, self.options, |session| start.check_in(session))?;
        Ok(report.note(format!(
            "only the first {} of {all} requests",
            trace.requests()
        )))
    }

    /// Takes the memory figures from a pass in which exactly one submission uses each buffer and
    /// the pool holds nothing else, and the time from later passes that submit nothing.
    ///
    /// *May block.*
    pub fn measure(&self, rig: &dyn Rig) -> Result<Figures, Failure> {
        Ok(self.measure_with(rig, || ())?.0)
    }

    /// The same as [`measure`](Self::measure), with what `look` gives when the first pass ends, such
    /// as a driver's own counts.
    ///
    /// *May block.*
    pub fn measure_with<T>(
        &self,
        rig: &dyn Rig,
        look: impl FnOnce() -> T,
    ) -> Result<(Figures, T), Failure> {
        Session::run(rig, self.options, |session| {
            let (builder, factor) = self.open(rig)?;
            let context = session.context(builder)?;
            let queues = self.queues(&context)?;

            let (peak_live_bytes, _) = self.use_each_once(&context, &queues, factor)?;
            let (stats, seen) = (context.stats()?, look());
            for queue in &queues {
                queue.event()?.wait()?;
            }
            let figures = Figures {
                scaled_down_by: factor,
                peak_live_bytes,
                peak_reserved_bytes: stats.device.peak_reserved_bytes,
                driver_memory_calls: stats.driver_memory_calls,
                host_waits: stats.host_waits,
                ns_per_pair: self.time_pairs(&queues, factor)?,
            };
            Ok((figures, seen))
        })
    }

    /// Makes the first pass of [`measure`](Self::measure) with the recorder on. The buffers have the
    /// trace's labels and sites. The recorder keeps the latest two million events, or one million
    /// of a trace with over four million requests.
    ///
    /// *May block.*
    pub fn record(&self, rig: &dyn Rig) -> Result<History, Failure> {
        Session::run(rig, self.options, |session| {
            let (builder, factor) = self.open(rig)?;
            let events = EVENTS_PER_REQUEST * self.trace.requests() + EVENTS_FOR_GROWTH;
            let most = MOST_EVENTS >> u32::from(self.trace.requests() > LONG);
            let context = session.context(builder.record(events.min(most)))?;
            let queues = self.queues(&context)?;
            let (_, _still_live) = self.use_each_once(&context, &queues, factor)?;
            let history = context.history()?;
            for queue in &queues {
                queue.event()?.wait()?;
            }
            Ok(history)
        })
    }

    pub(crate) fn check_in(&self, session: &Session<'_>) -> Outcome<Report> {
        let (builder, factor) = self.open(session.rig)?;
        let lab = session.lab(builder)?;
        let stamps = if session.rig.is_simulated() {
            SIMULATED_STAMPS
        } else {
            STAMPS
        };
        let inspectors = (0..self.trace.streams).map(|_| lab.inspector());
        let mut inspectors = inspectors.collect::<Result<Vec<_>>>()?;
        let counters = live_bytes(&lab.context)?;

        // Under a budget the pool is entitled to wait for the device.
        let mut hold = match self.budget {
            None => Some(lab.hold(&inspectors[0].queue)?),
            Some(_) => None,
        };
        let held_requests = HELD_REQUESTS.min(self.trace.requests.len());
        let (peak_at, want) = self.trace.peak_when_divided_by(factor);
        let (mut buffers, mut stamped, mut peak, mut next_look) = (self.slots(), 0, 0, 0);
        for (index, &request) in self.trace.requests.iter().enumerate() {
            match request {
                Request::Alloc {
                    slot,
                    bytes,
                    stream,
                } => {
                    let (bytes, seed) = (bytes.div_ceil(factor), scramble(stamped));
                    let inspector = &inspectors[usize::from(stream)];
                    buffers[slot as usize] = Some(inspector.stamp(bytes, seed, stamps)?);
                    stamped += 1;
                }
                Request::Free { slot, stream, .. } => {
                    if let Some(stamped) = buffers[slot as usize].take() {
                        inspectors[usize::from(stream)].check(stamped)?;
                    }
                }
            }
            if index == peak_at || index >= next_look && self.trace.crests_at(index) {
                peak = peak.max(live_bytes(&lab.context)?.saturating_sub(counters));
                next_look = index + self.trace.streams;
            }
            if let Some(hold) = hold.take_if(|_| index + 1 == held_requests) {
                hold.release("the start of the replay")?;
            }
        }
        for stamped in buffers.into_iter().flatten() {
            inspectors[0].check(stamped)?;
        }
        inspectors.into_iter().try_for_each(Inspector::finish)?;

        if peak != want {
            return Err(Failure::Wrong(format!(
                "the pool's peak was {peak} live bytes, not {want}"
            )));
        }
        let size = match factor {
            1 => "full size".into(),
            _ => format!("scaled down by {factor}"),
        };
        Ok(Report::default().note(format!("{size}, peak of {peak} live bytes")))
    }

    /// Opens the device, and finds the factor by which the trace fits it.
    fn open(&self, rig: &dyn Rig) -> Result<(Builder, usize)> {
        let builder = rig.open()?;
        let memory = &builder.info().device;
        let for_peak = self
            .trace
            .peak_live_bytes()
            .div_ceil((memory.capacity / 3).max(1));
        let for_largest = self.trace.largest().div_ceil(memory.max_allocation.max(1));
        let factor = if self.full_size {
            1
        } else {
            for_peak.max(for_largest).max(1)
        };
        Ok(match self.budget {
            Some(bytes) => (builder.budget(bytes), factor),
            None => (builder, factor),
        })
    }

    fn slots<T>(&self) -> Vec<Option<T>> {
        (0..self.trace.slots).map(|_| None).collect()
    }

    fn queues(&self, context: &Context) -> Result<Vec<Queue>> {
        (0..self.trace.streams).map(|_| context.queue()).collect()
    }

    /// Returns the peak of live bytes, and the buffers that the trace never frees.
    fn use_each_once(
        &self,
        context: &Context,
        queues: &[Queue],
        factor: usize,
    ) -> Result<(usize, Vec<Option<Buffer<u8>>>)> {
        let (peak_at, _) = self.trace.peak_when_divided_by(factor);
        let (mut buffers, mut number, mut peak) = (self.slots(), 0, 0);
        for (index, &request) in self.trace.requests.iter().enumerate() {
            if let Some((queue, buffer)) = apply(request, queues, factor, &mut buffers)? {
                self.name(number, buffer, context);
                queue.fill(buffer.view_mut(0..buffer.len().min(1))?, 1)?;
                number += 1;
            }
            if index == peak_at {
                peak = live_bytes(context)?;
            }
        }
        Ok((peak, buffers))
    }

    /// The line in this file that allocated a buffer says nothing, so it is never left as the site.
    fn name(&self, number: usize, buffer: &mut Buffer<u8>, context: &Context) {
        match self.trace.names.of(number) {
            Some([label, site]) => {
                buffer.set_label(label);
                buffer.set_site(site);
            }
            None if context.has_diagnostics() => buffer.set_site(""),
            None => {}
        }
    }

    fn time_pairs(&self, queues: &[Queue], factor: usize) -> Result<f64> {
        let mut buffers = self.slots();
        let mut pass = || -> Result<Duration> {
            let start = Instant::now();
            for &request in &self.trace.requests {
                apply(request, queues, factor, &mut buffers)?;
            }
            buffers.fill_with(|| None);
            Ok(start.elapsed())
        };
        let mut times = vec![pass()?];
        if times[0] < TIMING {
            times.clear();
            let start = Instant::now();
            while times.len() < 3 || start.elapsed() < TIMING {
                times.push(pass()?);
            }
        }
        times.sort_unstable();
        Ok(times[times.len() / 2].as_nanos() as f64 / self.trace.buffers as f64)
    }
}

/// Allocates or drops, and returns a new buffer with its queue.
#[inline]
fn apply<'a>(
    request: Request,
    queues: &'a [Queue],
    factor: usize,
    buffers: &'a mut [Option<Buffer<u8>>],
) -> Result<Option<(&'a Queue, &'a mut Buffer<u8>)>> {
    match request {
        Request::Alloc {
            slot,
            bytes,
            stream,
        } => {
            let bytes = if factor == 1 {
                bytes
            } else {
                bytes.div_ceil(factor)
            };
            let queue = &queues[usize::from(stream)];
            Ok(Some((
                queue,
                buffers[slot as usize].insert(queue.alloc(bytes)?),
            )))
        }
        Request::Free { slot, .. } => {
            buffers[slot as usize] = None;
            Ok(None)
        }
    }
}

/// This visits every queue, so a replay asks no more often than once in as many requests.
fn live_bytes(context: &Context) -> Result<usize> {
    Ok(context.stats()?.device.live_bytes)
}
