//! The habits of real drivers, and the faults that a test can ask for.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use gpu_tether::Release;
use gpu_tether::backend::{Backend, Scheme, Severity};
use gpu_tether_mock::{Builder, Call, Device, Misuse, Profile, calls_on_this_thread};

use crate::raw::{DEVICE, HOST, PAGE, Raw, arg, at, watchdog};

#[test]
fn profiles_describe_their_drivers() {
    let [cuda, fallback, nvidia, pocl] =
        std::array::from_fn(|i| Device::new(Profile::ALL[i]).open().info());
    assert_eq!(
        [cuda.device.scheme, cuda.host.scheme],
        [Scheme::Pages(PAGE); 2]
    );
    assert_eq!(
        [&cuda, &fallback, &nvidia, &pocl].map(|i| i.device.release_stalls),
        [false, true, true, false]
    );
    assert_eq!(
        [0, 1, 2, 3].map(|i| Device::new(Profile::ALL[i]).open().windows().is_some()),
        [false, false, true, true]
    );
    assert_eq!(nvidia.device.alignment, 512);
    assert_eq!(nvidia.device.max_allocation, 20 << 30);
    assert!(matches!(nvidia.context_release, Release::Stalling) && nvidia.shared_as.is_none());

    let device = Device::new(Profile::Cuda);
    let shared = |device: &Device| device.open().info().shared_as.unwrap();
    assert_eq!(shared(&device), shared(&device));
    assert_ne!(shared(&device), shared(&device.sibling()));
}

#[test]
fn a_free_blocks_its_caller_and_then_bystanders_but_not_queries() {
    watchdog(|| {
        for profile in [Profile::CudaSegments, Profile::NvidiaOpenCl] {
            let raw = Raw::new(profile);
            let (busy, other, (unused, _)) = (raw.queue(), raw.queue(), raw.buffer(8));
            let (gate, early) = (raw.device.gate(), raw.fence(other));
            raw.hold(busy, &gate).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| raw.release_segment(DEVICE, unused).unwrap());
                raw.device.wait_until_blocked(1);
                scope.spawn(|| raw.fence(other));
                raw.device.wait_until_blocked(2);
                assert!(raw.done(early));
                gate.open();
            });
            let counters = raw.device.counters();
            assert_eq!(counters.stalls, 1);
            assert_eq!(counters.stalled_bystanders, 1);
            assert_eq!(counters.blocked_threads, 0);
        }
    });
}

#[test]
fn pages_and_pocls_frees_are_prompt_beside_held_work() {
    watchdog(|| {
        let (cuda, pocl) = (Raw::new(Profile::Cuda), Raw::new(Profile::Pocl));
        let _gates = [&cuda, &pocl].map(|raw| {
            let gate = raw.device.gate();
            raw.hold(raw.queue(), &gate).unwrap();
            gate
        });
        let (base, pages) = cuda.mapped(DEVICE, 1, PAGE);
        cuda.unmap_page(DEVICE, base, PAGE).unwrap();
        cuda.release_page(DEVICE, pages[0]).unwrap();
        pocl.release_segment(DEVICE, pocl.buffer(8).0).unwrap();
        drop(pocl.load_module());
        assert_eq!(
            [&cuda, &pocl].map(|raw| raw.device.counters().stalls),
            [0, 0]
        );
    });
}

#[test]
fn a_cuda_module_stalls_bystanders_when_it_loads_but_not_when_it_goes() {
    watchdog(|| {
        let raw = Raw::manual(Profile::Cuda);
        let (queue, module) = (raw.queue(), raw.load_module().unwrap());
        raw.fence(queue);
        thread::scope(|scope| {
            scope.spawn(|| drop(module));
            raw.device.wait_until_blocked(1);
            raw.fence(queue);
            let loader = scope.spawn(|| raw.load_module().unwrap());
            raw.device.wait_until_blocked(2);
            let bystander = scope.spawn(|| raw.fence(queue));
            raw.device.wait_until_blocked(3);
            raw.device.finish();
            bystander.join().unwrap();
            raw.device.finish();
            drop(loader.join().unwrap());
        });
        assert_eq!(raw.device.counters().stalled_bystanders, 1);
    });
}

#[test]
fn releasing_a_context_can_wait_for_another_device() {
    watchdog(|| {
        let busy = Raw::new(Builder::new(Profile::NvidiaOpenCl).stalls_span_devices(true));
        let (idle, gate) = (Raw::on(&busy.device.sibling()), busy.device.gate());
        busy.hold(busy.queue(), &gate).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| idle.release_context().unwrap());
            idle.device.wait_until_blocked(1);
            gate.open();
        });
        assert_eq!(idle.device.counters().stalls, 1);
    });
}

#[test]
fn a_full_queue_blocks_its_caller() {
    watchdog(|| {
        let raw = Raw::manual(Builder::new(Profile::Cuda).queue_depth(2));
        let queue = raw.queue();
        let fences = [raw.fence(queue), raw.fence(queue)];
        thread::scope(|scope| {
            scope.spawn(|| raw.fence(queue));
            raw.device.wait_until_blocked(1);
            raw.device.step();
        });
        assert_eq!(fences.map(|fence| raw.done(fence)), [true, false]);
    });
}

#[test]
fn handles_and_addresses_are_recycled_unless_told_otherwise() {
    for recycles in [true, false] {
        let raw = Raw::new(Builder::new(Profile::CudaSegments).recycles(recycles));
        let (queue, (old, _)) = (raw.queue(), raw.buffer(8));
        raw.release_queue(queue).unwrap();
        raw.release_segment(DEVICE, old).unwrap();
        let (new, _) = raw.buffer(8);
        assert_eq!(
            [
                raw.queue() == queue,
                new.memory == old.memory,
                new.address == old.address
            ],
            [recycles; 3]
        );
    }
}

#[test]
fn a_callback_holds_the_drivers_lock() {
    watchdog(|| {
        let raw = Raw::manual(Profile::Cuda);
        let ((entered, inside), (leave, told)) = (mpsc::channel(), mpsc::channel());
        let callback = move || {
            entered.send(()).unwrap();
            told.recv().unwrap()
        };
        raw.add_callback(raw.queue(), callback).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| raw.device.finish());
            inside.recv().unwrap();
            scope.spawn(|| raw.queue());
            raw.device.wait_until_blocked(1);
            assert_eq!(raw.device.queues().len(), 1);
            leave.send(()).unwrap();
        });
    });
}

#[test]
fn a_kernel_fault_is_sticky_shared_and_loses_callbacks() {
    let raw = Raw::new(Profile::Cuda);
    let (peer, elsewhere) = (Raw::on(&raw.device), Raw::on(&raw.device.sibling()));
    let (queue, (base, pages), (called, calls)) =
        (raw.queue(), raw.mapped(DEVICE, 1, PAGE), mpsc::channel());
    raw.launch(queue, None, &[arg(at(base, 8), true)], |kernel| {
        kernel.fault()
    })
    .unwrap();
    raw.add_callback(queue, move || called.send(()).unwrap())
        .unwrap();
    let fence = raw.fence(queue);

    let fault = raw.query_fence(fence).unwrap_err();
    assert_eq!((fault.severity(), fault.code()), (Severity::Fatal, 700));
    assert_eq!(calls.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    assert_eq!(peer.create_queue(), Err(fault.clone()));
    elsewhere.queue();

    assert_eq!(raw.quiesce(queue), Err(fault.clone()));
    raw.unmap_page(DEVICE, base, PAGE).unwrap();
    raw.release_page(DEVICE, pages[0]).unwrap();
    raw.release_range(DEVICE, base, PAGE).unwrap();
    assert_eq!(
        [raw.release_fence(fence), raw.release_queue(queue)],
        [Err(fault.clone()), Err(fault)]
    );
    assert_eq!(raw.device.counters().live_objects, 0);
}

#[test]
fn after_a_reset_old_handles_fail_and_harm_no_new_object() {
    let old = Raw::segments();
    let (queue, (segment, _)) = (old.queue(), old.buffer(8));
    old.device.reset();
    let new = Raw::on(&old.device);
    let (recycled, buffer) = new.buffer(8);
    assert_eq!((new.queue(), recycled), (queue, segment));
    new.write(queue, buffer);
    assert_eq!(old.record_fence(queue).unwrap_err().code(), 709);
    assert_eq!(
        old.release_segment(DEVICE, segment).unwrap_err().code(),
        709
    );
    old.release_context().unwrap();
    assert_eq!(new.contents(queue, buffer), [7; 8]);
}

#[test]
fn a_foreign_capture_survives_only_relaxed_calls() {
    for relaxed in [true, false] {
        let raw = Raw::new(Builder::new(Profile::Cuda).relaxed_capture(relaxed));
        let (fence, capture) = (raw.fence(raw.queue()), raw.device.foreign_capture());
        assert_eq!(
            raw.query_fence(fence).map_err(|e| e.code()),
            if relaxed { Ok(true) } else { Err(900) }
        );
        assert_eq!(capture.end(), relaxed);
        raw.caught(if relaxed {
            &[]
        } else {
            &[Misuse::BrokenCapture]
        });

        let capture = raw.device.foreign_capture();
        raw.refused(raw.synchronize(), Misuse::BrokenCapture);
        assert!(!capture.end());
    }
}

#[test]
fn memory_runs_out_where_the_driver_says() {
    let severity = |error: gpu_tether::backend::DriverError| error.severity();
    let raw = Raw::new(
        Builder::new(Profile::CudaSegments)
            .memory(100)
            .host_memory(10),
    );
    raw.device.set_foreign_bytes(30);
    assert_eq!(
        raw.create_segment(DEVICE, 71).map_err(severity),
        Err(Severity::OutOfMemory)
    );
    assert_eq!(
        raw.create_segment(HOST, 11).map_err(severity),
        Err(Severity::OutOfMemory)
    );
    raw.release_segment(DEVICE, raw.buffer(70).0).unwrap();
    let counters = raw.device.counters();
    assert_eq!(counters.device_bytes, 0);
    assert_eq!(counters.peak_device_bytes, 70);
    assert_eq!(counters.memory_calls, 4);

    let raw = Raw::new(Builder::new(Profile::NvidiaOpenCl).memory(100));
    assert_eq!(
        raw.create_segment(DEVICE, 26).map_err(severity),
        Err(Severity::Plain)
    );
    Raw::new(Builder::new(Profile::Pocl).memory(100)).buffer(1000);

    let raw = Raw::new(
        Builder::new(Profile::CudaSegments)
            .memory(100)
            .allocates_late(true),
    );
    let (queue, (_, first), (_, second)) = (raw.queue(), raw.buffer(60), raw.buffer(60));
    raw.write(queue, first);
    assert_eq!(
        raw.fill(queue, second, &[0]).map_err(severity),
        Err(Severity::OutOfMemory)
    );
    assert_eq!(raw.device.counters().pending_operations, 1);
}

#[test]
fn the_nth_call_fails_and_creates_nothing() {
    for severity in [Severity::Plain, Severity::OutOfMemory, Severity::Fatal] {
        let raw = Raw::segments();
        raw.device.fail_call(2, severity);
        raw.queue();
        assert_eq!(
            raw.create_segment(DEVICE, 8).unwrap_err().severity(),
            severity
        );
        let counters = raw.device.counters();
        assert_eq!((counters.live_objects, counters.injected_failures), (1, 1));
        assert_eq!(raw.create_queue().is_err(), severity == Severity::Fatal);
    }
}

#[test]
fn a_failed_release_has_released() {
    let raw = Raw::segments();
    raw.device.fail_next(Call::ReleaseQueue, Severity::Plain);
    raw.release_queue(raw.queue()).unwrap_err();
    raw.release_context().unwrap();
    raw.device.assert_released();
}

#[test]
fn a_trap_holds_one_call_while_others_go_on() {
    watchdog(|| {
        let raw = Raw::segments();
        let (stuck, trap) = (raw.queue(), raw.device.trap(Call::ReleaseQueue));
        assert!(!trap.is_entered());
        thread::scope(|scope| {
            scope.spawn(|| raw.release_queue(stuck).unwrap());
            trap.wait_until_entered();
            raw.release_queue(raw.queue()).unwrap();
            assert_eq!(raw.device.queues(), [stuck]);
            trap.release();
        });
        assert_eq!(raw.device.queues(), []);
    });
}

#[test]
fn a_hook_sees_each_call_and_may_call_the_driver() {
    watchdog(|| {
        let (raw, seen) = (Arc::new(Raw::segments()), Arc::new(Mutex::new(Vec::new())));
        let (inner, log, before) = (raw.clone(), seen.clone(), calls_on_this_thread());
        raw.device.on_call(move |call| {
            log.lock().unwrap().push(call);
            inner.buffer(8);
        });
        raw.fence(raw.queue());
        raw.device.clear_hook();
        thread::scope(|scope| drop(scope.spawn(|| raw.queue())));
        assert_eq!(
            *seen.lock().unwrap(),
            [Call::CreateQueue, Call::RecordFence]
        );
        assert_eq!(calls_on_this_thread() - before, 4);
        let counters = raw.device.counters();
        assert_eq!((counters.calls, counters.of(Call::CreateSegment)), (5, 2));
    });
}

#[test]
fn the_transcript_names_things_and_shows_no_address() {
    let raw = Raw::new(Builder::new(Profile::Cuda).transcript(true));
    let (queue, (pinned, _), (_, buffer)) =
        (raw.queue(), raw.mapped(HOST, 1, PAGE), raw.buffer(16));
    raw.upload(queue, pinned + 64, buffer).unwrap();
    raw.read(queue, buffer);
    raw.done(raw.fence(queue));
    raw.device.fail_call(1, Severity::OutOfMemory);
    raw.create_page(DEVICE, PAGE).unwrap_err();
    insta::assert_snapshot!(raw.device.take_transcript(), @r"
    create_queue() -> queue1
    reserve_range(host, 2097152) -> range1
    create_page(host, 2097152) -> page1
    map_page(range1+0, page1)
    create_segment(device, 16) -> segment1
    upload(queue1, range1+64:16 to segment1+0:16)
    launch(queue1, read segment1+0:16)
    record_fence(queue1) -> fence1
    query_fence(fence1) -> complete
    create_page(device, 2097152) failed: out of memory (injected)
    ");
}
