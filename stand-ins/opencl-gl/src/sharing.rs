//! The calls that the layer takes over, and what it remembers of them.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_char, c_void};
use std::ptr::null_mut;

use gpu_tether_headless_gl::Current;
use opencl_sys::cl_icd::cl_icd_dispatch;
use opencl_sys::*;
use parking_lot::Mutex;

use crate::{answer, next};

/// Keyed by handles. It knows only the contexts and buffers that share.
struct State {
    /// Each one's `EGLContext` and count of references.
    contexts: BTreeMap<usize, (usize, usize)>,
    buffers: BTreeMap<usize, Shared>,
    /// The events of releases to GL that nobody has waited for.
    unawaited: BTreeSet<usize>,
    retains: usize,
    releases: usize,
    violations: Vec<String>,
}

struct Shared {
    context: usize,
    name: u32,
    is_acquired: bool,
}

static STATE: Mutex<State> = Mutex::new(State {
    contexts: BTreeMap::new(),
    buffers: BTreeMap::new(),
    unawaited: BTreeSet::new(),
    retains: 0,
    releases: 0,
    violations: Vec::new(),
});

pub(crate) fn report() -> String {
    let state = STATE.lock();
    let acquired = state.buffers.values().filter(|it| it.is_acquired);
    let counts = format!(
        "contexts {}, retains {}, releases {}; buffers {}, acquired {}, unawaited {}",
        state.contexts.len(),
        state.retains,
        state.releases,
        state.buffers.len(),
        acquired.count(),
        state.unawaited.len(),
    );
    [&[counts], &state.violations[..]].concat().join("\n")
}

impl State {
    fn require(&mut self, holds: bool, otherwise: &str) -> Result<(), cl_int> {
        self.violations.extend((!holds).then(|| otherwise.into()));
        holds.then_some(()).ok_or(CL_INVALID_OPERATION)
    }

    /// The GL context that `context` shares with, which must be current.
    fn gl(&mut self, context: usize, call: &str) -> Result<Current, cl_int> {
        let (wanted, _) = *self.contexts.get(&context).ok_or(CL_INVALID_CONTEXT)?;
        let gl = Current::get().filter(|gl| gl.context() == wanted);
        self.require(gl.is_some(), &format!("{call} off the GL thread"))?;
        gl.ok_or(CL_INVALID_OPERATION)
    }

    fn count_reference(&mut self, context: usize, call: &str, change: isize) {
        let Some((_, references)) = self.contexts.get_mut(&context) else {
            return;
        };
        *references = references.wrapping_add_signed(change);
        let is_last = *references == 0;
        self.retains += usize::from(change > 0);
        self.releases += usize::from(change < 0);
        let buffers = self.buffers.values().filter(|it| it.context == context);
        let acquired: Vec<_> = buffers.map(|it| it.is_acquired).collect();
        let hang = format!("{call} would hang: a GL buffer is acquired");
        _ = self.require(!acquired.contains(&true), &hang);
        if is_last {
            _ = self.gl(context, call);
            _ = self.require(acquired.is_empty(), "a GL buffer outlived its context");
            self.contexts.remove(&context);
        }
    }

    /// Passes a buffer between the two sides, and gives its GL context, name and contents there.
    fn hand_over(
        &mut self,
        memory: cl_mem,
        acquire: bool,
    ) -> Result<(Current, u32, Vec<u8>), cl_int> {
        let shared = self.buffers.get_mut(&memory.addr());
        let shared = shared.ok_or(CL_INVALID_GL_OBJECT)?;
        let was_acquired = std::mem::replace(&mut shared.is_acquired, acquire);
        let (context, name) = (shared.context, shared.name);
        self.require(was_acquired != acquire, "acquire and release do not pair")?;
        let gl = self.gl(context, "an acquire or release")?;
        let contents = gl.read(name).ok_or(CL_INVALID_GL_OBJECT)?;
        Ok((gl, name, contents))
    }
}

pub(crate) fn intercept(next: cl_icd_dispatch) -> cl_icd_dispatch {
    cl_icd_dispatch {
        clGetDeviceInfo: Some(get_device_info),
        clCreateContext: Some(create_context),
        clRetainContext: Some(retain_context),
        clReleaseContext: Some(release_context),
        clCreateFromGLBuffer: Some(create_from_gl_buffer),
        clEnqueueAcquireGLObjects: Some(enqueue::<true>),
        clEnqueueReleaseGLObjects: Some(enqueue::<false>),
        clWaitForEvents: Some(wait_for_events),
        clReleaseMemObject: Some(release_mem_object),
        ..next
    }
}

// Every function below passes on its caller's arguments, which are valid as OpenCL demands. No caller
// under test passes null for a status or an event.

unsafe extern "C" fn get_device_info(
    device: cl_device_id,
    name: cl_device_info,
    capacity: usize,
    value: *mut c_void,
    size: *mut usize,
) -> cl_int {
    // SAFETY: the caller's arguments.
    unsafe {
        match name {
            CL_DEVICE_EXTENSIONS => answer(b"cl_khr_gl_sharing\0", capacity, value, size.as_mut()),
            _ => next!(clGetDeviceInfo(device, name, capacity, value, size)),
        }
    }
}

unsafe extern "C" fn create_context(
    properties: *const cl_context_properties,
    count: cl_uint,
    devices: *const cl_device_id,
    notify: Option<unsafe extern "C" fn(*const c_char, *const c_void, usize, *mut c_void)>,
    data: *mut c_void,
    status: *mut cl_int,
) -> cl_context {
    // SAFETY: the caller's arguments. Its list is pairs and then a zero, and so is the new one.
    unsafe {
        let keys = (0..).step_by(2).map(|at| properties.add(at));
        let keys = keys.take_while(|key| !key.is_null() && **key != 0);
        let mut given: BTreeMap<_, _> = keys.map(|key| (*key, *key.add(1))).collect();
        let gl = [CL_GL_CONTEXT_KHR, CL_EGL_DISPLAY_KHR].map(|key| given.remove(&key));
        let current = Current::get().map(|gl| [gl.context(), gl.display()]);
        if gl != [None; 2] {
            if std::env::var("OPENCL_STAND_IN").is_ok_and(|habit| habit == "no-egl") {
                *status = CL_INVALID_OPERATION;
                return null_mut();
            }
            if current.is_none_or(|handles| gl != handles.map(|it| Some(it as isize))) {
                *status = CL_INVALID_GL_SHAREGROUP_REFERENCE_KHR;
                return null_mut();
            }
        }
        let rest = given.into_iter().flat_map(<[_; 2]>::from).chain([0]);
        let rest: Vec<_> = rest.collect();
        let rest = rest.as_ptr();
        let context = next!(clCreateContext(rest, count, devices, notify, data, status));
        if let (Some(gl), false) = (gl[0], context.is_null()) {
            let contexts = &mut STATE.lock().contexts;
            contexts.insert(context.addr(), (gl as usize, 1));
        }
        context
    }
}

unsafe extern "C" fn retain_context(context: cl_context) -> cl_int {
    (STATE.lock()).count_reference(context.addr(), "clRetainContext", 1);
    // SAFETY: the caller's argument.
    unsafe { next!(clRetainContext(context)) }
}

unsafe extern "C" fn release_context(context: cl_context) -> cl_int {
    (STATE.lock()).count_reference(context.addr(), "clReleaseContext", -1);
    // SAFETY: the caller's argument.
    unsafe { next!(clReleaseContext(context)) }
}

unsafe extern "C" fn create_from_gl_buffer(
    context: cl_context,
    flags: cl_mem_flags,
    name: u32,
    status: *mut cl_int,
) -> cl_mem {
    let gl = STATE.lock().gl(context.addr(), "clCreateFromGLBuffer");
    // SAFETY: the caller's arguments.
    let memory = unsafe {
        match gl.and_then(|gl| gl.read(name).ok_or(CL_INVALID_GL_OBJECT)) {
            Ok(it) => next!(clCreateBuffer(context, flags, it.len(), null_mut(), status)),
            Err(code) => {
                *status = code;
                null_mut()
            }
        }
    };
    let shared = Shared {
        context: context.addr(),
        name,
        is_acquired: false,
    };
    if !memory.is_null() {
        STATE.lock().buffers.insert(memory.addr(), shared);
    }
    memory
}

/// The copy blocks, since only this thread can reach GL. That would hide a caller who does not wait
/// for a release, so those are counted.
unsafe extern "C" fn enqueue<const ACQUIRE: bool>(
    queue: cl_command_queue,
    count: cl_uint,
    objects: *const cl_mem,
    waits: cl_uint,
    wait_list: *const cl_event,
    event: *mut cl_event,
) -> cl_int {
    if count != 1 {
        return CL_INVALID_VALUE;
    }
    // SAFETY: the caller's arguments. The copies block, and are as long as `contents`.
    unsafe {
        let memory = *objects;
        let handed = STATE.lock().hand_over(memory, ACQUIRE);
        let (gl, name, mut contents) = match handed {
            Ok(handed) => handed,
            Err(code) => return code,
        };
        let (len, host) = (contents.len(), contents.as_mut_ptr().cast());
        if ACQUIRE {
            return next!(clEnqueueWriteBuffer(
                queue, memory, CL_TRUE, 0, len, host, waits, wait_list, event
            ));
        }
        let code = next!(clEnqueueReadBuffer(
            queue, memory, CL_TRUE, 0, len, host, waits, wait_list, event
        ));
        gl.write(name, &contents);
        STATE.lock().unawaited.insert((*event).addr());
        code
    }
}

unsafe extern "C" fn wait_for_events(count: cl_uint, events: *const cl_event) -> cl_int {
    // SAFETY: the caller's arguments.
    unsafe {
        for event in std::slice::from_raw_parts(events, count as usize) {
            STATE.lock().unawaited.remove(&event.addr());
        }
        next!(clWaitForEvents(count, events))
    }
}

unsafe extern "C" fn release_mem_object(memory: cl_mem) -> cl_int {
    let mut state = STATE.lock();
    if let Some(shared) = state.buffers.remove(&memory.addr()) {
        _ = state.gl(shared.context, "a GL buffer's release");
        _ = state.require(!shared.is_acquired, "a GL buffer was still acquired");
    }
    drop(state);
    // SAFETY: the caller's argument.
    unsafe { next!(clReleaseMemObject(memory)) }
}
