//! What the conformance suite needs of the backend: contexts, four kernels and a gate.

use std::{panic, slice};

use gpu_tether::{Bound, Builder, Context, Queue, Result, Submission};
use gpu_tether_conformance::{Gate, HeldWork, Kernels, Launch, Rig};

use super::backend::{Cpu, launch};
use super::stream::Signal;

pub struct CpuRig;

impl Rig for CpuRig {
    fn open(&self) -> Result<Builder> {
        Ok(Context::builder(Cpu::open()?))
    }

    fn kernels(&self, _: &Context) -> Result<Box<dyn Kernels>> {
        Ok(Box::new(CpuKernels))
    }

    fn faulting_kernel(&self, _: &Context) -> Result<Launch> {
        // Unlike `panic!`, this prints nothing.
        let fault = || panic::resume_unwind(Box::new(()));
        Ok(Box::new(move |submission| launch(submission, fault)))
    }

    fn affordable_submissions(&self) -> usize {
        if cfg!(debug_assertions) {
            20_000
        } else {
            usize::MAX
        }
    }
}

/// An operand, without the lifetime that would keep it from its kernel's thread.
#[derive(Clone, Copy)]
struct Words {
    address: usize,
    len: usize,
}

impl From<Bound<'_, u32>> for Words {
    fn from(operand: Bound<'_, u32>) -> Self {
        // An empty operand has no memory, and a slice cannot start at null.
        let address = if operand.is_empty() {
            align_of::<u32>()
        } else {
            operand.address()
        };
        Self {
            address,
            len: operand.len(),
        }
    }
}

impl Words {
    /// # Safety
    /// The caller is a kernel of the operand's submission, and drops the slice before it ends.
    unsafe fn read<'a>(self) -> &'a [u32] {
        // SAFETY: the core keeps the memory for that work, and orders other work's writes.
        unsafe { slice::from_raw_parts(self.address as *const u32, self.len) }
    }

    /// # Safety
    /// As for `read`; the operand is writable, and no other slice of it exists.
    unsafe fn write<'a>(self) -> &'a mut [u32] {
        // SAFETY: the core keeps the memory for that work, and orders all other work's uses.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u32, self.len) }
    }
}

/// The indices that `stamp` writes.
fn stamped(len: usize, stride: usize) -> impl Iterator<Item = usize> {
    (0..len).step_by(stride).chain(len.checked_sub(1))
}

struct CpuKernels;

impl Kernels for CpuKernels {
    fn affine(
        &self,
        submission: &Submission<'_>,
        input: Bound<'_, u32>,
        output: Bound<'_, u32>,
        scale: u32,
        shift: u32,
    ) -> Result<()> {
        let [input, output] = [input, output].map(Words::from);
        launch(submission, move || {
            // SAFETY: the suite passes distinct operands of this submission.
            let (input, output) = unsafe { (input.read(), output.write()) };
            for (output, input) in output.iter_mut().zip(input) {
                *output = input.wrapping_mul(scale).wrapping_add(shift);
            }
        })
    }

    fn add(
        &self,
        submission: &Submission<'_>,
        left: Bound<'_, u32>,
        right: Bound<'_, u32>,
        output: Bound<'_, u32>,
    ) -> Result<()> {
        let [left, right, output] = [left, right, output].map(Words::from);
        launch(submission, move || {
            // SAFETY: the suite passes operands of this submission, and a distinct output.
            let (left, right, output) = unsafe { (left.read(), right.read(), output.write()) };
            for ((output, left), right) in output.iter_mut().zip(left).zip(right) {
                *output = left.wrapping_add(*right);
            }
        })
    }

    fn stamp(
        &self,
        submission: &Submission<'_>,
        buffer: Bound<'_, u32>,
        seed: u32,
        stride: usize,
    ) -> Result<()> {
        let buffer = Words::from(buffer);
        launch(submission, move || {
            // SAFETY: the suite passes a writable operand of this submission.
            let buffer = unsafe { buffer.write() };
            for i in stamped(buffer.len(), stride) {
                buffer[i] = seed ^ i as u32;
            }
        })
    }

    fn check(
        &self,
        submission: &Submission<'_>,
        buffer: Bound<'_, u32>,
        seed: u32,
        stride: usize,
        errors: Bound<'_, u32>,
    ) -> Result<()> {
        let [buffer, errors] = [buffer, errors].map(Words::from);
        launch(submission, move || {
            // SAFETY: the suite passes distinct operands of this submission.
            let (buffer, errors) = unsafe { (buffer.read(), errors.write()) };
            if stamped(buffer.len(), stride).any(|i| buffer[i] != seed ^ i as u32) {
                errors[0] += 1;
            }
        })
    }

    fn hold(&self, queue: &Queue) -> Result<Box<dyn Gate>> {
        let gate = CpuGate(Signal::default());
        let opened = gate.0.clone();
        queue.submit((), |submission, ()| {
            launch(submission, move || *opened.wait())
        })?;
        Ok(Box::new(gate))
    }

    fn held_work(&self) -> HeldWork {
        HeldWork::Other("a sleeping thread")
    }
}

struct CpuGate(Signal);

impl Gate for CpuGate {
    fn open(&self) {
        self.0.get_or_init(|| ());
    }
}

impl Drop for CpuGate {
    fn drop(&mut self) {
        self.open();
    }
}
