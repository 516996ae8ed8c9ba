//! The budget, while driver calls are under way.

use crate::Wait;
use crate::backend::{Info, MemoryInfo, MemoryKind, Scheme};
use crate::device::Options;
use crate::pool::Pool;

fn pool() -> std::sync::Arc<Pool> {
    let memory = MemoryInfo::new(Scheme::Segments, 1000);
    let options = Options {
        budget: None,
        host_budget: None,
        wait_limit: Wait::forever(),
        max_pending: 1,
        max_retired_bytes: None,
        idle_release: None,
        pressure_threshold: 1.0,
    };
    let info = Info::new("none", "none", memory.clone(), memory);
    Pool::new(MemoryKind::Device, &info, &options)
}

#[test]
fn room_that_is_granted_is_nobody_elses_but_may_come_back() {
    let pool = pool();
    let grant = |bytes| pool.grant(&mut pool.state.lock(), bytes);
    let room = || pool.room(&pool.state.lock());
    let mut spent = grant(600);
    spent.spend(500);
    drop(spent);
    let grant = grant(300);
    assert_eq!(room(), 200);
    pool.state.lock().reserved -= 500;
    let is_in_flux = || pool.stats().1;
    assert!(is_in_flux());
    drop(grant);
    assert!(!is_in_flux());
    assert_eq!(room(), 1000);
}
