//! Memory whose work has finished passes between queues with no driver call.

use gpu_tether::{Buffer, Queue, Result};
use gpu_tether_mock::{Call, Profile, hold};

use crate::support::*;
use crate::{PAGE, address, pages, with_pages};

fn memory_calls(bench: &Bench) -> u64 {
    bench.device.counters().memory_calls
}

#[test]
fn finished_memory_serves_any_queue_and_busy_memory_only_its_own() {
    setup().each(|bench| {
        let [first, second] = bench.queues();
        let gate = hold(&first)?;
        drop(filled(&first, 64 * MIB, 1u8)?);
        let _while_busy = second.alloc::<u8>(64 * MIB)?;
        assert!(bench.memory().reserved_bytes >= 128 * MIB);
        gate.open();
        let calls = memory_calls(bench);
        for (queue, mib) in [(&second, 6), (&first, 64), (&second, 64), (&first, 30)] {
            drop(filled(queue, mib * MIB, 2u8)?);
        }
        assert_eq!(memory_calls(bench), calls);
        Ok(())
    });
}

#[test]
fn the_free_parts_of_several_queues_join_up_before_the_pool_grows() {
    setup().each(|bench| {
        let queues = bench.queues::<4>();
        drop(queues[0].alloc::<u8>(64 * MIB)?);
        drop(
            queues
                .each_ref()
                .map(|it| filled(it, 16 * MIB, 1u8).unwrap()),
        );
        expect_first(&queues[1], &filled(&queues[1], 64 * MIB, 2u8)?, 2)?.wait()?;
        assert_eq!(bench.memory().peak_reserved_bytes, 64 * MIB);
        Ok(())
    });
}

#[test]
fn work_on_the_start_of_a_free_block_does_not_keep_the_rest_from_others() {
    with_pages(400).once(|bench| {
        let [busy, other] = bench.queues();
        let start = address(&busy, &pages(&busy, 300)?)?;
        busy.event()?.wait()?;
        let (calls, _gate) = (memory_calls(bench), hold(&busy)?);
        drop(filled(&busy, PAGE + 1, 1u8)?);
        let mut rest = pages(&other, 298)?;
        assert_eq!(address(&other, &rest)?, start + 2 * PAGE);
        other.fill(&mut rest, 2)?.wait()?;
        assert_eq!(memory_calls(bench), calls);
        Ok(())
    });
}

#[test]
fn of_several_queues_the_one_whose_block_fits_best_gives() {
    with_pages(100).once(|bench| {
        let [queues @ .., asker] = bench.queues::<4>();
        let blocks = (queues.iter().zip([9, 5, 7])).map(|(it, count)| pages(it, count));
        let blocks = blocks.collect::<Result<Vec<_>>>()?;
        let best = address(&queues[1], &blocks[1])?;
        drop(blocks);
        assert_eq!(address(&asker, &pages(&asker, 4)?)?, best);
        Ok(())
    });
}

#[test]
fn two_queues_that_take_turns_soon_have_enough_each() {
    setup().on(SCHEMES, |bench| {
        let queues = bench.queues::<2>();
        let turn = |it: &Queue| it.alloc::<u8>(1024).map(drop);
        (queues.iter().cycle().take(4)).try_for_each(turn)?;
        assert!(
            queues
                .iter()
                .all(|it| it.try_reuse::<u8>(64 << 10).is_some())
        );
        assert_eq!(bench.memory().reserved_bytes, 2 * MIB);
        Ok(())
    });
}

#[test]
fn results_that_outlive_a_queue_each_share_their_memory_with_no_help_from_the_reaper() {
    for (keeps_queues, has_budget) in [(false, false), (true, false), (false, true)] {
        let setup = if has_budget {
            with_budget(16 * MIB)
        } else {
            setup()
        };
        setup.on([Profile::Cuda, Profile::NvidiaOpenCl], |bench| {
            let job = |_| -> Result<(Buffer<u8>, Option<Queue>)> {
                let queue = bench.queue()?;
                Ok((queue.alloc(16 << 10)?, keeps_queues.then_some(queue)))
            };
            let _kept = (0..250).map(job).collect::<Result<Vec<_>>>()?;
            assert!(bench.memory().reserved_bytes <= 4 * MIB);
            Ok(())
        });
    }
}

#[test]
fn a_queue_for_each_job_calls_the_driver_only_for_the_first() {
    setup().each(|bench| {
        let job = || {
            let queue = bench.queue()?;
            queue
                .fill(queue.alloc::<u8>(64 * MIB)?.view_mut(..1)?, 1)?
                .wait()
        };
        job()?;
        let calls = memory_calls(bench);
        for reaps in [true, false, false, true, true] {
            reaps.then(|| bench.settle());
            job()?;
        }
        assert_eq!(memory_calls(bench), calls);
        Ok(())
    });
}

#[test]
fn among_more_queues_than_an_allocation_looks_at_the_idle_ones_keep_nothing() {
    for (count, keeps) in [(16, true), (17, false)] {
        with_pages(100).once(|bench| {
            let queues = (0..count)
                .map(|_| bench.queue())
                .collect::<Result<Vec<_>>>()?;
            drop(
                queues
                    .iter()
                    .map(|it| pages(it, 2))
                    .collect::<Result<Vec<_>>>()?,
            );
            _ = bench.maintenance().reap();
            assert!(
                queues[0].try_reuse::<u8>(PAGE).is_some(),
                "it is not idle yet"
            );
            (0..3).for_each(|_| _ = bench.maintenance().reap());
            assert_eq!(queues[0].try_reuse::<u8>(PAGE).is_some(), keeps);
            if !keeps {
                let calls = memory_calls(bench);
                pages(&queues[3], 2 * count)?;
                assert_eq!(memory_calls(bench), calls);
            }
            Ok(())
        });
    }
}

#[test]
fn a_queue_for_each_job_that_keeps_a_result_stays_tight_and_passes_no_gaps_along() {
    setup().on([Profile::Cuda, Profile::NvidiaOpenCl], |bench| {
        let job = |_| -> Result<Buffer<u8>> {
            let queue = bench.queue()?;
            let _temporary = queue.alloc::<u8>(3 * MIB)?;
            queue.alloc(4 * MIB)
        };
        let _kept = (0..300).map(job).collect::<Result<Vec<_>>>()?;
        assert!(bench.memory().reserved_bytes < 1200 * MIB * 5 / 4);

        let queue = bench.queue()?;
        let _large = queue.alloc::<u8>(1000 * MIB)?;
        let gaps = std::iter::from_fn(|| queue.try_reuse::<u8>(2 * MIB));
        assert!(gaps.collect::<Vec<_>>().len() < 100);
        Ok(())
    });
}

#[test]
fn idle_queues_among_many_keep_no_windows() {
    setup().on([Profile::Pocl], |bench| {
        let queues = bench.queues::<20>();
        for (queue, units) in queues
            .iter()
            .flat_map(|it| (1..10).map(move |units| (it, units)))
        {
            queue.alloc::<u8>(units * 128)?;
        }
        (0..3).for_each(|_| _ = bench.maintenance().reap());
        assert_eq!(
            [Call::CreateWindow, Call::ReleaseWindow].map(|it| bench.calls(it)),
            [180; 2]
        );
        Ok(())
    });
}
