//! Ordinary ways to use memory that are hard on a pool, as traces.

use std::fmt::Write;

use anyhow::Result;
use gpu_tether_conformance::trace::{self, Trace};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

/// A result that is replaced a thousand times by one that is 1 MiB longer.
pub fn growing_result() -> Result<Trace> {
    let (mut rows, mut result) = (Rows::default(), None);
    for length in 1..=1000 {
        rows.replace(&mut result, length * MIB);
    }
    rows.finish()
}

/// Generation by a model with 24 layers, from 128 tokens to about a thousand.
pub fn growing_caches() -> Result<Trace> {
    generation(500 * MIB, 24, 192 * KIB, 128..=1017)
}

/// The same with under 200 MiB in all.
pub fn small_growing_caches() -> Result<Trace> {
    generation(MIB, 20, 4 * KIB, 1..=2048)
}

/// For each token, each layer computes a row and joins it to its cache in a new buffer.
fn generation(
    weights: usize,
    layers: usize,
    row_bytes: usize,
    tokens: impl Iterator<Item = usize>,
) -> Result<Trace> {
    let (mut rows, mut caches) = (Rows::default(), vec![None; layers]);
    rows.alloc(weights, 0);
    for length in tokens {
        for cache in &mut caches {
            let row = rows.alloc(row_bytes, 0);
            rows.replace(cache, length * row_bytes);
            rows.free(row);
        }
    }
    rows.finish()
}

/// Beside a large model, 32 requests are under way on four queues, and any of them may end next.
/// Their sizes run from 32 MiB to 2 GiB, with as many in each doubling.
pub fn served_requests() -> Result<Trace> {
    let mut state = 1u64;
    let mut fraction = || {
        state = state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(1);
        (state >> 32) as f64 / 2f64.powi(32)
    };
    let (mut rows, mut under_way) = (Rows::default(), Vec::new());
    rows.alloc(14_000 * MIB, 0);
    for request in 0..3000 {
        if under_way.len() == 32 {
            rows.free(under_way.swap_remove((fraction() * 32.0) as usize));
        }
        let halves = (6.0 + 6.0 * fraction()).exp2() as usize;
        under_way.push(rows.alloc(halves * MIB / 2, request % 4));
    }
    rows.finish()
}

#[derive(Default)]
struct Rows {
    text: String,
    buffers: usize,
}

impl Rows {
    fn alloc(&mut self, bytes: usize, queue: usize) -> usize {
        self.buffers += 1;
        _ = writeln!(self.text, "alloc,{},{bytes},{queue}", self.buffers);
        self.buffers
    }

    fn free(&mut self, buffer: usize) {
        _ = writeln!(self.text, "free,{buffer}");
    }

    /// The old buffer goes only when the new one is there.
    fn replace(&mut self, place: &mut Option<usize>, bytes: usize) {
        if let Some(old) = place.replace(self.alloc(bytes, 0)) {
            self.free(old);
        }
    }

    fn finish(self) -> Result<Trace> {
        let text = format!("op,id,bytes,stream\n{}", self.text);
        Ok(trace::read(text.as_bytes())?)
    }
}
