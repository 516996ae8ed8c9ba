//! The five founding reports, F1 to F5: each on the real core, and on the naive design that failed.

mod f1_gl_context;
mod f2_separate_devices;
mod f3_foreign_thread;
mod f4_nested_work;
mod f5_finalizers;

use crate::harness::Model;

pub fn models() -> Vec<Model> {
    let reports = [
        f1_gl_context::models,
        f2_separate_devices::models,
        f3_foreign_thread::models,
        f4_nested_work::models,
        f5_finalizers::models,
    ];
    reports.into_iter().flat_map(|models| models()).collect()
}

fn real(name: &'static str, rules: &'static [u8], threads: usize, body: fn()) -> Model {
    // Under loom the library's two threads are left out: see `Crew::AFFORDABLE`.
    let model = Model::new(name, rules, threads - 2 * usize::from(cfg!(loom)), body);
    model.loom(Some(3)).sampled(1_000, 20_000)
}

fn naive(name: &'static str, rules: &'static [u8], reason: &'static str, body: fn()) -> Model {
    let model = Model::new(name, rules, 2, body).must_fail(reason);
    model.loom(None).sampled(1_000, 1_000)
}
