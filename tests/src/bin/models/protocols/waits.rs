//! A blocking wait against each thing that ends it: completion, cancellation, its deadline and a
//! failure of the device.

use std::sync::Arc;
use std::time::Duration;

use gpu_tether::{Cancel, Error, Wait};
use gpu_tether_mock::{Call, Completion, calls_on_this_thread, hold, launch};

use super::{bounded, long, pair};
use crate::harness::{Model, Plain, explore, race, reach, spawn, thread};
use crate::scene::{BLOCK, Scene, Tally, block, segments, work};

pub fn models() -> Vec<Model> {
    vec![
        pair("wait_against_completion", &[7, 8], completion)
            .outcomes(&["done at the first query", "done at a later one"])
            .dfs(None),
        pair("completion_seen_by_another_thread", &[3, 8], second_hand)
            .outcomes(&["it asked the driver", "it took the other's word"]),
        pair("wait_against_cancel", &[8], cancel)
            .outcomes(&["completed", "cancelled"])
            .dfs(None),
        pair("deadline_against_completion", &[8], deadline)
            .outcomes(&["completed", "timed out"])
            .dfs(None),
        bounded("poller_against_parked_wait", &[7, 8], 2, two_waits)
            .outcomes(&["it asked the driver", "the other asked for it"]),
        long("cancel_against_parked_wait", &[8], 3, cancel_parked).loom(Some(2)),
        bounded("two_waits_against_failure", &[8, 11], 3, failure).outcomes(&[
            "both completed",
            "one failed",
            "both failed",
        ]),
        bounded("submit_against_failure", &[3, 11], 2, submit_and_failure).outcomes(&[
            "submitted",
            "refused",
            "quarantined",
        ]),
    ]
}

fn completion() {
    let (scene, context) = Scene::new(segments().completion(Completion::Manual));
    let event = work(&context.queue().unwrap()).unwrap();
    race(scene.run(|it| it.device.finish()), || {
        event.wait().unwrap();
        assert_eq!(scene.device.counters().pending_operations, 0);
    });
    reach(match scene.device.counters().of(Call::QueryFence) {
        1 => "done at the first query",
        _ => "done at a later one",
    });
    drop(context);
    scene.end();
}

/// A driver makes the device's writes visible to the thread that queries it. The core must make
/// them visible to a thread that learns of the completion with no query of its own.
fn second_hand() {
    let (scene, context) = Scene::new(segments());
    let result = Arc::new(Plain::default());
    let (queue, written) = (context.queue().unwrap(), result.clone());
    let event = queue.submit((), |it, ()| launch(it, &[], move |_| written.set(1)));
    let [other, own] = [(); 2].map(|()| {
        let (event, result) = (event.clone().unwrap(), result.clone());
        move || {
            let calls = calls_on_this_thread();
            event.wait().unwrap();
            if calls_on_this_thread() == calls {
                assert_eq!(result.get(), 1);
                reach("it took the other's word");
            } else {
                reach("it asked the driver");
            }
        }
    });
    race(other, own);
    drop((queue, context));
    scene.end();
}

fn cancel() {
    let (scene, context) = Scene::new(segments().completion(Completion::Polled(2)));
    let event = work(&context.queue().unwrap()).unwrap();
    let cancel = Cancel::new();
    let limits = Wait::forever().cancel(&cancel);
    let ((), waited) = race(move || cancel.trigger(), || event.wait_with(limits));
    reach(match waited {
        Ok(()) => "completed",
        Err(Error::Cancelled) => "cancelled",
        Err(error) => panic!("{error}"),
    });
    event.wait().unwrap();
    drop(context);
    scene.end();
}

/// A parked wait has no timer here, so a wake-up that is lost, or a job of polling that is not handed
/// on, is a deadlock. Either wait may be the poller, and the one whose work takes fewer queries leaves
/// first.
fn two_waits() {
    let (scene, context) = Scene::new(segments().completion(Completion::Polled(3)));
    let queues = [(); 2].map(|()| context.queue().unwrap());
    let [first, second] = queues.each_ref().map(|queue| {
        let event = work(queue).unwrap();
        move || {
            let calls = calls_on_this_thread();
            event.wait().unwrap();
            reach(match calls_on_this_thread() - calls {
                0..3 => "the other asked for it",
                _ => "it asked the driver",
            });
        }
    });
    race(first, second);
    drop((queues, context));
    scene.end();
}

/// The work lasts until the cancelled wait has returned, so nothing else can wake that if it is parked.
fn cancel_parked() {
    let (scene, context) = Scene::new(segments());
    let (queue, cancel) = (context.queue().unwrap(), Cancel::new());
    let gate = hold(&queue).unwrap();
    let (event, limits) = (queue.event().unwrap(), Wait::forever().cancel(&cancel));
    let same = event.clone();
    explore(|| {
        let stays = spawn(move || same.wait());
        let leaves = spawn(move || event.wait_with(limits));
        thread::yield_now();
        cancel.trigger();
        assert_eq!(leaves.join().unwrap(), Err(Error::Cancelled));
        gate.open();
        stays.join().unwrap().unwrap();
    });
    drop((gate, queue, context));
    scene.end();
}

fn deadline() {
    let (scene, context) = Scene::new(segments().completion(Completion::Manual));
    let event = work(&context.queue().unwrap()).unwrap();
    let finish = scene.run(|scene| {
        thread::yield_now();
        scene.device.finish();
    });
    let ((), waited) = race(finish, || event.wait_timeout(Duration::from_nanos(1)));
    reach(match waited {
        Ok(()) => "completed",
        Err(Error::TimedOut) => "timed out",
        Err(error) => panic!("{error}"),
    });
    event.wait().unwrap();
    drop(context);
    scene.end();
}

/// Every waiter that fails gets the first error, and none reports work that did not run.
fn failure() {
    let (scene, context) = Scene::new(segments().completion(Completion::Polled(2)));
    let (queue, runs) = (context.queue().unwrap(), Tally::default());
    let counted = runs.clone();
    let event = queue.submit((), |it, ()| launch(it, &[], move |_| counted.add()));
    let results = explore(|| {
        let waiters = [(); 2].map(|()| {
            let event = event.clone().unwrap();
            spawn(move || event.wait())
        });
        scene.device.fault();
        waiters.map(|waiter| waiter.join().unwrap())
    });
    for result in &results {
        match result {
            Ok(()) => assert_eq!(runs.get(), 1),
            Err(error) => assert_eq!(*error, Error::DeviceFailed(context.failure().unwrap())),
        }
    }
    let failures = results.iter().filter(|result| result.is_err()).count();
    reach(["both completed", "one failed", "both failed"][failures]);
    drop((queue, context));
    scene.end();
}

/// A use that got no fence keeps its buffer out of the pool until its queue has been stopped.
fn submit_and_failure() {
    let (scene, context) = Scene::new(segments());
    let queue = context.queue().unwrap();
    let (mut buffer, earlier) = (block(&queue), work(&queue).unwrap());
    let same = queue.clone();
    let ((filled, buffer), latched) = race(
        move || (same.fill(&mut buffer, 1), buffer),
        || {
            scene.device.fault();
            earlier.poll().unwrap_err()
        },
    );
    assert_eq!(latched, Error::DeviceFailed(context.failure().unwrap()));
    assert_eq!(work(&queue).unwrap_err(), latched);
    drop(buffer);
    let memory = context.stats().unwrap().device;
    reach(match (filled, memory.quarantined_bytes) {
        (Ok(_), BLOCK) => "submitted",
        (Err(error), 0) if error == latched => "refused",
        (Err(error), BLOCK) if error == latched => "quarantined",
        other => panic!("{other:?}"),
    });
    drop((queue, context));
    scene.end();
}
