//! Dormant segments, and the change from loose to strict mode.

use super::span;
use crate::backend::Segment;
use crate::pool::blocks::Blocks;
use crate::pool::segments::{HeldSegment, Segments};
use crate::pool::sizing::Sizing;
use crate::timeline::Tick;

const MIB: usize = 1 << 20;

/// The oldest first, which has the highest number.
fn with_sizes(sizes: [usize; 2]) -> (Segments, Blocks) {
    let (mut segments, mut blocks) = (Segments::default(), Blocks::new(false));
    let (memory, address) = Default::default();
    let segment = Segment { memory, address };
    for (age, size) in (0..).zip(sizes) {
        let whole = span(1 - age as usize, 0, size);
        segments.learn(whole.chunk, HeldSegment { segment, size, age });
        blocks.add(whole, Tick::NONE);
    }
    (segments, blocks)
}

/// Strict above 100 MiB.
fn sizing() -> Sizing {
    Sizing::new(800 * MIB, true, 256, usize::MAX)
}

#[test]
fn an_empty_arena_starts_from_its_oldest_segment_and_a_busy_one_fits_best() {
    for (is_empty, expected) in [(true, 64), (false, 16)] {
        let (mut segments, mut blocks) = with_sizes([64, 16]);
        let id = segments.find(&mut blocks, &sizing(), 8, is_empty);
        assert_eq!(blocks[id.unwrap()].size, expected);
    }
}

#[test]
fn a_job_that_needs_one_segment_does_not_make_it_dormant_between_buffers() {
    let (mut segments, mut blocks) = with_sizes([16, 64]);
    for size in [32, 8] {
        let id = segments.find(&mut blocks, &sizing(), size, true);
        assert_eq!(blocks[id.unwrap()].size, 64);
    }
}

#[test]
fn segments_get_room_to_spare_only_until_the_budget_may_bind() {
    let sizing = sizing();
    let new_segment = |held| sizing.new_segment(4 * MIB, held * MIB, 12 * MIB) / MIB;
    assert_eq!([64, 88, 93].map(new_segment), [16, 12, 4]);
    sizing.note_reserved(100 * MIB);
    assert_eq!(new_segment(64), 16);
    sizing.note_reserved(100 * MIB + 1);
    assert_eq!(new_segment(64), 4);
}
