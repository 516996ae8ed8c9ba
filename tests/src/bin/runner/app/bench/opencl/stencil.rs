//! A stencil whose grid is split between two queues, and is so small that the cost is all overhead.
//!
//! In each step a queue reads both halves and writes its own, so it waits for the other's last
//! launch. The figure is the whole process's processor time, with the release of every event.

use std::ptr;

use anyhow::{Result, ensure};
use gpu_tether::{Context, Wait};
use gpu_tether_opencl::{Device, OpenCl, Program};
use opencl3::event::Event;
use opencl3::memory::ClMem;
use opencl3::types::CL_BLOCKING;

use super::super::row::{Row, Target::AtMost, interleave, nanoseconds};
use super::super::usage::processor_time;
use super::Plain;

/// The two halves form a ring.
const SOURCE: &str = "
    kernel void spread(global uint *next, global const uint *own, global const uint *other) {
        size_t at = get_global_id(0), last = get_global_size(0) - 1;
        uint left = at == 0 ? other[last] : own[at - 1];
        uint right = at == last ? other[0] : own[at + 1];
        next[at] = left + 3 * own[at] + 5 * right;
    }";
const HALF: usize = 64;
/// Even, so that a turn ends in the buffers that it began in.
const STEPS: usize = 4000;
const TURNS: usize = 15;

type Grid = Vec<u32>;

pub fn row(device: &Device) -> Result<Row> {
    let backend = OpenCl::open_device(device)?;
    let first: Grid = (0..2 * HALF as u32).map(|it| it * it + 1).collect();
    let mut by_hand = checked(&first, by_hand(&Plain::beside(&backend)?, &first)?);
    let mut ours = checked(&first, ours(&Context::new(backend)?, &first)?);
    let times = interleave(TURNS, [&mut ours, &mut by_hand])?;
    Row::new(times, "ns a step", AtMost(1.25))
}

/// Times each turn, and compares the grid that it gives with the host's.
fn checked(first: &[u32], mut turn: impl FnMut() -> Result<Grid>) -> impl FnMut() -> Result<f64> {
    let mut expected = first.to_vec();
    move || {
        let before = processor_time()?;
        let grid = turn()?;
        let busy = processor_time()? - before;
        (0..STEPS).for_each(|_| expected = step_on_host(&expected));
        ensure!(grid == expected, "the grid differs from the host's");
        Ok(nanoseconds(busy) / STEPS as f64)
    }
}

fn step_on_host(grid: &[u32]) -> Grid {
    let cell = |at: usize| u64::from(grid[at % grid.len()]);
    let next = |at| (cell(at + grid.len() - 1) + 3 * cell(at) + 5 * cell(at + 1)) as u32;
    (0..grid.len()).map(next).collect()
}

fn ours(context: &Context, first: &[u32]) -> Result<impl FnMut() -> Result<Grid> + use<>> {
    let spread = Program::build(context, SOURCE, "")?.kernel("spread")?;
    let queues = [context.queue()?, context.queue()?];
    let half = |side: usize| queues[side].upload(&first[side * HALF..][..HALF]);
    let (mut now, mut next) = ([half(0)?, half(1)?], [half(0)?, half(1)?]);
    Ok(move || {
        for _ in 0..STEPS {
            for (side, queue) in queues.iter().enumerate() {
                let operands = (&mut next[side], &now[side], &now[1 - side]);
                // SAFETY: each buffer has a word for each work item.
                queue.submit(operands, |submission, (next, own, other)| unsafe {
                    spread.launch(submission, HALF, &[next.into(), own.into(), other.into()])
                })?;
            }
            std::mem::swap(&mut now, &mut next);
        }
        let half = |side: usize| queues[side].download(&now[side])?.wait();
        let grid = [half(0)?, half(1)?].concat();
        // The library would release the last events later, on the other side's clock.
        queues[0].context().trim(Wait::forever())?;
        Ok(grid)
    })
}

fn by_hand(plain: &Plain, first: &[u32]) -> Result<impl FnMut() -> Result<Grid> + use<>> {
    let spread = plain.kernel(SOURCE, "spread")?;
    let queues = [plain.queue()?, plain.queue()?];
    let half = |side: usize| plain.buffer(&first[side * HALF..][..HALF]);
    let (mut now, mut next) = ([half(0)?, half(1)?], [half(0)?, half(1)?]);
    Ok(move || {
        let mut last: [Option<Event>; 2] = [None, None];
        for _ in 0..STEPS {
            let launch = |side: usize| -> Result<_> {
                let (after, none) = (last[1 - side].as_ref().map(Event::get), ptr::null());
                let (queue, after) = (&queues[side], after.as_slice());
                // SAFETY: each buffer has a word for each work item.
                let event = unsafe {
                    spread.set_arg(0, &next[side].get())?;
                    spread.set_arg(1, &now[side].get())?;
                    spread.set_arg(2, &now[1 - side].get())?;
                    queue.enqueue_nd_range_kernel(spread.get(), 1, none, &HALF, none, after)
                }?;
                // OpenCL asks for this before another queue waits for the event.
                queue.flush()?;
                Ok(Some(event))
            };
            last = [launch(0)?, launch(1)?];
            std::mem::swap(&mut now, &mut next);
        }
        let mut grid = vec![0; 2 * HALF];
        for (side, half) in grid.chunks_mut(HALF).enumerate() {
            // SAFETY: the read is blocking, and the buffer is as long as the half.
            unsafe { queues[side].enqueue_read_buffer(&now[side], CL_BLOCKING, 0, half, &[]) }?;
        }
        Ok(grid)
    })
}
