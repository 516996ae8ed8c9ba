//! The dropped buffers that a pool keeps, by exact size, and the bounds on them (R10).

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::sync::atomic::AtomicPtr;
use std::time::{Duration, Instant};

use gpu_tether_opencl::whole::WholeBuffer;

const MOST_BLOCKS: usize = 4096;
/// As long as a context of the core's keeps free memory by default.
const LONGEST_STAY: Duration = Duration::from_secs(10);

/// The record of one buffer. It is boxed once, so that a drop has a node to push.
pub struct Block {
    pub next: AtomicPtr<Block>,
    /// The pool's own reference, unless PyOpenCL alone owns the buffer.
    pub buffer: Option<WholeBuffer>,
    pub bytes: usize,
    /// The line that its present owner allocated it on.
    pub site: Option<String>,
    /// Whether that owner has let something other than the named queues at it.
    pub has_escaped: bool,
    /// Whether it has been found reusable since its drop, which it then stays.
    pub is_free: bool,
    /// Its place among all the pool's drops, and when that was noticed.
    pub dropped: (u64, Instant),
}

/// Nothing here drops a block, since that calls the driver and the shelf is under a lock (R2).
#[derive(Default)]
pub struct Shelf {
    sizes: BTreeMap<usize, Row>,
    bytes: usize,
    blocks: usize,
    /// No block expires before this.
    expiry: Option<Instant>,
}

/// The blocks of one size.
#[derive(Default)]
struct Row {
    /// Oldest first, as their work is likely to end.
    busy: VecDeque<Box<Block>>,
    /// Newest last. Taking that one keeps caches warm, and lets the others expire.
    free: Vec<Box<Block>>,
}

impl Shelf {
    fn row_for(&mut self, block: &Block) -> &mut Row {
        self.bytes += block.bytes;
        self.blocks += 1;
        let expiry = block.dropped.1 + LONGEST_STAY;
        self.expiry = Some(self.expiry.map_or(expiry, |it| it.min(expiry)));
        self.sizes.entry(block.bytes).or_default()
    }

    pub fn put(&mut self, block: Box<Block>) {
        let row = self.row_for(&block);
        match block.is_free {
            true => row.free.push(block),
            false => row.busy.push_back(block),
        }
    }

    /// Undoes `take_busy`.
    pub fn put_first(&mut self, block: Box<Block>) {
        self.row_for(&block).busy.push_front(block);
    }

    /// The first block of this size that may be busy, and how many others may be.
    pub fn take_busy(&mut self, bytes: usize) -> Option<(Box<Block>, usize)> {
        let row = self.sizes.get_mut(&bytes)?;
        let block = row.busy.pop_front()?;
        (self.bytes, self.blocks) = (self.bytes - bytes, self.blocks - 1);
        Some((block, row.busy.len()))
    }

    pub fn take_free(&mut self, bytes: usize) -> Option<Box<Block>> {
        let block = self.sizes.get_mut(&bytes)?.free.pop()?;
        (self.bytes, self.blocks) = (self.bytes - bytes, self.blocks - 1);
        Some(block)
    }

    /// Oldest first.
    pub fn take_all(&mut self) -> VecDeque<Box<Block>> {
        let rows = mem::take(self).sizes.into_values();
        let mut all: Vec<_> = rows
            .flat_map(|row| row.busy.into_iter().chain(row.free))
            .collect();
        all.sort_unstable_by_key(|block| block.dropped.0);
        all.into()
    }

    /// The oldest blocks, until `wanted` bytes have gone, no more than `most_bytes` are left and the
    /// other bounds hold.
    pub fn take_excess(&mut self, most_bytes: usize, wanted: usize) -> VecDeque<Box<Block>> {
        let most_bytes = most_bytes.min(self.bytes.saturating_sub(wanted));
        let (now, is_over) = (Instant::now(), self.bytes > most_bytes);
        let is_over = is_over || self.blocks > MOST_BLOCKS;
        // A row stays when it is emptied, for the next drop of that size.
        let has_stale_rows = self.sizes.len() > 2 * MOST_BLOCKS;
        if !is_over && !has_stale_rows && self.expiry.is_none_or(|it| now < it) {
            return VecDeque::new();
        }
        // A quarter at least, so that sorting is rare.
        let least = if is_over { self.blocks / 4 } else { 0 };
        let (mut left, mut all) = (self.bytes, self.take_all());
        let mut going = 0;
        for block in &all {
            let has_expired = now >= block.dropped.1 + LONGEST_STAY;
            let is_excess = left > most_bytes || all.len() - going > MOST_BLOCKS;
            if !(has_expired || is_excess || going < least) {
                break;
            }
            left -= block.bytes;
            going += 1;
        }
        all.drain(going..).for_each(|block| self.put(block));
        all
    }

    pub fn expiry(&self) -> Option<Instant> {
        self.expiry
    }
}
