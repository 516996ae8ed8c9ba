//! The table of mappings, and the order of sites.

use std::collections::BTreeMap;

use super::span;
use crate::backend::RawPage;
use crate::pool::blocks::Blocks;
use crate::pool::pages::{AddressSpace, Page, Slot};
use crate::pool::site::{pieces, sites};
use crate::pool::span::Zone;
use crate::timeline::Tick;

/// A range of one-byte pages, drawn with a letter each: live, free, stale, stale with its page free
/// (returnable), lost (x) or vacant.
fn layout(picture: &str) -> (AddressSpace, Blocks, BTreeMap<usize, usize>) {
    let (mut space, mut blocks, mut free) =
        (AddressSpace::default(), Blocks::new(true), BTreeMap::new());
    space.add_range(Zone::Main, 0, picture.len());
    let mut claim = space.claim(vec![span(0, 0, picture.len())]);
    for (at, letter) in picture.char_indices() {
        let page = Page::new(RawPage(at), 1);
        free.extend((letter == 'r').then(|| (page.id(), at)));
        (letter == 'f').then(|| blocks.add(span(0, at, 1), Tick::NONE));
        match letter {
            'l' | 'f' => claim.slots.insert(at, Slot::Backed(page)),
            's' | 'r' => claim.slots.insert(at, Slot::Stale(page, None)),
            'x' => claim.slots.insert(at, Slot::Lost(1)),
            _ => None,
        };
    }
    space.end_claim(claim);
    (space, blocks, free)
}

#[test]
fn the_first_site_needs_the_fewest_calls() {
    let cases = [
        ("....lff..", 4, Some(5)),
        ("ssssl....", 4, Some(5)),
        ("f...lrrrr", 4, Some(5)),
        ("rrrrlfff.", 4, Some(0)),
        ("rrrrrlffff.", 5, Some(6)),
        ("......l....", 4, Some(7)),
        // Ending with a free block is worth a split only if it saves more than two pages.
        (".......ff", 4, Some(0)),
        (".......fff", 4, Some(6)),
        ("f.ff.l...x..", 5, Some(0)),
        ("f.ff.l...x..", 6, None),
    ];
    for (picture, size, start) in cases {
        let (space, blocks, free) = layout(picture);
        let pieces = pieces(&space, &blocks, Zone::Main, &free);
        let first = sites(&pieces, size, 1).first().map(|it| it.span.offset);
        assert_eq!(first, start, "{picture}");
    }
}

#[test]
fn claimed_addresses_are_nobodys_site_and_keep_their_range() {
    let (mut space, blocks, free) = layout("s.....x.");
    let claim = space.claim(vec![span(0, 1, 3), span(0, 0, 2), span(0, 2, 1)]);
    let left = pieces(&space, &blocks, Zone::Main, &free);
    assert_eq!(
        Vec::from_iter(left.iter().map(|it| it.span)),
        [span(0, 4, 2), span(0, 7, 1)]
    );
    assert_eq!(space.take_empty_ranges(), []);
    space.end_claim(claim);
    assert_eq!(space.take_empty_ranges(), []);

    let (mut space, ..) = layout(".x.");
    assert_eq!(space.take_empty_ranges(), [span(0, 0, 3)]);
    space.add_range(Zone::Main, 0, 3);
    assert_eq!(space.slots_from(span(0, 0, 3)).count(), 0);
}

#[test]
fn holes_join_within_a_range_when_pages_leave() {
    let (mut space, ..) = layout("s.lll.ll");
    space.add_range(Zone::Main, 8, 2);
    _ = space.claim(vec![span(0, 3, 2), span(0, 7, 1)]);
    let holes = |it: &AddressSpace| Vec::from_iter(it.holes());
    assert_eq!(
        holes(&space),
        [span(0, 0, 2), span(0, 3, 3), span(0, 7, 1), span(1, 8, 2)]
    );
    _ = space.claim(vec![span(0, 2, 1)]);
    assert_eq!(holes(&space)[..2], [span(0, 0, 6), span(0, 7, 1)]);
    assert_eq!(
        [Zone::Main, Zone::Small].map(|it| space.backed_bytes(it)),
        [1, 0]
    );
    assert_eq!(space.page_count(), 1);
}

#[test]
fn a_span_is_backed_only_if_all_of_it_is() {
    let (space, ..) = layout("lfl.lsl");
    let spans = [
        (0, 3),
        (1, 1),
        (4, 1),
        (2, 2),
        (3, 2),
        (2, 3),
        (4, 3),
        (5, 1),
    ];
    let backed = spans.map(|(at, size)| space.is_backed(span(0, at, size)));
    assert_eq!(
        backed,
        [true, true, true, false, false, false, false, false]
    );
}
