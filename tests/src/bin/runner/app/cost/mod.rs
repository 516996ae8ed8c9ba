//! What an allocator asks of the driver for a trace, and how long that would take on a real one.

pub mod pytorch;

use std::fmt;

use gpu_tether_mock::{Call, Counters};

/// The microseconds that each call took on an H100 with driver 580.178, whatever its size. Segments
/// and windows were timed in pairs, so each half gets half.
const PRICES: [(Call, f64); 8] = [
    (Call::CreatePage, 13.1),
    (Call::MapPage, 36.5),
    (Call::UnmapPage, 21.9),
    (Call::ReleasePage, 13.9),
    (Call::CreateSegment, 29.0),
    (Call::ReleaseSegment, 29.0),
    (Call::CreateWindow, 0.4),
    (Call::ReleaseWindow, 0.4),
];

#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Cost {
    pub peak_reserved_bytes: usize,
    /// Each create, map, unmap and release of a page or a segment.
    pub driver_memory_calls: u64,
    /// Those calls, and the windows', at their prices. Nothing was timed.
    pub modelled_driver_ms: f64,
}

impl Cost {
    fn new(peak_reserved_bytes: usize, count: impl Fn(Call) -> u64) -> Self {
        let is_window = |call| matches!(call, Call::CreateWindow | Call::ReleaseWindow);
        let calls = PRICES.iter().filter(|(call, _)| !is_window(*call));
        let microseconds = PRICES.map(|(call, price)| count(call) as f64 * price);
        Self {
            peak_reserved_bytes,
            driver_memory_calls: calls.map(|&(call, _)| count(call)).sum(),
            modelled_driver_ms: microseconds.iter().sum::<f64>().round() / 1e3,
        }
    }

    /// What a simulated driver has seen, so that the pool is not its own judge.
    pub fn of(counters: &Counters) -> Self {
        Self::new(counters.peak_device_bytes, |call| counters.of(call))
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (calls, ms) = (self.driver_memory_calls, self.modelled_driver_ms);
        write!(f, "{calls} calls, modelled as {ms:.1} ms")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_take_time_but_are_no_memory_calls_and_ranges_are_free() {
        let cost = Cost::new(0, |call| match call {
            Call::CreatePage | Call::MapPage => 512,
            Call::CreateWindow | Call::ReserveRange => 1000,
            _ => 0,
        });
        assert_eq!(cost.to_string(), "1024 calls, modelled as 25.8 ms");
    }
}
