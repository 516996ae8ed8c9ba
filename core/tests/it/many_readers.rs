//! Hundreds of queues on one buffer or object: each is still waited for (R3, R4), none is remembered
//! for good (R10), and no step looks at all of them for each one.

use gpu_tether::{Buffer, Queue, Release, Result, audit};
use gpu_tether_mock::{Call, Gate, hold};

use crate::support::*;

const MANY: usize = 300;

/// How often `code` looks at a queue. Only a debug build counts.
fn looks<R>(code: impl FnOnce() -> Result<R>) -> u64 {
    let before = audit::looks_at_queues();
    code().unwrap();
    let count = audit::looks_at_queues().zip(before);
    assert!(count.is_none_or(|(after, before)| after > before));
    count.map_or(0, |(after, before)| after - before)
}

fn held_queues(bench: &Bench, count: usize) -> Result<(Vec<Queue>, Vec<Gate>)> {
    let held = |queue: Queue| hold(&queue).map(|gate| (queue, gate));
    (0..count).map(|_| held(bench.queue()?)).collect()
}

fn read_on_all(queues: &[Queue], buffer: &Buffer<u8>) -> Result<()> {
    queues.iter().try_for_each(|it| read(it, buffer).map(drop))
}

fn finish(queue: &Queue, gate: &Gate) -> Result<()> {
    gate.open();
    queue.event()?.wait()
}

#[test]
fn no_step_costs_more_for_each_reader_among_many_than_among_a_few() {
    setup().once(|bench| {
        let [home] = bench.queues();
        let costs = |count| -> Result<_> {
            let (queues, gates) = held_queues(bench, count)?;
            let (mut written, dropped) = (home.alloc::<u8>(1)?, home.alloc::<u8>(1)?);
            let module = bench.tether((), Release::Prompt)?;
            let keep = |queue: &Queue| queue.submit(&module, |_, _| Ok(())).map(drop);
            read_on_all(&queues, &dropped)?;
            let new = looks(|| read_on_all(&queues, &written));
            let known = looks(|| read_on_all(&queues, &written));
            let kept = looks(|| queues.iter().chain(&queues).try_for_each(keep));
            let write = looks(|| home.fill(&mut written, 1));
            drop(dropped);
            let mut decided = 0;
            for (queue, gate) in queues.iter().zip(&gates) {
                finish(queue, gate)?;
                // Growth looks at the retired buffers first.
                decided += looks(|| Ok((home.try_alloc::<u8>(usize::MAX >> 8), queue.event())));
            }
            Ok([new, known, kept, write, decided].map(|it| it / count as u64))
        };
        let (few, many) = (costs(30)?, costs(MANY)?);
        println!("{few:?} {many:?}");
        let is_flat = few.iter().zip(many).all(|(few, many)| many <= few * 3 / 2);
        assert!(is_flat, "{few:?} {many:?}");
        Ok(())
    });
}

#[test]
fn a_write_waits_once_for_the_last_read_of_each_queue_and_then_stands_for_them() {
    setup().once(|bench| {
        let [home, next] = bench.queues();
        let (mut first, mut second) = (filled(&home, 1, 1u8)?, filled(&home, 1, 1u8)?);
        home.event()?.wait()?;
        let (queues, gates) = held_queues(bench, 20)?;
        read_on_all(&queues, &first)?;
        read_on_all(&queues, &second)?;
        let later: Result<Vec<_>> = queues.iter().map(hold).collect();
        let mut later = later?;
        let reads = bench.count([Call::WaitForFence], || read_on_all(&queues, &first));
        let write = bench.count([Call::WaitForFence], || {
            home.submit((&mut first, &mut second), |_, _| Ok(()))
        });
        let again = bench.count([Call::WaitForFence], || next.fill(&mut first, 2));
        assert_eq!([reads, write, again], [[0], [20], [1]]);
        let _last = later.pop();
        drop((gates, later));
        assert!(!home.event()?.poll()?);
        Ok(())
    });
}

#[test]
fn a_read_among_many_readers_follows_the_write() {
    setup().once(|bench| {
        let [home, writer] = bench.queues();
        let (mut buffer, _gate) = (home.alloc::<u8>(1)?, hold(&writer)?);
        writer.fill(&mut buffer, 1)?;
        let queues = bench.queues::<20>();
        let waits = bench.count([Call::WaitForFence], || read_on_all(&queues, &buffer));
        assert_eq!(waits, [20]);
        Ok(())
    });
}

#[test]
fn a_write_to_an_object_that_many_queues_keep_is_followed_by_the_next() {
    setup().once(|bench| {
        let object = bench.tether((), Release::Prompt)?;
        let (queues, _gates) = held_queues(bench, 20)?;
        for queue in &queues {
            queue.submit(&object, |_, _| Ok(()))?;
        }
        queues[19].submit(audit::empty_view(&object), |_, _| Ok(()))?;
        let view = audit::empty_view(&object);
        let read = || queues[0].submit(view.view(..)?, |_, _| Ok(()));
        assert_eq!(bench.count([Call::WaitForFence], read), [1]);
        Ok(())
    });
}

#[test]
fn a_dropped_buffer_is_kept_for_whichever_reader_is_last() {
    for last in [0, 4, 11, 19] {
        setup().once(|bench| {
            let [home] = bench.queues();
            let (queues, mut gates) = held_queues(bench, 20)?;
            read_on_all(&queues, &home.alloc(1024)?)?;
            let last = gates.swap_remove(last);
            drop(gates);
            bench.settle();
            assert_eq!(bench.memory().retired_bytes, 1024);
            last.open();
            bench.settle();
            assert_eq!(bench.memory().retired_bytes, 0);
            Ok(())
        });
    }
}

#[test]
fn further_reads_forget_the_readers_that_have_finished() {
    setup().once(|bench| {
        let [home, away] = bench.queues();
        let (mut buffer, mut fresh) = (home.alloc::<u8>(1)?, home.alloc::<u8>(1)?);
        let (queues, gates) = held_queues(bench, MANY)?;
        read_on_all(&queues, &buffer)?;
        drop(gates);
        bench.settle();
        for _ in 0..MANY {
            away.submit((&buffer, &fresh), |_, _| Ok(()))?;
        }
        let [crowded, fresh] = [&mut buffer, &mut fresh].map(|it| looks(|| away.fill(it, 1)));
        assert_eq!(crowded, fresh);
        Ok(())
    });
}
