//! The core's [`gpu_tether::Retry`], which `gpu_tether._patience` steps through.

use std::time::Duration;

use gpu_tether::Cause;
use pyo3::prelude::*;

use crate::context::Context;

#[pyclass(frozen, eq, module = "gpu_tether._native")]
#[pyo3(rename_all = "SCREAMING_SNAKE_CASE")]
#[derive(PartialEq)]
pub enum Step {
    Stop,
    Yield,
    CollectYoung,
    CollectAll,
}

#[pyclass(module = "gpu_tether._native")]
pub struct Retry(gpu_tether::Retry, gpu_tether::Context);

impl Retry {
    fn step(&mut self, py: Python<'_>, cause: Cause) -> Step {
        match py.detach(|| self.0.step(&self.1, cause)) {
            gpu_tether::Step::Stop => Step::Stop,
            gpu_tether::Step::Yield => Step::Yield,
            gpu_tether::Step::CollectYoung => Step::CollectYoung,
            gpu_tether::Step::CollectAll => Step::CollectAll,
        }
    }
}

#[pymethods]
impl Retry {
    #[new]
    fn new(context: &Context, seconds: f64) -> Self {
        let limit = Duration::try_from_secs_f64(seconds).ok();
        Self(gpu_tether::Retry::new(limit), context.0.clone())
    }

    fn under_pressure(&mut self, py: Python<'_>) -> Step {
        self.step(py, Cause::Pressure)
    }

    fn while_pending(&mut self, py: Python<'_>) -> Step {
        self.step(py, Cause::Pending)
    }

    fn when_short(
        &mut self,
        py: Python<'_>,
        requested_bytes: usize,
        limit_bytes: usize,
        waiting_can_help: bool,
    ) -> Step {
        let cause = Cause::Shortage {
            requested_bytes,
            limit_bytes,
            waiting_can_help,
        };
        self.step(py, cause)
    }

    fn found_garbage(&mut self) {
        self.0.found_garbage();
    }
}
