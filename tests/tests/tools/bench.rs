//! `bench` as its users meet it, and the memory targets, which are counts and so can be held here.

use std::fs;
use std::path::Path;
use std::process::Output;

use crate::{json_of, runner, stderr};

fn bench(arguments: &[&str]) -> Output {
    runner().arg("bench").args(arguments).output().unwrap()
}

/// Of the rows that match, `count` have a target. The others are modelled times.
#[track_caller]
fn assert_met(filter: &str, count: usize) {
    let output = bench(&["--json", filter]);
    let rows = json_of(&output, 0);
    let (times, rows): (Vec<_>, Vec<_>) =
        (rows.as_array().unwrap().iter()).partition(|row| row["met"].is_null());
    assert_eq!(rows.len(), count, "{}", stderr(&output));
    for row in rows {
        let [ours, baseline, ratio, target] =
            ["ours", "baseline", "ratio", "target"].map(|key| row[key].as_f64().unwrap());
        assert!((ours / baseline - ratio).abs() < 1e-9, "{row}");
        assert!(ratio <= target && row["met"] == true, "{row}");
    }
    for row in times {
        assert!(row["name"].as_str().unwrap().contains("modelled"), "{row}");
    }
}

#[test]
fn pages_meet_their_targets_for_memory_and_driver_calls() {
    assert_met("memory: pages", 15);
}

#[test]
fn segments_meet_their_memory_targets() {
    assert_met("memory: segments", 10);
}

#[test]
fn hard_patterns_stay_within_their_limits() {
    assert_met("memory: pattern", 12);
}

#[test]
fn a_filter_that_matches_nothing_is_an_error() {
    let output = bench(&["--json", "no such row"]);
    assert_eq!((output.status.code(), &*output.stdout), (Some(1), &b""[..]));
    assert!(stderr(&output).contains("no row's name contains `no such row`"));
}

#[test]
fn only_the_marked_part_of_a_page_is_replaced() {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("benchmarks.md");
    let rewrite = |page: &str| {
        fs::write(&path, page).unwrap();
        let output = bench(&["pages, resnet", "--markdown", path.to_str().unwrap()]);
        (output.status.code(), fs::read_to_string(&path).unwrap())
    };
    assert_eq!(rewrite("no marks"), (Some(1), "no marks".into()));

    let (code, page) = rewrite("top\n<!-- figures -->\nstale\n<!-- end of figures -->\nbottom");
    assert_eq!(code, Some(0));
    assert!(
        page.starts_with("top\n") && page.ends_with("\nbottom"),
        "{page}"
    );
    assert!(
        page.contains("| memory: pages, ResNet-50 |") && !page.contains("stale"),
        "{page}"
    );
}
