//! For a runtime that collects garbage: repeating calls, and releasing from its collector.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, Ordering::AcqRel};
use std::time::Duration;

use gpu_tether::{Cause, Context, Retry, Step};

use crate::boundary::{export, given, new_handle, output, release};
use crate::context::gt_context;
use crate::error::{Failure, gt_error, gt_status};

/// What a runtime does next. After all but GT_STEP_STOP it repeats the call that failed, or under
/// pressure asks again.
pub type gt_step = u32;
/// Return the call's result or its error.
pub const GT_STEP_STOP: gt_step = 0;
/// Let signal handlers and other tasks run.
pub const GT_STEP_YIELD: gt_step = 1;
/// Collect the young generation, and release what was found.
pub const GT_STEP_COLLECT_YOUNG: gt_step = 2;
/// Collect everything, and release what was found.
pub const GT_STEP_COLLECT_ALL: gt_step = 3;

/// The course of one call that found no room, or that left memory under pressure.
pub struct gt_retry(Retry, Context);

/// Non-blocking. For a call in this context that has failed, or after gt_context_take_pressure. The call
/// may wait for `wait_limit_ns` from its first step, or if that is negative without limit.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gt_retry_new(
    context: *const gt_context,
    wait_limit_ns: i64,
    retry: *mut *mut gt_retry,
    error: *mut *mut gt_error,
) -> gt_status {
    // SAFETY: the header's conventions.
    unsafe {
        export(error, || {
            let limit = wait_limit_ns.try_into().ok().map(Duration::from_nanos);
            let it = gt_retry(
                Retry::new(limit),
                given(context, "context")?.context.clone(),
            );
            output(retry, "retry")?.write(new_handle(it));
            Ok(())
        })
    }
}

/// Non-blocking. What to do after `failure`, which stays yours. Pass null for that after an allocation
/// that succeeded, if gt_context_take_pressure was true. A null `retry` gets GT_STEP_STOP.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gt_retry_step(retry: *mut gt_retry, failure: *const gt_error) -> gt_step {
    let mut step = Step::Stop;
    // SAFETY: the header's conventions.
    unsafe {
        export(std::ptr::null_mut(), || {
            let gt_retry(retry, context) = retry.as_mut().ok_or(Failure::Null("retry"))?;
            let cause = failure.as_ref().map_or(Cause::Pressure, gt_error::cause);
            step = retry.step(context, cause);
            Ok(())
        })
    };
    match step {
        Step::Stop => GT_STEP_STOP,
        Step::Yield => GT_STEP_YIELD,
        Step::CollectYoung => GT_STEP_COLLECT_YOUNG,
        Step::CollectAll => GT_STEP_COLLECT_ALL,
    }
}

/// Finalizer-safe. Releases a `gt_retry`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gt_retry_release(retry: *mut c_void) {
    // SAFETY: the header's conventions.
    unsafe { release::<gt_retry>(retry) }
}

/// A handle or null, and the library's function that releases it, inside an object of a runtime.
#[repr(C)]
pub struct gt_slot {
    pub handle: *mut c_void,
    pub release: Option<unsafe extern "C" fn(handle: *mut c_void)>,
}

/// Finalizer-safe. Releases the handle in a `gt_slot`, for a collector that passes the object and not
/// its field. It leaves null there, atomically, so it may be called again and by several threads.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn gt_slot_release(slot: *mut c_void) {
    let slot = slot.cast::<gt_slot>();
    // SAFETY: the header's conventions, so `release` is the handle's own.
    unsafe {
        if !slot.is_null()
            && let Some(release) = (*slot).release
        {
            let handle = AtomicPtr::from_ptr(&raw mut (*slot).handle);
            release(handle.swap(std::ptr::null_mut(), AcqRel));
        }
    }
}
