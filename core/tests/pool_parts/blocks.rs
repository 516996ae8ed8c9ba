//! Bins, stretches and last uses.

use proptest::prelude::*;

use super::span;
use crate::pool::blocks::Blocks;
use crate::pool::last_use::LastUses;
use crate::pool::span::{Chunk, Span, Zone, Zone::Main};
use crate::timeline::Tick;

/// One free chunk of each size, numbered in order.
fn chunks(sizes: &[usize]) -> Blocks {
    let mut blocks = Blocks::new(false);
    for (chunk, &size) in (0..).zip(sizes) {
        blocks.add(span(chunk, 0, size), Tick::NONE);
    }
    blocks
}

#[test]
fn sizes_an_eighth_of_a_power_of_two_apart_are_fitted_exactly() {
    for unit in [1, 256, 1 << 30] {
        let sizes: Vec<_> = (1..=16).map(|units| units * unit).collect();
        let blocks = chunks(&sizes);
        for size in sizes {
            assert_eq!(
                blocks.find(Main, size).map(|id| blocks[id].size),
                Some(size)
            );
        }
    }
}

#[test]
fn of_equal_fits_the_last_to_be_freed_is_used() {
    let blocks = chunks(&[1100; 3]);
    assert_eq!(
        blocks.find(Main, 1024).map(|id| blocks[id].chunk.number()),
        Some(2)
    );
}

#[test]
fn the_rest_of_a_block_is_filed_under_its_new_size() {
    let mut blocks = chunks(&[20]);
    for left in (1..=20).rev() {
        blocks.take(blocks.find(Main, left).unwrap(), 1);
        blocks.validate();
    }
    assert_eq!(blocks.find(Main, 1), None);
}

#[test]
fn a_piece_from_the_middle_leaves_both_ends_free() {
    let mut blocks = chunks(&[1000]);
    let id = blocks.take_at(blocks.find(Main, 1).unwrap(), 100, 200);
    let place = |id| (blocks[id].offset, blocks[id].size);
    assert_eq!(place(id), (100, 200));
    let free: Vec<_> = blocks.at_least(1).map(place).collect();
    assert_eq!(free, [(0, 100), (300, 700)]);
    blocks.free(id, Tick::NONE);
    assert!(blocks.find(Main, 1000).is_some());
}

#[test]
fn each_zone_has_its_own_blocks_and_uses_the_end_of_its_last_stretch_last() {
    let mut blocks = Blocks::new(true);
    let in_zone = |zone, offset, size| Span {
        chunk: Chunk::new(zone, 0),
        offset,
        size,
    };
    for (zone, scale) in [(Main, 1), (Zone::Small, 3)] {
        blocks.add(in_zone(zone, 1000, 10 * scale), Tick::NONE);
        blocks.add(in_zone(zone, 0, 100 * scale), Tick::NONE);
    }
    let found = |blocks: &Blocks, zone| blocks[blocks.find(zone, 5).unwrap()].size;
    assert_eq!([Main, Zone::Small].map(|it| found(&blocks, it)), [100, 300]);
    assert_eq!(blocks.find(Main, 101), None);
    blocks.add(in_zone(Main, 2000, 20), Tick::NONE);
    assert_eq!(found(&blocks, Main), 10);
    let top = blocks.in_zone(Main, 1).last().unwrap();
    blocks.remove(vec![(in_zone(Main, 2000, 20), top)]);
    assert_eq!(found(&blocks, Main), 100);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn stretches_agree_with_a_plain_list_of_bytes(steps in prop::collection::vec((0..3, 0..24usize, 1..8usize), 0..60)) {
        #[derive(Clone, Copy, PartialEq)]
        enum Byte { Absent, Free, Taken }
        let (mut blocks, mut plain) = (Blocks::new(true), [Byte::Absent; 33]);
        for (action, offset, size) in steps {
            let (part, bytes) = (span(0, offset, size), offset..offset + size);
            let holder = blocks.at_least(1).find(|&id| blocks[id].span().overlaps(part));
            let are_all = |byte| plain[bytes.clone()].iter().all(|&it| it == byte);
            let now = match action {
                0 if are_all(Byte::Absent) => { blocks.add(part, Tick::NONE); Byte::Free }
                1 if are_all(Byte::Free) => { blocks.remove(vec![(part, holder.unwrap())]); Byte::Absent }
                2 if are_all(Byte::Free) => { blocks.take_at(holder.unwrap(), offset, size); Byte::Taken }
                _ => continue,
            };
            plain[bytes].fill(now);
            blocks.validate();
            let (mut expected, mut at) = (Vec::new(), 0);
            for run in plain.chunk_by(|a, b| a == b) {
                let is_at_wall = at == 0 || plain[at - 1] == Byte::Absent || plain.get(at + run.len()) == Some(&Byte::Absent);
                if run[0] == Byte::Free && (run.len() >= 4 || is_at_wall) {
                    expected.push(span(0, at, run.len()));
                }
                at += run.len();
            }
            let mut listed: Vec<_> = blocks.large_or_at_walls(4).map(|id| blocks[id].span()).collect();
            listed.sort();
            prop_assert_eq!(listed, expected);
        }
    }
}

#[test]
fn last_uses_are_kept_for_each_unit_across_the_ends_of_rows() {
    let mut uses = LastUses::new(16);
    uses.note(span(0, 255 * 16 + 1, 17), Tick(5));
    uses.note(span(0, 256 * 16, 32), Tick(3));
    uses.note(span(1, 0, 16), Tick(9));
    let ticks = [0, 254, 255, 256, 257, 258].map(|unit| uses.of(span(0, unit * 16, 16)).0);
    assert_eq!(ticks, [0, 0, 5, 5, 3, 0]);
    let all = span(0, 8, 600 * 16);
    assert_eq!(uses.of(all), Tick(5));
    assert_eq!(uses.parts(all, Tick(5)), [all]);
    let before = span(0, 8, 255 * 16 - 8);
    assert_eq!(
        uses.parts(all, Tick(3)),
        [before, span(0, 257 * 16, 343 * 16 + 8)]
    );
}

#[test]
fn spans_that_only_touch_do_not_overlap() {
    let others = [
        span(0, 0, 4),
        span(0, 0, 5),
        span(0, 7, 1),
        span(0, 8, 1),
        span(1, 4, 4),
    ];
    assert_eq!(
        others.map(|it| span(0, 4, 4).overlaps(it)),
        [false, true, true, false, false]
    );
}
