//! Generated programs, run on the pool and on a plain list of what each buffer must hold.

use gpu_tether::{Buffer, Error, Queue, audit};
use gpu_tether_mock::{Completion, Profile};
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};

use crate::PAGE;
use crate::support::{Bench, PATIENCE, Test, expect_first, fetch, filled, setup};

const BUDGET: usize = 24 * PAGE;
/// A device of this many budgets has two zones, and pages of up to four times the smallest.
const LARGE: usize = 96;

#[derive(Clone, Debug)]
enum Step {
    Alloc { queue: usize, bytes: usize },
    Read { queue: usize, buffer: Index },
    Write { queue: usize, buffer: Index },
    Check { queue: usize, buffer: Index },
    Drop(Index),
    ReplaceQueue(usize),
    RunDevice,
    Maintain,
    Trim,
}

fn step() -> impl Strategy<Value = Step> {
    let bytes = prop_oneof![
        0..600usize,
        0..2 * PAGE,
        (1..7usize).prop_map(|it| it * PAGE)
    ];
    let operand = || (0..3usize, any::<Index>());
    prop_oneof![
        12 => (0..3usize, bytes).prop_map(|(queue, bytes)| Step::Alloc { queue, bytes }),
        3 => operand().prop_map(|(queue, buffer)| Step::Read { queue, buffer }),
        3 => operand().prop_map(|(queue, buffer)| Step::Write { queue, buffer }),
        1 => operand().prop_map(|(queue, buffer)| Step::Check { queue, buffer }),
        9 => any::<Index>().prop_map(Step::Drop),
        1 => (0..3usize).prop_map(Step::ReplaceQueue),
        2 => Just(Step::RunDevice),
        2 => Just(Step::Maintain),
        1 => Just(Step::Trim),
    ]
}

struct Run<'a> {
    bench: &'a Bench,
    queues: [Queue; 3],
    /// One, under a budget, or `LARGE`.
    scale: usize,
    /// The reference: each live buffer, with the byte that fills it.
    live: Vec<(Buffer<u8>, u8)>,
}

impl Run<'_> {
    fn apply(&mut self, step: &Step, value: u8) -> Test {
        let Self {
            bench,
            queues,
            scale,
            live,
        } = self;
        match *step {
            Step::Alloc { queue, bytes } => {
                let bytes = if bytes < 600 { bytes } else { bytes * *scale };
                match filled(&queues[queue], bytes, value) {
                    Ok(buffer) => live.push((buffer, value)),
                    Err(Error::OutOfMemory(_)) => self.assert_is_short_of(bytes),
                    Err(error) => panic!("{error}"),
                }
            }
            Step::ReplaceQueue(queue) => queues[queue] = bench.queue()?,
            Step::RunDevice => _ = bench.device.step(),
            Step::Maintain => bench.settle(),
            Step::Trim => bench.trim(PATIENCE)?,
            _ if live.is_empty() => {}
            Step::Drop(buffer) => drop(live.swap_remove(buffer.index(live.len()))),
            Step::Read { queue, buffer } => {
                let (buffer, value) = buffer.get(live);
                if !buffer.is_empty() {
                    expect_first(&queues[queue], buffer, *value)?;
                }
            }
            Step::Write { queue, buffer } => {
                let (buffer, held) = buffer.get_mut(live);
                queues[queue].fill(buffer, value)?;
                *held = value;
            }
            Step::Check { queue, buffer } => {
                let (buffer, value) = buffer.get(live);
                assert!(fetch(&queues[queue], buffer)? == vec![*value; buffer.len()]);
            }
        }
        Ok(())
    }

    /// R9: what is reserved must be needed by live buffers, and leave no room for the request.
    fn assert_is_short_of(&self, bytes: usize) {
        let (memory, limit) = (self.bench.memory(), BUDGET * self.scale);
        let largest = PAGE * self.scale.min(4);
        if memory.live_bytes + memory.padding_bytes + bytes > limit {
            return;
        }
        assert_eq!(memory.retired_bytes, 0, "{memory:?}");
        if self.bench.profile == Profile::Cuda {
            let touched = |(buffer, _): &(Buffer<u8>, u8)| {
                buffer.len().div_ceil(PAGE) + 2 * largest / PAGE - 1
            };
            let at_most_pinned: usize = self.live.iter().map(touched).sum();
            assert!(
                (at_most_pinned + bytes.div_ceil(PAGE)) * PAGE > limit,
                "{memory:?}"
            );
        }
        self.bench.device.finish();
        self.bench.trim(PATIENCE).unwrap();
        assert!(
            self.bench.memory().reserved_bytes + bytes + PAGE > limit,
            "{memory:?}"
        );
    }

    fn assert_accounts_agree(&self) {
        let memory = self.bench.memory();
        let alignment = self.bench.info().device.alignment;
        let sizes = || self.live.iter().map(|(buffer, _)| buffer.len());
        let padding = sizes().map(|it| it.next_multiple_of(alignment) - it).sum();
        let seen = (memory.live_buffers, memory.live_bytes, memory.padding_bytes);
        assert_eq!(seen, (self.live.len(), sizes().sum(), padding));
        let device = self.bench.device.counters();
        assert_eq!(memory.reserved_bytes, device.device_bytes);
        assert_eq!(memory.peak_reserved_bytes, device.peak_device_bytes);
        assert!(memory.peak_reserved_bytes <= BUDGET * self.scale);
        audit::validate(self.bench);
    }
}

fn run(profile: Profile, scale: usize, polls: u32, steps: &[(Step, bool)]) {
    let habits = move |it: gpu_tether_mock::Builder| {
        let it = it.completion(Completion::Polled(polls as _));
        match (profile, scale) {
            (Profile::Cuda, 1) => it.page_size(PAGE),
            (Profile::Cuda, _) => it.page_size(PAGE).memory(BUDGET * scale),
            _ => it,
        }
    };
    let setup = setup()
        .habits(habits)
        .options(|it| it.budget(BUDGET * scale));
    setup.on([profile], |bench| {
        let (queues, live) = (bench.queues(), Vec::new());
        let mut run = Run {
            bench,
            queues,
            scale,
            live,
        };
        for ((step, takes_stock), value) in steps.iter().zip(1..) {
            run.apply(step, value)?;
            // Reading the statistics drains the inboxes, so it must not always come between two steps.
            if *takes_stock {
                run.assert_accounts_agree();
            }
        }
        for (buffer, value) in &run.live {
            assert!(fetch(&run.queues[0], buffer)? == vec![*value; buffer.len()]);
        }
        Ok(())
    });
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn the_pool_agrees_with_a_plain_list_of_buffers(
        (profile, scale) in select(&[
            (Profile::Cuda, 1), (Profile::Cuda, LARGE), (Profile::CudaSegments, 1), (Profile::NvidiaOpenCl, 1), (Profile::Pocl, 1),
        ][..]),
        polls in 1..40u32,
        steps in prop::collection::vec((step(), any::<bool>()), 0..100),
    ) {
        run(profile, scale, polls, &steps);
    }
}
