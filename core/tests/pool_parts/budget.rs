//! The budget while driver calls are under way, and the allowance for moves.

use crate::Wait;
use crate::backend::{Info, MemoryInfo, MemoryKind, Scheme};
use crate::device::Options;
use crate::pool::Pool;

fn pool(scheme: Scheme, capacity: usize) -> std::sync::Arc<Pool> {
    let memory = MemoryInfo::new(scheme, capacity);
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
    let pool = pool(Scheme::Segments, 1000);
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

#[test]
fn the_margin_and_the_allowance_are_as_documented() {
    const MIB: usize = 1 << 20;
    let pool = pool(Scheme::Pages(2 * MIB), 80 << 30);
    let mut state = pool.state.lock();
    (state.peak_used, state.reserved, state.granted) = (4096 * MIB, 4096 * MIB, 28 * MIB);
    assert_eq!(pool.margin_left(&state), 100 * MIB);
    state.space.spent_on_moves = 7;
    assert_eq!(pool.calls_left(&state, 100), 256 + 4 * 184 - 200 - 7);
    // Of this further GiB, 24 of the largest pages lie beyond a 16th over the peak.
    state.reserved += 1024 * MIB;
    assert_eq!(
        pool.calls_left(&state, 100),
        256 + 5 * 184 + 24 * 48 - 200 - 7
    );
}
