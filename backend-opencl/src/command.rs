//! One enqueued command, and how to learn its end from its event.

use std::mem::ManuallyDrop;

use gpu_tether::backend::DriverResult;
use opencl3::error_codes::CL_OUT_OF_HOST_MEMORY;
use opencl3::event::{CL_COMPLETE, CL_EVENT_COMMAND_EXECUTION_STATUS};
use opencl3::event::{get_event_info, release_event, wait_for_events};
use opencl3::types::{cl_event, cl_int};

use crate::Handle;
use crate::error::{failed, fatal};

/// One reference to a command's event. Dropping it calls the driver.
pub(crate) struct Command(Handle);

impl Command {
    /// # Safety
    /// `event` is live, and the caller gives up one reference to it.
    pub(crate) unsafe fn new(event: cl_event) -> Self {
        Self(Handle(event))
    }

    pub(crate) fn event(&self) -> cl_event {
        self.0.0
    }

    pub(crate) fn status(&self) -> Result<cl_int, cl_int> {
        get_event_info(self.event(), CL_EVENT_COMMAND_EXECUTION_STATUS).map(cl_int::from)
    }

    /// Whether it has succeeded. The error is fatal if it has failed.
    pub(crate) fn poll(&self) -> DriverResult<bool> {
        match self.status() {
            // A poll is no synchronization point, and Intel's runtime shows failed work as complete.
            Ok(CL_COMPLETE) => self.wait().map(|()| true).map_err(fatal("clWaitForEvents")),
            Ok(1..) => Ok(false),
            Err(code @ CL_OUT_OF_HOST_MEMORY) => Err(failed("clGetEventInfo")(code)),
            Ok(code) | Err(code) => Err(fatal("clGetEventInfo")(code)),
        }
    }

    pub(crate) fn wait(&self) -> Result<(), cl_int> {
        wait_for_events(&[self.event()])
    }

    /// Drops it, and tells of a refusal.
    pub(crate) fn release(self) -> Result<(), cl_int> {
        // SAFETY: this value owned the reference, and its destructor does not run.
        unsafe { release_event(ManuallyDrop::new(self).event()) }
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        // SAFETY: this value owns the reference. Nobody is left to tell of a failure.
        let _ = unsafe { release_event(self.event()) };
    }
}
