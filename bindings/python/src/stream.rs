//! Ordering with a stream that is known to be alive only for the present call.
//!
//! Each visit is one native call, so that no signal can come between the adoption and the detach.

use gpu_tether::{Context, Error, Ownership, Queue, Result, Wait};

/// Adopts `stream` for one call. Whatever that enqueued on a capturing stream would go into the
/// graph, so such a stream is refused.
///
/// # Safety
/// `stream` is live until this returns.
pub unsafe fn visit<T>(
    context: &Context,
    stream: usize,
    call: impl FnOnce(&Queue) -> Result<T>,
) -> Result<T> {
    // SAFETY: the caller's promise, and the queue is detached or dropped below.
    let queue = unsafe { gpu_tether_dynamic::adopt_queue(context, stream, Ownership::Borrowed) }?;
    if queue.is_capturing()? {
        return Err(Error::Capturing);
    }
    let outcome = call(&queue);
    // No other thread has the queue, so there is nothing to wait for.
    let detached = queue.detach(Wait::forever());
    outcome.and_then(|it| detached.map(|_| it))
}
