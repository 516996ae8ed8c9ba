//! Whole buffers, for a library that passes them to any queue and tells nobody, as PyOpenCL does.
//!
//! No fence covers such uses. Only the driver knows them, and some drivers show them in a buffer's
//! reference count, though OpenCL does not promise that. A [`Trial`] finds out.

mod door;
mod trial;

use std::ffi::c_void;

use gpu_tether::Result;
use opencl3::memory::set_mem_object_destructor_callback;
use opencl3::memory::{CL_MEM_REFERENCE_COUNT, get_mem_object_info};
use opencl3::types::{cl_context, cl_mem};

use crate::error::failed;
use crate::{Handle, memory};

pub use trial::Trial;

/// One reference to a buffer that is a memory object of its own, of exactly the size asked.
///
/// It is no handle in the sense of R1: dropping it calls the driver, and may stall if the reference
/// is the last. At exit and in a forked child the reference is abandoned (R12).
#[derive(Debug)]
pub struct WholeBuffer(Handle);

impl WholeBuffer {
    /// Creates a buffer that kernels may read and write. `companion` is dropped on any thread when
    /// the driver destroys the buffer, after its last holder and its last use, and must not call
    /// OpenCL then.
    ///
    /// *Non-blocking.*
    ///
    /// # Errors
    /// The driver's, whose severity tells of a shortage.
    ///
    /// # Safety
    /// `context` is live.
    pub unsafe fn create<T: Send + 'static>(
        context: cl_context,
        bytes: usize,
        companion: T,
    ) -> Result<Self> {
        extern "C" fn destroyed<T>(_: cl_mem, companion: *mut c_void) {
            // SAFETY: the driver calls this once, with the box that it was given.
            drop(unsafe { Box::from_raw(companion.cast::<T>()) });
        }
        let _inside = door::CALLS.enter()?;
        // SAFETY: the caller's promise.
        let buffer = Self(Handle(unsafe {
            memory::create(Handle(context), 0, bytes)
        }?));
        let companion = Box::into_raw(Box::new(companion)).cast();
        // SAFETY: the buffer is live, and the callback takes a box of this type.
        unsafe { set_mem_object_destructor_callback(buffer.raw(), destroyed::<T>, companion) }
            .inspect_err(|_| destroyed::<T>(buffer.raw(), companion))
            .map_err(failed("clSetMemObjectDestructorCallback"))?;
        Ok(buffer)
    }

    /// The `cl_mem`, borrowed. Whoever keeps it retains it.
    ///
    /// *Finalizer-safe.*
    pub fn raw(&self) -> cl_mem {
        self.0.0
    }

    /// As [`count_references`], this one included.
    ///
    /// *Non-blocking.*
    pub fn references(&self) -> Option<u32> {
        // SAFETY: this value keeps the buffer live.
        unsafe { count_references(self.raw()) }
    }
}

impl Drop for WholeBuffer {
    fn drop(&mut self) {
        if let Ok(_inside) = door::CALLS.enter() {
            // SAFETY: this value owns the reference. Nobody is left to tell of a failure.
            let _ = unsafe { memory::release(self.raw()) };
        }
    }
}

/// The driver's count of references to `memory`, unless it cannot be asked. That shows whether a
/// buffer is in use only where a [`Trial`] has passed.
///
/// *Non-blocking.*
///
/// # Safety
/// `memory` is live.
pub unsafe fn count_references(memory: cl_mem) -> Option<u32> {
    let _inside = door::CALLS.enter().ok()?;
    references(memory).ok()
}

fn references(memory: cl_mem) -> Result<u32, i32> {
    get_mem_object_info(memory, CL_MEM_REFERENCE_COUNT).map(u32::from)
}
