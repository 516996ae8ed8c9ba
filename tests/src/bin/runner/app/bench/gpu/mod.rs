//! The rows that need a real GPU. They run on CUDA's device 0.

mod launch;
mod peers;
mod pipeline;
mod pool;
mod raw;
mod replay;
mod torch;

use std::cell::OnceCell;

use anyhow::{Result, ensure};
use gpu_tether::{Context, Error};
use gpu_tether_conformance::Rig;
use gpu_tether_cuda::Cuda;
use gpu_tether_tests::rigs::cuda::CudaRig;

use super::row::Row;
use super::script::Script;
use super::sheet::Sheet;
use torch::Torch;

const THREADS: &str = "gpu: 16 threads, a queue each / the fastest peer";
const LAUNCH: &str = "gpu: submit and launch with three operands / raw launch";
const WAIT: &str = "gpu: wait for a 10 us kernel / cuStreamSynchronize";
const PIPELINE: &str = "gpu: three-queue pipeline / hand-written";

const FIRST: &str = "gpu: first replay of";
const WARM: &str = "gpu: warm replay of";

/// Filters that match each row once.
pub const FILTERS: [&str; 6] = [LAUNCH, WAIT, PIPELINE, THREADS, FIRST, WARM];

type Replay = fn(&Gpu, &Torch, &Script) -> Result<Row>;

/// The name of each row that replays a trace, with how and what.
fn replays(scripts: &[Script]) -> impl Iterator<Item = (String, Replay, &Script)> {
    let ways: [(_, Replay); 2] = [(FIRST, replay::first), (WARM, replay::warm)];
    ways.into_iter().flat_map(move |(start, replay)| {
        scripts.iter().map(move |script| {
            let name = format!("{start} {} / PyTorch's expandable segments", script.name);
            (name, replay, script)
        })
    })
}

/// The device under test.
struct Gpu {
    context: Context,
    /// The driver is the stand-in, so the rows do as little as shows that their code runs.
    is_simulated: bool,
}

impl Gpu {
    fn open() -> gpu_tether::Result<Self> {
        let rig = CudaRig::new(0, Cuda::options());
        Ok(Self {
            context: rig.open()?.build()?,
            is_simulated: rig.is_simulated(),
        })
    }

    fn turns(&self, turns: usize) -> usize {
        if self.is_simulated { 1 } else { turns }
    }

    /// Runs raw driver calls with the device's context current.
    fn current<T>(&self, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        self.context
            .with_backend(|cuda: &Cuda| cuda.with_current(|| Ok(calls())))?
    }
}

pub fn rows(sheet: &mut Sheet, scripts: &[Script]) {
    let names = [THREADS, LAUNCH, WAIT, PIPELINE].map(String::from);
    if !names
        .into_iter()
        .chain(replays(scripts).map(|(name, ..)| name))
        .any(|name| sheet.wants(&name))
    {
        return;
    }
    match Gpu::open() {
        Ok(gpu) if gpu.is_simulated => {
            sheet.leave_out("the GPU rows", "the CUDA driver is simulated")
        }
        Ok(gpu) => {
            sheet
                .devices
                .push(format!("CUDA: {}", gpu.context.info().name));
            measure(sheet, &gpu, scripts);
        }
        Err(error @ Error::Unavailable(_)) => sheet.leave_out("the GPU rows", error),
        Err(error) => sheet.fail("the GPU rows", &error.into()),
    }
}

/// Runs the rows' code on the stand-in for libcuda, and gives no figure and no verdict.
pub fn rehearse(sheet: &mut Sheet, scripts: &[Script]) -> Result<()> {
    let gpu = Gpu::open()?;
    ensure!(
        gpu.is_simulated,
        "a rehearsal needs the stand-in for libcuda"
    );
    sheet.is_rehearsal = true;
    measure(sheet, &gpu, scripts);
    ensure!(
        sheet.failures == 0,
        "{} of the rehearsals failed",
        sheet.failures
    );
    gpu.context.close(raw::PATIENCE)?;
    CudaRig::new(0, Cuda::options())
        .verdict()
        .map_err(anyhow::Error::msg)
}

fn measure(sheet: &mut Sheet, gpu: &Gpu, scripts: &[Script]) {
    sheet.row(LAUNCH, || launch::three_operands(gpu));
    sheet.row(WAIT, || launch::short_wait(gpu));
    sheet.row(PIPELINE, || pipeline::throughput(gpu));

    // Compiling against PyTorch takes a while, so it waits until a row needs it.
    let loaded = OnceCell::new();
    let torch = |sheet: &mut Sheet| {
        let load = || {
            Torch::load()
                .inspect_err(|why| sheet.leave_out("PyTorch, and the GPU replays", why))
                .ok()
        };
        loaded.get_or_init(load).as_ref()
    };
    if sheet.wants(THREADS) {
        let torch = torch(sheet);
        match peers::all(gpu, torch, sheet) {
            Ok(sides) if sides.len() == 1 => {
                sheet.leave_out("the row against peers", "there is no peer")
            }
            Ok(sides) => sheet.row(THREADS, || pool::many_threads(gpu, &sides)),
            Err(error) => sheet.fail("the peers", &error),
        }
    }
    for (name, replay, script) in replays(scripts) {
        let Some(torch) = sheet.wants(&name).then(|| torch(sheet)).flatten() else {
            continue;
        };
        // Both pools hold the trace at once, and PyTorch's can be well over its peak.
        if gpu.context.info().device.capacity / 3 < script.trace.peak_live_bytes() {
            sheet.leave_out(&name, "the device has under three times its peak");
            continue;
        }
        sheet.row(&name, || replay(gpu, torch, script));
    }
}
