//! A pool on the mock, for the rows that are counts and not timings.
//!
//! So the context has no threads. A reaper that runs while the replay has lost its core takes in
//! some of the drops early, which changes the order of the free lists, and so where buffers land.
//! A watcher's queries would hurry the mock.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;
use gpu_tether::{Buffer, Context, Error, Maintenance, Queue};
use gpu_tether_conformance::trace::Trace;
use gpu_tether_mock::{Completion, Device, Profile};

use super::super::cost::Cost;
use super::super::replay::LAG;

/// So much that no shortage shapes the figures, unless a budget asks for one.
const DEVICE_BYTES: usize = 512 << 30;

#[derive(Clone, Copy)]
pub struct Setup {
    pub profile: Profile,
    pub budget: Option<usize>,
    /// The host waits for each submission. Otherwise it runs ahead, and the device lags.
    pub waits: bool,
}

/// When a trace's `step` of so many `steps` comes, on a clock that all traces share.
pub type Pace = fn(usize, usize) -> usize;

/// The pool's totals at the end of a replay.
pub struct Pass {
    pub peak_live_bytes: usize,
    pub cost: Cost,
    pub host_waits: u64,
    /// Why the replay did not reach its end.
    pub stopped: Option<&'static str>,
}

pub struct Simulation {
    pub context: Context,
    pub maintenance: Maintenance,
    device: Device,
    waits: bool,
    /// By the number of their trace, and their stream in it.
    queues: BTreeMap<(usize, usize), Queue>,
}

impl Setup {
    /// Gives `body` a new pool, and then asks the mock whether all was in order.
    pub fn run<T>(self, body: impl FnOnce(&mut Simulation) -> Result<T>) -> Result<T> {
        let completion = if self.waits {
            Completion::Polled(1)
        } else {
            LAG
        };
        let device = Device::builder(self.profile).memory(DEVICE_BYTES);
        let device = device.completion(completion).build();
        let builder = Context::builder(device.open()).idle_release(None);
        let builder = match self.budget {
            Some(bytes) => builder.budget(bytes),
            None => builder,
        };
        // The pool runs these steps itself when it needs them: by a count of fences, in a shortage,
        // and at the close.
        let (context, maintenance) = builder.build_host_driven()?;
        let mut simulation = Simulation {
            context,
            maintenance,
            device,
            waits: self.waits,
            queues: BTreeMap::new(),
        };
        let result = body(&mut simulation)?;
        simulation.queues.clear();
        simulation.device.finish();
        simulation.context.close(Duration::from_secs(60))?;
        (simulation.device.final_verdict()).map_err(|verdict| anyhow::anyhow!("{verdict}"))?;
        Ok(result)
    }

    pub fn replay(self, trace: &Trace) -> Result<Pass> {
        self.run(|simulation| simulation.replay(trace))
    }
}

impl Simulation {
    pub fn cost(&self) -> Cost {
        Cost::of(&self.device.counters())
    }

    /// Allocates a buffer, and uses it in one submission.
    pub fn alloc(&self, queue: &Queue, bytes: usize) -> gpu_tether::Result<Buffer<u8>> {
        let mut buffer = queue.alloc(bytes)?;
        let event = queue.fill(buffer.view_mut(0..bytes.min(1))?, 1)?;
        if self.waits {
            event.wait()?;
        }
        Ok(buffer)
    }

    pub fn replay(&mut self, trace: &Trace) -> Result<Pass> {
        self.interleave(&[trace], |step, _| step)
    }

    /// Replays the traces together, with a queue for each stream of each.
    pub fn interleave(&mut self, traces: &[&Trace], pace: Pace) -> Result<Pass> {
        let (mut order, mut streams) = (Vec::new(), Vec::new());
        for (owner, trace) in traces.iter().enumerate() {
            let steps = trace.iter().enumerate();
            order.extend(steps.map(|(index, step)| (pace(index, trace.requests()), owner, step)));
            streams.push(trace.streams_of_buffers().collect::<Vec<_>>());
            for stream in 0..=trace.streams_of_buffers().max().unwrap_or(0) {
                if !self.queues.contains_key(&(owner, stream)) {
                    self.queues.insert((owner, stream), self.context.queue()?);
                }
            }
        }
        order.sort_by_key(|&(time, owner, _)| (time, owner));

        let mut live = BTreeMap::<_, Buffer<u8>>::new();
        let (mut live_bytes, mut peak_live_bytes, mut stopped) = (0, 0, None);
        for (_, owner, (buffer, bytes)) in order {
            let Some(bytes) = bytes else {
                live_bytes -= live.remove(&(owner, buffer)).map_or(0, |old| old.len());
                continue;
            };
            live_bytes += bytes;
            peak_live_bytes = peak_live_bytes.max(live_bytes);
            match self.alloc(&self.queues[&(owner, streams[owner][buffer])], bytes) {
                Err(Error::OutOfMemory(_)) => {
                    stopped = Some("ran out of memory");
                    break;
                }
                new => live.insert((owner, buffer), new?),
            };
        }
        Ok(Pass {
            peak_live_bytes,
            cost: self.cost(),
            host_waits: self.context.stats()?.host_waits,
            stopped,
        })
    }
}
