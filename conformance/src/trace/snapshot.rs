//! PyTorch's memory snapshots: the allocator's segments at one moment, and for each device the
//! latest events that led there.

use std::collections::BTreeSet;

use serde::Deserialize;

use super::addresses::{Block, Earlier};
use super::pickle::{self, Unread};
use super::{Format, Origin, Trace, limits};

#[derive(Deserialize)]
#[serde(expecting = "a dictionary with `segments`")]
struct Snapshot {
    segments: Vec<Segment>,
    #[serde(default)]
    device_traces: Vec<Vec<Event>>,
}

#[derive(Deserialize)]
#[serde(expecting = "a segment")]
struct Segment {
    #[serde(default)]
    device: usize,
    address: usize,
    total_size: usize,
    #[serde(default)]
    stream: usize,
    blocks: Vec<Part>,
    #[serde(default, rename = "frames")]
    _frames: Unread,
}

/// One of the blocks that tile a segment.
#[derive(Deserialize)]
#[serde(expecting = "a block")]
struct Part {
    address: Option<usize>,
    size: usize,
    requested_size: Option<usize>,
    state: String,
    #[serde(default, rename = "frames")]
    _frames: Unread,
}

/// The size of a buffer here is the one that the program asked for, before any rounding.
#[derive(Deserialize)]
#[serde(expecting = "an event")]
struct Event {
    action: Action,
    addr: Option<usize>,
    size: Option<usize>,
    #[serde(default)]
    stream: usize,
    #[serde(default, rename = "frames")]
    _frames: Unread,
}

#[derive(Deserialize, Clone, Copy, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Action {
    Alloc,
    FreeRequested,
    /// The other streams that used the buffer have finished with it too.
    FreeCompleted,
    #[serde(alias = "segment_map")]
    SegmentAlloc,
    #[serde(alias = "segment_unmap")]
    SegmentFree,
    Oom,
    #[serde(other)]
    Other,
}

/// Reads what the snapshot has of one device: by default, of that with the most allocations.
pub(super) fn read(pickle: &[u8], device: Option<usize>) -> Result<Trace, String> {
    let snapshot: Snapshot = pickle::read(pickle, "a PyTorch memory snapshot")?;
    let (device, other_devices) = snapshot.choose(device)?;
    let events = snapshot.events(device);
    limits::EVENTS.check(events.len())?;

    // A recording can be told to skip either kind of free.
    let free = match events.iter().any(|it| it.action == Action::FreeCompleted) {
        true => Action::FreeCompleted,
        false => Action::FreeRequested,
    };
    let each = |visit: &mut dyn FnMut(bool, Block) -> Result<(), String>| {
        let requests = events.iter().enumerate();
        let mut requests = requests.filter(|(_, it)| [Action::Alloc, free].contains(&it.action));
        requests.try_for_each(|(index, event)| {
            (event.block())
                .and_then(|block| visit(event.action == Action::Alloc, block))
                .map_err(|problem| format!("device_traces[{device}][{index}]: {problem}"))
        })
    };
    let mut earlier = Earlier::default();
    each(&mut |is_alloc, block| {
        if is_alloc {
            earlier.allocated(block);
        }
        earlier.was_live(block)
    })?;
    let mut at_end = snapshot.segments(device).flat_map(Segment::live_blocks);
    at_end.try_for_each(|block| earlier.was_live(block))?;
    let mut addresses = earlier.start_trace()?;
    each(&mut |is_alloc, block| match is_alloc {
        true => addresses.alloc(block),
        false => addresses.free(block),
    })?;

    let live = addresses.peak_live_bytes();
    let trace = addresses.finish(Origin {
        device: Some(device),
        other_devices,
        peak_reserved_bytes: snapshot.peak_reserved(device).filter(|&it| it >= live),
        has_history: !events.is_empty(),
        failed_allocations: events.iter().filter(|it| it.action == Action::Oom).count(),
        ..Origin::new(Format::PyTorchSnapshot)
    });
    if trace.buffers == 0 {
        return Err(format!("{NOTHING} on device {device}; {HOW_TO_RECORD}"));
    }
    Ok(trace)
}

const NOTHING: &str = "the snapshot has no allocation";
const HOW_TO_RECORD: &str = "call torch.cuda.memory._record_memory_history() before the work";

impl Snapshot {
    fn events(&self, device: usize) -> &[Event] {
        self.device_traces.get(device).map_or(&[], Vec::as_slice)
    }

    fn segments(&self, device: usize) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |it| it.device == device)
    }

    /// The device to read, and the others that were used.
    fn choose(&self, wanted: Option<usize>) -> Result<(usize, Vec<usize>), String> {
        let allocations = |device| {
            let events = self.events(device).iter();
            events.filter(|it| it.action == Action::Alloc).count()
        };
        let recorded = (0..self.device_traces.len()).filter(|&it| allocations(it) > 0);
        let mut used: BTreeSet<_> = self.segments.iter().map(|it| it.device).collect();
        used.extend(recorded);
        let busiest = used.iter().rev().copied().max_by_key(|&it| allocations(it));
        let busiest = busiest.ok_or_else(|| format!("{NOTHING}; {HOW_TO_RECORD}"))?;
        let device = wanted.unwrap_or(busiest);
        if !used.remove(&device) {
            return Err(format!("{NOTHING} on device {device}, only on {used:?}"));
        }
        Ok((device, used.into_iter().collect()))
    }

    /// Goes back from the segments at the end, undoing each event. That fails if some were skipped.
    fn peak_reserved(&self, device: usize) -> Option<usize> {
        let mut sizes = self.segments(device).map(|it| it.total_size);
        let mut reserved = sizes.try_fold(0, usize::checked_add)?;
        let mut peak = reserved;
        for event in self.events(device).iter().rev() {
            let undo = match event.action {
                Action::SegmentAlloc => usize::checked_sub,
                Action::SegmentFree => usize::checked_add,
                _ => continue,
            };
            reserved = undo(reserved, event.size?)?;
            peak = peak.max(reserved);
        }
        Some(peak)
    }
}

impl Segment {
    /// Older releases give no address for a block.
    fn live_blocks(&self) -> impl Iterator<Item = Block> {
        let mut next = self.address;
        self.blocks.iter().filter_map(move |part| {
            let address = part.address.unwrap_or(next);
            next = address.saturating_add(part.size);
            (part.state != "inactive").then_some(Block {
                address,
                bytes: part.requested_size.unwrap_or(part.size),
                stream: (self.stream, None),
            })
        })
    }
}

impl Event {
    fn block(&self) -> Result<Block, String> {
        Ok(Block {
            address: self.addr.ok_or("`addr` is missing")?,
            bytes: self.size.ok_or("`size` is missing")?,
            stream: (self.stream, None),
        })
    }
}
