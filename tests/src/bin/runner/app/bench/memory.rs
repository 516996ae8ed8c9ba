//! How tight the pool is, and what it asks of the driver, beside the models of PyTorch's allocator.

use anyhow::Result;
use gpu_tether_conformance::trace::Trace;
use gpu_tether_mock::Profile;

use super::super::cost::Cost;
use super::super::cost::pytorch::{self, Mode};
use super::patterns;
use super::report::number;
use super::row::{
    Row,
    Target::{self, AtMost},
};
use super::script::Script;
use super::sheet::Sheet;
use super::simulation::{Pace, Pass, Setup};

const PAGES: Setup = Setup {
    profile: Profile::Cuda,
    budget: None,
    waits: false,
};
const SEGMENTS: Setup = Setup {
    profile: Profile::NvidiaOpenCl,
    ..PAGES
};
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

pub fn rows(sheet: &mut Sheet, scripts: &[Script]) {
    for Script { name, trace, .. } in scripts {
        let live = trace.peak_live_bytes();
        let with_slack = (1000 * (live + 128 * MIB) / live) as f64 / 1e3;
        let limits = (with_slack.max(1.05), 300 + 200 * live / GIB);
        let name = format!("memory: pages, {name}");
        against_models(sheet, &name, limits, PAGES, || Ok(trace.clone()));
    }
    for Script { name, trace, .. } in scripts {
        let name = format!("memory: pages under a budget, {name}");
        let waits_name = format!("{name}, host waits / allocations");
        sheet.rows([&name, &waits_name], || {
            let pass = under_budget(PAGES, trace, 1.03)?;
            let counts = [pass.host_waits, trace.streams_of_buffers().count() as u64];
            Ok([
                tightness(&pass, 1.03)?,
                none_of(counts)?.spoilt_by(pass.stopped),
            ])
        });
    }
    for Script { name, trace, .. } in scripts {
        let name = format!("memory: segments, {name}");
        sheet.rows(
            [&name, &format!("{name} / PyTorch's default, modelled")],
            || {
                let (pass, default) = (
                    SEGMENTS.replay(trace)?,
                    pytorch::model(Mode::Default, trace),
                );
                let peaks = [pass.cost, default].map(|it| it.peak_reserved_bytes);
                let row = in_mib(peaks, 1.1)?.note(format!("PyTorch: {default}"));
                Ok([tightness(&pass, 1.5)?, row.spoilt_by(pass.stopped)])
            },
        );
    }
    for Script { name, trace, .. } in scripts {
        sheet.row(&format!("memory: segments under a budget, {name}"), || {
            let pass = under_budget(SEGMENTS, trace, 1.10)?;
            let note = format!("{}; {} host waits", pass.cost, pass.host_waits);
            Ok(tightness(&pass, 1.10)?.note(note).spoilt_by(pass.stopped))
        });
    }
    for Script { name, trace, .. } in scripts.iter().filter(|it| it.has_fixed_shapes) {
        for (scheme, setup) in [("pages", PAGES), ("segments", SEGMENTS)] {
            let name = format!("memory: {scheme}, driver calls of a second {name} / the first");
            sheet.row(&name, || second_replay(setup, trace));
        }
    }
    let paces: [(_, Pace); 2] = [
        ("a request each in turn", |step, _| step),
        ("ending together", |step, steps| (step << 32) / steps),
    ];
    for (manner, pace) in paces {
        let name = format!("memory: pages, three traces on three queues, {manner}");
        sheet.row(&name, || {
            let traces: Vec<_> = scripts.iter().map(|script| &script.trace).collect();
            tightness(&PAGES.run(|it| it.interleave(&traces, pace))?, 1.10)
        });
    }
    pattern_rows(sheet);
}

fn pattern_rows(sheet: &mut Sheet) {
    type Pattern = fn() -> Result<Trace>;
    let [pages, segments] = [PAGES, SEGMENTS].map(|it| Setup { waits: true, ..it });
    #[rustfmt::skip]
    let limits: [(_, Pattern, _, _, _); 5] = [
        ("a growing result", patterns::growing_result, pages, 1.6, 2000),
        ("growing caches", patterns::growing_caches, pages, 1.1, 2500),
        ("small growing caches", patterns::small_growing_caches, pages, 1.35, 1000),
        ("served requests", patterns::served_requests, pages, 1.2, 12_000),
        ("a growing result on segments", patterns::growing_result, segments, 3.5, 3000),
    ];
    for (name, pattern, setup, most_reserved, most_calls) in limits {
        let name = format!("memory: pattern, {name}");
        against_models(sheet, &name, (most_reserved, most_calls), setup, pattern);
    }
    sheet.row(
        "memory: pattern, results that outlive their queues / allowed",
        || results_outlive_their_queues(pages),
    );
    sheet.row(
        "memory: pattern, a queue for each request, driver calls / requests",
        || queue_for_each_request(pages),
    );
}

fn in_mib(bytes: [usize; 2], most: f64) -> Result<Row> {
    Row::new(bytes.map(|it| it as f64 / MIB as f64), "MiB", AtMost(most))
}

fn none_of(counts: [u64; 2]) -> Result<Row> {
    Row::new(counts.map(|count| count as f64), "count", AtMost(0.0))
}

fn tightness(pass: &Pass, most: f64) -> Result<Row> {
    let row = in_mib([pass.cost.peak_reserved_bytes, pass.peak_live_bytes], most)?;
    Ok(row.note(pass.cost.to_string()).spoilt_by(pass.stopped))
}

/// Adds rows for the memory, the calls and their modelled time, with the models' figures in the notes.
fn against_models(
    sheet: &mut Sheet,
    name: &str,
    (most_reserved, most_calls): (f64, usize),
    setup: Setup,
    trace: impl FnOnce() -> Result<Trace>,
) {
    let calls_name = format!("{name}, driver calls / allowed");
    let time_name = format!("{name}, modelled driver time / expandable segments'");
    sheet.rows([name, &calls_name, &time_name], || {
        let trace = trace()?;
        let pass = setup.replay(&trace)?;
        let models = [Mode::Default, Mode::Expandable].map(|mode| pytorch::model(mode, &trace));
        let note = |figure: &dyn Fn(Cost) -> f64| {
            let [default, expandable] = models.map(|it| number(figure(it)));
            format!("models of PyTorch: default {default}, expandable {expandable}")
        };
        let ratio = |it: Cost| it.peak_reserved_bytes as f64 / pass.peak_live_bytes as f64;
        let calls = |it: Cost| it.driver_memory_calls as f64;
        let time = |it: Cost| it.modelled_driver_ms;
        let counts = [calls(pass.cost), most_calls as f64];
        let rows = [
            tightness(&pass, most_reserved)?.note(note(&ratio)),
            Row::new(counts, "count", AtMost(1.0))?.note(note(&calls)),
            Row::new([pass.cost, models[1]].map(time), "ms", Target::None)?.note(note(&time)),
        ];
        Ok(rows.map(|row| row.spoilt_by(pass.stopped)))
    });
}

fn under_budget(setup: Setup, trace: &Trace, times_live: f64) -> Result<Pass> {
    let budget = Some((trace.peak_live_bytes() as f64 * times_live) as usize);
    Setup { budget, ..setup }.replay(trace)
}

fn second_replay(setup: Setup, trace: &Trace) -> Result<Row> {
    let passes = setup.run(|it| Ok([it.replay(trace)?, it.replay(trace)?]))?;
    let [first, both] = passes.each_ref().map(|it| it.cost.driver_memory_calls);
    Ok(none_of([both - first, first])?.spoilt_by(passes[0].stopped.or(passes[1].stopped)))
}

/// Each of 4,000 requests has a queue of its own, and leaves a result of 1 KiB.
fn results_outlive_their_queues(setup: Setup) -> Result<Row> {
    let budget = Some(GIB);
    let (reserved, stopped) = Setup { budget, ..setup }.run(|it| {
        let result = |_| {
            let result = it.alloc(&it.context.queue()?, 1024);
            _ = it.maintenance.reap();
            result
        };
        let stopped = match (0..4000).map(result).collect::<Result<Vec<_>, _>>() {
            Err(gpu_tether::Error::OutOfMemory(_)) => Some("ran out of memory"),
            results => results.map(|_| None)?,
        };
        Ok((it.cost().peak_reserved_bytes, stopped))
    })?;
    Ok(in_mib([reserved, 64 * MIB], 1.0)?.spoilt_by(stopped))
}

/// Each request makes a queue and uses 64 MiB, and the reaper runs before the next comes.
fn queue_for_each_request(setup: Setup) -> Result<Row> {
    const REQUESTS: usize = 100;
    setup.run(|it| {
        let calls_after = |requests| -> Result<u64> {
            for _ in 0..requests {
                it.alloc(&it.context.queue()?, 64 * MIB)?;
                _ = it.maintenance.reap();
            }
            Ok(it.cost().driver_memory_calls)
        };
        let warm = calls_after(20)?;
        let calls = calls_after(REQUESTS)? - warm;
        Row::new([calls as f64, REQUESTS as f64], "count", AtMost(1.0))
    })
}

#[cfg(test)]
mod tests {
    use gpu_tether_conformance::trace;

    use super::*;

    #[test]
    fn a_replay_that_runs_out_of_its_budget_misses_any_target() {
        let trace = trace::read(b"op,id,bytes\nalloc,0,8388608\nalloc,1,8388608").unwrap();
        let met = |budget| {
            let pass = under_budget(PAGES, &trace, budget).unwrap();
            tightness(&pass, 2.0).unwrap().met
        };
        assert_eq!([met(1.0), met(0.75)], [Some(true), Some(false)]);
    }
}
