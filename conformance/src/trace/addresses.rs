//! Makes a trace from another allocator's record, which names buffers by their addresses and may
//! begin while some are live. A first pass finds those, so that the trace can start with them.

use std::collections::{HashMap, HashSet};

use super::limits::{self, Tally};
use super::{Live, Origin, Trace, Writer};

/// A buffer as one event of the record describes it.
#[derive(Clone, Copy)]
pub(super) struct Block {
    pub address: usize,
    pub bytes: usize,
    pub stream: Stream,
}

/// A handle, and the thread if the handle means a different stream on each.
pub(super) type Stream = (usize, Option<usize>);

/// The first pass.
#[derive(Default)]
pub(super) struct Earlier {
    mentioned: HashSet<usize>,
    blocks: Vec<Block>,
}

impl Earlier {
    pub fn allocated(&mut self, block: Block) {
        self.mentioned.insert(block.address);
    }

    /// Takes a block that is freed now, or that is live at the end.
    pub fn was_live(&mut self, block: Block) -> Result<(), String> {
        if self.mentioned.insert(block.address) {
            self.blocks.push(block);
        }
        limits::LIVE_BUFFERS.check(self.blocks.len())
    }

    pub fn start_trace(self) -> Result<Addresses, String> {
        let mut addresses = Addresses::default();
        self.blocks.iter().try_for_each(|&it| addresses.alloc(it))?;
        addresses.earlier_bytes = self.blocks.iter().map(|it| it.bytes).sum();
        Ok(addresses)
    }
}

/// The second pass.
#[derive(Default)]
pub(super) struct Addresses {
    writer: Writer,
    live: HashMap<usize, (Live, usize)>,
    streams: HashMap<Stream, u16>,
    tally: Tally,
    earlier_bytes: usize,
}

impl Addresses {
    pub fn alloc(&mut self, block: Block) -> Result<(), String> {
        let (address, bytes, stream) = (block.address, block.bytes, self.stream(block)?);
        let buffer = self.writer.alloc(bytes, stream);
        if self.live.insert(address, (buffer, bytes)).is_some() {
            return Err(format!(
                "{address:#x} is allocated while it is still live, so a free is missing"
            ));
        }
        self.tally.alloc(bytes, self.live.len())
    }

    pub fn free(&mut self, block: Block) -> Result<(), String> {
        let (address, freed, stream) = (block.address, block.bytes, self.stream(block)?);
        let Some((buffer, bytes)) = self.live.remove(&address) else {
            return Err(format!(
                "double free of {address:#x}, or its allocation is missing"
            ));
        };
        if freed != bytes {
            return Err(format!(
                "{address:#x} is freed with {freed} bytes, but was allocated with {bytes}"
            ));
        }
        self.tally.free(bytes);
        self.writer.free(buffer, stream);
        Ok(())
    }

    fn stream(&mut self, block: Block) -> Result<u16, String> {
        let next = self.streams.len() as u16;
        let stream = *self.streams.entry(block.stream).or_insert(next);
        limits::STREAMS.check(self.streams.len()).map(|()| stream)
    }

    pub fn peak_live_bytes(&self) -> usize {
        self.writer.trace.peak_live_bytes()
    }

    pub fn finish(self, origin: Origin) -> Trace {
        Trace {
            origin: Some(Origin {
                earlier_bytes: self.earlier_bytes,
                ..origin
            }),
            ..self.writer.trace
        }
    }
}
