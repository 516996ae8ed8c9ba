//! The figures behind `torch.cuda.memory_stats`, kept as PyTorch keeps its own.

use std::collections::BTreeMap;
use std::sync::Mutex;

use gpu_tether::backend::check_process;
use gpu_tether::{CacheUsage, Result};
use pyo3::prelude::*;

use super::pools::{self, lock};
use crate::error::Raise;

/// PyTorch counts a request of up to this many bytes as small.
const SMALL: usize = 1 << 20;

/// By device.
static TALLIES: Mutex<BTreeMap<usize, Tally>> = Mutex::new(BTreeMap::new());

#[derive(Clone, Copy, Default, IntoPyObject)]
pub struct Level {
    current: usize,
    peak: usize,
    allocated: usize,
    freed: usize,
}

impl Level {
    fn set(&mut self, value: usize) {
        self.allocated += value.saturating_sub(self.current);
        self.freed += self.current.saturating_sub(value);
        (self.current, self.peak) = (value, self.peak.max(value));
    }
}

#[derive(Clone, Copy, Default, IntoPyObject)]
pub struct Levels {
    all: Level,
    small_pool: Level,
    large_pool: Level,
}

impl Levels {
    fn set(&mut self, small: usize, large: usize) {
        self.small_pool.set(small);
        self.large_pool.set(large);
        self.all.set(small + large);
    }

    fn change(&mut self, is_small: bool, by: isize) {
        let part = match is_small {
            true => &mut self.small_pool,
            false => &mut self.large_pool,
        };
        for level in [part, &mut self.all] {
            level.set(level.current.saturating_add_signed(by));
        }
    }
}

/// The names are PyTorch's.
#[derive(Clone, Copy, Default, IntoPyObject)]
pub struct Figures {
    allocation: Levels,
    allocated_bytes: Levels,
    requested_bytes: Levels,
    active_bytes: Levels,
    reserved_bytes: Levels,
    num_alloc_retries: u64,
    num_ooms: u64,
    num_device_alloc: u64,
    num_device_free: u64,
}

#[derive(Default)]
pub struct Tally {
    figures: Figures,
    usage: CacheUsage,
}

impl Tally {
    /// Notes the pool's figures. It is not divided by size, so they count as large.
    pub fn observe(&mut self, usage: CacheUsage) {
        let (it, before) = (&mut self.figures, std::mem::replace(&mut self.usage, usage));
        it.num_device_alloc += u64::from(usage.reserved_bytes > before.reserved_bytes);
        it.num_device_free += u64::from(usage.reserved_bytes < before.reserved_bytes);
        it.num_alloc_retries += usage.shortages.saturating_sub(before.shortages);
        self.usage.shortages = usage.shortages.max(before.shortages);
        it.reserved_bytes.set(0, usage.reserved_bytes);
        let (small, large) = (it.allocated_bytes.small_pool, it.allocated_bytes.large_pool);
        (it.active_bytes).set(small.current, large.current + usage.awaiting_bytes);
    }

    /// Counts a tensor in, or with a `sign` of -1 out. It stays active until the next `observe`.
    pub fn count(&mut self, bytes: usize, size: usize, sign: isize) {
        let (it, is_small) = (&mut self.figures, size <= SMALL);
        it.allocation.change(is_small, sign);
        it.requested_bytes.change(is_small, sign * bytes as isize);
        it.allocated_bytes.change(is_small, sign * size as isize);
        it.active_bytes
            .change(is_small, sign.max(0) * size as isize);
    }

    pub fn count_failure(&mut self) {
        self.figures.num_ooms += 1;
    }
}

pub fn with<R>(device: usize, change: impl FnOnce(&mut Tally) -> R) -> R {
    change(lock(&TALLIES).entry(device).or_default())
}

/// Brings a device's figures up to date. It opens no device.
fn refreshed<R>(device: usize, change: impl FnOnce(&mut Figures) -> R) -> Result<R> {
    check_process()?;
    let usage = pools::find(device).map_or(Ok(CacheUsage::default()), |pool| {
        // The figures of a device that has failed are still worth having.
        _ = pool.cache.refresh();
        pool.cache.usage()
    })?;
    Ok(with(device, |tally| {
        tally.observe(usage);
        change(&mut tally.figures)
    }))
}

#[pyfunction]
pub fn memory_stats(py: Python<'_>, device: usize) -> PyResult<Figures> {
    py.detach(|| refreshed(device, |it| *it)).raise()
}

/// Resets the peaks, or else the totals.
#[pyfunction]
pub fn reset_stats(py: Python<'_>, device: usize, peaks: bool) -> PyResult<()> {
    let reset = |it: &mut Figures| {
        let kinds = [
            &mut it.allocation,
            &mut it.allocated_bytes,
            &mut it.requested_bytes,
            &mut it.active_bytes,
            &mut it.reserved_bytes,
        ];
        for kind in kinds {
            for level in [&mut kind.all, &mut kind.small_pool, &mut kind.large_pool] {
                match peaks {
                    true => level.peak = level.current,
                    false => (level.allocated, level.freed) = (0, 0),
                }
            }
        }
        if !peaks {
            (it.num_alloc_retries, it.num_ooms) = (0, 0);
            (it.num_device_alloc, it.num_device_free) = (0, 0);
        }
    };
    py.detach(|| refreshed(device, reset)).raise()
}

#[pyfunction]
pub fn memory_fraction(device: usize) -> f64 {
    pools::find(device).map_or(1.0, |pool| *lock(&pool.fraction))
}
