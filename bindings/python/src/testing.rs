//! The mock's gate, for `gpu_tether.testing`.

use std::sync::{Mutex, PoisonError};

use gpu_tether::backend::check_process;
use gpu_tether::{Error, Release, Tethered};
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::diagnostics::site;
use crate::error::Raise;
use crate::queue::Queue;

/// The base of Python's `Gate`. The mock's own gate takes a lock when it is dropped, so the reaper
/// drops it. An open one holds nothing.
#[pyclass(frozen, subclass, module = "gpu_tether._native")]
pub struct Gate(Mutex<Option<Tethered<gpu_tether_mock::Gate>>>);

#[pymethods]
impl Gate {
    #[new]
    fn new(py: Python<'_>, queue: &Queue) -> PyResult<Self> {
        let site = site(py, &queue.context);
        py.detach(|| -> gpu_tether::Result<_> {
            let gate = gpu_tether_mock::hold(&queue.queue).map_err(|error| match error {
                Error::WrongBackend => Error::Unsupported("only a mock's queue can be held".into()),
                other => other,
            })?;
            if let Some(site) = &site {
                queue.queue.event()?.set_site(site);
            }
            let gate = queue.context.tether(gate, Release::Prompt)?;
            Ok(Self(Mutex::new(Some(gate))))
        })
        .raise()
    }

    /// Lets the work finish. Non-blocking.
    fn open(&self, py: Python<'_>) -> PyResult<()> {
        check_process().raise()?;
        let gate = self.0.lock().unwrap_or_else(PoisonError::into_inner).take();
        py.detach(|| gate.inspect(|it| it.open()));
        Ok(())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (*_raised))]
    fn __exit__(&self, py: Python<'_>, _raised: &Bound<'_, PyTuple>) -> PyResult<()> {
        self.open(py)
    }
}
