//! Commits each misuse that the mock claims to catch, beside the nearest thing that is allowed.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread;

use gpu_tether::backend::{Backend, Region, Severity};
use gpu_tether_mock::Misuse::*;
use gpu_tether_mock::{Device, Gl, Profile};

use crate::raw::{DEVICE, HOST, PAGE, Raw, arg, at, part, watchdog};

#[test]
fn conflicting_accesses_on_two_queues_are_caught() {
    type Use = fn(&Raw, gpu_tether::backend::RawQueue, Region);
    let (read, write): (Use, Use) = (Raw::read, Raw::write);
    for (first, second) in [(write, write), (write, read), (read, write)] {
        let raw = Raw::segments();
        let (_, buffer) = raw.buffer(64);
        first(&raw, raw.queue(), buffer);
        second(&raw, raw.queue(), part(buffer, 63, 1));
        raw.caught(&[UnorderedAccess]);
    }
}

#[test]
fn reads_and_disjoint_writes_need_no_order() {
    let raw = Raw::segments();
    let (_, buffer) = raw.buffer(96);
    for own in [0, 32] {
        let queue = raw.queue();
        raw.write(queue, part(buffer, own, 32));
        raw.read(queue, part(buffer, 64, 32));
    }
    raw.caught(&[]);
}

#[test]
fn fence_waits_order_transitively_but_only_what_came_before() {
    let raw = Raw::segments();
    let (a, b, c) = (raw.queue(), raw.queue(), raw.queue());
    let ((_, before), (_, after)) = (raw.buffer(8), raw.buffer(8));
    raw.write(a, before);
    let fence = raw.fence(a);
    raw.write(a, after);
    raw.wait_for_fence(b, fence).unwrap();
    raw.wait_for_fence(c, raw.fence(b)).unwrap();
    raw.write(c, before);
    raw.caught(&[]);
    raw.write(c, after);
    raw.caught(&[UnorderedAccess]);
}

#[test]
fn a_write_must_follow_every_reader() {
    let raw = Raw::segments();
    let (a, b, c) = (raw.queue(), raw.queue(), raw.queue());
    let (_, buffer) = raw.buffer(8);
    raw.read(a, buffer);
    raw.read(b, buffer);
    raw.wait_for_fence(c, raw.fence(b)).unwrap();
    raw.write(c, buffer);
    raw.caught(&[UnorderedAccess]);
}

#[test]
fn completion_orders_only_once_the_host_has_seen_it() {
    for queried in [false, true] {
        let raw = Raw::segments();
        let (queue, (_, buffer)) = (raw.queue(), raw.buffer(8));
        raw.write(queue, buffer);
        let fence = raw.fence(queue);
        raw.device.finish();
        assert!(!queried || raw.done(fence));
        raw.write(raw.queue(), buffer);
        raw.caught(if queried { &[] } else { &[UnorderedAccess] });
    }
}

#[test]
fn a_page_races_with_itself_at_another_address() {
    let raw = Raw::new(Profile::Cuda);
    let (first, pages) = raw.mapped(DEVICE, 1, PAGE);
    let second = raw.reserve_range(DEVICE, PAGE).unwrap();
    raw.write(raw.queue(), at(first, 8));
    raw.map_page(DEVICE, second, PAGE, pages[0]).unwrap();
    raw.write(raw.queue(), at(second + 8, 8));
    raw.caught(&[]);
    raw.write(raw.queue(), at(second, 8));
    raw.caught(&[UnorderedAccess]);
}

#[test]
fn overlapping_windows_race_whatever_bytes_are_used() {
    let raw = Raw::new(Profile::Pocl);
    let (segment, _) = raw.buffer(1024);
    for offset in [0, 128] {
        let memory = raw.create_window(segment.memory, offset, 256).unwrap();
        raw.write(
            raw.queue(),
            Region {
                memory,
                len: 4,
                ..Region::default()
            },
        );
    }
    raw.caught(&[UnorderedAccess]);
}

#[test]
fn pinned_memory_races_too() {
    let raw = Raw::segments();
    let pinned = raw.create_segment(HOST, 8).unwrap().address;
    raw.upload(raw.queue(), pinned, raw.buffer(8).1).unwrap();
    raw.download(raw.queue(), raw.buffer(8).1, pinned).unwrap();
    raw.caught(&[UnorderedAccess]);
}

#[test]
fn released_things_can_be_neither_used_nor_released() {
    let raw = Raw::new(Profile::Cuda);
    let (queue, dead) = (raw.queue(), raw.queue());
    let (fence, (segment, buffer)) = (raw.fence(queue), raw.buffer(8));
    let (base, pages) = raw.mapped(DEVICE, 1, PAGE);
    let releases: [&dyn Fn() -> _; 6] = [
        &|| raw.release_queue(dead),
        &|| raw.release_fence(fence),
        &|| raw.release_segment(DEVICE, segment),
        &|| raw.unmap_page(DEVICE, base, PAGE),
        &|| raw.release_page(DEVICE, pages[0]),
        &|| raw.release_range(DEVICE, base, PAGE),
    ];
    let uses: [&dyn Fn() -> _; 6] = [
        &|| raw.record_fence(dead).map(drop),
        &|| raw.query_fence(fence).map(drop),
        &|| raw.fill(queue, buffer, &[0]),
        &|| raw.fill(queue, at(base, 8), &[0]),
        &|| raw.map_page(DEVICE, base, PAGE, pages[0]),
        &|| raw.fill(queue, at(base, 8), &[0]),
    ];
    for (release, using) in releases.iter().zip(uses) {
        release().unwrap();
        raw.refused(using(), UseAfterRelease);
        raw.refused(release(), DoubleRelease);
    }
    raw.release_queue(queue).unwrap();
    raw.release_context().unwrap();
    raw.refused(raw.create_queue(), UseAfterRelease);
    raw.refused(raw.release_context(), DoubleRelease);
    raw.device.assert_released();
}

#[test]
fn a_copy_from_pageable_memory_is_refused() {
    let (raw, pageable) = (Raw::segments(), [0u8; 8]);
    raw.refused(
        raw.upload(raw.queue(), pageable.as_ptr().addr(), raw.buffer(8).1),
        UseAfterRelease,
    );
}

#[test]
fn releasing_under_pending_work_is_caught_even_if_the_free_waits() {
    let raw = Raw::new(Profile::NvidiaOpenCl);
    let (queue, (segment, buffer), module) =
        (raw.queue(), raw.buffer(8), raw.load_module().unwrap());
    let memory = raw.create_window(segment.memory, 0, 8).unwrap();
    raw.launch(
        queue,
        Some(&module),
        &[arg(Region { memory, ..buffer }, true)],
        |_| (),
    )
    .unwrap();
    drop(module);
    raw.release_window(memory).unwrap();
    raw.release_segment(DEVICE, segment).unwrap();
    raw.release_queue(queue).unwrap();
    raw.caught(&[ReleasedInUse; 4]);
}

#[test]
fn unmapping_is_checked_by_the_address_that_work_used() {
    let raw = Raw::new(Profile::Cuda);
    let (used, pages) = raw.mapped(DEVICE, 1, PAGE);
    let idle = raw.reserve_range(DEVICE, PAGE).unwrap();
    raw.map_page(DEVICE, idle, PAGE, pages[0]).unwrap();
    raw.write(raw.queue(), at(used, 8));
    raw.unmap_page(DEVICE, idle, PAGE).unwrap();
    raw.caught(&[]);
    raw.unmap_page(DEVICE, used, PAGE).unwrap();
    raw.release_page(DEVICE, pages[0]).unwrap();
    raw.caught(&[ReleasedInUse; 2]);
    raw.device.finish();
}

#[test]
fn children_must_go_before_their_parents() {
    let raw = Raw::new(Profile::Pocl);
    let (queue, (segment, _)) = (raw.queue(), raw.buffer(256));
    raw.fence(queue);
    raw.create_window(segment.memory, 0, 8).unwrap();
    raw.release_queue(queue).unwrap();
    raw.release_segment(DEVICE, segment).unwrap();
    raw.release_context().unwrap();
    raw.caught(&[OutlivedParent; 3]);

    let raw = Raw::new(Profile::Cuda);
    let (base, pages) = raw.mapped(DEVICE, 1, PAGE);
    raw.release_page(DEVICE, pages[0]).unwrap();
    raw.release_range(DEVICE, base, PAGE).unwrap();
    raw.caught(&[OutlivedParent; 2]);
}

#[test]
fn what_is_never_released_is_a_leak() {
    let device = Device::new(Profile::Cuda);
    drop(device.open());
    device.assert_released();

    let mock = device.open();
    assert!(device.final_verdict().unwrap_err().contains(Leak));
    mock.create_queue().unwrap();
    drop(mock);
    insta::assert_snapshot!(device.verdict().unwrap_err(), @r"
    the simulated device was misused:
      Leak: a context was dropped with queue x1
    ");
}

#[test]
fn another_contexts_objects_are_refused() {
    let raw = Raw::new(Profile::Cuda);
    let other = Raw::on(&raw.device);
    let (queue, foreign) = (raw.queue(), other.queue());
    let module = other.load_module().unwrap();
    raw.refused(raw.record_fence(foreign), WrongContext);
    raw.refused(
        raw.wait_for_fence(queue, other.fence(foreign)),
        WrongContext,
    );
    raw.refused(raw.fill(queue, other.buffer(8).1, &[0]), WrongContext);
    raw.refused(
        raw.fill(queue, at(other.mapped(DEVICE, 1, PAGE).0, 8), &[0]),
        WrongContext,
    );
    raw.refused(raw.launch(queue, Some(&module), &[], |_| ()), WrongContext);
    raw.refused(
        raw.hold(queue, &Device::new(Profile::Cuda).gate()),
        WrongContext,
    );
}

#[test]
fn a_callback_must_not_call_the_driver() {
    let raw = Arc::new(Raw::segments());
    let (queue, inner) = (raw.queue(), raw.clone());
    raw.add_callback(queue, move || assert!(inner.create_queue().is_err()))
        .unwrap();
    raw.device.finish();
    raw.caught(&[CallFromCallback]);
}

#[test]
fn bad_sizes_and_alignments_are_refused() {
    let raw = Raw::new(Profile::NvidiaOpenCl);
    let (queue, (segment, buffer)) = (raw.queue(), raw.buffer(1024));
    let empty = part(buffer, 0, 0);
    raw.refused(raw.create_segment(DEVICE, 0), ZeroSize);
    raw.refused(raw.create_window(segment.memory, 0, 0), ZeroSize);
    raw.refused(raw.fill(queue, empty, &[0]), ZeroSize);
    raw.refused(raw.copy(queue, empty, empty), ZeroSize);
    raw.refused(raw.create_window(segment.memory, 256, 8), Misaligned);
    raw.refused(raw.fill(queue, part(buffer, 2, 4), &[0; 4]), Misaligned);
    raw.refused(raw.create_window(segment.memory, 512, 513), OutOfBounds);
    raw.refused(
        raw.fill(queue, part(buffer, 1, usize::MAX), &[0]),
        OutOfBounds,
    );
    raw.refused(raw.fill(queue, buffer, &[0; 3]), InvalidArgument);
    raw.refused(
        raw.copy(queue, part(buffer, 0, 8), part(buffer, 7, 8)),
        InvalidArgument,
    );
    raw.refused(raw.create_page(DEVICE, PAGE), InvalidArgument);
    let window = raw.create_window(segment.memory, 512, 512).unwrap();
    raw.refused(raw.create_window(window, 0, 8), InvalidArgument);
    assert_eq!(raw.device.counters().pending_operations, 0);

    let raw = Raw::new(Profile::Cuda);
    let (base, pages) = raw.mapped(DEVICE, 1, PAGE);
    raw.refused(raw.reserve_range(DEVICE, 0), ZeroSize);
    raw.refused(raw.reserve_range(DEVICE, PAGE + 1), Misaligned);
    raw.refused(raw.unmap_page(DEVICE, base + 4096, PAGE), Misaligned);
    raw.refused(raw.map_page(DEVICE, base, PAGE, pages[0]), InvalidArgument);
    raw.refused(raw.fill(raw.queue(), at(base, PAGE + 1), &[0]), OutOfBounds);

    let (base, large) = raw.mapped(DEVICE, 2, 2 * PAGE);
    raw.refused(raw.create_page(DEVICE, 0), ZeroSize);
    raw.refused(raw.create_page(DEVICE, PAGE + 1), Misaligned);
    raw.refused(raw.unmap_page(DEVICE, base, PAGE), InvalidArgument);
    raw.unmap_page(DEVICE, base + 2 * PAGE, 2 * PAGE).unwrap();
    for (at, size, misuse) in [
        (1, 2, InvalidArgument),
        (2, 1, InvalidArgument),
        (3, 2, OutOfBounds),
    ] {
        raw.refused(
            raw.map_page(DEVICE, base + at * PAGE, size * PAGE, large[1]),
            misuse,
        );
    }
}

#[test]
fn a_kernel_that_oversteps_its_arguments_faults_the_device() {
    for (writable, index) in [(false, 0), (true, 2)] {
        let raw = Raw::segments();
        let (queue, args) = (raw.queue(), [arg(raw.buffer(8).1, writable)]);
        raw.launch(queue, None, &args, move |kernel| kernel.set(0, index, 1u32))
            .unwrap();
        let error = raw.query_fence(raw.fence(queue)).unwrap_err();
        assert_eq!(error.severity(), Severity::Fatal);
        raw.caught(&[Panicked]);
    }
}

#[test]
fn a_hook_that_panics_does_not_unwind_through_the_backend() {
    let raw = Raw::segments();
    raw.device.on_call(|_| panic!("on purpose"));
    raw.queue();
    raw.caught(&[Panicked]);
}

#[test]
fn a_gl_buffer_is_usable_only_while_acquired() {
    let raw = Raw::of(Gl::new(&Device::new(Profile::NvidiaOpenCl)).open());
    let (queue, buffer) = (raw.queue(), raw.register_gl(8).unwrap());
    raw.refused(raw.fill(queue, buffer.region(), &[0]), GlScope);
    raw.refused(raw.release_gl(queue, &buffer), GlScope);
    raw.acquire_gl(queue, &buffer).unwrap();
    raw.refused(raw.acquire_gl(queue, &buffer), GlScope);
    raw.write(queue, buffer.region());
    raw.quiesce(queue).unwrap();
    drop(buffer);
    raw.caught(&[GlScope]);
}

#[test]
fn gl_calls_belong_to_the_gl_thread() {
    let raw = Raw::of(Gl::new(&Device::new(Profile::NvidiaOpenCl)).open());
    let (queue, buffer) = (raw.queue(), raw.register_gl(8).unwrap());
    thread::scope(|scope| {
        scope.spawn(|| {
            raw.refused(raw.register_gl(8), WrongThread);
            raw.refused(raw.acquire_gl(queue, &buffer), WrongThread);
            drop(buffer);
            raw.caught(&[WrongThread]);
            raw.release_queue(queue).unwrap();
            raw.refused(raw.release_context(), WrongThread);
        });
    });
}

#[test]
fn retaining_or_releasing_a_context_hangs_while_a_gl_buffer_is_acquired() {
    watchdog(|| {
        let raw = Raw::of(Gl::new(&Device::new(Profile::NvidiaOpenCl)).open());
        let (queue, buffer) = (raw.queue(), raw.register_gl(8).unwrap());
        raw.retain_context().unwrap();
        raw.acquire_gl(queue, &buffer).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| raw.retain_context().unwrap());
            scope.spawn(|| raw.release_context().unwrap());
            raw.device.wait_until_blocked(2);
            raw.release_gl(queue, &buffer).unwrap();
        });
        raw.quiesce(queue).unwrap();
        raw.caught(&[ContextCallWhileAcquired; 2]);
    });
}

#[test]
fn a_violation_that_nobody_checked_fails_the_test() {
    let device = Device::new(Profile::Cuda);
    device.open().register_gl(8).unwrap_err();
    drop(device.clone());
    assert!(catch_unwind(AssertUnwindSafe(|| drop(device))).is_err());
}

#[test]
fn the_record_does_not_grow_with_repeated_misuse() {
    let raw = Raw::segments();
    (0..100).for_each(|_| drop(raw.create_segment(DEVICE, 0)));
    let verdict = raw.device.verdict().unwrap_err();
    assert_eq!(verdict.violations().len(), 64);
    assert!(verdict.to_string().ends_with("and 36 more"));
}
