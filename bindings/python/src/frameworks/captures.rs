//! The graph pools that PyTorch has named, and the captures that allocate from them.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, Mutex};
use std::thread::{self, ThreadId};

use gpu_tether::backend::check_process;
use gpu_tether::{GraphPool, Result};
use pyo3::prelude::*;

use super::pools::{self, lock};

/// `c10::MempoolId_t`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C)]
pub struct PoolId(u64, u64);

/// libstdc++'s `std::function<bool(cudaStream_t)>`, which says whether a stream is in a capture. It
/// never points into itself, so it can be moved.
#[repr(C)]
pub struct Filter {
    target: [usize; 2],
    manage: Option<unsafe extern "C" fn(*mut [usize; 2], *const [usize; 2], c_int) -> bool>,
    call: Option<Call>,
}

type Call = unsafe extern "C-unwind" fn(&[usize; 2], &*mut c_void) -> bool;

/// The `manage` function's `__destroy_functor`.
const DESTROY: c_int = 3;

impl Filter {
    /// Leaves it empty, as its move constructor does.
    pub fn take(&mut self) -> Self {
        Self {
            target: self.target,
            manage: self.manage.take(),
            call: self.call.take(),
        }
    }
}

impl Drop for Filter {
    fn drop(&mut self) {
        let target = &raw mut self.target;
        // SAFETY: this is what its destructor does.
        self.manage.map(|it| unsafe { it(target, target, DESTROY) });
    }
}

struct Capture {
    name: (usize, PoolId),
    pool: GraphPool,
    filter: Filter,
    thread: ThreadId,
}

struct Graphs {
    /// By device and id, once for each use that PyTorch has not released.
    pools: BTreeMap<(usize, PoolId), Vec<GraphPool>>,
    /// Oldest first.
    open: Vec<Arc<Capture>>,
}

static GRAPHS: Mutex<Graphs> = Mutex::new(Graphs {
    pools: BTreeMap::new(),
    open: Vec::new(),
});

/// The newest open capture that `stream` is in, as its device and its pool. A default stream's handle
/// serves every device, so give that `device`. Outside every capture this calls nothing.
///
/// # Safety
/// The caller is an entry point that may unwind, since a filter may throw.
pub unsafe fn of(stream: *mut c_void, device: Option<usize>) -> Option<(usize, GraphPool)> {
    check_process().ok()?;
    let takes = |Capture { name, filter, .. }: &Capture| {
        // SAFETY: PyTorch's own allocator calls it like this, on any thread, until `end` returns.
        let call = |it: Call| unsafe { it(&filter.target, &stream) };
        device.is_none_or(|it| it == name.0) && filter.call.is_some_and(call)
    };
    let open = lock(&GRAPHS).open.clone();
    let capture = open.into_iter().rfind(|it| takes(it))?;
    Some((capture.name.0, capture.pool.clone()))
}

pub fn begin(device: usize, id: PoolId, filter: Filter) -> Result<()> {
    pools::open(device)?.cache.begin_capture()?;
    let (mut graphs, name) = (lock(&GRAPHS), (device, id));
    let uses = graphs.pools.entry(name).or_default();
    let pool = uses.last().cloned().unwrap_or_default();
    uses.push(pool.clone());
    graphs.open.push(Arc::new(Capture {
        name,
        pool,
        filter,
        thread: thread::current().id(),
    }));
    Ok(())
}

pub fn end(device: usize, id: PoolId) {
    end_if(device, |it| it.name.1 == id);
}

/// Ends the capture that this thread began, if PyTorch has not. Its pool lasts until it is released.
#[pyfunction]
pub fn abandon_capture(py: Python<'_>, device: usize) {
    py.detach(|| end_if(device, |it| it.thread == thread::current().id()));
}

fn end_if(device: usize, is_it: impl Fn(&Capture) -> bool) {
    let Some(pool) = pools::find(device) else {
        return;
    };
    let mut graphs = lock(&GRAPHS);
    let Some(index) = (graphs.open.iter()).rposition(|it| it.name.0 == device && is_it(it)) else {
        return;
    };
    let mut ended = graphs.open.remove(index);
    drop(graphs);
    // The filter points to a graph, which may be deleted once this returns.
    while Arc::get_mut(&mut ended).is_none() {
        thread::yield_now();
    }
    pool.cache.end_capture(&ended.pool);
}

pub fn release(device: usize, id: PoolId) {
    if check_process().is_ok() {
        let pools = &mut lock(&GRAPHS).pools;
        pools.get_mut(&(device, id)).map(Vec::pop);
        pools.retain(|_, uses| !uses.is_empty());
    }
}
