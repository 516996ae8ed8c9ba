//! Passes each limit that a program can meet. The answer must be a quick, named error, after which
//! the context works and nothing has leaked.

use std::io;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use gpu_tether::backend::Severity;
use gpu_tether::{Context, Error, Queue};
use gpu_tether_mock::{Call, Device, Profile, hold};

use super::{PATIENCE, eventually, gauges};

/// Far below the 60 seconds for which an allocation would wait by default.
const QUICK: Duration = Duration::from_secs(5);
const MIB: usize = 1 << 20;

type Body = fn(&Device, &Queue) -> Result<Refusal>;

const ROWS: &[(&str, Body)] = &[
    ("descriptors", descriptors),
    ("contexts, with room for no thread", |device, _| {
        contexts(device, MIB)
    }),
    ("contexts, with room for one thread", |device, _| {
        contexts(device, 3 * MIB)
    }),
    ("queues, where the driver has no more", queues),
    ("address space", address_space),
    ("device memory", device_memory),
    ("pending submissions", pending_submissions),
];

pub fn run() -> Result<()> {
    for (name, body) in ROWS {
        let device = Device::new(Profile::Cuda);
        let context = Context::new(device.open())?;
        let queue = context.queue()?;
        round_trip(&queue)?;
        let Refusal { made, took, error } = body(&device, &queue)?;
        println!("{name}: after {made}, in {took:.1?}: {error}");
        ensure!(took < QUICK, "that was not quick");

        round_trip(&queue)?;
        drop(queue);
        ensure!(context.close(PATIENCE)?.is_clean(), "a handle leaked");
        eventually("every context had been released", || {
            Ok(device.counters().contexts == 0)
        })?;
        device.assert_released();
    }
    Ok(())
}

fn round_trip(queue: &Queue) -> Result<()> {
    let words = queue.download(&queue.upload(&[1, 2, 3])?)?.wait()?;
    ensure!(words == [1, 2, 3], "a round trip gave {words:?}");
    Ok(())
}

struct Refusal {
    made: usize,
    took: Duration,
    error: Error,
}

/// Makes and keeps things until the library refuses with an `expected` error.
fn exhaust<T>(
    expected: fn(&Error) -> bool,
    mut make: impl FnMut() -> gpu_tether::Result<T>,
) -> Result<Refusal> {
    let mut kept = Vec::new();
    for made in 0..10_000 {
        let start = Instant::now();
        match make() {
            Ok(thing) => kept.push(thing),
            Err(error) if expected(&error) => {
                let took = start.elapsed();
                return Ok(Refusal { made, took, error });
            }
            Err(error) => bail!("the wrong error: {error:?}"),
        }
    }
    bail!("the limit was never met")
}

fn descriptors(_: &Device, queue: &Queue) -> Result<Refusal> {
    let _gate = hold(queue)?;
    let event = queue.event()?;
    let _limit = Limit::new(libc::RLIMIT_NOFILE, 256)?;
    exhaust(
        |error| matches!(error, Error::Os { code, .. } if *code == libc::EMFILE),
        || event.descriptor(),
    )
}

/// The limit on threads does not bind root, so this leaves no addresses for their stacks instead.
fn contexts(device: &Device, room: usize) -> Result<Refusal> {
    let _limit = Limit::new(libc::RLIMIT_AS, gauges::address_space()? + room)?;
    exhaust(
        |error| matches!(error, Error::Os { .. }),
        || Context::new(device.open()),
    )
}

/// The library has no limit of its own.
fn queues(device: &Device, queue: &Queue) -> Result<Refusal> {
    device.fail_nth(Call::CreateQueue, 5000, Severity::OutOfMemory);
    let context = queue.context();
    exhaust(
        |error| matches!(error, Error::Driver(_)),
        || {
            let queue = context.queue()?;
            Ok((queue.alloc::<u8>(1)?, queue))
        },
    )
}

/// The mock's pinned memory takes real addresses.
fn address_space(_: &Device, queue: &Queue) -> Result<Refusal> {
    // A shortage would give back the empty range that the round trip reserved, and so get round the limit.
    let _in_first_range = queue.alloc_host::<u8>(1)?;
    let _limit = Limit::new(libc::RLIMIT_AS, gauges::address_space()? + 1000 * MIB)?;
    exhaust(
        |error| matches!(error, Error::OutOfMemory(shortage) if shortage.driver_refused),
        || queue.alloc_host::<u8>(128 * MIB),
    )
}

fn device_memory(_: &Device, queue: &Queue) -> Result<Refusal> {
    exhaust(
        |error| matches!(error, Error::OutOfMemory(_)),
        || queue.alloc::<u8>(3000 * MIB),
    )
}

/// This limit is meant to wait, for as long as the context is told to.
fn pending_submissions(device: &Device, _: &Queue) -> Result<Refusal> {
    let builder = Context::builder(device.open()).wait_limit(Duration::from_millis(10));
    let queue = builder.build()?.queue()?;
    let _gate = hold(&queue)?;
    exhaust(
        |error| matches!(error, Error::BackPressure),
        || queue.submit((), |_, ()| Ok(())),
    )
}

/// Changes one of this process's soft limits until it is dropped.
pub struct Limit(libc::__rlimit_resource_t, libc::rlimit);

impl Limit {
    pub fn highest(resource: libc::__rlimit_resource_t) -> Result<Self> {
        Self::new(resource, usize::MAX)
    }

    fn new(resource: libc::__rlimit_resource_t, soft: usize) -> Result<Self> {
        let mut old = libc::rlimit {
            rlim_cur: 0,
            rlim_max: 0,
        };
        // SAFETY: each call is given a valid `rlimit`.
        let failed = unsafe {
            libc::getrlimit(resource, &mut old) != 0 || {
                let rlim_cur = old.rlim_max.min(soft as libc::rlim_t);
                libc::setrlimit(resource, &libc::rlimit { rlim_cur, ..old }) != 0
            }
        };
        ensure!(!failed, io::Error::last_os_error());
        Ok(Self(resource, old))
    }
}

impl Drop for Limit {
    fn drop(&mut self) {
        // SAFETY: this is the valid `rlimit` that the process had.
        unsafe { libc::setrlimit(self.0, &self.1) };
    }
}
