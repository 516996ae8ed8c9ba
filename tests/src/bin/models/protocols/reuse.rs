//! Memory that changes queues while work may still use it. The mock reports any access that is not
//! ordered, and a kernel checks its data.

use gpu_tether::{Buffer, Error, Queue, Wait};
use gpu_tether_mock::{self as mock, Call};

use super::long;
use crate::harness::{Model, explore, race, reach, spawn};
use crate::scene::{
    BLOCK, Crew, LEN, Scene, assert_live, block, expect, identity, pages, segments,
};

pub fn models() -> Vec<Model> {
    let reuse = |name, body| {
        long(name, &[3, 4, 9], 3, body).outcomes(&[
            "not yet free",
            "ordered on the device",
            "already finished",
        ])
    };
    vec![
        reuse("reuse_at_home_after_use_away", || across(segments(), 1, 0)),
        reuse("reuse_of_a_segment_elsewhere", || across(segments(), 0, 1)),
        reuse("reuse_of_a_page_elsewhere", || across(pages(), 0, 1)),
        long("taking_a_page_against_trim", &[3, 6], 2, || {
            take_page(Rival::Trim)
        })
        .outcomes(&[
            "the page was taken",
            "the page was released",
            "the page was in transit",
        ]),
        long("taking_a_page_against_arena_end", &[3, 5], 2, || {
            take_page(Rival::ArenaEnd)
        })
        .outcomes(&["the page was taken"]),
        long("page_move_against_trim", &[3, 5, 6], 2, page_move).outcomes(&[
            "a page returned",
            "pages were made again",
            "the pages were in transit",
        ]),
        long("growth_against_growth", &[3, 9], 2, two_growths).outcomes(&["in order", "reversed"]),
        long("window_eviction_against_trim", &[5, 6], 2, window_eviction)
            .outcomes(&["the segment stayed", "the segment was released"]),
        long("pinned_reuse_against_completion", &[3], 2, pinned)
            .outcomes(&["the same block", "another block"]),
    ]
}

fn overwrite(queue: &Queue, buffer: &mut Buffer<u32>) {
    queue.fill(&mut *buffer, 2).unwrap();
    expect(queue, buffer, 2).wait().unwrap();
}

/// The only block is allocated on queue 0 and read on queue `reader`. One thread drops it, one sees
/// the read end, and one wants to overwrite it on queue `taker`.
fn across(device: mock::Builder, reader: usize, taker: usize) {
    let device = device.completion(mock::Completion::Manual);
    let (scene, context) = Scene::with(device, Crew::Host, |it| it.budget(BLOCK));
    let queues = [(); 2].map(|()| context.queue().unwrap());
    let mut buffer = block(&queues[0]);
    queues[0].fill(&mut buffer, 1).unwrap();
    let read = expect(&queues[reader], &buffer, 1);
    let waits = || scene.device.counters().of(Call::WaitForFence);
    let (device, before) = (scene.device.clone(), waits());

    let taken = explore(|| {
        let dropper = spawn(move || drop(buffer));
        let finisher = spawn(move || {
            device.finish();
            assert_eq!(read.poll(), Ok(true));
        });
        let queue = &queues[taker];
        let taken = queue.try_alloc::<u32>(LEN);
        let taken = taken.and_then(|mut taken| queue.fill(&mut taken, 3).map(|_| taken));
        dropper.join().unwrap();
        finisher.join().unwrap();
        taken
    });
    reach(match (&taken, waits() - before) {
        (Ok(_), 0) => "already finished",
        (Ok(_), _) => "ordered on the device",
        (Err(Error::OutOfMemory(_)), _) => "not yet free",
        (Err(error), _) => panic!("{error}"),
    });
    scene.device.set_completion(mock::Completion::Polled(1));
    let mut taken = taken.unwrap_or_else(|_| block(&queues[taker]));
    overwrite(&queues[taker], &mut taken);
    assert_live(&context, 1);
    assert_eq!(scene.device.counters().peak_device_bytes, BLOCK);
    drop((taken, queues, context));
    scene.end();
}

/// Why the reaper wants a page.
#[derive(Clone, Copy, PartialEq)]
enum Rival {
    Trim,
    ArenaEnd,
}

/// One queue wants the only page, while the reaper takes it from another.
fn take_page(rival: Rival) {
    let (scene, context) = Scene::with(pages(), Crew::Host, |it| it.budget(BLOCK));
    let (giver, taker) = (context.queue().unwrap(), context.queue().unwrap());
    drop(block(&taker));
    giver.fill(&mut block(&giver), 1).unwrap().wait().unwrap();
    scene.settle();
    let giver = (rival == Rival::Trim).then_some(giver);
    let (crew, trimmer) = (scene.clone(), context.clone());
    let ((), taken) = race(
        move || match rival {
            Rival::ArenaEnd => crew.reap(),
            Rival::Trim => trimmer.trim(Wait::forever()).unwrap(),
        },
        || taker.try_alloc::<u32>(LEN),
    );
    reach(
        match (&taken, scene.device.counters().of(Call::CreatePage)) {
            (Ok(_), 1) => "the page was taken",
            (Ok(_), _) => "the page was released",
            (Err(Error::OutOfMemory(_)), _) => "the page was in transit",
            (Err(error), _) => panic!("{error}"),
        },
    );
    let mut taken = taken.unwrap_or_else(|_| block(&taker));
    scene.settle();
    overwrite(&taker, &mut taken);
    assert_live(&context, 1);
    assert_eq!(scene.device.counters().peak_device_bytes, BLOCK);
    drop((taken, giver, taker, context));
    scene.end();
}

/// A page is mapped at two addresses. One thread wants it back at the first, while a trim removes both.
fn page_move() {
    let (scene, context) = Scene::with(pages(), Crew::Host, |it| it.budget(3 * BLOCK));
    let queue = context.queue().unwrap();
    let (gap, wall) = (block(&queue), block(&queue));
    drop(gap);
    drop(queue.alloc::<u32>(2 * LEN).unwrap());
    drop(wall);
    let trimmer = context.clone();
    let ((), taken) = race(
        move || trimmer.trim(Wait::forever()).unwrap(),
        || queue.try_alloc::<u32>(3 * LEN),
    );
    reach(
        match (&taken, scene.device.counters().of(Call::CreatePage)) {
            (Ok(_), 3) => "a page returned",
            (Ok(_), _) => "pages were made again",
            (Err(Error::OutOfMemory(_)), _) => "the pages were in transit",
            (Err(error), _) => panic!("{error}"),
        },
    );
    let mut taken = taken.unwrap_or_else(|_| queue.alloc(3 * LEN).unwrap());
    overwrite(&queue, &mut taken);
    drop(taken);
    assert_live(&context, 0);
    assert_eq!(scene.device.counters().peak_device_bytes, 3 * BLOCK);
    drop((queue, context));
    scene.end();
}

/// Two queues map pages in the one range that they share.
fn two_growths() {
    let (scene, context) = Scene::with(pages(), Crew::Host, |it| it.budget(3 * BLOCK));
    let [queue, other] = [(); 2].map(|()| context.queue().unwrap());
    let (first, rival) = (block(&queue), other.clone());
    let (mut theirs, mut ours) = race(move || block(&rival), || block(&queue));
    overwrite(&other, &mut theirs);
    overwrite(&queue, &mut ours);
    reach(
        match identity(&queue, &ours).address < identity(&queue, &theirs).address {
            true => "in order",
            false => "reversed",
        },
    );
    assert_live(&context, 3);
    drop((first, ours, theirs, queue, other, context));
    scene.end();
}

/// An allocation releases idle windows itself, while the reaper wants to release their segment.
fn window_eviction() {
    let (scene, context) = Scene::new(segments().windows(true));
    let queue = context.queue().unwrap();
    drop(block(&queue));
    let trimmer = context.clone();
    let ((), half) = race(
        move || trimmer.trim(Wait::forever()).unwrap(),
        || queue.alloc::<u32>(LEN / 2).unwrap(),
    );
    let calls = scene.device.counters();
    assert_eq!(calls.of(Call::ReleaseWindow), 1);
    reach(
        ["the segment stayed", "the segment was released"][calls.of(Call::ReleaseSegment) as usize],
    );
    drop((half, queue, context));
    scene.end();
}

/// The host obeys no queue, so a pinned source is not given out again until its upload has run.
fn pinned() {
    let device = segments().completion(mock::Completion::Manual);
    let (scene, context) = Scene::new(device.host_memory(256 * BLOCK));
    let queue = context.queue().unwrap();
    let (mut buffer, mut source) = (block(&queue), queue.alloc_host::<u32>(LEN).unwrap());
    source.write().unwrap()[0] = 1;
    let address = source.read().unwrap().as_ptr();
    let uploaded = queue.copy(&source, &mut buffer).unwrap();
    let device = scene.device.clone();
    race(
        move || {
            drop(source);
            device.finish();
            assert_eq!(uploaded.poll(), Ok(true));
        },
        || {
            let mut next = queue.alloc_host::<u32>(LEN).unwrap();
            let mut elements = next.write().unwrap();
            elements[0] = 2;
            reach(match elements.as_ptr() == address {
                true => "the same block",
                false => "another block",
            });
        },
    );
    expect(&queue, &buffer, 1);
    drop((buffer, queue, context));
    scene.end();
}
