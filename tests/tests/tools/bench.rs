//! `bench` as its users meet it, and the memory targets, which are counts and so can be held here.

use std::fs;
use std::path::Path;
use std::process::Output;

use crate::{json_of, runner, stderr};

fn bench(arguments: &[&str]) -> Output {
    runner().arg("bench").args(arguments).output().unwrap()
}

#[track_caller]
fn assert_met(filter: &str, count: usize) {
    let output = bench(&["--json", filter]);
    let rows = json_of(&output, 0);
    let rows = rows.as_array().unwrap();
    assert_eq!(rows.len(), count, "{}", stderr(&output));
    for row in rows {
        let [ours, baseline, ratio, target] =
            ["ours", "baseline", "ratio", "target"].map(|key| row[key].as_f64().unwrap());
        assert!((ours / baseline - ratio).abs() < 1e-9, "{row}");
        assert!(ratio <= target && row["met"] == true, "{row}");
    }
}

#[test]
fn a_tight_budget_is_enough() {
    assert_met("under a budget", 9);
}

#[test]
fn a_second_replay_and_interleaved_queues_meet_their_targets() {
    assert_met("driver calls of a second", 2);
    assert_met("three queues", 2);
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
