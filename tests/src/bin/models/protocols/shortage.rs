//! A shortage races with the reaper. Memory that is about to be freed never causes out-of-memory.

use std::sync::{Arc, Mutex};

use gpu_tether::{Context, Queue, Release, Wait};
use gpu_tether_mock::{Call, ForeignMemory};

use super::{bounded, long, pair, sampled};
use crate::harness::{Model, explore, race, reach, spawn, thread};
use crate::scene::{BLOCK, Crew, OnDrop, Scene, Semaphore, Tally, assert_live, block, segments};

pub fn models() -> Vec<Model> {
    // Reclaiming has many steps, so the bound is low. One preemption puts the release at any step.
    let held = |name, body| {
        sampled(Model::new(name, &[9], 2, body).loom(Some(2))).outcomes(&["it got the block"])
    };
    vec![
        long("shortage_against_object_release", &[9], 2, inside_object)
            .outcomes(&["it waited", "it did not wait"]),
        held("shortage_against_nested_release", || {
            nested(Release::Prompt, in_object)
        }),
        held("shortage_against_nested_import", || {
            nested(Release::Prompt, in_import)
        }),
        held("shortage_against_stalling_release", || {
            nested(Release::Stalling, in_object)
        }),
        pair("pressure_is_taken_once", &[9], pressure)
            .outcomes(&["by this thread", "by the other"]),
        long("shortage_against_arena_end", &[9], 2, arena_end)
            .outcomes(&["the segment was reused"]),
        bounded("shortage_against_trim", &[6, 9], 2, trim)
            .outcomes(&["the segment was reused", "the segment was released"]),
        long("shortage_waits_out_a_collection", &[2, 9], 3, || {
            collection(true)
        })
        .outcomes(&["one round"]),
        // Two threads that both reclaim take too long to search exhaustively.
        sampled(Model::new("two_shortages_at_once", &[2, 9], 3, || {
            collection(false)
        }))
        .outcomes(&["one round", "two rounds"]),
    ]
}

fn one_block() -> (Scene, Context) {
    Scene::with(segments(), Crew::Host, |options| options.budget(BLOCK))
}

fn reach_if_reused(scene: &Scene) {
    let counters = scene.device.counters();
    assert_eq!(counters.peak_device_bytes, BLOCK);
    reach(match counters.of(Call::CreateSegment) {
        1 => "the segment was reused",
        _ => "the segment was released",
    });
}

/// The only block is in a dropped object, so it counts as live until the reaper releases that.
fn inside_object() {
    let (scene, context) = one_block();
    let queue = context.queue().unwrap();
    drop(context.tether(block(&queue), Release::Prompt));
    let ((), buffer) = race(scene.run(Scene::reap), || block(&queue));
    reach(match context.stats().unwrap().host_waits {
        0 => "it did not wait",
        _ => "it waited",
    });
    assert_live(&context, 1);
    drop((buffer, queue, context));
    scene.end();
}

fn in_object(queue: &Queue) -> Box<dyn Send + Sync> {
    Box::new(queue.context().tether(block(queue), Release::Prompt))
}

fn in_import(queue: &Queue) -> Box<dyn Send + Sync> {
    let memory = ForeignMemory::new(&queue.context(), 8).unwrap();
    let (region, owner) = (memory.region(), (memory, block(queue)));
    // SAFETY: the memory is new, and its owner goes with it.
    Box::new(unsafe { queue.import::<u8, _>(region, owner, Release::Prompt) }.unwrap())
}

/// The same with the block's holder in an object, whose release is under way on another thread.
fn nested(class: Release, holder: fn(&Queue) -> Box<dyn Send + Sync>) {
    let (scene, context) = one_block();
    let queue = context.queue().unwrap();
    let (inner, go) = (holder(&queue), Arc::new(Semaphore::default()));
    let (entered, leave) = (Arc::new(Semaphore::default()), go.clone());
    let enter = entered.clone();
    let outer = OnDrop::new(move || {
        enter.post();
        leave.take();
        drop(inner);
    });
    drop(context.tether(outer, class));
    let trimmer = context.clone();
    let trimmer = spawn(move || trimmer.trim(Wait::forever()).unwrap());
    entered.take();
    let buffer = explore(|| {
        go.post();
        let buffer = block(&queue);
        trimmer.join().unwrap();
        buffer
    });
    reach("it got the block");
    drop((buffer, queue, context));
    scene.end();
}

fn pressure() {
    let (scene, context) = one_block();
    let queue = context.queue().unwrap();
    let buffer = block(&queue);
    queue.try_alloc::<u8>(BLOCK).unwrap_err();
    let other = context.clone();
    reach(
        match race(move || other.take_pressure(), || context.take_pressure()) {
            (false, true) => "by this thread",
            (true, false) => "by the other",
            taken => panic!("{taken:?}"),
        },
    );
    drop((buffer, queue, context));
    scene.end();
}

fn arena_end() {
    let (scene, context) = one_block();
    let queue = context.queue().unwrap();
    drop(block(&context.queue().unwrap()));
    let ((), buffer) = race(scene.run(Scene::reap), || block(&queue));
    reach_if_reused(&scene);
    assert_live(&context, 1);
    drop((buffer, queue, context));
    scene.end();
}

fn trim() {
    let (scene, context) = one_block();
    let queue = context.queue().unwrap();
    drop(block(&queue));
    let same = context.clone();
    let trim = move || same.trim(Wait::forever()).unwrap();
    let ((), buffer) = race(trim, || block(&queue));
    reach_if_reused(&scene);
    assert_live(&context, 1);
    drop((buffer, queue, context));
    scene.end();
}

/// Garbage holds both blocks. The hook never runs on two threads at once, and both get one.
/// If `staged`, the race begins with one thread in the hook and the other waiting for it.
fn collection(staged: bool) {
    let (garbage, go) = (
        Arc::new(Mutex::new(Vec::new())),
        Arc::new(Semaphore::default()),
    );
    let (begun, ended) = (Tally::default(), Tally::default());
    let (heap, leave) = (garbage.clone(), go.clone());
    let (entered, rounds) = (begun.clone(), ended.clone());
    let (scene, context) = Scene::with(segments(), Crew::Host, |options| {
        options.budget(2 * BLOCK).collect(move |_, _| {
            assert_eq!(begun.get(), ended.get(), "two rounds at once");
            begun.add();
            if staged {
                leave.take();
            }
            let found = std::mem::take(&mut *heap.lock().unwrap());
            drop(found);
            ended.add();
        })
    });
    let queue = context.queue().unwrap();
    let found = vec![block(&queue), block(&queue)];
    *garbage.lock().unwrap() = found;
    let start = |queue: Queue, is_in_place: &dyn Fn() -> bool| {
        let thread = spawn(move || block(&queue));
        while staged && !is_in_place() {
            thread::yield_now();
        }
        thread
    };
    let threads = [
        start(queue.clone(), &|| entered.get() == 1),
        start(queue, &|| context.stats().unwrap().host_waits == 1),
    ];
    let buffers = explore(|| {
        go.post();
        threads.map(|thread| thread.join().unwrap())
    });
    reach(["one round", "two rounds"][rounds.get() as usize - 1]);
    assert_live(&context, 2);
    drop((buffers, context));
    scene.end();
}
