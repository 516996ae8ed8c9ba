//! Captures that an adopter starts on its own queues. They survive the library (R13), and their
//! graphs hold what was allocated or declared in them (R3).

use std::sync::Arc;
use std::thread;

use gpu_tether::backend::Severity;
use gpu_tether::{Error, Ownership, Release, Result};
use gpu_tether_mock::{Call, ForeignQueue, Module, hold};

use crate::support::*;

#[test]
fn k17_the_adopters_graph_holds_its_memory_until_it_and_its_last_replay_are_gone() {
    setup().on(SCHEMES, |bench| {
        let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
        let foreign = &adopted.foreign;
        let (graph, recorded) = foreign.capture(|| -> Result<_> {
            let temporary = adopted.alloc::<u8>(1024)?;
            let place = temporary.region();
            write_unseen(foreign, &temporary, 1);
            expect_unseen(foreign, &temporary, 1);
            drop(temporary);
            let again = adopted.alloc::<u8>(1024)?;
            assert_eq!(again.region(), place, "a capture reuses its own memory");
            write_unseen(foreign, &again, 2);
            successor(&adopted, &again)
        })?;
        let output = recorded?;
        assert_eq!(bench.calls(Call::AttachToCapture), 1);
        for _ in 0..2 {
            bench.trim(PATIENCE)?;
            scribble(&own)?;
            scribble(&adopted)?;
            foreign.replay(&graph)?;
            assert_eq!(first_byte(&own, &output)?, 3);
        }
        let gate = foreign.hold()?;
        foreign.replay(&graph)?;
        drop((graph, output));
        bench.settle();
        scribble(&own)?;
        assert!(bench.memory().graph_bytes > 0);
        gate.open();
        adopted.event()?.wait()?;
        own.event()?.wait()?;
        bench.trim(PATIENCE)?;
        assert_eq!(bench.memory().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_buffer_that_outlives_the_capture_counts_as_used_by_the_queues_later_work() {
    for graph_goes_first in [false, true] {
        with_budget(4 * MIB).on(SCHEMES, |bench| {
            let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
            let foreign = &adopted.foreign;
            let record = || {
                adopted
                    .alloc(4 * MIB)
                    .inspect(|it| write_unseen(foreign, it, 1))
            };
            let (graph, output) = foreign.capture(record)?;
            let output = output?;
            foreign.replay(&graph)?;
            foreign.synchronize()?;
            let gate = foreign.hold()?;
            expect_unseen(foreign, &output, 1);
            let mut handles: [Box<dyn Send>; 2] = [Box::new(output), Box::new(graph)];
            handles.rotate_left(graph_goes_first.into());
            for handle in handles {
                drop(handle);
                bench.settle();
            }
            if let Ok(mut taken) = own.try_alloc::<u8>(4 * MIB) {
                own.fill(&mut taken, 2)?;
            }
            gate.open();
            filled(&own, 4 * MIB, 2u8)?;
            Ok(())
        });
    }
}

#[test]
fn an_older_buffer_is_held_if_the_capture_submits_declares_or_imports_it() {
    setup().on(SCHEMES, |bench| {
        let (adopted, [own], releases) =
            (Borrowed::new(bench), bench.queues(), Releases::default());
        let (foreign, module) = (&adopted.foreign, Module::load(bench)?);
        let [submitted, declared, unordered] =
            [1u8, 2, 3].map(|it| filled(&own, 1024, it).unwrap());
        own.event()?.wait()?;
        let (graph, recorded) = foreign.capture(|| {
            expect_first(&adopted, &submitted, 1)?;
            adopted.record_use(&declared)?;
            expect_unseen(foreign, &declared, 2);
            adopted.record_use_unordered(&unordered)?;
            expect_unseen(foreign, &unordered, 3);
            write_unseen(foreign, &import(&adopted, &releases, Release::Prompt)?, 4);
            adopted.submit((), |submission, ()| {
                Module::launch(&module, submission, &[], |_| ())
            })
        })?;
        assert_eq!(recorded?.poll(), Err(Error::Capturing));
        drop((submitted, declared, unordered, module));
        bench.trim(PATIENCE)?;
        scribble(&own)?;
        assert_eq!((bench.memory().live_buffers, releases.count()), (4, 0));
        foreign.replay(&graph)?;
        drop(graph);
        adopted.event()?.wait()?;
        bench.trim(PATIENCE)?;
        assert_eq!((bench.memory().live_buffers, releases.count()), (0, 1));
        Ok(())
    });
}

#[test]
fn what_is_declared_or_imported_in_a_capture_counts_as_used_after_it_too() {
    setup().once(|bench| {
        let (adopted, [own], releases) =
            (Borrowed::new(bench), bench.queues(), Releases::default());
        let declared = own.alloc::<u8>(1024)?;
        let (graph, imported) = adopted.foreign.capture(|| {
            adopted.record_use(&declared)?;
            import(&adopted, &releases, Release::Prompt)
        })?;
        drop(graph);
        for buffer in [declared, imported?] {
            write_unseen(&adopted.foreign, &buffer, 6);
            assert_eq!(first_byte(&own, &buffer)?, 6);
        }
        Ok(())
    });
}

#[test]
fn k17_a_side_queue_that_joins_the_capture_is_ordered_in_it_and_keeps_what_it_uses() {
    setup().on(SCHEMES, |bench| {
        let ([main, side], releases) =
            ([(); 2].map(|()| Borrowed::new(bench)), Releases::default());
        let (graph, recorded) = main.foreign.capture(|| -> Result<_> {
            side.foreign.wait_for(&main.foreign)?;
            let imported = import(&main, &releases, Release::Prompt)?;
            for buffer in [main.alloc::<u8>(1024)?, imported] {
                write_unseen(&main.foreign, &buffer, 1);
                side.record_use(&buffer)?;
                expect_unseen(&side.foreign, &buffer, 1);
                main.record_use(&buffer)?;
                write_unseen(&main.foreign, &buffer, 2);
                expect_first(&side, &buffer, 2)?;
                drop(buffer);
                scribble(&main)?;
            }
            let unordered = main.alloc::<u8>(8)?;
            let calls = [Call::RecordFence, Call::WaitForFence];
            assert_eq!(
                bench.count(calls, || side.record_use_unordered(&unordered)),
                [0, 0]
            );
            Ok(main.foreign.wait_for(&side.foreign)?)
        })?;
        recorded?;
        assert_eq!(bench.calls(Call::AttachToCapture), 1);
        bench.trim(PATIENCE)?;
        main.foreign.replay(&graph)?;
        Ok(())
    });
}

#[test]
fn each_capture_on_a_queue_has_memory_of_its_own() {
    setup().on(SCHEMES, |bench| {
        let adopted = Borrowed::new(bench);
        let place = || adopted.alloc::<u8>(1024).unwrap().region();
        let (first, a) = adopted.foreign.capture(place)?;
        let (_second, b) = adopted.foreign.capture(|| {
            let b = place();
            drop(first);
            bench.settle();
            assert_eq!(place(), b, "the end of another graph changes nothing");
            b
        })?;
        assert!(a != b && b != place());
        assert_eq!(bench.calls(Call::AttachToCapture), 2);
        let report = bench.close(PATIENCE)?;
        assert_eq!((report.live_queues, report.live_objects), (1, 1));
        Ok(())
    });
}

#[test]
fn k18_an_adopters_capture_survives_waits_releases_a_shortage_and_a_close() {
    let options = |it: gpu_tether::Builder| it.budget(8 * MIB).wait_limit(10 * MOMENT);
    for setup in [setup(), setup().threaded()] {
        setup.options(options).on(SCHEMES, |bench| {
            let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
            let legacy = Borrowed::of(bench, ForeignQueue::legacy(bench)?);
            let unfenced = [adopted.alloc::<u8>(2 * MIB)?, legacy.alloc(2 * MIB)?];
            let kept = [adopted.alloc::<u8>(0)?, legacy.alloc(0)?];
            let earlier = adopted.event()?;
            let (_graph, survived) = adopted.foreign.capture(|| -> Result<()> {
                drop(unfenced);
                earlier.wait()?;
                shortage(own.alloc::<u8>(8 * MIB));
                bench.trim(PATIENCE)?;
                let errors = [
                    read(&own, &kept[0]).map(drop),
                    read(&own, &kept[1]).map(drop),
                    fence(&legacy).map(drop),
                    legacy.record_use(&kept[1]),
                    legacy.detach(PATIENCE).map(drop),
                    adopted.detach(PATIENCE).map(drop),
                ];
                assert_eq!(errors, [const { Err(Error::Capturing) }; 6]);
                legacy.record_use_unordered(&kept[0])?;
                legacy.alloc::<u8>(0)?;
                assert_eq!(bench.stats()?.queues_awaiting_fence, 2);
                fence(&adopted)?;
                assert_eq!(bench.close(PATIENCE)?.live_queues, 3);
                Ok(())
            })?;
            Ok(survived?)
        });
    }
}

#[test]
fn the_legacy_queue_takes_no_busy_memory_during_a_capture() {
    with_budget(4 * MIB).on(SCHEMES, |bench| {
        let ([own], capturing) = (bench.queues(), ForeignQueue::new(bench)?);
        let legacy = Borrowed::of(bench, ForeignQueue::legacy(bench)?);
        let gate = hold(&own)?;
        filled(&own, 4 * MIB, 1u8)?;
        let (_graph, refused) = capturing.capture(|| legacy.try_alloc::<u8>(4 * MIB))?;
        assert_eq!(refused.unwrap_err(), Error::Capturing);
        gate.open();
        write_unseen(&legacy.foreign, &legacy.alloc(4 * MIB)?, 2);
        Ok(())
    });
}

#[test]
fn a_capture_that_is_short_of_memory_does_not_wait_for_a_fence_that_must_follow_it() {
    let options =
        |it: gpu_tether::Builder| it.budget(4 * MIB).wait_limit(gpu_tether::Wait::forever());
    setup().options(options).on(SCHEMES, |bench| {
        let adopted = Borrowed::new(bench);
        write_unseen(&adopted.foreign, &adopted.alloc(4 * MIB)?, 1);
        let (_graph, refused) = adopted.foreign.capture(|| adopted.alloc::<u8>(4 * MIB))?;
        shortage(refused);
        Ok(())
    });
}

#[test]
fn a_fence_that_lands_in_a_capture_which_has_just_begun_is_never_queried() {
    setup().once(|bench| {
        let adopted = Borrowed::new(bench);
        write_unseen(&adopted.foreign, &adopted.alloc(1024)?, 1);
        let trap = bench.device.trap(Call::RecordFence);
        thread::scope(|scope| {
            let trim = scope.spawn(|| bench.trim(PATIENCE));
            trap.wait_until_entered();
            let captured = adopted.foreign.capture(|| {
                trap.release();
                trim.join().unwrap()
            });
            captured.unwrap().1
        })?;
        assert_eq!(bench.calls(Call::ReleaseFence), 1);
        assert_eq!(bench.calls(Call::QueryFence), 0);
        assert!(bench.memory().reserved_bytes > 0);
        bench.trim(PATIENCE)?;
        assert_eq!(bench.memory().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_submission_under_which_a_capture_begins_is_quarantined() {
    setup().once(|bench| {
        let (adopted, [own], releases) =
            (Borrowed::new(bench), bench.queues(), Releases::default());
        let buffer = own.alloc::<u8>(1024)?;
        let submission = adopted.begin()?;
        submission.claim(&buffer)?;
        submission.keep_alive(releases.value("kept"), Release::Prompt)?;
        let committed = adopted.foreign.capture(|| submission.commit())?.1;
        assert_eq!(committed.unwrap_err(), Error::Capturing);
        drop(buffer);
        adopted.event()?.wait()?;
        bench.trim(PATIENCE)?;
        assert_eq!(bench.memory().quarantined_bytes, 1024);
        assert_eq!(releases.count(), 0);
        Ok(())
    });
}

#[test]
fn work_that_an_ended_capture_has_let_run_keeps_its_operands_until_it_has() {
    setup().once(|bench| {
        let (adopted, [own], releases) =
            (Borrowed::new(bench), bench.queues(), Releases::default());
        let (buffer, gate) = (own.alloc::<u8>(1024)?, hold(&adopted)?);
        let (graph, submission) = adopted.foreign.capture(|| adopted.begin().unwrap())?;
        gpu_tether_mock::launch(&submission, &[submission.claim(&buffer)?.into()], |_| ())?;
        submission.keep_alive(releases.value("kept"), Release::Prompt)?;
        assert_eq!(submission.commit().unwrap_err(), Error::Capturing);
        drop((buffer, graph));
        bench.trim(PATIENCE)?;
        assert_eq!((bench.memory().retired_bytes, releases.count()), (1024, 0));
        gate.open();
        bench.trim(PATIENCE)?;
        assert_eq!((bench.memory().reserved_bytes, releases.count()), (0, 1));
        Ok(())
    });
}

#[test]
fn two_threads_that_enter_a_capture_together_share_its_memory() {
    setup().once(|bench| {
        let adopted = Borrowed::new(bench);
        let place = || adopted.alloc::<u8>(1024).unwrap().region();
        let together = || overtake(&bench.device, Call::AttachToCapture, place, place);
        let (_graph, (slow, quick)) = adopted.foreign.capture(together)?;
        assert_eq!(quick, slow);
        Ok(())
    });
}

#[test]
fn a_driver_error_in_the_adopters_capture_is_returned_and_the_next_call_works() {
    for call in [Call::CaptureOf, Call::AttachToCapture, Call::RecordFence] {
        setup().once(|bench| {
            let adopted = Borrowed::new(bench);
            let (graph, output) = adopted.foreign.capture(|| {
                bench.assert_fails_at(call, || filled(&adopted, 8, 1u8));
                bench.settle();
                filled(&adopted, 8, 2u8)
            })?;
            adopted.foreign.replay(&graph)?;
            assert_eq!(first_byte(&adopted, &output?)?, 2);
            Ok(())
        });
    }
}

#[test]
fn our_graph_is_not_replayed_in_the_adopters_capture() {
    setup().once(|bench| {
        let adopted = Borrowed::new(bench);
        let (ours, ()) = adopted.capture(|_| Ok(()))?;
        let (_theirs, refused) = adopted.foreign.capture(|| adopted.replay(&ours))?;
        assert_eq!(refused.unwrap_err(), Error::Capturing);
        Ok(adopted.replay(&ours)?.wait()?)
    });
}

#[test]
fn the_adopters_graph_may_outlive_the_queue_that_captured_it() {
    for detaches in [false, true] {
        setup().on(SCHEMES, |bench| {
            let (foreign, replayer) = (ForeignQueue::new(bench)?, ForeignQueue::new(bench)?);
            let queue = adopt(bench, &foreign, Ownership::Owned);
            let (graph, recorded) =
                foreign.capture(|| expect_first(&queue, &filled(&queue, 8, 1u8)?, 1))?;
            recorded?;
            foreign.into_raw();
            if detaches {
                queue.detach(PATIENCE)?.wait()?;
            }
            drop(queue);
            bench.settle();
            bench.trim(PATIENCE)?;
            assert_eq!(bench.device.queues(), [replayer.raw()]);
            replayer.replay(&graph)?;
            Ok(replayer.synchronize()?)
        });
    }
}

#[test]
fn nothing_of_a_graph_that_is_gone_stays_with_the_context_or_a_buffer() {
    setup().once(|bench| {
        let (adopted, witness) = (Borrowed::new(bench), Arc::new(()));
        let (graph, kept) = adopted.foreign.capture(|| {
            adopted
                .event()?
                .keep_alive(witness.clone(), Release::Prompt)
                .map_err(Error::from)
        })?;
        kept?;
        bench.settle();
        assert_eq!(Arc::strong_count(&witness), 2);
        let objects = bench.device.counters().live_objects;
        drop(graph);
        bench.settle();
        assert_eq!(Arc::strong_count(&witness), 1);
        assert_eq!(
            bench.device.counters().live_objects,
            objects - 2,
            "the graph and its fence"
        );
        Ok(())
    });
}

#[test]
fn a_graphs_private_memory_counts_as_its_own_with_no_call_after_the_capture() {
    setup().on(SCHEMES, |bench| {
        let adopted = Borrowed::new(bench);
        let (graph, recorded) = adopted
            .foreign
            .capture(|| adopted.alloc::<u8>(1024).map(drop))?;
        recorded?;
        let memory = bench.memory();
        assert_eq!(memory.graph_bytes, 1024);
        assert_eq!(memory.free_bytes, memory.reserved_bytes - 1024);
        drop(graph);
        bench.settle();
        assert_eq!(bench.memory().graph_bytes, 0);
        Ok(())
    });
}

/// Drops a buffer of the legacy queue, and then that queue, which the library owns.
fn abandon_the_legacy_queue(bench: &Bench) -> Test {
    let legacy = ForeignQueue::legacy(bench)?;
    let queue = adopt(bench, &legacy, Ownership::Owned);
    write_unseen(&legacy, &queue.alloc(1024)?, 1);
    legacy.into_raw();
    Ok(())
}

#[test]
fn r13_the_reaper_records_no_fence_on_the_legacy_queue() {
    setup().once(|bench| {
        abandon_the_legacy_queue(bench)?;
        bench.settle();
        // Any thread could begin a capture between asking whether there is one and recording the
        // fence.
        assert_eq!(bench.calls(Call::RecordFence), 0);
        assert_eq!(bench.stats()?.queues_awaiting_fence, 1);
        bench.trim(PATIENCE)?;
        assert_eq!(bench.memory().reserved_bytes, 0);
        assert_eq!(bench.device.queues(), []);
        Ok(())
    });
}

#[test]
fn the_legacy_queue_may_be_dropped_beside_a_capture() {
    setup().once(|bench| {
        let capturing = ForeignQueue::new(bench)?;
        abandon_the_legacy_queue(bench)?;
        capturing.capture(|| (0..10).for_each(|_| bench.settle()))?;
        assert_eq!(bench.stats()?.failed_releases, 0);
        Ok(())
    });
}

#[test]
fn r10_dropped_legacy_queues_do_not_pile_up() {
    setup().once(|bench| {
        for _ in 0..10 {
            abandon_the_legacy_queue(bench)?;
            bench.settle();
            assert_eq!(bench.stats()?.queues_awaiting_fence, 1);
        }
        bench.settle();
        assert_eq!(bench.device.queues().len(), 1);
        Ok(())
    });
}

#[test]
fn a_queue_says_whether_it_is_capturing() {
    setup().once(|bench| {
        let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
        let legacy = Borrowed::of(bench, ForeignQueue::legacy(bench)?);
        let ask = || [&*adopted, &legacy, &own].map(|it| it.is_capturing().unwrap());
        assert_eq!(adopted.foreign.capture(ask)?.1, [true, true, false]);
        assert_eq!(ask(), [false; 3]);
        assert!(own.capture(|it| it.is_capturing())?.1);
        adopted.detach(PATIENCE)?;
        assert_eq!(adopted.is_capturing(), Err(Error::Detached));
        Ok(())
    });
}

#[test]
fn a_graphs_private_memory_goes_with_no_trim_once_the_graph_and_the_queues_work_have() {
    let setup = setup().options(|it| it.idle_release(Some(std::time::Duration::ZERO)));
    setup.once(|bench| {
        let adopted = Borrowed::new(bench);
        let (graph, recorded) =
            (adopted.foreign).capture(|| adopted.alloc::<u8>(1024).map(drop))?;
        recorded?;
        drop(graph);
        bench.settle();
        adopted.event()?.wait()?;
        (0..3).for_each(|_| bench.settle());
        assert_eq!(bench.memory().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn the_legacy_queue_stays_usable_when_it_is_adopted_again() {
    setup().once(|bench| {
        let legacy = ForeignQueue::legacy(bench)?;
        let first = adopt(bench, &legacy, Ownership::Owned);
        legacy.into_raw();
        let _second = Borrowed::of(bench, ForeignQueue::legacy(bench)?);
        Ok(fence(&first)?.wait()?)
    });
}

#[test]
fn captured_work_that_gets_no_fence_quarantines_nothing() {
    setup().once(|bench| {
        let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
        let mut buffer = own.alloc::<u8>(1024)?;
        let (_graph, refused) = adopted.foreign.capture(|| {
            bench.device.fail_next(Call::RecordFence, Severity::Plain);
            read(&adopted, &buffer)
        })?;
        assert!(matches!(refused, Err(Error::Driver(_))));
        Ok(own.fill(&mut buffer, 1)?.wait()?)
    });
}

#[test]
fn work_cannot_follow_a_side_queue_that_was_dropped_in_mid_capture() {
    setup().once(|bench| {
        let (main, [own]) = (Borrowed::new(bench), bench.queues());
        let (foreign, mut buffer) = (ForeignQueue::new(bench)?, own.alloc::<u8>(1024)?);
        let side = adopt(bench, &foreign, Ownership::Borrowed);
        let (_graph, refused) = main.foreign.capture(|| {
            foreign.wait_for(&main.foreign)?;
            side.fill(&mut buffer, 1)?;
            main.foreign.wait_for(&foreign)?;
            drop(side);
            bench.settle();
            read(&main, &buffer)
        })?;
        assert_eq!(refused.unwrap_err(), Error::Detached);
        Ok(())
    });
}
