//! Suballocation: best fit, splitting and coalescing.

use gpu_tether::{Buffer, Queue, Result};

use crate::address;
use crate::support::{Test, setup};

/// Leaves free gaps of these sizes between live buffers, and returns where they start.
fn gaps(queue: &Queue, sizes: &[usize]) -> Test<(Vec<usize>, Vec<Buffer<u8>>)> {
    let (mut doomed, mut walls) = (Vec::new(), Vec::new());
    for &size in sizes {
        doomed.push(queue.alloc::<u8>(size)?);
        walls.push(queue.alloc(1)?);
    }
    let starts = doomed
        .iter()
        .map(|it| address(queue, it))
        .collect::<Result<_>>()?;
    Ok((starts, walls))
}

#[test]
fn a_request_takes_the_smallest_gap_that_holds_it() {
    // The middle three share a bin, and the others are bins and words of bins away.
    let sizes = [512, 66_560, 65_792, 68_608, 90_112, 1 << 18];
    let wanted = [
        (1, 0),
        (513, 2),
        (65_792, 2),
        (65_793, 1),
        (66_561, 3),
        (68_609, 4),
        (90_113, 5),
    ];
    for (request, gap) in wanted {
        setup().habits(|it| it.alignment(256)).once(|bench| {
            let [queue] = bench.queues();
            let (starts, _walls) = gaps(&queue, &sizes)?;
            assert_eq!(
                address(&queue, &queue.alloc(request)?)?,
                starts[gap],
                "{request}"
            );
            Ok(())
        });
    }
}

#[test]
fn a_request_that_no_gap_holds_goes_after_the_last_buffer() {
    setup().once(|bench| {
        let [queue] = bench.queues();
        let (_, walls) = gaps(&queue, &[1024, 4096])?;
        assert_eq!(
            address(&queue, &queue.alloc(4097)?)?,
            address(&queue, &walls[1])? + 512
        );
        Ok(())
    });
}

#[test]
fn a_gap_is_split_and_its_parts_coalesce_in_any_order() {
    for order in [
        [0, 1, 2],
        [0, 2, 1],
        [1, 0, 2],
        [1, 2, 0],
        [2, 0, 1],
        [2, 1, 0],
    ] {
        setup().once(|bench| {
            let [queue] = bench.queues();
            let (starts, _walls) = gaps(&queue, &[3072])?;
            let mut parts = Vec::new();
            for index in 0..3 {
                let part = queue.alloc(1000)?;
                assert_eq!(address(&queue, &part)?, starts[0] + 1024 * index);
                parts.push(Some(part));
            }
            for index in order {
                parts[index] = None;
                bench.memory();
                gpu_tether::audit::validate(bench);
            }
            assert_eq!(address(&queue, &queue.alloc(3072)?)?, starts[0]);
            Ok(())
        });
    }
}

#[test]
fn a_buffer_is_not_given_again_while_another_queue_uses_it() {
    setup().each(|bench| {
        let [queue, other] = bench.queues();
        let _gate = gpu_tether_mock::hold(&other)?;
        address(&other, &queue.alloc(1024)?)?;
        let _next = queue.alloc::<u8>(1024)?;
        let memory = bench.memory();
        assert_eq!((memory.live_bytes, memory.retired_bytes), (1024, 1024));
        Ok(())
    });
}
