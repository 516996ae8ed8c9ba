//! The native half of `gpu_tether.pyopencl`: a pool of whole buffers, as PyOpenCL's own objects.

#![allow(clippy::vec_box, reason = "a block is boxed once, for its whole life")]

mod inbox;
mod keeper;
mod pool;
mod recent;
mod shelf;

use std::fmt::Write;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use gpu_tether::backend::check_process;
use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit, intern};

use self::keeper::Keeper;
use self::pool::{Pool, Refusal};
use self::recent::Recent;
use self::shelf::Block;
use crate::SLICE;
use crate::context::Context;
use crate::diagnostics::{Holder, site};
use crate::error::{OutOfMemoryError, Raise, figures, size};
use crate::queue::Queue;

const NAP: Duration = Duration::from_millis(1);

#[pyclass(frozen, module = "gpu_tether._native")]
pub struct WholePool {
    keeper: Arc<Keeper>,
    /// `pyopencl.Buffer.from_int_ptr`.
    wrap: Py<PyAny>,
    recent: Recent,
    keeps_recent: bool,
}

#[pymethods]
impl WholePool {
    /// The caller keeps the native context alive for as long as it allocates.
    #[new]
    fn new(
        py: Python<'_>,
        context: &Context,
        budget: Option<usize>,
        only_queues: Vec<Py<Queue>>,
        wrap: Py<PyAny>,
        keeps_recent: bool,
        is_default: bool,
    ) -> PyResult<Self> {
        let context = context.0.clone();
        let queues = only_queues.iter().map(|it| it.get().queue.clone());
        let (queues, device) = (queues.collect(), context.info().device.clone());
        let raw = py
            .detach(|| gpu_tether_dynamic::raw_context(&context))
            .raise()?;
        let keeper = match is_default.then(|| Keeper::default_of(raw)).flatten() {
            Some(found) => found,
            None => {
                // SAFETY: an `Allocator` makes this on OpenCL, and holds a reference of its own.
                let pool = py
                    .detach(|| unsafe { Pool::new(raw, device, budget, queues) })
                    .raise()?;
                let new = Arc::new(Keeper::start(pool, context)?);
                if is_default {
                    new.into_default(raw)
                } else {
                    new
                }
            }
        };
        Ok(Self {
            recent: Recent::default(),
            // With diagnostics, a site is noted for each owner.
            keeps_recent: keeps_recent && !keeper.context.has_diagnostics(),
            keeper,
            wrap,
        })
    }

    /// The context of a `cl_context`'s default pool, if it has one.
    #[staticmethod]
    fn default_context(handle: usize) -> PyResult<Option<Context>> {
        check_process().raise()?;
        Ok(Keeper::default_of(handle).map(|it| it.context.clone().into()))
    }

    /// A `pyopencl.Buffer`, or `None` for no bytes. If it `may_wait`, it does so for one slice.
    #[pyo3(signature = (nbytes, may_wait = false, /))]
    fn allocate<'py>(
        &self,
        nbytes: &Bound<'py, PyAny>,
        may_wait: bool,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let (py, bytes, pool) = (nbytes.py(), size(nbytes)?, &*self.keeper.pool);
        if bytes == 0 {
            return Ok(None);
        }
        if may_wait {
            self.recent.clear(py);
        }
        let site = site(py, &self.keeper.context).filter(|it| !it.is_empty());
        let attempt = || pool.allocate(bytes, site.as_deref());
        let outcome = py.detach(|| match may_wait {
            true => self.for_a_slice(bytes, attempt),
            false => attempt(),
        });
        let block = match outcome {
            Ok(block) => block,
            Err(Refusal::Other(error)) => return Err(error).raise(),
            Err(Refusal::Short { by_driver }) => {
                return Err(py.detach(|| self.shortage(bytes, by_driver)));
            }
        };
        self.lend(py, block).map(Some)
    }

    /// Waits for one slice at most, and says whether the trial has ended or is `seconds` old.
    fn await_trial(&self, py: Python<'_>, seconds: f64) -> PyResult<bool> {
        let (start, trial) = (Instant::now(), &self.keeper.pool.trial);
        let is_over = || trial.outcome().is_some() || trial.age().as_secs_f64() >= seconds;
        py.detach(|| {
            while !is_over() && start.elapsed() < SLICE {
                thread::sleep(NAP);
            }
            check_process().map(|()| is_over())
        })
        .raise()
    }

    /// Why the driver's reference count is not relied on, if it is not.
    fn distrust(&self) -> Option<&str> {
        let outcome = self.keeper.pool.trial.outcome();
        outcome.unwrap_or(Err("the trial has not ended")).err()
    }

    fn stats(&self, py: Python<'_>) -> PyResult<([usize; 10], u64)> {
        let (stats, calls) = self.detached(py, Pool::stats)?;
        // The thread may have found the shelf empty meanwhile.
        self.keeper.wake();
        Ok((figures(&stats), calls))
    }

    fn holders(&self, py: Python<'_>) -> PyResult<Vec<Holder>> {
        self.detached(py, holders)
    }

    fn trim(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, Pool::trim)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.detached(py, Pool::close)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.recent.traverse(&visit)
    }

    fn has_made(&self, lease: &Lease) -> bool {
        Arc::ptr_eq(&self.keeper, &lease.keeper)
    }
}

impl WholePool {
    fn lend<'py>(&self, py: Python<'py>, block: Box<Block>) -> PyResult<Bound<'py, PyAny>> {
        let handle = block.buffer.as_ref().map(|it| it.raw().expose_provenance());
        let bytes = block.bytes;
        let mut lease = Lease {
            block: Mutex::new(Some(block)),
            keeper: self.keeper.clone(),
        };
        let buffer = self.wrap.bind(py).call1((handle,))?;
        let is_pooled = self.keeper.pool.reuses();
        if !is_pooled {
            let reference = lease.block().as_mut().and_then(|it| it.buffer.take());
            py.detach(|| drop(reference));
        }
        buffer.setattr(intern!(py, "_gpu_tether"), lease)?;
        let pool = &self.keeper.pool;
        if self.keeps_recent && is_pooled && (pool.has_one_queue() || pool.trusts_count()) {
            let counted = handle.filter(|_| !pool.has_one_queue());
            self.recent.add(&buffer, counted, bytes)?;
        }
        Ok(buffer)
    }

    fn detached<T: Send>(&self, py: Python<'_>, call: fn(&Pool) -> T) -> PyResult<T> {
        self.recent.clear(py);
        py.detach(|| check_process().map(|()| call(&self.keeper.pool)))
            .raise()
    }

    fn for_a_slice<T>(
        &self,
        bytes: usize,
        attempt: impl Fn() -> Result<T, Refusal>,
    ) -> Result<T, Refusal> {
        let start = Instant::now();
        loop {
            let outcome = attempt();
            let Err(Refusal::Short { by_driver }) = outcome else {
                return outcome;
            };
            if by_driver {
                keeper::trim_all();
            }
            if start.elapsed() >= SLICE || !self.keeper.pool.waiting_can_help(bytes) {
                return attempt();
            }
            thread::sleep(NAP);
        }
    }

    #[cold]
    fn shortage(&self, bytes: usize, by_driver: bool) -> PyErr {
        let pool = &self.keeper.pool;
        let (can_help, (memory, _)) = (pool.waiting_can_help(bytes), pool.stats());
        self.keeper.wake();
        let advice = match (by_driver, can_help) {
            (true, _) => "the driver has no more, so drop arrays or see what else uses the device",
            (_, true) => "wait for pending work, end mappings or raise the budget",
            _ => "drop arrays or raise the budget",
        };
        let mut text = format!(
            "out of device memory for {bytes} bytes: {} of at most {} are reserved ({} live in {} \
             buffers, {} retired, {} free); {advice}",
            memory.reserved_bytes,
            memory.limit_bytes,
            memory.live_bytes,
            memory.live_buffers,
            memory.retired_bytes,
            memory.free_bytes,
        );
        for (site, bytes, buffers) in pool.holders().iter().take(5) {
            _ = write!(text, "\n  {bytes} bytes in {buffers} buffers from {site}");
        }
        let (memory, holders) = (figures(&memory), holders(pool));
        OutOfMemoryError::new_err((text, bytes, false, by_driver, memory, holders, can_help))
    }
}

fn holders(pool: &Pool) -> Vec<Holder> {
    let fields = |(site, bytes, buffers)| (None, Some(site), false, bytes, buffers);
    pool.holders().into_iter().take(20).map(fields).collect()
}

/// The base of Python's `Allocator`, since a Python frame would cost as much as a reuse does.
#[pyclass(frozen, subclass, module = "gpu_tether._native")]
pub struct Allocator(OnceLock<Py<WholePool>>);

#[pymethods]
impl Allocator {
    #[new]
    #[pyo3(signature = (*_arguments, **_options))]
    fn new(_arguments: &Bound<'_, PyAny>, _options: Option<&Bound<'_, PyAny>>) -> Self {
        Self(OnceLock::new())
    }

    fn _draw_on(&self, pool: Py<WholePool>) -> PyResult<()> {
        let refuse = |_| PyRuntimeError::new_err("an allocator is set up only once");
        self.0.set(pool).map_err(refuse)
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(self.0.get())
    }

    /// This reads a count while attached, as PyOpenCL does any of a buffer's properties.
    fn __call__<'py>(
        this: &Bound<'py, Self>,
        nbytes: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(whole) = this.get().0.get().map(Py::get)
            && let Ok(bytes) = size(nbytes)
            && let Some(buffer) = whole.recent.take(this.py(), bytes)
        {
            return Ok(buffer);
        }
        this.call_method1(intern!(this.py(), "_allocate"), (nbytes,))
    }
}

/// Lives in a `pyopencl.Buffer`'s dictionary, and tells the pool when that buffer is dropped.
#[pyclass(frozen, module = "gpu_tether._native")]
pub struct Lease {
    block: Mutex<Option<Box<Block>>>,
    keeper: Arc<Keeper>,
}

#[pymethods]
impl Lease {
    /// Notes that the named queues' order no longer covers every use of the buffer.
    fn escape(&self) {
        self.with_block(|block| block.iter_mut().for_each(|it| it.has_escaped = true));
    }

    /// Ends the lease, and gives the pool's reference up at once.
    fn release(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(mut block) = self.with_block(Option::take) {
            let reference = block.buffer.take();
            self.keeper.receive(block);
            py.detach(|| drop(reference));
        }
        Ok(()).raise()
    }
}

impl Lease {
    fn with_block<T>(&self, change: impl FnOnce(&mut Option<Box<Block>>) -> T) -> T {
        change(&mut self.block.lock().unwrap_or_else(PoisonError::into_inner))
    }

    fn block(&mut self) -> &mut Option<Box<Block>> {
        self.block.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(block) = self.block().take() {
            self.keeper.receive(block);
        }
    }
}
