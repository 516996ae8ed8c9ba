//! What submit and launch cost on PoCL, against the same launch made by hand.
//!
//! Only the caller's time to enqueue is counted. Both sides drain their queue between batches, and
//! neither releases an event on the clock.

use std::ptr;

use anyhow::{Result, ensure};
use gpu_tether::Context;
use gpu_tether_opencl::{Device, OpenCl, Program};
use opencl3::command_queue::enqueue_nd_range_kernel;
use opencl3::error_codes::ClError;
use opencl3::event::Event;
use opencl3::memory::ClMem;

use super::super::row::{Row, Side, Target::AtMost, interleave, ns_each};
use super::Plain;

const SOURCE: &str = "kernel void bump(global uint *word) { *word += 1; }";
const BATCH: usize = 200;
const TURNS: usize = 301;

/// Each side runs `REPEATS` batches in its turn, and the last is timed. A raw enqueue is faster after
/// a batch of ours than after one of its own.
pub fn row<const REPEATS: usize>(device: &Device) -> Result<Row> {
    let backend = OpenCl::open_device(device)?;
    let mut by_hand = by_hand(&Plain::beside(&backend)?)?;
    let context = Context::new(backend)?;
    let bump = Program::build(&context, SOURCE, "")?.kernel("bump")?;
    let queue = context.queue()?;
    let mut word = queue.upload(&[0u32])?;
    let mut ours = || {
        let each = ns_each(BATCH, || {
            for _ in 0..BATCH {
                // SAFETY: one work item touches the one word.
                queue.submit(&mut word, |submission, word| unsafe {
                    bump.launch(submission, 1, &[word.into()])
                })?;
            }
            Ok(())
        })?;
        queue.event()?.wait()?;
        Ok(each)
    };
    let times = interleave(
        TURNS,
        [
            &mut last_of(REPEATS, &mut ours),
            &mut last_of(REPEATS, &mut by_hand),
        ],
    )?;
    let launches = queue.download(&word)?.wait()?[0] as usize;
    ensure!(
        launches == REPEATS * (TURNS + 1) * BATCH,
        "only {launches} launches ran"
    );
    Row::new(times, "ns", AtMost(1.25))
}

fn last_of(count: usize, batch: Side<'_>) -> impl FnMut() -> Result<f64> {
    move || (0..count).try_fold(0.0, |_, _| batch())
}

fn by_hand(plain: &Plain) -> Result<impl FnMut() -> Result<f64> + use<>> {
    let (queue, word) = (plain.queue()?, plain.buffer(&[0])?);
    let bump = plain.kernel(SOURCE, "bump")?;
    Ok(move || {
        let (mut events, none) = (Vec::with_capacity(BATCH), ptr::null());
        let each = ns_each(BATCH, || {
            for _ in 0..BATCH {
                // SAFETY: one work item touches the one word.
                let event = unsafe {
                    bump.set_arg(0, &word.get())?;
                    enqueue_nd_range_kernel(
                        queue.get(),
                        bump.get(),
                        1,
                        none,
                        &1,
                        none,
                        0,
                        ptr::null(),
                    )
                };
                events.push(Event::new(event.map_err(ClError)?));
            }
            Ok(())
        })?;
        queue.finish()?;
        Ok(each)
    })
}
