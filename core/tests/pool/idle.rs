//! Memory that has sat idle goes back to the driver. With a period of zero, each pass of the reaper
//! ends one, so these tests need no clock.

use std::time::Duration;

use gpu_tether::Next;
use gpu_tether_mock::{Profile, hold};

use crate::support::{Bench, MIB, filled, setup};
use crate::{PAGE, pages, with_small_pages};

fn pass(bench: &Bench) -> Next {
    _ = bench.maintenance().watch();
    bench.maintenance().reap()
}

fn rest(bench: &Bench) {
    assert!(
        (0..20).any(|_| pass(bench) == Next::Idle),
        "the reaper never rests"
    );
}

#[test]
fn idle_memory_goes_back_only_if_that_is_prompt_and_asked_for() {
    for period in [Some(Duration::ZERO), None] {
        setup()
            .options(move |it| it.idle_release(period))
            .each(|bench| {
                let [queue] = bench.queues();
                let _live = queue.alloc::<u8>(2 * MIB)?;
                drop(filled(&queue, 8 * MIB, 1u8)?);
                queue.event()?.wait()?;
                rest(bench);
                let goes =
                    period.is_some() && matches!(bench.profile, Profile::Cuda | Profile::Pocl);
                assert_eq!(
                    bench.memory().reserved_bytes,
                    if goes { 2 * MIB } else { 10 * MIB }
                );
                Ok(())
            });
    }
}

#[test]
fn memory_stays_until_its_period_has_ended() {
    let hour = Duration::from_secs(3600);
    with_small_pages()
        .options(move |it| it.idle_release(Some(hour)))
        .once(|bench| {
            let [queue] = bench.queues();
            drop(pages(&queue, 8)?);
            let next = (0..5).fold(None, |_, _| Some(pass(bench)));
            assert!(
                matches!(next, Some(Next::After(left)) if left > hour / 2 && left <= hour),
                "{next:?}"
            );
            assert_eq!(bench.memory().reserved_bytes, 8 * PAGE);
            Ok(())
        });
}

#[test]
fn a_busy_queue_keeps_an_eighth_more_than_it_used_in_the_period() {
    with_small_pages()
        .options(|it| it.budget(100 * PAGE).idle_release(Some(Duration::ZERO)))
        .once(|bench| {
            let [queue] = bench.queues();
            drop(pages(&queue, 100)?);
            for _ in 0..4 {
                drop(pages(&queue, 20)?);
                bench.memory();
                _ = pass(bench);
            }
            assert_eq!(bench.memory().reserved_bytes, 23 * PAGE);
            Ok(())
        });
}

#[test]
fn free_memory_that_the_device_still_uses_goes_back_afterwards() {
    with_small_pages()
        .options(|it| it.idle_release(Some(Duration::ZERO)))
        .once(|bench| {
            let [queue] = bench.queues();
            let gate = hold(&queue)?;
            drop(filled(&queue, 8 * PAGE, 1u8)?);
            (0..5).for_each(|_| _ = pass(bench));
            assert_eq!(bench.memory().reserved_bytes, 8 * PAGE);
            gate.open();
            rest(bench);
            assert_eq!(bench.memory().reserved_bytes, 0);
            Ok(())
        });
}

#[test]
fn what_a_failed_allocation_gathered_goes_back_too() {
    let options = |it: gpu_tether::Builder| it.idle_release(Some(Duration::ZERO));
    with_small_pages().options(options).once(|bench| {
        let [queue] = bench.queues();
        rest(bench);
        let (call, severity) = (
            gpu_tether_mock::Call::CreatePage,
            gpu_tether::backend::Severity::Plain,
        );
        bench.device.fail_nth(call, 3, severity);
        assert!(pages(&queue, 8).is_err());
        assert_eq!(bench.memory().free_bytes, 2 * PAGE);
        rest(bench);
        assert_eq!(bench.memory().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_queue_for_each_job_keeps_what_one_job_needs_and_then_nothing() {
    let options =
        |it: gpu_tether::Builder| it.budget(100 * PAGE).idle_release(Some(Duration::ZERO));
    with_small_pages().options(options).once(|bench| {
        drop(pages(&bench.queue()?, 100)?);
        let _kept: Vec<_> = (0..6)
            .map(|_| {
                let queue = bench.queue().unwrap();
                drop(pages(&queue, 16));
                let result = queue.alloc::<u8>(0);
                drop(queue);
                _ = pass(bench);
                result
            })
            .collect();
        assert_eq!(bench.memory().reserved_bytes, 18 * PAGE);
        rest(bench);
        assert_eq!(bench.memory().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_busy_queue_keeps_a_page_for_small_buffers_and_one_for_large() {
    setup()
        .options(|it| it.idle_release(Some(Duration::ZERO)))
        .once(|bench| {
            let [queue] = bench.queues();
            drop(queue.alloc::<u8>(8 * MIB)?);
            for _ in 0..6 {
                drop((queue.alloc::<u8>(1)?, queue.alloc::<u8>(MIB)?));
                _ = pass(bench);
            }
            assert_eq!(bench.memory().reserved_bytes, 6 * MIB);
            Ok(())
        });
}
