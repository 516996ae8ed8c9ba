//! Virtual memory: free pages are remapped to where they are needed, with no host wait.

use gpu_tether::backend::Severity;
use gpu_tether::{Buffer, Context, Queue, Result};
use gpu_tether_mock::{Call, Device, Profile, hold};

use crate::support::{Bench, PATIENCE, Test, expect_first, fetch, filled, shortage};
use crate::{PAGE, PAGE_CALLS, address, pages, with_pages};

/// Leaves `count` free pages below a live one, so that anything larger lands on a hole.
fn free_pages_behind_a_wall(queue: &Queue, count: usize) -> Test<Buffer<u8>> {
    let early = filled(queue, count * PAGE, 1u8)?;
    expect_first(queue, &early, 1)?;
    Ok(pages(queue, 1)?)
}

#[test]
fn a_hole_is_filled_with_free_pages_while_their_work_is_still_held() {
    with_pages(6).once(|bench| {
        let [queue] = bench.queues();
        let gate = hold(&queue)?;
        let _wall = free_pages_behind_a_wall(&queue, 4)?;
        let mut moved = None;
        let calls = bench.count(PAGE_CALLS, || {
            filled(&queue, 5 * PAGE, 2u8).map(|it| moved = Some(it))
        });
        assert_eq!(calls, [1, 5, 0, 0]);
        assert_eq!(bench.memory().reserved_bytes, 6 * PAGE);
        assert_eq!(bench.stats()?.host_waits, 0);
        gate.open();
        assert_eq!(fetch(&queue, &moved.unwrap())?, [2; 5 * PAGE]);
        Ok(())
    });
}

#[test]
fn a_buffer_on_moved_pages_follows_their_last_use_on_any_queue() {
    with_pages(6).once(|bench| {
        let [queue, other] = bench.queues();
        let gate = hold(&queue)?;
        let _wall = free_pages_behind_a_wall(&queue, 4)?;
        let written = other.fill(&mut pages(&queue, 5)?, 2)?;
        assert!(!written.poll()?);
        gate.open();
        Ok(written.wait()?)
    });
}

#[test]
fn pages_return_to_their_old_addresses_with_no_driver_call() {
    with_pages(7).once(|bench| {
        let [queue] = bench.queues();
        let _gate = hold(&queue)?;
        let (first, second) = (filled(&queue, 2 * PAGE, 1u8)?, pages(&queue, 2)?);
        let (start, _wall) = (address(&queue, &first)?, pages(&queue, 1)?);
        drop(first);
        let (moved, _end) = (pages(&queue, 3)?, pages(&queue, 1)?);
        drop((moved, second));
        let place = || address(&queue, &pages(&queue, 4)?).map(|it| assert_eq!(it, start));
        assert_eq!(bench.count(PAGE_CALLS, place), [0; 4]);
        Ok(())
    });
}

#[test]
fn a_shortage_takes_no_more_busy_pages_than_it_needs_and_none_if_they_are_too_few() {
    with_pages(11).once(|bench| {
        let [busy, home, asker] = bench.queues();
        let _gate = hold(&busy)?;
        address(&busy, &pages(&home, 3)?)?;
        drop(filled(&busy, 8 * PAGE, 1u8)?);
        shortage(asker.try_alloc::<u8>(9 * PAGE));
        assert!(crate::support::fence(&asker)?.poll()?);
        let _taken = asker.try_alloc::<u8>(3 * PAGE)?;
        assert!(busy.try_reuse::<u8>(5 * PAGE).is_some());
        Ok(())
    });
}

#[test]
fn an_address_whose_page_has_moved_is_remapped_only_after_its_work() {
    for is_held in [true, false] {
        with_pages(10).once(|bench| {
            let [queue] = bench.queues();
            let gate = hold(&queue)?;
            let wall = free_pages_behind_a_wall(&queue, 4)?;
            let wall_address = address(&queue, &wall)?;
            // The driver seems full, so the pages move.
            bench
                .device
                .fail_next(Call::CreatePage, Severity::OutOfMemory);
            let _moved = pages(&queue, 5)?;
            if !is_held {
                gate.open();
                queue.event()?.wait()?;
            }
            drop(pages(&queue, 4)?);
            bench.trim(PATIENCE)?;
            assert_eq!(bench.calls(Call::UnmapPage), if is_held { 4 } else { 8 });
            let start = address(&queue, &pages(&queue, 4)?)?;
            assert_eq!(start < wall_address, !is_held);
            Ok(())
        });
    }
}

#[test]
fn pages_that_another_queue_still_uses_are_taken_only_in_a_shortage() {
    for (budget, created, waits) in [(41, 20, 0), (21, 0, 1)] {
        with_pages(budget).once(|bench| {
            let [first, second] = bench.queues();
            let gate = hold(&first)?;
            let _wall = free_pages_behind_a_wall(&first, 20)?;
            let calls = [Call::CreatePage, Call::WaitForFence];
            assert_eq!(
                bench.count(calls, || filled(&second, 20 * PAGE, 2u8)),
                [created, waits]
            );
            assert_eq!(second.event()?.poll()?, waits == 0);
            assert_eq!(bench.stats()?.host_waits, 0);
            gate.open();
            Ok(())
        });
    }
}

#[test]
fn a_page_goes_back_only_with_its_last_mapping() {
    with_pages(10).once(|bench| {
        let [first, second] = bench.queues();
        let _wall = free_pages_behind_a_wall(&first, 8)?;
        drop(pages(&second, 9)?);
        let calls = bench.count(PAGE_CALLS, || bench.trim(PATIENCE));
        assert_eq!(calls, [0, 0, 17, 9]);
        assert_eq!(bench.memory().reserved_bytes, PAGE);
        assert_eq!(bench.device.counters().device_bytes, PAGE);
        Ok(())
    });
}

#[test]
fn a_page_that_could_not_be_moved_stays_where_it_was_and_follows_its_work() {
    with_pages(6).once(|bench| {
        let [queue, other] = bench.queues();
        let _gate = hold(&queue)?;
        let _wall = free_pages_behind_a_wall(&queue, 4)?;
        bench.assert_fails_at(Call::MapPage, || pages(&queue, 5));
        let mut again = None;
        assert_eq!(
            bench.count(PAGE_CALLS, || pages(&queue, 4).map(|it| again = Some(it))),
            [0; 4]
        );
        assert!(!other.fill(&mut again.unwrap(), 2)?.poll()?);
        Ok(())
    });
}

#[test]
fn addresses_whose_mapping_the_driver_kept_are_never_used_again() {
    let device = Device::builder(Profile::Cuda).page_size(PAGE).build();
    let context = Context::new(device.open()).unwrap();
    let queue = context.queue().unwrap();
    let place = || address(&queue, &pages(&queue, 1).unwrap()).unwrap();
    let lost = place();
    queue.event().unwrap().wait().unwrap();
    device.fail_next(Call::UnmapPage, Severity::Plain);
    context.trim(PATIENCE).unwrap();
    assert_eq!(context.stats().unwrap().failed_releases, 1);
    assert_eq!(place(), lost + PAGE);
}

/// Grows a result by a page at a time, and returns the most mappings that there were for each page. If
/// it `is_tight`, the device never has more than the old and the new result need.
fn grow_a_result(bench: &Bench, queue: &Queue, is_tight: bool) -> Result<(Buffer<u8>, u64)> {
    let (mut result, mut most) = (queue.alloc(1)?, 0);
    for step in 1..=200 {
        let room = (2 * step * PAGE).max(bench.memory().reserved_bytes);
        let foreign = bench.info().device.capacity - room;
        bench
            .device
            .set_foreign_bytes(foreign * usize::from(is_tight));
        result = queue.try_alloc(step * PAGE)?;
        queue.fill(result.view_mut(..1)?, 1)?;
        most = most.max(mappings_for_each_page(bench));
    }
    Ok((result, most))
}

fn mappings_for_each_page(bench: &Bench) -> u64 {
    let [created, mapped, unmapped, released] = PAGE_CALLS.map(|it| bench.calls(it));
    (mapped - unmapped).div_ceil(created - released)
}

#[test]
fn a_result_that_grows_leaves_few_mappings_and_a_trim_leaves_one_for_each_page() {
    for (is_tight, is_held) in [(false, true), (false, false), (true, false)] {
        with_pages(1000).once(|bench| {
            let [queue] = bench.queues();
            let gate = is_held.then(|| hold(&queue)).transpose()?;
            let (_result, most) = grow_a_result(bench, &queue, is_tight)?;
            assert!((2..=6).contains(&most), "{most}");
            drop(gate);
            queue.event()?.wait()?;
            bench.trim(PATIENCE)?;
            assert_eq!(mappings_for_each_page(bench), 1);
            Ok(())
        });
    }
}

#[test]
fn in_a_shortage_busy_pages_stop_moving_at_four_old_mappings_each_until_their_work_ends() {
    with_pages(1000).once(|bench| {
        let [queue] = bench.queues();
        let gate = hold(&queue)?;
        assert!(shortage(grow_a_result(bench, &queue, true)).waiting_can_help);
        assert_eq!(mappings_for_each_page(bench), 5);
        gate.open();
        Ok(grow_a_result(bench, &queue, true).map(drop)?)
    });
}

#[test]
fn a_failure_while_pages_move_loses_none_of_them() {
    for call in [
        Call::CreatePage,
        Call::MapPage,
        Call::WaitForFence,
        Call::RecordFence,
    ] {
        with_pages(10).once(|bench| {
            let [first, second] = bench.queues();
            let gate = hold(&first)?;
            let _wall = free_pages_behind_a_wall(&first, 8)?;
            bench.assert_fails_at(call, || pages(&second, 9));
            gpu_tether::audit::validate(bench);
            gate.open();
            assert_eq!(
                fetch(&second, &filled(&second, 9 * PAGE, 2u8)?)?,
                [2; 9 * PAGE]
            );
            assert_eq!(
                bench.memory().reserved_bytes,
                bench.device.counters().device_bytes
            );
            Ok(())
        });
    }
}

#[test]
fn a_shortage_uses_the_ends_of_pages_that_live_buffers_hold() {
    // It does so even where it could wait for another queue's page.
    for (budget, has_neighbour) in [(5, false), (6, true)] {
        with_pages(budget).once(|bench| {
            let [queue] = bench.queues();
            let other = has_neighbour.then(|| bench.queue()).transpose()?;
            let _gate = other.as_ref().map(hold).transpose()?;
            let busy = other.as_ref().map(|it| filled(it, PAGE, 1u8)).transpose()?;
            let (hole, _wall) = (pages(&queue, 1)?, queue.alloc::<u8>(PAGE + 512)?);
            let (gap, _end) = (queue.alloc::<u8>(2 * PAGE - 1024)?, queue.alloc::<u8>(512)?);
            drop(hole);
            // This takes the hole's page, and the budget's last.
            let _rest = pages(&queue, 2)?;
            drop((gap, busy));
            // The hole fits best, but no page is free for it.
            assert_eq!(bench.count(PAGE_CALLS, || pages(&queue, 1)), [0; 4]);
            assert_eq!(bench.calls(Call::WaitForFence), 0);
            Ok(())
        });
    }
}

#[test]
fn a_driver_that_is_short_of_addresses_is_asked_for_fewer() {
    with_pages(16).once(|bench| {
        let [queue] = bench.queues();
        // The range that it then gets holds one such buffer, and the next needs a second.
        for n in [1, 2] {
            bench
                .device
                .fail_nth(Call::ReserveRange, n, Severity::OutOfMemory);
        }
        let both = (
            filled(&queue, 5 * PAGE, 1u8)?,
            filled(&queue, 5 * PAGE, 2u8)?,
        );
        assert_eq!(bench.calls(Call::ReserveRange), 4);
        assert_eq!(fetch(&queue, &both.0)?[5 * PAGE - 1], 1);
        assert_eq!(fetch(&queue, &both.1)?[0], 2);
        Ok(())
    });
}
