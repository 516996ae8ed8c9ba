//! Models of PyTorch's allocator in its two modes, with default settings, on a device that never
//! runs short. It then gives nothing back, and no stream ever uses another's memory.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use gpu_tether_conformance::trace::Trace;
use gpu_tether_mock::Call;

use super::Cost;

const MIB: usize = 1 << 20;
/// Requests are rounded up to a multiple of this.
const GRAIN: usize = 512;
/// Requests up to this size are kept apart from the rest.
const SMALL: usize = MIB;
/// What the small requests and the others get at a time: a page, or a segment that several share.
const SMALL_STEP: usize = 2 * MIB;
const LARGE_STEP: usize = 20 * MIB;
/// From this size on, the default mode makes a segment to measure, rounded up to a small step.
const ALONE: usize = 10 * MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Mode {
    /// A new segment whenever no free block fits.
    Default,
    /// `expandable_segments:True`: one range of addresses, which grows at its end by pages.
    Expandable,
}

pub fn model(mode: Mode, trace: &Trace) -> Cost {
    let (mut heaps, mut live) = (HashMap::new(), HashMap::new());
    let mut streams = trace.streams_of_buffers();
    for (buffer, bytes) in trace.iter() {
        if let Some(bytes) = bytes {
            let (stream, is_small) = (streams.next(), bytes <= SMALL);
            if bytes > 0 {
                let heap = heaps.entry((stream, is_small));
                let heap = heap.or_insert_with(|| Heap::new(mode, is_small));
                let block = heap.alloc(bytes.next_multiple_of(GRAIN));
                live.insert(buffer, ((stream, is_small), block));
            }
        } else if let Some((heap, block)) = live.remove(&buffer) {
            heaps.entry(heap).and_modify(|heap| heap.free(block));
        }
    }
    let allocations = heaps.values().map(|heap| heap.allocations).sum();
    let reserved = heaps.values().map(|heap| heap.reserved).sum();
    Cost::new(reserved, |call| match (mode, call) {
        (Mode::Default, Call::CreateSegment) => allocations,
        (Mode::Expandable, Call::CreatePage | Call::MapPage) => allocations,
        _ => 0,
    })
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Block {
    bytes: usize,
    address: usize,
}

impl Block {
    fn end(self) -> usize {
        self.address + self.bytes
    }
}

/// The memory for one stream's small requests, or for its others.
struct Heap {
    mode: Mode,
    is_small: bool,
    /// The free blocks, in two orders.
    by_size: BTreeSet<Block>,
    by_address: BTreeMap<usize, Block>,
    reserved: usize,
    /// How many segments or pages there are.
    allocations: u64,
}

impl Heap {
    fn new(mode: Mode, is_small: bool) -> Self {
        Self {
            mode,
            is_small,
            by_size: BTreeSet::new(),
            by_address: BTreeMap::new(),
            reserved: 0,
            allocations: 0,
        }
    }

    /// Best fit, except that the block which could still grow is the last resort.
    fn alloc(&mut self, bytes: usize) -> Block {
        let mut fitting = self.by_size.range(Block { bytes, address: 0 }..).copied();
        let block = match fitting.find(|&it| !self.can_grow(it)) {
            Some(block) => self.take(block),
            None if self.mode == Mode::Default => self.new_segment(bytes),
            None => self.grow(bytes),
        };
        let rest = Block {
            bytes: block.bytes - bytes,
            address: block.address + bytes,
        };
        // The default mode splits off no piece that only a small request could use.
        let is_picky = self.mode == Mode::Default && !self.is_small;
        if rest.bytes <= if is_picky { SMALL } else { 0 } {
            return block;
        }
        self.free(rest);
        Block { bytes, ..block }
    }

    fn free(&mut self, mut block: Block) {
        if let Some(&after) = self.by_address.get(&block.end()) {
            block.bytes += self.take(after).bytes;
        }
        if let Some((_, &before)) = self.by_address.range(..block.address).next_back()
            && before.end() == block.address
        {
            block.address = self.take(before).address;
            block.bytes += before.bytes;
        }
        self.by_size.insert(block);
        self.by_address.insert(block.address, block);
    }

    fn take(&mut self, block: Block) -> Block {
        self.by_size.remove(&block);
        self.by_address.remove(&block.address);
        block
    }

    fn step(&self) -> usize {
        if self.is_small {
            SMALL_STEP
        } else {
            LARGE_STEP
        }
    }

    /// Each lies below the last, as CUDA's mostly do, with a gap so that their blocks never merge.
    fn new_segment(&mut self, request: usize) -> Block {
        let bytes = match request {
            ..ALONE => self.step(),
            _ => request.next_multiple_of(SMALL_STEP),
        };
        self.reserved += bytes;
        self.allocations += 1;
        let address = usize::MAX - self.reserved - self.allocations as usize;
        Block { bytes, address }
    }

    fn can_grow(&self, block: Block) -> bool {
        self.mode == Mode::Expandable && block.end() == self.reserved
    }

    /// Takes the free end of the range, with as many new pages as the request needs.
    fn grow(&mut self, request: usize) -> Block {
        let address = match self.by_address.last_key_value() {
            Some((_, &last)) if self.can_grow(last) => self.take(last).address,
            _ => self.reserved,
        };
        let end = (address + request).next_multiple_of(self.step());
        self.reserved = self.reserved.max(end);
        self.allocations = (self.reserved / self.step()) as u64;
        let bytes = self.reserved - address;
        Block { bytes, address }
    }
}

#[cfg(test)]
mod tests {
    use gpu_tether_conformance::trace;

    use super::super::super::cell::TRACES;
    use super::*;

    fn both(trace: &[u8]) -> [(usize, u64); 2] {
        let trace = trace::read(trace).unwrap();
        let costs = [Mode::Default, Mode::Expandable].map(|mode| model(mode, &trace));
        costs.map(|it| (it.peak_reserved_bytes, it.driver_memory_calls))
    }

    /// The figures are those of PyTorch 2.11's own allocator, given each trace on a simulated driver.
    /// Over the peaks of live bytes, they are the ratios that it reported on an H200.
    #[test]
    fn the_models_reserve_and_call_exactly_what_pytorch_does() {
        let real = [
            [(7_446_986_752, 125), (6_153_043_968, 666)],
            [(39_552_286_720, 175), (26_482_835_456, 2540)],
            [(2_852_126_720, 40), (2_250_244_096, 220)],
        ];
        assert_eq!(TRACES.map(|(_, trace)| both(trace)), real);
    }

    #[test]
    fn no_stream_uses_what_another_freed_and_an_empty_buffer_takes_nothing() {
        let again_on = |stream| {
            let rows = format!("alloc,0,5000000,0\nfree,0\nalloc,1,0,7\nalloc,0,5000000,{stream}");
            both(format!("op,id,bytes,stream\n{rows}").as_bytes())
        };
        assert_eq!(again_on(0), [(20 * MIB, 1), (20 * MIB, 2)]);
        assert_eq!(again_on(1), [(40 * MIB, 2), (40 * MIB, 4)]);
    }
}
