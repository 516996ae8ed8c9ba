//! Sharing buffers with OpenGL, through `cl_khr_gl_sharing`.
//!
//! The extension orders nothing between the two interfaces. So an acquisition starts with
//! `glFinish`, and the core waits for each release.

mod window_system;

use cl3::gl::{CL_GL_CONTEXT_KHR, create_from_gl_buffer};
use cl3::gl::{enqueue_acquire_gl_objects, enqueue_release_gl_objects};
use gpu_tether::backend::{DriverResult, GlSharing, RawMemory, RawQueue, Region};
use gpu_tether::{Error, Owner, Release, Result};
use opencl3::context::context::{CL_CONTEXT_PLATFORM, release_context};
use opencl3::device::{CL_DEVICE_EXTENSIONS, get_device_info};
use opencl3::error_codes::{CL_INVALID_DEVICE, CL_INVALID_OPERATION, CL_INVALID_PROPERTY};
use opencl3::memory::{CL_MEM_READ_WRITE, CL_MEM_SIZE, get_mem_object_info};
use opencl3::types::{cl_context_properties, cl_int};

use self::window_system::WindowSystem;
use crate::error::{allocation_failed, failed};
use crate::memory::{self, native};
use crate::notices::Notices;
use crate::queue::Queue;
use crate::{Device, Handle, OpenCl};

const EXTENSION: &str = "cl_khr_gl_sharing";
const CL_INVALID_GL_SHAREGROUP_REFERENCE_KHR: cl_int = -1000;

impl OpenCl {
    /// Opens a device to share buffers with the EGL or GLX context that is current on this thread.
    /// Register them with [`GlBuffer::register`](gpu_tether::GlBuffer::register).
    ///
    /// `owner` comes from [`Owner::for_this_thread`], and releases the context after all else.
    ///
    /// *May block.*
    ///
    /// # Errors
    /// [`Error::Unsupported`] if the device lacks `cl_khr_gl_sharing`, or refuses this GL context.
    /// [`Error::Invalid`] if no GL context is current. Otherwise as [`Self::open_device`].
    ///
    /// # Safety
    /// The GL context is not destroyed until `owner` has released this one. If the result is never
    /// given to a context, it is dropped before then.
    pub unsafe fn open_with_gl(device: &Device, owner: &Owner) -> Result<Self> {
        device.check_usable()?;
        // PoCL exits the process in the extension's functions, so none may be tried.
        let extensions = get_device_info(device.id.0, CL_DEVICE_EXTENSIONS);
        let extensions = String::from(extensions.map_err(failed("clGetDeviceInfo"))?);
        if !extensions.split_whitespace().any(|name| name == EXTENSION) {
            return Err(Error::Unsupported(format!(
                "{device} lacks {EXTENSION}; copy to GL through the host instead"
            )));
        }
        let window_system = WindowSystem::current().ok_or_else(no_gl_context)?;
        let number = |handle: Handle| handle.0.expose_provenance() as cl_context_properties;
        let properties = [
            CL_CONTEXT_PLATFORM,
            number(device.platform_id),
            CL_GL_CONTEXT_KHR,
            number(window_system.context()),
            window_system.display_property,
            number(window_system.display()),
            0,
        ];
        let (context, notices) =
            Notices::create_context(device, &properties).map_err(|code| refusal(device, code))?;
        let class = Release::ByOwner(owner.clone());
        // SAFETY: the context was created above, for this device.
        let mut backend = unsafe { Self::around(context, Some(notices), device, class) }
            .inspect_err(|_| {
                // SAFETY: it was given to nobody. The first error is the one to report.
                let _ = unsafe { release_context(context.0) };
            })?;
        backend.gl = Some(Sharing {
            context,
            window_system,
        });
        Ok(backend)
    }
}

/// A driver that lists the extension may still share with only some window systems or GPUs.
fn refusal(device: &Device, code: cl_int) -> Error {
    let error = failed("clCreateContext")(code);
    match code {
        CL_INVALID_OPERATION
        | CL_INVALID_PROPERTY
        | CL_INVALID_DEVICE
        | CL_INVALID_GL_SHAREGROUP_REFERENCE_KHR => Error::Unsupported(format!(
            "{device} cannot share with the current GL context ({error})"
        )),
        _ => error.into(),
    }
}

fn no_gl_context() -> Error {
    Error::Invalid("no EGL or GLX context is current on this thread".into())
}

/// What a context that shares with GL has more than others.
#[derive(Debug)]
pub(crate) struct Sharing {
    context: Handle,
    window_system: WindowSystem,
}

pub(crate) fn sharing(backend: &OpenCl) -> Result<&dyn GlSharing> {
    match &backend.gl {
        Some(sharing) => Ok(sharing),
        None => Err(Error::Unsupported(
            "the context does not share with GL; open it with `OpenCl::open_with_gl`".into(),
        )),
    }
}

// SAFETY: the memory object is the whole GL buffer, and work may use it between the two commands.
unsafe impl GlSharing for Sharing {
    unsafe fn register(&self, name: u32) -> Result<RawMemory> {
        // The specification wants the buffer's storage to exist, which a pending command may delay.
        self.window_system.finish().ok_or_else(no_gl_context)?;
        // SAFETY: the context is live and shares with GL, and the driver checks the name.
        let memory = unsafe { create_from_gl_buffer(self.context.0, CL_MEM_READ_WRITE, name) }
            .map_err(allocation_failed("clCreateFromGLBuffer"))?;
        Ok(RawMemory(memory.expose_provenance()))
    }

    unsafe fn acquire(&self, queue: RawQueue, buffer: RawMemory) -> Result<Region> {
        let memory = native(buffer);
        let size =
            get_mem_object_info(memory, CL_MEM_SIZE).map_err(failed("clGetMemObjectInfo"))?;
        self.window_system.finish().ok_or_else(no_gl_context)?;
        // SAFETY: the core passes live handles, and GL has finished with the buffer.
        unsafe {
            Queue::from_raw(queue).enqueue("clEnqueueAcquireGLObjects", |queue, count, waits| {
                enqueue_acquire_gl_objects(queue, 1, &memory, count, waits)
            })
        }?;
        Ok(Region {
            memory: buffer,
            len: size.into(),
            ..Region::default()
        })
    }

    unsafe fn release(&self, queue: RawQueue, buffer: RawMemory) -> DriverResult {
        // SAFETY: the core passes live handles, and the buffer is acquired.
        unsafe {
            Queue::from_raw(queue).enqueue("clEnqueueReleaseGLObjects", |queue, count, waits| {
                enqueue_release_gl_objects(queue, 1, &native(buffer), count, waits)
            })
        }
    }

    fn orders_gl_after_release(&self) -> bool {
        false
    }

    unsafe fn unregister(&self, buffer: RawMemory) -> DriverResult {
        // SAFETY: the registration is one reference, which the core gives up once.
        unsafe { memory::release(native(buffer)) }
    }
}
