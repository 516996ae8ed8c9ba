//! A set of ticks to wait for, with the latest for each timeline, in the order of their arrival.

use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;

use smallvec::SmallVec;

use super::{Tick, Timeline};

/// How many are scanned. A write after thousands of readers has a point for each.
const FEW: usize = 8;

type Point = (Arc<Timeline>, Tick);

#[derive(Default)]
pub(crate) struct Points {
    list: SmallVec<[Point; 2]>,
    /// By timeline, the places in the list beyond the first few.
    #[allow(clippy::box_collection, reason = "each submission drops one unused")]
    places: Option<Box<BTreeMap<u64, usize>>>,
}

impl Points {
    #[inline]
    pub(crate) fn new() -> Self {
        Self::default()
    }
}

pub(crate) fn add_point(points: &mut Points, timeline: &Arc<Timeline>, tick: Tick) {
    let (Points { list, places }, id) = (points, timeline.id());
    let place = match list.iter().take(FEW).position(|(it, _)| it.id() == id) {
        Some(place) => place,
        None if list.len() < FEW => list.len(),
        None => *(places.get_or_insert_default().entry(id)).or_insert(list.len()),
    };
    match list.get_mut(place) {
        Some((_, known)) => *known = tick.max(*known),
        None => list.push((timeline.clone(), tick)),
    }
}

impl Deref for Points {
    type Target = [Point];

    #[inline]
    fn deref(&self) -> &[Point] {
        &self.list
    }
}

impl FromIterator<Point> for Points {
    fn from_iter<I: IntoIterator<Item = Point>>(all: I) -> Self {
        let mut points = Self::new();
        (all.into_iter()).for_each(|(timeline, tick)| add_point(&mut points, &timeline, tick));
        points
    }
}

impl IntoIterator for Points {
    type Item = Point;
    type IntoIter = smallvec::IntoIter<[Point; 2]>;

    fn into_iter(self) -> Self::IntoIter {
        self.list.into_iter()
    }
}
