//! Captures and graphs: what they record, how long they keep tokens, and each way to cross one.

use std::sync::Arc;

use gpu_tether::backend::{Backend, Capturing, RawGraph, RawQueue, Severity};
use gpu_tether_mock::Misuse::*;
use gpu_tether_mock::{Call, Profile};

use crate::raw::{DEVICE, PAGE, Raw, arg, at};

impl Raw {
    fn capturing_queue(&self) -> RawQueue {
        let queue = self.queue();
        self.begin_capture(queue).unwrap();
        queue
    }

    fn graph(&self, record: impl FnOnce(RawQueue)) -> RawGraph {
        let queue = self.capturing_queue();
        record(queue);
        self.end_capture(queue).unwrap()
    }

    fn order(&self, first: RawQueue, second: RawQueue) {
        self.wait_for_fence(second, self.fence(first)).unwrap();
    }

    /// The token has been dropped once the result is the only reference.
    fn attach(&self, queue: RawQueue) -> Arc<()> {
        let token = Arc::new(());
        self.attach_to_capture(queue, Box::new(token.clone()))
            .unwrap();
        token
    }
}

#[test]
fn captured_work_runs_at_each_launch_and_not_before() {
    let raw = Raw::segments();
    let (queue, (_, count), (_, copy)) = (raw.queue(), raw.buffer(1), raw.buffer(1));
    raw.write(queue, count);
    let graph = raw.graph(|capturing| {
        let add = |k: &gpu_tether_mock::Kernel<'_>| k.set(0, 0, k.get::<u8>(0, 0) + 1);
        raw.launch(capturing, None, &[arg(count, true)], add)
            .unwrap();
        raw.copy(capturing, count, copy).unwrap();
    });
    assert_eq!(raw.contents(queue, count), [7]);
    for expected in [8, 9] {
        raw.launch_graph(queue, graph).unwrap();
        assert_eq!(raw.contents(queue, copy), [expected]);
    }
    raw.release_graph(graph).unwrap();
}

#[test]
fn a_queue_joins_by_waiting_and_leaves_when_the_capture_ends() {
    let raw = Raw::segments();
    let (first, side, other) = (raw.capturing_queue(), raw.queue(), raw.capturing_queue());
    assert_eq!(raw.capture_of(side), Ok(Capturing::No));
    raw.order(first, side);
    assert!(matches!(raw.capture_of(side), Ok(Capturing::Into(_))));
    assert_eq!(raw.capture_of(side), raw.capture_of(first));
    assert_ne!(raw.capture_of(other), raw.capture_of(first));
    raw.refused(raw.end_capture(side), InvalidArgument);
    raw.end_capture(first).unwrap();
    assert_eq!(raw.capture_of(side), Ok(Capturing::No));
}

#[test]
fn branches_race_unless_a_fence_orders_them() {
    for ordered in [false, true] {
        let raw = Raw::segments();
        let (side, (_, buffer), (_, shared)) = (raw.queue(), raw.buffer(8), raw.buffer(8));
        raw.graph(|first| {
            raw.order(first, side);
            raw.read(side, shared);
            raw.read(first, shared);
            raw.read(side, buffer);
            if ordered {
                raw.order(side, first);
            }
            raw.write(first, buffer);
            raw.order(side, first);
        });
        raw.caught(if ordered { &[] } else { &[UnorderedAccess] });
    }
}

#[test]
fn a_capture_with_a_loose_branch_fails_and_ends() {
    let raw = Raw::segments();
    let (first, side) = (raw.capturing_queue(), raw.queue());
    raw.order(first, side);
    raw.write(side, raw.buffer(8).1);
    assert_eq!(raw.end_capture(first).unwrap_err().code(), 904);
    assert_eq!(raw.capture_of(side), Ok(Capturing::No));
}

#[test]
fn a_launch_is_checked_like_the_work_that_it_holds() {
    let raw = Raw::new(Profile::Cuda);
    let (queue, (address, _)) = (raw.queue(), raw.mapped(DEVICE, 1, PAGE));
    let graph = raw.graph(|capturing| raw.write(capturing, at(address, 8)));
    raw.launch_graph(queue, graph).unwrap();
    raw.launch_graph(raw.queue(), graph).unwrap();
    raw.caught(&[UnorderedAccess]);
    raw.unmap_page(DEVICE, address, PAGE).unwrap();
    raw.caught(&[ReleasedInUse]);
    raw.refused(raw.launch_graph(queue, graph), UseAfterRelease);
    raw.release_graph(graph).unwrap();
    raw.caught(&[ReleasedInUse]);
    raw.refused(raw.release_graph(graph), DoubleRelease);
}

#[test]
fn a_graph_needs_its_module_and_is_a_child_of_its_context() {
    let raw = Raw::segments();
    let (queue, module) = (raw.capturing_queue(), raw.load_module().unwrap());
    raw.launch(queue, Some(&module), &[], |_| ()).unwrap();
    let graph = raw.end_capture(queue).unwrap();
    drop(module);
    raw.refused(raw.launch_graph(queue, graph), UseAfterRelease);
    raw.release_queue(queue).unwrap();
    raw.release_context().unwrap();
    raw.caught(&[OutlivedParent]);
}

#[test]
fn each_crossing_is_caught_and_spoils_the_capture() {
    type Crossing = fn(&Raw, RawQueue) -> bool;
    let crossings: [Crossing; 7] = [
        |raw, queue| raw.query_fence(raw.fence(queue)).is_err(),
        |raw, queue| raw.wait_for_fence(queue, raw.fence(raw.queue())).is_err(),
        |raw, queue| {
            raw.wait_for_fence(queue, raw.fence(raw.capturing_queue()))
                .is_err()
        },
        |raw, queue| raw.quiesce(queue).is_err(),
        |raw, queue| raw.begin_capture(queue).is_err(),
        |raw, queue| raw.add_callback(queue, || ()).is_err(),
        |raw, queue| raw.launch_graph(queue, raw.graph(drop)).is_err(),
    ];
    for crossing in crossings {
        let raw = Raw::segments();
        let queue = raw.capturing_queue();
        assert!(crossing(&raw, queue));
        raw.caught(&[CrossedCapture]);
        assert_eq!(raw.capture_of(queue), Ok(Capturing::Nearby));
        assert_eq!(raw.end_capture(queue).unwrap_err().code(), 901);
    }
}

#[test]
fn a_captured_fence_is_good_for_nothing_once_its_capture_has_ended() {
    let raw = Raw::segments();
    let queue = raw.capturing_queue();
    let fence = raw.fence(queue);
    raw.end_capture(queue).unwrap();
    raw.refused(raw.query_fence(fence), CrossedCapture);
    raw.refused(raw.wait_for_fence(raw.queue(), fence), CrossedCapture);
    raw.release_fence(fence).unwrap();
}

#[test]
fn a_capture_survives_queries_of_older_fences_but_no_synchronize_or_release() {
    let raw = Raw::segments();
    let queue = raw.queue();
    let older = raw.fence(queue);
    raw.begin_capture(queue).unwrap();
    assert!(raw.done(older));
    raw.release_fence(older).unwrap();
    raw.end_capture(queue).unwrap();

    raw.begin_capture(queue).unwrap();
    raw.refused(raw.synchronize(), BrokenCapture);
    assert!(raw.end_capture(queue).is_err());
    raw.begin_capture(queue).unwrap();
    raw.release_queue(queue).unwrap();
    raw.caught(&[CrossedCapture]);
}

#[test]
fn a_token_lasts_as_long_as_its_graph_and_the_launches() {
    for graph_goes_first in [false, true] {
        let raw = Raw::manual(Profile::CudaSegments);
        let (queue, (segment, buffer)) = (raw.capturing_queue(), raw.buffer(8));
        let token = raw.attach(queue);
        raw.write(queue, buffer);
        let graph = raw.end_capture(queue).unwrap();
        raw.launch_graph(queue, graph).unwrap();
        let mut steps: [&dyn Fn(); 2] = [&|| raw.device.finish(), &|| {
            raw.release_graph(graph).unwrap()
        }];
        steps.rotate_left(graph_goes_first.into());
        for (step, references) in steps.into_iter().zip([2, 1]) {
            step();
            assert_eq!(Arc::strong_count(&token), references);
        }
        raw.release_segment(DEVICE, segment).unwrap();
    }
}

#[test]
fn a_token_goes_with_a_capture_that_comes_to_nothing() {
    let endings: [fn(&Raw, RawQueue); 2] = [
        |raw, queue| {
            raw.device.fail_next(Call::EndCapture, Severity::Plain);
            raw.end_capture(queue).unwrap_err();
            assert_eq!(raw.capture_of(queue), Ok(Capturing::No));
            raw.attach_to_capture(queue, Box::new(())).unwrap_err();
        },
        |raw, _| raw.device.reset(),
    ];
    for ending in endings {
        let raw = Raw::segments();
        let queue = raw.capturing_queue();
        let token = raw.attach(queue);
        ending(&raw, queue);
        assert_eq!(Arc::strong_count(&token), 1);
    }
}

#[test]
fn opencl_has_no_graphs() {
    let raw = Raw::new(Profile::Pocl);
    assert!(raw.graphs().is_none() && Raw::segments().graphs().is_some());
    raw.refused(raw.begin_capture(raw.queue()), InvalidArgument);
}
