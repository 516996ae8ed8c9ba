//! Whether allocation slows down as a context ages. Each buffer is a sub-buffer, and PoCL 7.1 walks
//! a list of those that the pool has kept.

use std::time::{Duration, Instant};

use anyhow::Result;
use gpu_tether::{Buffer, Context, Queue};
use gpu_tether_opencl::{Device, OpenCl};

use super::super::row::{Row, Target::AtMost, interleave, ns_each};

const AGE: usize = 1_000_000;
const LIVE: usize = 64;
const BATCH: usize = 2000;
const TURNS: usize = 15;
/// A pool that needs longer to reach the age has missed the target many times over.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn row(device: &Device) -> Result<Row> {
    let (mut old, start, mut age) = (Churn::new(device)?, Instant::now(), 0);
    while age < AGE && start.elapsed() < PATIENCE {
        old.batch()?;
        age += BATCH;
    }
    let mut at_first = || {
        let mut young = Churn::new(device)?;
        let (each, context) = (young.batch()?, young.queue.context());
        // Its teardown would otherwise run on the other side's clock.
        drop(young);
        _ = context.close(PATIENCE)?;
        Ok(each)
    };
    let times = interleave(TURNS, [&mut || old.batch(), &mut at_first])?;
    let too_slow = (age < AGE).then(|| format!("stopped after {age} allocations"));
    Ok(Row::new(times, "ns", AtMost(2.0))?.spoilt_by(too_slow.as_deref()))
}

/// A context in which each new buffer replaces one of the live ones, chosen at random.
struct Churn {
    queue: Queue,
    live: [Option<Buffer<u8>>; LIVE],
    dice: u64,
}

impl Churn {
    fn new(device: &Device) -> Result<Self> {
        Ok(Self {
            queue: Context::new(OpenCl::open_device(device)?)?.queue()?,
            live: [const { None }; LIVE],
            dice: 1,
        })
    }

    fn below(&mut self, limit: usize) -> usize {
        self.dice = (self.dice.wrapping_mul(6364136223846793005)).wrapping_add(1);
        (self.dice >> 33) as usize % limit
    }

    /// Sizes are from 256 bytes to 1 MiB, with as many in each power of two.
    fn batch(&mut self) -> Result<f64> {
        ns_each(BATCH, || {
            for _ in 0..BATCH {
                let (slot, least) = (self.below(LIVE), 256 << self.below(12));
                let bytes = least + self.below(least);
                self.live[slot] = None;
                self.live[slot] = Some(self.queue.alloc(bytes)?);
            }
            Ok(())
        })
    }
}
