//! Measures the pool on one allocation trace.

mod findings;

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use gpu_tether::History;
use gpu_tether_conformance::trace::{self, Trace};
use gpu_tether_conformance::{Failure, Figures, Replay};
use gpu_tether_mock::{self as mock, Builder, Call, Completion, Profile};
use gpu_tether_tests::rigs::Device;
use gpu_tether_tests::rigs::mock::MockRig;

use super::cost::Cost;
use super::progress::{self, Progress};
use super::{cell, cli};
use findings::Findings;

/// The simulated device runs behind, as a real one does. It takes many polls to show that the host
/// is really waiting, since the library's watcher polls all the time.
pub const LAG: Completion = Completion::LagUntilIdle {
    submissions: 64,
    polls: 256,
};
/// More than all of a trace's requests, so that no shortage shapes the figures unless a budget asks
/// for one.
const MEMORY: usize = 1 << 54;
/// The simulated device's objects take the host's memory, and mapping a page takes its time. How many
/// there will be cannot be told from a trace.
const LIMITS: Limits = Limits {
    objects: 1_500_000,
    mapped: 8_000_000,
};

struct Limits {
    objects: usize,
    mapped: usize,
}

pub fn run(arguments: &cli::Replay) -> Result<()> {
    let file = arguments.file.display();
    if let Some(path) = &arguments.html {
        let is_the_trace = path
            .canonicalize()
            .is_ok_and(|it| Some(it) == arguments.file.canonicalize().ok());
        ensure!(!is_the_trace, "the page would overwrite the trace {file}");
    }
    let progress = Progress::of(3 + usize::from(arguments.html.is_some()));
    progress.begin(format!("reading {file}"));
    let contents = open(&arguments.file).with_context(|| format!("cannot read {file}"))?;
    let trace = trace::read_device(contents, arguments.device).with_context(|| file.to_string())?;
    let passed = Arc::new(OnceLock::new());
    let simulate = |profile| {
        let (device, driver) = simulated(profile, LIMITS, passed.clone());
        (device, Some(driver))
    };
    let (device, driver) = match &*arguments.backend {
        "mock" => simulate(Profile::Cuda),
        "mock-segments" => simulate(Profile::NvidiaOpenCl),
        backend => (roomiest(backend)?, None),
    };
    for caveat in findings::caveats(&trace) {
        progress::note(format!("note: {file} {caveat}"));
    }

    let mut replay = Replay::new(&trace);
    if let Some(budget) = arguments.budget {
        replay = replay.budget(budget);
    }
    let explain = |failure: Failure| match (passed.get(), arguments.budget) {
        (Some(limit), _) => anyhow!("{file}: the simulated device is {limit}"),
        (None, Some(budget)) => anyhow!(failure).context(format!(
            "{file}, with a peak of {} live bytes, failed under a budget of {budget}",
            trace.peak_live_bytes()
        )),
        (None, None) => failure.into(),
    };
    progress.begin(format!("replaying {} requests", trace.requests()));
    let cost = || driver.map(|driver| Cost::of(&driver.counters()));
    let (figures, cost) = replay.measure_with(&*device.rig, cost).map_err(explain)?;
    if let Some(path) = &arguments.html {
        progress.begin("recording a replay for the page");
        let history = replay.record(&*device.rig).map_err(explain)?;
        fs::write(path, page(&history, &trace, figures)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    let findings = Findings {
        backend: &arguments.backend,
        device: cell::label(&device),
        trace: &trace,
        figures,
        modelled_driver_ms: cost.map(|cost| cost.modelled_driver_ms),
    };
    progress.begin("modelling PyTorch's allocator");
    let text = if arguments.json {
        findings.json()
    } else {
        findings.text()
    };
    drop(progress);
    Ok(writeln!(io::stdout(), "{text}")?)
}

/// A pipe is copied first, since a trace is read twice.
fn open(path: &Path) -> io::Result<File> {
    let file = File::open(path)?;
    if file.metadata()?.is_file() {
        return Ok(file);
    }
    let mut copy = tempfile::tempfile()?;
    io::copy(&mut file.take(trace::MOST_TEXT_BYTES as u64 + 1), &mut copy)?;
    Ok(copy)
}

/// A simulated device, which fails when a replay passes one of `limits`, and names that in `passed`.
fn simulated(
    profile: Profile,
    limits: Limits,
    passed: Arc<OnceLock<String>>,
) -> (Device, mock::Device) {
    let rig = MockRig::from_builder(Builder::new(profile).memory(MEMORY).completion(LAG));
    let (device, objects, mapped) = (
        rig.device().clone(),
        AtomicUsize::new(0),
        AtomicUsize::new(0),
    );
    rig.device().on_call(move |call| {
        use Call::*;
        let count = |counter: &AtomicUsize, most, what| {
            if counter.fetch_add(1, Relaxed) == most {
                passed.get_or_init(|| format!("over the limit of {most} {what}"));
                device.fault();
            }
        };
        match call {
            CreatePage | MapPage | CreateSegment | CreateWindow => {
                count(
                    &objects,
                    limits.objects,
                    "pages, mappings, segments and windows at once",
                );
            }
            ReleasePage | UnmapPage | ReleaseSegment | ReleaseWindow => {
                objects.fetch_sub(1, Relaxed);
            }
            _ => {}
        }
        if call == MapPage {
            count(&mapped, limits.mapped, "pages mapped in all");
        }
    });
    let driver = rig.device().clone();
    let device = Device {
        backend: "mock",
        name: profile.name().into(),
        rig: Box::new(rig),
    };
    (device, driver)
}

/// A machine may list a CPU driver before its GPU, but the GPU is rarely the smaller.
fn roomiest(backend: &str) -> Result<Device> {
    let mut devices = Vec::new();
    for device in cell::devices(backend)?.into_iter().rev() {
        devices.push((device.rig.open()?.info().device.capacity, device));
    }
    Ok(devices
        .into_iter()
        .max_by_key(|(capacity, _)| *capacity)
        .context("no device")?
        .1)
}

/// The history's page, with what only the replay knows under its title.
fn page(history: &History, trace: &Trace, figures: Figures) -> Result<String> {
    let mut notice =
        String::from("This is a replay of a trace, with times and addresses of its own.");
    if let factor @ 2.. = figures.scaled_down_by {
        notice += &format!(" Every size is divided by {factor}, to fit the device.");
    }
    for caveat in findings::caveats(trace) {
        notice += &format!(" The trace {caveat}.");
    }
    let mut page = Vec::new();
    history.write_page(&mut page)?;
    let title_end = format!("</h1>\n<p class=\"notice\">{notice}</p>");
    Ok(String::from_utf8(page)?.replacen("</h1>", &title_end, 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_simulated_device_ends_a_replay_that_passes_one_of_its_limits() {
        let trace = trace::read(b"op,id,bytes\nalloc,0,4194304\nalloc,1,1073741824\n").unwrap();
        let outcome = |objects, mapped| {
            let passed = Arc::new(OnceLock::new());
            let limits = Limits { objects, mapped };
            let (device, driver) = simulated(Profile::Cuda, limits, passed.clone());
            let has_failed = Replay::new(&trace).measure(&*device.rig).is_err();
            assert_eq!(has_failed, passed.get().is_some());
            let maps = driver.counters().of(Call::MapPage) as usize;
            (passed.get().cloned().unwrap_or_default(), maps)
        };
        let (_, maps) = outcome(usize::MAX, usize::MAX);
        assert_eq!(outcome(2 * maps, maps).0, "");
        assert!((outcome(3, maps).0).starts_with("over the limit of 3 pages, mappings"));
        let want = format!("over the limit of {} pages mapped in all", maps - 1);
        assert_eq!(outcome(2 * maps, maps - 1).0, want);
    }
}
