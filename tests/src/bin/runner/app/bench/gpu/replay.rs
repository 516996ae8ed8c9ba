//! The time that a trace's allocations and frees take on a GPU, driver calls included, beside that
//! under PyTorch's expandable segments.

use anyhow::Result;
use gpu_tether::Queue;

use super::super::super::cost::pytorch::Mode;
use super::super::row::{Row, Target::AtMost, interleave};
use super::super::script::Script;
use super::Gpu;
use super::raw::{PATIENCE, Stream};
use super::torch::{Cache, Torch};

/// Each sample starts with a pool that has no memory. Giving that back is not on the clock.
pub fn first(gpu: &Gpu, torch: &Torch, script: &Script) -> Result<Row> {
    let stream = gpu.stream()?;
    let mut ours = || with_new_pool(|queue| time_ours(script, queue));
    let mut theirs = || time_theirs(gpu, script, &torch.cache(Mode::Expandable)?, &stream);
    row(script, interleave(gpu.turns(5), [&mut ours, &mut theirs])?)
}

/// Each pool has held this trace before, and nothing else.
pub fn warm(gpu: &Gpu, torch: &Torch, script: &Script) -> Result<Row> {
    let (stream, cache) = (gpu.stream()?, torch.cache(Mode::Expandable)?);
    let times = with_new_pool(|queue| {
        let mut ours = || time_ours(script, queue);
        let mut theirs = || time_theirs(gpu, script, &cache, &stream);
        interleave(gpu.turns(21), [&mut ours, &mut theirs])
    });
    // PyTorch files its cache by stream, so the cache must go before the stream does.
    drop(cache);
    row(script, times?)
}

fn with_new_pool<T>(body: impl FnOnce(&Queue) -> Result<T>) -> Result<T> {
    let context = Gpu::open()?.context;
    let result = body(&context.queue()?)?;
    context.close(PATIENCE)?;
    Ok(result)
}

fn time_ours(script: &Script, queue: &Queue) -> Result<f64> {
    script.time(|bytes| Ok(queue.alloc::<u8>(bytes)?), drop)
}

fn time_theirs(gpu: &Gpu, script: &Script, cache: &Cache<'_>, stream: &Stream<'_>) -> Result<f64> {
    gpu.current(|| script.time(|bytes| cache.alloc(bytes, stream), drop))
}

fn row(script: &Script, ns_per_pair: [f64; 2]) -> Result<Row> {
    let milliseconds = ns_per_pair.map(|ns| ns * script.pairs() as f64 / 1e6);
    Row::new(milliseconds, "ms", AtMost(1.0))
}
