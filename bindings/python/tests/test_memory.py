"""Drops, garbage, running out of memory, kept objects and closing."""

import gc
import pickle
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import gpu_tether
import numpy as np
import pytest
import rig

MIB = 1 << 20
BUDGET = 16 * MIB
HAS_GIL = getattr(sys, "_is_gil_enabled", lambda: True)()


def test_statistics_follow_a_buffer_through_its_life(context, queue):
    buffer = queue.alloc(1000)
    stats = context.stats()
    assert (stats.live_bytes, stats.live_buffers) == (1000, 1)
    assert stats.reserved_bytes == 1000 + stats.padding_bytes + stats.free_bytes
    del buffer
    assert context.stats().live_bytes == 0
    context.trim()
    assert context.stats().reserved_bytes == 0
    assert context.stats().peak_reserved_bytes == stats.reserved_bytes


def test_deallocation_neither_waits_nor_lets_go_of_the_gil(backend):
    context = rig.open_context(backend)
    queue, ticks, stop = context.queue(), [], threading.Event()

    def tick():
        while not stop.wait(0.0001):
            ticks.append(None)

    with rig.hold(queue):
        buffers = [queue.upload(b"pending") for _ in range(100)]
        handles = [context, queue, buffers, queue.begin(), *map(queue.download, buffers)]
        event = queue.event()
        del context, queue, buffers
        interval, ticker = sys.getswitchinterval(), threading.Thread(target=tick)
        # The ticker now gets the GIL only if this thread lets go of it.
        sys.setswitchinterval(1000)
        try:
            ticker.start()
            ticker_is_waiting = time.monotonic() + 0.02
            while time.monotonic() < ticker_is_waiting:
                pass
            before = len(ticks)
            del handles
            during = len(ticks) - before
        finally:
            sys.setswitchinterval(interval)
            stop.set()
        ticker.join()
        assert not event.poll()
    assert during == 0 or not HAS_GIL


def test_an_allocation_that_is_stuck_behind_a_trim_leaves_the_gil_to_others():
    context = gpu_tether.Context("mock-segments", budget=4 * BUDGET)
    queue, other = context.queue(), context.queue()
    buffer = queue.alloc(2 * BUDGET)
    queue.alloc(BUDGET)
    with ThreadPoolExecutor(1) as pool:
        with rig.hold(other):
            other.fill(buffer, 1)
            with pytest.raises(TimeoutError):
                context.trim(0.1)
            del buffer
            # To reuse the buffer it must enqueue a wait, which the driver holds up.
            job = pool.submit(queue.alloc, 2 * BUDGET)
            wait([job], timeout=0.1)
        assert job.result().nbytes == 2 * BUDGET


def drop_garbage(queue, worth):
    for index in range(worth // MIB):
        queue.fill(rig.Cycle(queue.alloc(MIB)).held.view(0, 64), index % 256)


@pytest.mark.usefixtures("no_automatic_collection")
def test_garbage_worth_100_budgets_is_collected(backend):
    context = rig.open_context(backend, budget=BUDGET)
    drop_garbage(context.queue(), 100 * BUDGET)
    assert context.stats().peak_reserved_bytes <= BUDGET


@pytest.mark.usefixtures("no_automatic_collection")
def test_threads_that_share_a_budget_collect_for_each_other(backend):
    context = rig.open_context(backend, budget=4 * BUDGET)
    with ThreadPoolExecutor(4) as pool:
        jobs = [pool.submit(drop_garbage, context.queue(), 10 * BUDGET) for _ in range(4)]
    assert [job.exception() for job in jobs] == [None] * 4


def test_pressure_collects_before_memory_runs_out():
    queue = gpu_tether.Context("mock", budget=4 * BUDGET).queue()
    cycle = rig.Cycle(queue.alloc(MIB))
    # Only a full collection finds it now, and no automatic one is near.
    gc.collect()
    garbage = weakref.ref(cycle)
    del cycle
    buffers = [queue.alloc(BUDGET), queue.alloc(BUDGET)]
    assert garbage() is not None
    buffers.append(queue.alloc(BUDGET))
    assert garbage() is None


@pytest.mark.usefixtures("no_automatic_collection")
def test_garbage_that_only_a_finalizer_lets_go_is_found(backend):
    queue = rig.open_context(backend, budget=BUDGET).queue()
    holder = [rig.Cycle(queue.alloc(BUDGET))]
    weakref.finalize(rig.Cycle(None), holder.clear)
    assert queue.alloc(BUDGET).nbytes == BUDGET


def test_running_out_says_where_the_memory_is_and_does_no_harm(backend):
    queue = rig.open_context(backend, budget=BUDGET).queue()
    held = queue.alloc(12 * MIB)
    with pytest.raises(MemoryError, match=f"{12 * MIB} live") as raised:
        queue.alloc(8 * MIB)
    error = pickle.loads(pickle.dumps(raised.value))
    assert isinstance(error, gpu_tether.OutOfMemoryError)
    assert (error.requested_bytes, error.pinned, error.driver_refused) == (8 * MIB, False, False)
    assert (error.memory.live_bytes, error.memory.limit_bytes) == (held.nbytes, BUDGET)
    del held
    queue.alloc(8 * MIB)


def test_more_than_others_have_left_fails_with_no_page_taken_and_no_wait():
    with (
        gpu_tether.Context("mock") as other,
        gpu_tether.Context("mock", wait_limit=None) as context,
    ):
        half = other.queue().alloc(other.stats().limit_bytes // 2)
        with pytest.raises(gpu_tether.OutOfMemoryError) as caught:
            context.queue().alloc(half.nbytes + 64 * MIB)
        assert caught.value.driver_refused
        assert not caught.value.waiting_can_help
        assert context.stats().peak_reserved_bytes == 0
        del half, caught


def test_an_allocation_waits_for_a_buffer_that_a_kept_object_holds(backend):
    context = rig.open_context(backend, budget=BUDGET)
    queue = context.queue()
    with ThreadPoolExecutor(1) as pool:
        with rig.hold(queue):
            queue.event().keep_alive(rig.Cycle(queue.alloc(BUDGET)))
            job = pool.submit(queue.alloc, BUDGET)
            # More slices than there are rounds of collection.
            while context.stats().host_waits < 8 and not job.done():
                time.sleep(0.001)
        assert job.result().nbytes == BUDGET


def test_a_kept_object_is_given_back_by_a_python_thread_with_no_further_call(backend):
    queue = rig.open_context(backend).queue()
    kept, threads, given_back = np.zeros(1), [], rig.Flag()
    weakref.finalize(kept, lambda: (threads.append(threading.current_thread()), given_back.set()))
    with rig.hold(queue):
        queue.event().keep_alive({"view": kept[:]})
        del kept, queue
        assert not given_back.wait(0.02)
    given_back.wait()
    # With no GIL, the thread that made an object ends it, if that thread runs soon enough.
    assert threads[0].name == "gpu_tether" or (not HAS_GIL and threads == [threading.main_thread()])


def test_close_reports_what_is_held_and_then_releases_it(backend):
    with rig.open_context(backend) as context:
        queue = context.queue()
        buffer = queue.upload(b"kept")
        queue.event().keep_alive(queue.alloc(1))
    assert context.close() == gpu_tether.CloseReport(1, 1, 0, 0, released=False)
    with pytest.raises(gpu_tether.ClosedError):
        queue.download(buffer)
    del queue, buffer
    assert context.close().released


def test_trim_and_close_end_with_thousands_of_queues():
    context = rig.open_context("mock")
    queues = [context.queue() for _ in range(2000)]
    context.trim(timeout=100)
    assert context.close(timeout=100).live_queues == len(queues)


def test_an_exception_leaves_a_with_block_while_work_is_held(context, queue):
    with rig.hold(queue):
        with pytest.raises(KeyError), context:
            raise KeyError
        with pytest.raises(TimeoutError):
            context.close(timeout=0.01)
    assert context.close().live_queues == 1
