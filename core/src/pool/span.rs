//! Places in the pool's memory.

/// One range of addresses or one segment, by a number that all arenas of a pool share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Chunk(u32);

/// Where pages can be large, small buffers have ranges of their own, so that one which outlives its
/// large neighbours does not keep a large page. Everything else is in the main zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Zone {
    Main,
    Small,
}

/// Some bytes of one chunk. In a range of addresses, the offset is the address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Span {
    pub(super) chunk: Chunk,
    pub(super) offset: usize,
    pub(super) size: usize,
}

impl Chunk {
    const SMALL: u32 = 1 << 31;

    pub(super) fn new(zone: Zone, number: usize) -> Self {
        Self(number as u32 + zone as u32 * Self::SMALL)
    }

    #[inline]
    pub(super) fn zone(self) -> Zone {
        match self.0 < Self::SMALL {
            true => Zone::Main,
            false => Zone::Small,
        }
    }

    #[inline]
    pub(super) fn number(self) -> usize {
        (self.0 % Self::SMALL) as usize
    }
}

impl Span {
    #[inline]
    pub(super) fn end(self) -> usize {
        self.offset + self.size
    }

    /// Other bytes of the same chunk.
    pub(super) fn at(self, offset: usize, size: usize) -> Self {
        Self {
            offset,
            size,
            ..self
        }
    }

    pub(super) fn overlaps(self, other: Self) -> bool {
        self.chunk == other.chunk && self.offset < other.end() && other.offset < self.end()
    }

    /// The part that lies from `start` to `end`, if any.
    pub(super) fn within(self, start: usize, end: usize) -> Option<Self> {
        let (start, end) = (start.max(self.offset), end.min(self.end()));
        (start < end).then(|| self.at(start, end - start))
    }
}
