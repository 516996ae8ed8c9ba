//! A drop races with a drain of the inbox that it pushes to, and must wake the reaper if that
//! sleeps.

use gpu_tether::Release;
use gpu_tether_mock::{Call, Module, calls_on_this_thread};

use super::{bounded, long, pair};
use crate::harness::{Model, explore, panic_on_purpose, race, reach, spawn};
use crate::scene::{OnDrop, Scene, Tally, assert_live, block, identity, segments};

const SOON_OR_LATE: &[&str] = &["released in the race", "released after it"];

pub fn models() -> Vec<Model> {
    vec![
        pair("drop_against_allocation", &[1, 3], against_allocation)
            .outcomes(&["the dropped block", "another block"])
            .dfs(None),
        pair("drop_against_drop", &[1], against_drop)
            .outcomes(&["first on top", "second on top"])
            .dfs(None),
        bounded("two_drops_against_drain", &[1, 10], 3, two_against_drain).outcomes(&[
            "drained none",
            "drained one",
            "drained both",
        ]),
        pair("object_drop_against_reap", &[1, 6, 10], object_against_reap).outcomes(SOON_OR_LATE),
        pair("last_buffer_against_reap", &[1, 5, 10], last_buffer).outcomes(SOON_OR_LATE),
        long("busy_module_drop_against_reap", &[3, 6], 3, busy_module).outcomes(SOON_OR_LATE),
        long("busy_modules_drop_against_reap", &[3], 2, busy_modules).outcomes(&["all were kept"]),
        bounded("panicking_release_against_drop", &[1, 11], 2, panicking).outcomes(SOON_OR_LATE),
    ]
}

/// Drops `handle`, which must call no driver.
fn dropping<T>(handle: T) -> impl FnOnce() {
    move || {
        drop(handle);
        assert_eq!(calls_on_this_thread(), 0);
    }
}

fn reach_if_released(is_released: bool) {
    reach(SOON_OR_LATE[usize::from(!is_released)]);
}

fn against_allocation() {
    let (scene, context) = Scene::new(segments());
    let queue = context.queue().unwrap();
    let (buffer, spare) = (block(&queue), block(&queue));
    let dropped = identity(&queue, &buffer);
    drop(spare);
    assert_live(&context, 1);

    let ((), new) = race(dropping(buffer), || block(&queue));
    reach(match identity(&queue, &new) == dropped {
        true => "the dropped block",
        false => "another block",
    });
    assert_live(&context, 1);
    drop((new, queue, context));
    scene.end();
}

fn against_drop() {
    let (scene, context) = Scene::new(segments());
    let releases = Tally::default();
    let [first, second] = ["second on top", "first on top"].map(|outcome| {
        let releases = releases.clone();
        let value = OnDrop::new(move || {
            if releases.get() == 0 {
                reach(outcome);
            }
            releases.add();
        });
        context.tether(value, Release::Prompt).ok().unwrap()
    });
    race(dropping(first), || drop(second));
    scene.settle();
    assert_eq!(releases.get(), 2);
    drop(context);
    scene.end();
}

fn two_against_drain() {
    let (scene, context) = Scene::new(segments());
    let queue = context.queue().unwrap();
    let buffers = [block(&queue), block(&queue)];
    explore(|| {
        let threads = buffers.map(|buffer| spawn(dropping(buffer)));
        let live = context.stats().unwrap().device.live_buffers;
        reach(["drained both", "drained one", "drained none"][live]);
        threads.into_iter().for_each(|it| it.join().unwrap());
    });
    assert_live(&context, 0);
    drop((queue, context));
    scene.end();
}

/// The reaper has an object to release, so it disarms the inbox, and then arms it again.
fn object_against_reap() {
    let (scene, context) = Scene::new(segments());
    let releases = Tally::default();
    let tether = || context.tether(releases.on_drop(), Release::Prompt);
    drop(tether());
    race(dropping(tether()), || (scene.reap(), scene.reap()));
    reach_if_released(releases.get() == 2);
    scene.settle();
    assert_eq!(releases.get(), 2);
    drop(context);
    scene.end();
}

/// The reaper may free the arena, and its inbox, while the drop is still ringing.
fn last_buffer() {
    let (scene, context) = Scene::new(segments());
    let buffer = block(&context.queue().unwrap());
    drop(context);
    scene.settle();
    race(dropping(buffer), || scene.reap());
    reach_if_released(scene.device.counters().device_bytes == 0);
    scene.settle();
    assert_eq!(scene.device.counters().device_bytes, 0);
    scene.end();
}

/// The mock objects if the module is released before its kernel is known to have ended.
fn busy_module() {
    let (scene, context) = Scene::new(segments());
    let (queue, module) = (context.queue().unwrap(), Module::load(&context).unwrap());
    let launched = queue.submit((), |it, ()| Module::launch(&module, it, &[], |_| ()));
    launched.unwrap();
    explore(|| {
        let threads = [spawn(dropping(module)), spawn(scene.run(Scene::watch))];
        scene.reap();
        threads.into_iter().for_each(|it| it.join().unwrap());
    });
    let releases = || scene.device.counters().of(Call::ReleaseModule);
    reach_if_released(releases() == 1);
    scene.settle();
    assert_eq!(releases(), 1);
    drop((queue, context));
    scene.end();
}

/// One submission uses three modules, and none may go while its work is pending.
fn busy_modules() {
    let (scene, context) = Scene::new(segments());
    let queue = context.queue().unwrap();
    let modules = [(); 3].map(|()| Module::load(&context).unwrap());
    let launched = queue.submit((), |submission, ()| {
        let launch = |module| Module::launch(module, submission, &[], |_| ());
        modules.iter().try_for_each(launch)
    });
    launched.unwrap();
    race(dropping(modules), || scene.reap());
    scene.reap();
    let releases = || scene.device.counters().of(Call::ReleaseModule);
    assert_eq!(releases(), 0, "a module was released under its kernel");
    reach("all were kept");
    scene.settle();
    assert_eq!(releases(), 3);
    drop((queue, context));
    scene.end();
}

/// A release that panics ends neither the reaper's pass nor its watch on the inbox.
fn panicking() {
    let (scene, context) = Scene::new(segments());
    let releases = Tally::default();
    drop(context.tether(OnDrop::new(|| panic_on_purpose()), Release::Prompt));
    let object = context.tether(releases.on_drop(), Release::Prompt);
    race(dropping(object), || (scene.reap(), scene.reap()));
    reach_if_released(releases.get() == 1);
    scene.settle();
    assert_eq!(releases.get(), 1);
    drop(context);
    scene.end();
}
