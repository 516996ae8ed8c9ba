//! How large a trace may be. Within these, reading takes time in proportion to the text, and a
//! replay on a simulated device fits in 1.5 GB. A pickle takes about nine times its size besides.

/// The most that a trace may have of something.
#[derive(Clone, Copy)]
pub(super) struct Limit {
    pub most: usize,
    of: &'static str,
}

pub(super) const TEXT: Limit = limit(super::MOST_TEXT_BYTES, "bytes of text");
pub(super) const PICKLE: Limit = limit(super::MOST_TEXT_BYTES, "bytes in a pickle");
pub(super) const EVENTS: Limit = limit(ROWS.most, "events");
/// Empty rows and comments count, since they too take time.
pub(super) const ROWS: Limit = limit(16_000_000, "rows");
pub(super) const ROW: Limit = limit(64 << 10, "bytes in a row");
pub(super) const CELL: Limit = limit(256, "bytes in an op, id, size or stream");
pub(super) const STREAMS: Limit = limit(10_000, "streams");
const REQUEST: Limit = limit(1 << 40, "bytes in a request");
const LIVE_BYTES: Limit = limit(1 << 40, "live bytes");
pub(super) const LIVE_BUFFERS: Limit = limit(250_000, "live buffers");
/// The pool's work on a buffer grows with its pages.
const ALL_BYTES: Limit = limit(1 << 50, "bytes in all requests together");
pub(super) const NAMES: Limit = limit(1_000_000, "different labels and sites");
pub(super) const NAME_BYTES: Limit = limit(32 << 20, "bytes of different labels and sites");

const fn limit(most: usize, of: &'static str) -> Limit {
    Limit { most, of }
}

impl Limit {
    pub fn check(self, count: usize) -> Result<(), String> {
        if count <= self.most {
            return Ok(());
        }
        Err(format!("over the limit of {} {}", self.most, self.of))
    }
}

/// Holds a trace's buffers to their limits.
#[derive(Default)]
pub(super) struct Tally {
    live_bytes: usize,
    all_bytes: usize,
}

impl Tally {
    pub fn alloc(&mut self, bytes: usize, live_buffers: usize) -> Result<(), String> {
        REQUEST.check(bytes)?;
        self.live_bytes += bytes;
        self.all_bytes += bytes;
        LIVE_BYTES.check(self.live_bytes)?;
        ALL_BYTES.check(self.all_bytes)?;
        LIVE_BUFFERS.check(live_buffers)
    }

    pub fn free(&mut self, bytes: usize) {
        self.live_bytes -= bytes;
    }
}
