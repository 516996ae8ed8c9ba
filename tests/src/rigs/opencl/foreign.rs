//! A command queue and commands that are made as another library would.

use std::ptr;

use gpu_tether::backend::Region;
use gpu_tether::{Context, Ownership, Result, Submission};
use gpu_tether_conformance::ForeignQueue;
use gpu_tether_opencl::{OpenCl, raw};
use opencl3::command_queue as cl;
use opencl3::error_codes::CL_OUT_OF_RESOURCES;
use opencl3::event::{create_user_event, release_event, set_user_event_status};
use opencl3::types::cl_command_queue;

use super::hold::failed;

pub(super) struct Queue(cl_command_queue);

impl Queue {
    pub(super) fn new(backend: &OpenCl) -> Result<Self> {
        // SAFETY: the backend's context is live and has its device.
        unsafe { cl::create_command_queue(raw::context(backend), raw::device(backend), 0) }
            .map(Self)
            .map_err(failed("clCreateCommandQueue"))
    }
}

impl ForeignQueue for Queue {
    unsafe fn adopt(&self, context: &Context) -> Result<gpu_tether::Queue> {
        // SAFETY: the queue is live, and the rest is the caller's promise.
        unsafe { raw::adopt_queue(context, self.0, Ownership::Borrowed) }
    }

    unsafe fn copy(&self, source: Region, destination: Region) -> Result<()> {
        let [from, to] =
            [source, destination].map(|it| ptr::with_exposed_provenance_mut(it.memory.0));
        // SAFETY: the caller's promise, and the copy's event is ours.
        unsafe {
            cl::enqueue_copy_buffer(
                self.0,
                from,
                to,
                source.offset,
                destination.offset,
                source.len,
                0,
                ptr::null(),
            )
            .and_then(|event| release_event(event))
        }
        .map_err(failed("clEnqueueCopyBuffer"))
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        // SAFETY: this value owns the reference. Nobody is left to tell of a failure.
        let _ = unsafe { cl::release_command_queue(self.0) };
    }
}

/// Enqueues a barrier behind a user event, and gives that a negative status.
pub(super) fn fail(submission: &Submission<'_>) -> Result<()> {
    let (context, queue) = (raw::context(submission.backend()?), raw::queue(submission)?);
    // PoCL 3.1 aborts if the command before the barrier ends just as the user event fails.
    if (submission.context().info().name).contains("Portable Computing Language") {
        cl::finish(queue).map_err(failed("clFinish"))?;
    }
    let doom = create_user_event(context).map_err(failed("clCreateUserEvent"))?;
    // SAFETY: the queue and the user event are live.
    let barrier = unsafe { cl::enqueue_barrier_with_wait_list(queue, 1, &doom) }
        .map_err(failed("clEnqueueBarrierWithWaitList"))?;
    // SAFETY: the barrier's event is live.
    unsafe { raw::watch(submission, barrier) }?;
    set_user_event_status(doom, CL_OUT_OF_RESOURCES).map_err(failed("clSetUserEventStatus"))?;
    // SAFETY: both references are ours.
    unsafe { release_event(barrier).and(release_event(doom)) }.map_err(failed("clReleaseEvent"))
}
