//! At the limit: which requests are waited for, which fail at once, and what a failure sets off.

use std::sync::Mutex;
use std::thread;

use gpu_tether::backend::Severity;
use gpu_tether::{Builder, Queue, Release, Wait};
use gpu_tether_mock::{Call, Completion, Profile, hold};

use crate::support::*;
use crate::{PAGE, SEGMENT_CALLS, pages, with_pages, with_small_pages};

#[test]
fn a_budget_of_nothing_refuses_every_byte() {
    with_budget(0).each(|bench| {
        shortage(bench.queue()?.alloc::<u8>(1));
        Ok(())
    });
}

#[test]
fn the_last_segment_under_an_odd_budget_is_whole_units_of_alignment() {
    setup()
        .habits(|it| it.alignment(256))
        .options(|it| it.budget(MIB - 156))
        .on([Profile::CudaSegments], |bench| {
            let _most = bench.queue()?.alloc::<u8>(MIB - 256)?;
            assert_eq!(bench.memory().reserved_bytes, MIB - 256);
            Ok(())
        });
}

#[test]
fn a_request_is_waited_for_only_if_it_fits_beside_live_padding_and_quarantined_bytes() {
    setup()
        .habits(|it| it.alignment(256))
        .options(|it| it.host_budget(8 * MIB).wait_limit(MOMENT))
        .once(|bench| {
            let [queue, other] = bench.queues();
            let _live = [queue.alloc_host::<u8>(1)?, queue.alloc_host(1)?];
            let lost = queue.alloc_host::<u8>(256)?;
            let submission = other.begin()?;
            submission.claim(&lost)?;
            std::mem::forget(submission);
            drop(lost);
            let _gate = hold(&queue)?;
            queue.submit(&queue.alloc_host::<u8>(MIB)?, |_, _| Ok(()))?;
            let room = 8 * MIB - 3 * 256;
            for (bytes, waits) in [(room + 1, 0), (room, 1)] {
                shortage(queue.alloc_host::<u8>(bytes));
                assert_eq!(bench.stats()?.host_waits, waits);
            }
            Ok(())
        });
}

#[test]
fn a_driver_that_is_out_is_not_waited_for_when_nothing_is_on_its_way() {
    // There is idle free memory, or pending work in memory that is live again.
    for (bytes, is_held) in [(1, false), (PAGE, true)] {
        setup()
            .habits(|it| it.page_size(PAGE).memory(8 * PAGE))
            .options(|it| it.wait_limit(Wait::forever()))
            .once(|bench| {
                let [queue] = bench.queues();
                let _gate = is_held.then(|| hold(&queue)).transpose()?;
                drop(filled(&queue, PAGE - 1, 1u8)?);
                let _live = queue.alloc::<u8>(bytes)?;
                bench.device.set_foreign_bytes(7 * PAGE);
                shortage(pages(&queue, 1));
                Ok(())
            });
    }
}

#[test]
fn a_driver_that_has_no_addresses_at_all_is_not_asked_for_ever() {
    with_small_pages().once(|bench| {
        let [queue] = bench.queues();
        for n in 1..=500 {
            let severity = Severity::OutOfMemory;
            bench.device.fail_nth(Call::ReserveRange, n, severity);
        }
        shortage(queue.try_alloc::<u8>(1));
        Ok(())
    });
}

#[test]
fn a_failure_under_the_budget_trims_only_if_there_are_free_segments() {
    for (profile, is_free_already) in [(Profile::Cuda, true), (Profile::CudaSegments, false)] {
        with_budget(8 * MIB).on([profile], |bench| {
            let [queue] = bench.queues();
            let _live = queue.alloc::<u8>(4 * MIB)?;
            let other = Some(queue.alloc::<u8>(4 * MIB)?).filter(|_| !is_free_already);
            shortage(queue.try_alloc::<u8>(6 * MIB));
            drop(other);
            bench.settle();
            assert_eq!(bench.memory().free_bytes, 4 * MIB);
            Ok(())
        });
    }
}

#[test]
fn segments_that_a_trim_found_busy_are_trimmed_again_before_the_collector_is_called() {
    let rounds = Tally::default();
    let options = |it: Builder| {
        let rounds = rounds.clone();
        it.budget(12 * MIB).collect(move |_, _| _ = rounds.add())
    };
    setup().options(options).on([Profile::Pocl], |bench| {
        let [queue] = bench.queues();
        let (idle, gate) = (queue.alloc::<u8>(4 * MIB)?, hold(&queue)?);
        let busy = [filled(&queue, 4 * MIB, 1u8)?, filled(&queue, 4 * MIB, 1u8)?];
        drop((idle, busy));
        bench.device.on_call(move |call| {
            if call == Call::ReleaseSegment {
                gate.open();
            }
        });
        queue.alloc::<u8>(12 * MIB)?;
        assert_eq!(rounds.get(), 0);
        Ok(())
    });
}

#[test]
fn a_large_segment_is_remade_behind_work_that_takes_a_moment_and_a_trim_on_another_thread() {
    let remade = Tally::default();
    for _ in 0..10 {
        let setup = setup().threaded().options(|it| it.budget(100 * MIB));
        setup.on([Profile::CudaSegments], |bench| {
            let [queue] = bench.queues();
            bench.device.set_completion(Completion::Polled(12));
            queue.submit(&queue.alloc::<u8>(100 * MIB)?, |_, _| Ok(()))?;
            if bench.count(SEGMENT_CALLS, || queue.alloc::<u8>(10 * MIB)) == [1, 1] {
                remade.add();
            }
            Ok(())
        });
    }
    // A thread that is descheduled for long concludes that the device has stopped making progress.
    assert!(remade.get() > 5, "{}", remade.get());
}

#[test]
fn a_thread_that_waits_out_anothers_collection_shares_its_outcome() {
    static HOARD: Mutex<Option<gpu_tether::Buffer<u8>>> = Mutex::new(None);
    for (budget, is_garbage) in [(8, true), (1, false)] {
        let rounds = Tally::default();
        let options = |it: Builder| {
            let rounds = rounds.clone();
            let it = it.budget(budget * PAGE).wait_limit(Wait::forever());
            it.collect(move |context, _| {
                rounds.add();
                eventually(|| context.stats().unwrap().host_waits > 0);
                HOARD.lock().unwrap().take_if(|_| is_garbage);
            })
        };
        let ask = |queue: &Queue| match is_garbage {
            true => drop(pages(queue, 1).unwrap()),
            false => drop(shortage(pages(queue, 1))),
        };
        with_small_pages().options(options).once(|bench| {
            let [first, second] = bench.queues();
            *HOARD.lock().unwrap() = Some(pages(&first, budget)?);
            thread::scope(|scope| {
                scope.spawn(|| ask(&first));
                eventually(|| rounds.get() > 0);
                ask(&second);
            });
            HOARD.lock().unwrap().take();
            Ok(())
        });
    }
}

#[test]
fn what_a_dropped_queue_used_no_longer_counts_against_the_budget() {
    with_pages(8).once(|bench| {
        for _ in 0..2 {
            drop(pages(&bench.queue()?, 8)?);
            bench.settle();
        }
        Ok(())
    });
}

#[test]
fn a_refusal_by_the_driver_sets_off_one_trim_of_both_memory_and_objects() {
    let setup = setup().habits(|it| it.memory(100 * MIB));
    setup.on([Profile::CudaSegments], |bench| {
        bench.device.set_foreign_bytes(92 * MIB);
        let ([queue], releases) = (bench.queues(), Releases::default());
        let _live = queue.alloc::<u8>(4 * MIB)?;
        drop(queue.alloc::<u8>(2 * MIB)?);
        drop(bench.tether(releases.value("module"), Release::Stalling));
        bench.settle();
        shortage(queue.try_alloc::<u8>(4 * MIB));
        bench.settle();
        assert_eq!((releases.count(), bench.memory().free_bytes), (1, 0));
        Ok(())
    });
}

#[test]
fn free_segments_are_waited_for_behind_work_that_outlasts_a_standstill() {
    with_budget(8 * MIB).on([Profile::Pocl], |bench| {
        let [queue] = bench.queues();
        bench.device.set_completion(Completion::Polled(600));
        let halves = [queue.alloc::<u8>(4 * MIB)?, queue.alloc(4 * MIB)?];
        queue.submit(Vec::from_iter(&halves), |_, _| Ok(()))?;
        drop(halves);
        Ok(queue.alloc::<u8>(8 * MIB).map(drop)?)
    });
}

#[test]
fn the_busy_pages_of_two_queues_serve_a_request_that_needs_only_some() {
    with_pages(12).once(|bench| {
        let [first, second, third] = bench.queues();
        let _gates = [hold(&first)?, hold(&second)?];
        drop([
            filled(&first, 6 * PAGE, 1u8)?,
            filled(&second, 6 * PAGE, 1u8)?,
        ]);
        Ok(third.try_alloc::<u8>(10 * PAGE).map(drop)?)
    });
}

#[test]
fn a_shortage_of_pinned_memory_makes_no_queue_wait_for_another() {
    let setup = setup().options(|it| it.host_budget(8 * MIB).wait_limit(MOMENT));
    setup.once(|bench| {
        let [queue, other] = bench.queues();
        let _gate = hold(&other)?;
        other.submit(&queue.alloc_host::<u8>(8 * MIB)?, |_, _| Ok(()))?;
        assert!(queue.alloc_host::<u8>(8 * MIB).is_err());
        assert_eq!(bench.calls(Call::WaitForFence), 0);
        Ok(())
    });
}

#[test]
fn the_collector_is_tried_before_a_release_that_stalls() {
    static HOARD: Mutex<Option<gpu_tether::Buffer<u8>>> = Mutex::new(None);
    let options = |it: Builder| {
        it.budget(PAGE)
            .collect(|_, _| drop(HOARD.lock().unwrap().take()))
    };
    with_small_pages().options(options).once(|bench| {
        let ([queue], releases) = (bench.queues(), Releases::default());
        *HOARD.lock().unwrap() = Some(pages(&queue, 1)?);
        drop(bench.tether(releases.value("module"), Release::Stalling));
        bench.settle();
        pages(&queue, 1)?;
        assert_eq!(releases.count(), 0);
        Ok(())
    });
}

#[test]
fn all_queues_share_one_range_of_addresses() {
    with_pages(8).once(|bench| {
        let _all = bench.queues::<8>().map(|it| pages(&it, 1).unwrap());
        assert_eq!(bench.calls(Call::ReserveRange), 1);
        Ok(())
    });
}
