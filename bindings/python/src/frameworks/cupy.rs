//! What CuPy's allocator, which is written in Python, calls.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use gpu_tether::backend::RawQueue;
use gpu_tether::{Block, Result};
use pyo3::prelude::*;

use super::pools::{self, Pool, lock};
use super::streams::{self, Stream};
use super::{captures, unless_interrupted};
use crate::error::{Raise, size};

/// The memory behind an array. Dropping it is free.
#[pyclass(frozen, module = "gpu_tether._frameworks")]
pub struct Allocation {
    block: Block,
    recorded: Mutex<Vec<Arc<Stream>>>,
    pool: &'static Pool,
    _bytes: Counted,
}

/// A part of a count, for as long as it lives.
struct Counted(&'static AtomicUsize, usize);

impl Counted {
    fn new(count: &'static AtomicUsize, part: usize) -> Self {
        count.fetch_add(part, Relaxed);
        Self(count, part)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

#[pymethods]
impl Allocation {
    #[getter]
    fn address(&self) -> usize {
        self.block.address()
    }

    fn record(&self, py: Python<'_>, stream: usize, owner: Option<Py<PyAny>>) -> PyResult<()> {
        let record = || {
            gpu_tether::backend::check_process()?;
            // SAFETY: the handle is a CuPy stream's. Its owner is kept below, and the user detaches
            // one that has none.
            let stream = unsafe { self.pool.recorded.adopt(stream) }?;
            owner
                .into_iter()
                .for_each(|it| stream.keep_alive_through(it));
            self.block.record_until_dropped(&stream.queue)?;
            streams::hold(&mut lock(&self.recorded), stream);
            Ok(())
        };
        py.detach(record).raise()
    }
}

#[pyfunction]
pub fn array_bytes(device: usize) -> usize {
    pools::find(device).map_or(0, |pool| pool.array_bytes.load(Relaxed))
}

/// Returns `None` if a signal has to be answered first. May block.
#[pyfunction]
pub fn allocate(
    py: Python<'_>,
    nbytes: Bound<'_, PyAny>,
    device: usize,
    stream: usize,
    owner: Option<Py<PyAny>>,
) -> PyResult<Option<Allocation>> {
    let (bytes, owner) = (size(&nbytes)?, Arc::new(owner));
    unless_interrupted(py.detach(|| allocate_detached(bytes, device, stream, &owner)))
}

fn allocate_detached(
    bytes: usize,
    device: usize,
    stream: usize,
    owner: &Arc<Option<Py<PyAny>>>,
) -> Result<Allocation> {
    let pool = pools::open(device)?;
    // CuPy tells nobody of a capture. Its own pool keeps a graph's scratch memory through PyTorch's
    // `empty_cache`, so ours has to ask, but only about a stream that is known to be alive.
    let graph_pool = match owner.is_some() || stream > 1 && captures::any_open(device) {
        // SAFETY: the stream is this thread's current one. Its owner keeps it, or else the pool
        // forgets it when PyTorch's capture ends.
        true => unsafe { pool.cache.pool_of_capture(RawQueue(stream), owner) }?,
        false => None,
    };
    let _allocating = Counted::new(&pool.arrays_on_their_way, 1);
    pool.apply_limit();
    let block = (pool.cache).alloc(bytes, pools::key(stream), graph_pool.as_ref())?;
    Ok(Allocation {
        _bytes: Counted::new(&pool.array_bytes, block.size()),
        pool,
        recorded: Mutex::default(),
        block,
    })
}
