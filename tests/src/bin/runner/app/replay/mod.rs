//! Measures the pool on one allocation trace.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};
use gpu_tether::History;
use gpu_tether_conformance::trace::{self, Trace};
use gpu_tether_conformance::{Failure, Figures, Replay};
use gpu_tether_mock::{Builder, Call, Completion, Profile};
use gpu_tether_tests::rigs::Device;
use gpu_tether_tests::rigs::mock::MockRig;

use super::progress::{self, Progress};
use super::{cell, cli};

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
    let progress = Progress::of(2 + usize::from(arguments.html.is_some()));
    progress.begin(format!("reading {file}"));
    let contents = open(&arguments.file).with_context(|| format!("cannot read {file}"))?;
    let trace = trace::read_from(contents).with_context(|| file.to_string())?;
    let passed = Arc::new(OnceLock::new());
    let device = match &*arguments.backend {
        "mock" => simulated(Profile::Cuda, LIMITS, passed.clone()),
        "mock-segments" => simulated(Profile::NvidiaOpenCl, LIMITS, passed.clone()),
        backend => roomiest(backend)?,
    };

    if let overwritten @ 1.. = trace.overwritten_events() {
        progress::note(format!(
            "note: {file} is only the end of a run: the recorder had overwritten {overwritten} \
             earlier events"
        ));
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
    let figures = replay.measure(&*device.rig).map_err(explain)?;
    if let Some(path) = &arguments.html {
        progress.begin("recording a replay for the page");
        let history = replay.record(&*device.rig).map_err(explain)?;
        fs::write(path, page(&history, &trace, figures)?)
            .with_context(|| format!("cannot write {}", path.display()))?;
    }
    drop(progress);

    let text = if arguments.json {
        json(arguments, &device, figures)
    } else {
        text(&device, figures)
    };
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
fn simulated(profile: Profile, limits: Limits, passed: Arc<OnceLock<String>>) -> Device {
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
    Device {
        backend: "mock",
        name: profile.name().into(),
        rig: Box::new(rig),
    }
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
    if let overwritten @ 1.. = trace.overwritten_events() {
        notice += &format!(
            " The trace is only the end of a run: its recorder had overwritten {overwritten} \
             earlier events."
        );
    }
    let mut page = Vec::new();
    history.write_page(&mut page)?;
    let title_end = format!("</h1>\n<p class=\"notice\">{notice}</p>");
    Ok(String::from_utf8(page)?.replacen("</h1>", &title_end, 1))
}

fn json(arguments: &cli::Replay, device: &Device, figures: Figures) -> String {
    let object = serde_json::json!({
        "backend": arguments.backend,
        "device": cell::label(device),
        "scaled_down_by": figures.scaled_down_by,
        "peak_live_bytes": figures.peak_live_bytes,
        "peak_reserved_bytes": figures.peak_reserved_bytes,
        "driver_memory_calls": figures.driver_memory_calls,
        "host_waits": figures.host_waits,
        "ns_per_pair": figures.ns_per_pair,
    });
    format!("{object:#}")
}

fn text(device: &Device, figures: Figures) -> String {
    let (live, reserved) = (figures.peak_live_bytes, figures.peak_reserved_bytes);
    let ratio = reserved as f64 / live.max(1) as f64;
    let rows = [
        (
            "device",
            format!("{}: {}", device.backend, cell::label(device)),
        ),
        ("scaled down by", figures.scaled_down_by.to_string()),
        ("peak live bytes", live.to_string()),
        (
            "peak reserved bytes",
            format!("{reserved} ({ratio:.3} times live)"),
        ),
        (
            "driver memory calls",
            figures.driver_memory_calls.to_string(),
        ),
        ("host waits", figures.host_waits.to_string()),
        ("ns per pair", format!("{:.1}", figures.ns_per_pair)),
    ];
    rows.map(|(name, value)| format!("{name:20} {value}"))
        .join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_simulated_device_ends_a_replay_that_passes_one_of_its_limits() {
        // Ten pages, each mapped once.
        let trace = trace::read(b"op,id,bytes\nalloc,0,20971520\n").unwrap();
        let outcome = |objects, mapped| {
            let passed = Arc::new(OnceLock::new());
            let device = simulated(Profile::Cuda, Limits { objects, mapped }, passed.clone());
            let has_failed = Replay::new(&trace).measure(&*device.rig).is_err();
            assert_eq!(has_failed, passed.get().is_some());
            passed.get().cloned().unwrap_or_default()
        };
        assert_eq!(outcome(20, 10), "");
        assert!(outcome(19, 10).starts_with("over the limit of 19 pages, mappings"));
        assert_eq!(outcome(20, 9), "over the limit of 9 pages mapped in all");
    }
}
