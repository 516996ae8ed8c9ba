//! How a dropped buffer's memory is retired, and when it is reused.

use std::time::Duration;

use gpu_tether::Result;
use gpu_tether_mock::{Call, Profile, hold};

use crate::support::{MIB, PATIENCE, filled, read, setup};
use crate::{PAGE, address, pages, with_small_pages};

#[test]
fn statistics_account_for_more_drops_than_one_hold_of_the_lock_takes() {
    with_small_pages().once(|bench| {
        let [queue, other] = bench.queues();
        let buffers = (0..2100).map(|_| queue.alloc::<u8>(1));
        let buffers = buffers.collect::<Result<Vec<_>>>()?;
        let gate = hold(&other)?;
        let used = other.submit(Vec::from_iter(&buffers), |_, _| Ok(()))?;
        drop(buffers);
        let memory = bench.memory();
        assert_eq!((memory.live_buffers, memory.retired_bytes > 0), (0, true));
        gate.open();
        used.wait()?;
        assert_eq!(bench.memory().retired_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_block_whose_use_elsewhere_has_ended_unseen_is_reused_before_the_pool_grows() {
    with_small_pages().once(|bench| {
        let [queue, other] = bench.queues();
        read(&other, &pages(&queue, 4)?)?;
        assert_eq!(bench.count([Call::MapPage], || pages(&queue, 4)), [0]);
        Ok(())
    });
}

#[test]
fn each_part_of_a_split_block_follows_its_last_use() {
    with_small_pages().once(|bench| {
        let [queue, second, third] = bench.queues();
        let _gate = hold(&queue)?;
        drop(filled(&queue, 2 * PAGE, 1u8)?);
        let parts = [pages(&queue, 1)?, pages(&queue, 1)?];
        for (mut part, other) in parts.into_iter().zip([second, third]) {
            assert!(!other.fill(&mut part, 2)?.poll()?);
        }
        Ok(())
    });
}

#[test]
fn a_live_or_retired_buffer_keeps_an_arena_fitting_best() {
    for is_retired in [false, true] {
        setup().on([Profile::CudaSegments], |bench| {
            let [queue, other] = bench.queues();
            let (older, small) = (queue.alloc::<u8>(16 * MIB)?, queue.alloc::<u8>(4 * MIB)?);
            let (best, last) = (address(&queue, &small)?, queue.alloc::<u8>(8 * MIB)?);
            let _gate = hold(&other)?;
            read(&other, &last)?;
            let _live = Some(last).filter(|_| !is_retired);
            drop((older, small));
            assert_eq!(address(&queue, &queue.alloc(3 * MIB)?)?, best);
            Ok(())
        });
    }
}

#[test]
fn a_quarantine_ends_with_the_last_queue_though_other_buffers_live() {
    with_small_pages().once(|bench| {
        let [queue] = bench.queues();
        let (lost, _live) = (pages(&queue, 1)?, pages(&queue, 1)?);
        let submission = queue.begin()?;
        submission.claim(&lost)?;
        std::mem::forget(submission);
        drop((lost, queue));
        assert_eq!(bench.memory().quarantined_bytes, PAGE);
        assert_eq!(bench.close(PATIENCE)?.live_buffers, 1);
        assert_eq!(bench.memory().quarantined_bytes, 0);
        Ok(())
    });
}

#[test]
fn a_busy_queue_keeps_as_many_segments_as_cover_its_need() {
    let setup = setup().options(|it| it.idle_release(Some(Duration::ZERO)));
    setup.on([Profile::Pocl], |bench| {
        let [queue] = bench.queues();
        drop([(); 4].map(|()| queue.alloc::<u8>(8 * MIB).unwrap()));
        for _ in 0..4 {
            drop(queue.alloc::<u8>(8 * MIB)?);
            bench.memory();
            _ = bench.maintenance().reap();
        }
        // It needs an eighth more than one segment.
        assert_eq!(bench.memory().reserved_bytes, 16 * MIB);
        Ok(())
    });
}

#[test]
fn free_memory_of_another_size_is_at_hand_for_reuse() {
    with_small_pages().once(|bench| {
        let [queue] = bench.queues();
        drop(pages(&queue, 2)?);
        assert!(queue.try_reuse::<u8>(PAGE).is_some());
        Ok(())
    });
}
