//! Adopted queues carry work that the core never sees, and R3 and R4 hold all the same.

use std::sync::{Arc, Mutex};
use std::thread;

use gpu_tether::backend::Severity;
use gpu_tether::{Context, Error, Ownership};
use gpu_tether_mock::{Call, ForeignQueue, Profile, hold};

use crate::support::*;

/// Its 4 MiB are all that a pool with this budget has.
const ALL: usize = 4 * MIB;

#[test]
fn k8_a_per_thread_handle_is_refused_on_every_thread() {
    setup().each(|bench| {
        // SAFETY: the mock checks the handle.
        let adopt = || unsafe { bench.adopt_queue(ForeignQueue::PER_THREAD, Ownership::Borrowed) };
        for refused in [adopt(), on_another_thread(adopt)] {
            assert!(matches!(refused, Err(Error::Unsupported(why)) if why.contains("per-thread")));
        }
        Ok(())
    });
}

#[test]
fn a_queue_that_is_refused_stays_the_callers() {
    setup().each(|bench| {
        let other = Context::new(bench.device.open())?;
        let queues = [
            ForeignQueue::out_of_order(bench)?,
            ForeignQueue::new(&other)?,
            ForeignQueue::new(bench)?,
        ];
        // SAFETY: the queues are live, and none is taken.
        let refusal = |index: usize| unsafe {
            bench
                .adopt_queue(queues[index].raw(), Ownership::Owned)
                .unwrap_err()
        };
        assert!(matches!(refusal(0), Error::Unsupported(why) if why.contains("out-of-order")));
        assert_eq!(refusal(1), Error::WrongContext);
        bench.device.fail_next(Call::AdoptQueue, Severity::Fatal);
        assert!(matches!(refusal(2), Error::DeviceFailed(_)));
        close(&other);
        close(bench);
        assert_eq!(bench.device.queues().len(), 3);
        Ok(())
    });
}

#[test]
fn a_dropped_block_is_reused_on_its_queue_at_once_and_with_no_fence() {
    setup().each(|bench| {
        let adopted = Borrowed::new(bench);
        let _gate = adopted.foreign.hold()?;
        // With one dropped buffer or two, which take different paths.
        for count in [1, 2, 1] {
            let old: Vec<_> = (0..count).map(|_| adopted.alloc(1024).unwrap()).collect();
            let place = old[0].region();
            write_unseen(&adopted.foreign, &old[0], 1);
            drop(old);
            let reuse = || {
                adopted
                    .alloc::<u8>(1024)
                    .map(|it| assert_eq!(it.region(), place))
            };
            assert_eq!(bench.count([Call::RecordFence], reuse), [0]);
        }
        Ok(())
    });
}

#[test]
fn try_reuse_serves_an_adopted_queue_only_where_it_cannot_be_capturing() {
    setup().each(|bench| {
        let (adopted, [other]) = (Borrowed::new(bench), bench.queues());
        drop([adopted.alloc::<u8>(1024)?, adopted.alloc(1024)?]);
        bench.settle();
        let calls = bench.device.counters().calls;
        let reused = adopted.try_reuse::<u8>(1024);
        assert_eq!(reused.is_none(), bench.info().graphs);
        assert_eq!(bench.device.counters().calls, calls);
        if let Some(buffer) = reused {
            adopted.event()?.wait()?;
            write_unseen(&adopted.foreign, &buffer, 3);
            assert_eq!(fetch(&other, &buffer)?[0], 3);
        }
        adopted.detach(PATIENCE)?;
        assert!(adopted.try_reuse::<u8>(1024).is_none());
        Ok(())
    });
}

#[test]
fn a_submission_elsewhere_follows_the_unseen_work_each_time() {
    setup().each(|bench| {
        let (adopted, [other]) = (Borrowed::new(bench), bench.queues());
        let buffer = adopted.alloc::<u8>(1024)?;
        for value in [1, 2] {
            let gate = adopted.foreign.hold()?;
            write_unseen(&adopted.foreign, &buffer, value);
            let read = expect_first(&other, &buffer, value)?;
            assert!(!read.poll()?);
            gate.open();
            read.wait()?;
        }
        let calls = [Call::RecordFence, Call::WaitForFence];
        assert_eq!(bench.count(calls, || read(&adopted, &buffer)), [1, 0]);
        Ok(())
    });
}

#[test]
fn an_adopted_queues_event_covers_unseen_work_and_is_waited_for_like_any() {
    setup().each(|bench| {
        let (adopted, [other]) = (Borrowed::new(bench), bench.queues());
        let gate = adopted.foreign.hold()?;
        let event = adopted.event()?;
        let after = other.wait_for(&event)?;
        assert!(!event.poll()? && !after.poll()?);
        gate.open();
        after.wait()?;
        bench.assert_fails_at(Call::RecordFence, || adopted.event());
        Ok(())
    });
}

#[test]
fn k12_a_dropped_buffer_waits_for_the_last_of_its_unseen_readers() {
    for order in [[0, 1], [1, 0]] {
        setup().each(|bench| {
            let ([home], readers) = (bench.queues(), [(); 2].map(|()| Borrowed::new(bench)));
            let buffer = filled(&home, 1024, 1u8)?;
            readers.iter().try_for_each(|it| it.record_use(&buffer))?;
            let gates = readers.each_ref().map(|reader| {
                let gate = reader.foreign.hold().unwrap();
                expect_unseen(&reader.foreign, &buffer, 1);
                gate
            });
            drop(buffer);
            assert_eq!(bench.stats()?.queues_awaiting_fence, 2);
            for reader in order {
                assert_eq!(bench.memory().retired_bytes, 1024);
                scribble(&home)?;
                home.event()?.wait()?;
                gates[reader].open();
                readers[reader].event()?.wait()?;
            }
            assert_eq!(bench.memory().retired_bytes, 0);
            assert_eq!(bench.stats()?.queues_awaiting_fence, 0);
            Ok(())
        });
    }
}

#[test]
fn k13_a_block_with_unseen_work_elsewhere_is_reused_at_home_only_behind_it() {
    for home_is_adopted in [false, true] {
        with_budget(ALL).each(|bench| {
            let ([own], [adopted, away]) = (bench.queues(), [(); 2].map(|()| Borrowed::new(bench)));
            let home = if home_is_adopted { &adopted } else { &own };
            let buffer = filled(home, ALL, 1u8)?;
            away.record_use(&buffer)?;
            let gate = away.foreign.hold()?;
            expect_unseen(&away.foreign, &buffer, 1);
            drop(buffer);
            let mut next = home.try_alloc::<u8>(ALL)?;
            let written = home.fill(&mut next, 2)?;
            assert!(!written.poll()?);
            gate.open();
            Ok(written.wait()?)
        });
    }
}

#[test]
fn a_shortage_fences_every_queue_that_a_block_is_declared_on() {
    with_budget(ALL).each(|bench| {
        let ([home], users) = (bench.queues(), [(); 2].map(|()| Borrowed::new(bench)));
        let buffer = filled(&home, ALL, 1u8)?;
        users.iter().try_for_each(|it| it.record_use(&buffer))?;
        let _gates = users.each_ref().map(|user| {
            let gate = user.foreign.hold().unwrap();
            expect_unseen(&user.foreign, &buffer, 1);
            gate
        });
        drop(buffer);
        home.fill(&mut home.try_alloc::<u8>(ALL)?, 2)?;
        Ok(())
    });
}

#[test]
fn k14_a_block_keeps_its_order_through_adopted_queues_that_never_use_it() {
    for passes_through in [false, true] {
        with_budget(ALL).each(|bench| {
            let [first, second, third] = [(); 3].map(|()| Borrowed::new(bench));
            let buffer = filled(&first, ALL, 1u8)?;
            let gate = first.foreign.hold()?;
            expect_unseen(&first.foreign, &buffer, 1);
            drop(buffer);
            if passes_through {
                drop(second.try_alloc::<u8>(ALL)?);
            }
            // No submission orders this write, so the allocation must have.
            let last = third.try_alloc::<u8>(ALL);
            let last = last.or_else(|_| {
                gate.open();
                third.alloc(ALL)
            })?;
            write_unseen(&third.foreign, &last, 2);
            let [other] = bench.queues();
            let read = expect_first(&other, &last, 2)?;
            gate.open();
            Ok(read.wait()?)
        });
    }
}

#[test]
fn record_use_follows_earlier_reads_and_writes_and_the_unordered_form_follows_nothing() {
    setup().each(|bench| {
        let ([home, reader], adopted) = (bench.queues(), Borrowed::new(bench));
        let buffer = filled(&home, 1024, 1u8)?;
        let gate = hold(&reader)?;
        expect_first(&reader, &buffer, 1)?;
        let calls = [Call::RecordFence, Call::WaitForFence];
        assert_eq!(
            bench.count(calls, || adopted.record_use_unordered(&buffer)),
            [0, 0]
        );
        assert_eq!(
            bench.count(calls, || adopted.record_use(buffer.view(1..)?)),
            [0, 2]
        );
        write_unseen(&adopted.foreign, &buffer, 2);
        gate.open();
        assert_eq!(fetch(&home, &buffer)?[..2], [2, 1]);
        Ok(())
    });
}

#[test]
fn an_unordered_use_keeps_the_block_all_the_same() {
    setup().each(|bench| {
        let ([home], adopted) = (bench.queues(), Borrowed::new(bench));
        let buffer = filled(&home, 1024, 1u8)?;
        home.event()?.wait()?;
        let _gate = adopted.foreign.hold()?;
        expect_unseen(&adopted.foreign, &buffer, 1);
        adopted.record_use_unordered(&buffer)?;
        drop(buffer);
        scribble(&home)?;
        assert_eq!(bench.memory().retired_bytes, 1024);
        Ok(())
    });
}

#[test]
fn record_use_follows_another_adopted_queues_unseen_work() {
    setup().each(|bench| {
        let [first, second] = [(); 2].map(|()| Borrowed::new(bench));
        let buffer = first.alloc::<u8>(1024)?;
        for (value, writer, reader) in [(1, &first, &second), (2, &second, &first)] {
            write_unseen(&writer.foreign, &buffer, value);
            reader.record_use(&buffer)?;
            expect_unseen(&reader.foreign, &buffer, value);
        }
        Ok(())
    });
}

#[test]
fn pinned_memory_counts_as_used_only_once_it_is_declared() {
    setup().each(|bench| {
        let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
        for home in [&*adopted, &own] {
            let gate = adopted.foreign.hold()?;
            let pinned = home.alloc_host::<u8>(1024)?;
            pinned.read_with(MOMENT)?;
            adopted.record_use(&pinned)?;
            assert_eq!(pinned.read_with(MOMENT), Err(Error::TimedOut));
            drop(pinned);
            assert_eq!(bench.pinned().retired_bytes, 1024);
            gate.open();
            adopted.event()?.wait()?;
            assert_eq!(bench.pinned().retired_bytes, 0);
        }
        Ok(())
    });
}

#[test]
fn record_use_refuses_what_it_cannot_keep_safe() {
    setup().each(|bench| {
        let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
        let buffer = own.alloc::<u8>(8)?;
        assert!(matches!(own.record_use(&buffer), Err(Error::Invalid(_))));
        assert!(matches!(own.detach(PATIENCE), Err(Error::Invalid(_))));

        let other = Context::new(bench.device.open())?;
        assert_eq!(
            adopted.record_use(&other.queue()?.alloc::<u8>(8)?),
            Err(Error::WrongContext)
        );
        close(&other);

        bench.close(PATIENCE)?;
        assert_eq!(adopted.record_use_unordered(&buffer), Err(Error::Closed));
        assert_eq!(adopted.alloc::<u8>(8).unwrap_err(), Error::Closed);
        Ok(())
    });
}

#[test]
fn library_threads_make_no_call_on_a_borrowed_queue() {
    setup().threaded().on(SCHEMES, |bench| {
        let (adopted, [own], releases) =
            (Borrowed::new(bench), bench.queues(), Releases::default());
        let callers = Arc::new(Mutex::new(Vec::new()));
        let seen = callers.clone();
        bench.device.on_call(move |call| {
            use Call::*;
            if matches!(
                call,
                RecordFence | WaitForFence | CaptureOf | Quiesce | ReleaseQueue
            ) {
                seen.lock().unwrap().push(thread::current().id());
            }
        });
        let declared = filled(&own, 1024, 1u8)?;
        adopted.record_use(&declared)?;
        let imported = import(&adopted, &releases, gpu_tether::Release::Prompt)?;
        drop((declared, imported, adopted.alloc::<u8>(1024)?));
        // The reaper has looked at all three by the time that it releases this.
        bench.stats()?;
        drop(bench.tether(releases.value("later"), gpu_tether::Release::Prompt)?);
        eventually(|| releases.names() == ["later"]);
        assert_eq!(bench.stats()?.queues_awaiting_fence, 1);
        adopted.detach(PATIENCE)?;
        eventually(|| releases.count() == 2);
        drop(adopted);
        bench.trim(PATIENCE)?;
        bench.device.clear_hook();
        assert!(
            callers
                .lock()
                .unwrap()
                .iter()
                .all(|it| *it == thread::current().id())
        );
        Ok(())
    });
}

#[test]
fn a_trim_fences_only_the_queues_that_need_it_and_waits_for_no_held_work() {
    setup().on(SCHEMES, |bench| {
        let [busy, idle, _unused] = [(); 3].map(|()| Borrowed::new(bench));
        let gate = busy.foreign.hold()?;
        let held = busy.alloc::<u8>(4 * MIB)?;
        write_unseen(&busy.foreign, &held, 1);
        drop(held);
        assert_eq!(
            bench.count([Call::RecordFence], || bench.trim(PATIENCE)),
            [1]
        );
        assert!(bench.memory().reserved_bytes >= 4 * MIB);
        gate.open();
        drop(idle.alloc::<u8>(4 * MIB)?);
        assert_eq!(
            bench.count([Call::RecordFence], || bench.trim(PATIENCE)),
            [1]
        );
        assert_eq!(bench.memory().reserved_bytes, 0);

        for call in [Call::RecordFence, Call::QueryFence] {
            drop(idle.alloc::<u8>(8)?);
            bench.assert_fails_at(call, || bench.trim(PATIENCE));
        }
        Ok(())
    });
}

#[test]
fn a_shortage_fences_an_adopted_queue_that_nobody_calls() {
    with_budget(ALL).each(|bench| {
        let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
        let halves = [adopted.alloc::<u8>(ALL / 2)?, adopted.alloc(ALL / 2)?];
        halves
            .iter()
            .for_each(|it| write_unseen(&adopted.foreign, it, 1));
        drop(halves);
        expect_first(&own, &filled(&own, ALL, 2u8)?, 2)?.wait()?;
        Ok(())
    });
}

#[test]
fn a_close_fences_an_attached_queue_and_reports_it() {
    setup().each(|bench| {
        let adopted = Borrowed::new(bench);
        let gate = adopted.foreign.hold()?;
        write_unseen(&adopted.foreign, &adopted.alloc(1024)?, 1);
        bench.assert_fails_at(Call::RecordFence, || bench.close(PATIENCE));
        assert_eq!(bench.close(MOMENT), Err(Error::TimedOut));
        gate.open();
        let report = bench.close(PATIENCE)?;
        assert_eq!((report.live_queues, report.undetached_queues), (1, 0));
        assert_eq!(bench.memory().reserved_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_failed_device_frees_what_an_adopted_queue_used_whether_or_not_it_is_detached() {
    for detaches in [false, true] {
        setup().each(|bench| {
            let foreign = ForeignQueue::new(bench)?;
            let (queue, [own]) = (adopt(bench, &foreign, Ownership::Borrowed), bench.queues());
            let (kept, _gate) = (queue.alloc::<u8>(1024)?, foreign.hold()?);
            write_unseen(&foreign, &queue.alloc(1024)?, 1);
            bench.device.fault();
            assert_failed(read(&own, &kept));
            assert_failed(queue.alloc::<u8>(8));
            if detaches {
                assert_failed(queue.detach(PATIENCE));
            }
            drop((queue, own, kept, foreign));
            Ok(())
        });
    }
}

#[test]
fn a_backend_with_no_graphs_is_never_asked_about_captures() {
    setup().on([Profile::Pocl], |bench| {
        compute(&Borrowed::new(bench))?;
        assert_eq!(bench.calls(Call::CaptureOf), 0);
        let refused = bench.queue()?.capture(|_| Ok(()));
        assert!(matches!(refused, Err(Error::Unsupported(_))));
        Ok(())
    });
}

#[test]
fn r10_a_steady_loop_over_recorded_buffers_stops_growing() {
    for is_adopted in [true, false] {
        setup().on(SCHEMES, |bench| {
            let (side, main, [own]) = (Borrowed::new(bench), Borrowed::new(bench), bench.queues());
            let source = if is_adopted { &side.queue } else { &own };
            let mut peaks = [0; 2];
            for (peak, steps) in peaks.iter_mut().zip([10, 200]) {
                for _ in 0..steps {
                    // The device is one step behind: a fence completes once the next is recorded,
                    // and no sooner.
                    let gate = main.foreign.hold()?;
                    let batch = source.alloc::<u8>(4 * MIB)?;
                    main.record_use_unordered(&batch)?;
                    write_unseen(&main.foreign, &batch, 1);
                    drop(batch);
                    gate.open();
                    main.foreign.synchronize()?;
                    bench.settle();
                }
                *peak = bench.memory().peak_reserved_bytes / MIB;
            }
            assert_eq!(peaks[0], peaks[1]);
            Ok(())
        });
    }
}

#[test]
fn reuse_gives_way_to_a_fence_once_a_mebibyte_lacks_one() {
    for (bytes, is_unseen, reuses) in [
        (MIB / 2, true, true),
        (MIB, true, false),
        (MIB, false, true),
    ] {
        setup().once(|bench| {
            let (adopted, [own]) = (Borrowed::new(bench), bench.queues());
            own.alloc::<u8>(8)?;
            let (buffer, _gate) = (own.alloc::<u8>(bytes)?, adopted.foreign.hold()?);
            if is_unseen {
                adopted.record_use(&buffer)?;
            } else {
                read(&adopted, &buffer)?;
            }
            drop(buffer);
            assert_eq!(own.try_reuse::<u8>(8).is_some(), reuses);
            let fences = bench.count([Call::RecordFence], || own.alloc::<u8>(8));
            assert_eq!(fences, [u64::from(!reuses)]);
            Ok(())
        });
    }
}
