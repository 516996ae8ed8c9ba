//! What the common calls cost in locks and heap allocations.

use crate::instruments::cost;
use crate::support::*;

#[test]
fn a_warm_allocation_takes_one_lock_and_nothing_from_the_heap() {
    setup().on(SCHEMES, |bench| {
        let [queue] = bench.queues();
        let round = || drop([1, 2].map(|len| queue.alloc::<u8>(len * 1000).unwrap()));
        (0..3).for_each(|_| round());
        let cost = cost(round);
        assert_eq!((cost.allocations, cost.driver_calls), (0, 0));
        assert_eq!(cost.locks, if cfg!(debug_assertions) { 2 } else { 0 });
        Ok(())
    });
}

#[test]
fn growth_takes_no_more_locks_among_many_queues_than_among_a_few() {
    setup().on(SCHEMES, |bench| {
        let (mut queues, mut locks) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            queues.extend(bench.queues::<20>());
            let (queue, mut buffer) = (&queues[queues.len() - 1], None);
            locks.push((
                cost(|| buffer = Some(queue.alloc::<u8>(2 * MIB).unwrap())).locks,
                buffer,
            ));
        }
        // The first also reserves addresses.
        assert_eq!(locks[1].0, locks[2].0);
        Ok(())
    });
}

#[test]
fn only_a_write_to_a_buffer_records_its_use_without_its_lock() {
    setup().once(|bench| {
        let [queue] = bench.queues();
        let mut buffer = queue.alloc::<u8>(1)?;
        fence(&queue)?;
        let none = cost(|| fence(&queue)).locks;
        let write = cost(|| queue.submit(&mut buffer, |_, _| Ok(()))).locks;
        let read = cost(|| queue.submit(&buffer, |_, _| Ok(()))).locks;
        assert_eq!((write, read > none), (none, cfg!(debug_assertions)));
        Ok(())
    });
}
