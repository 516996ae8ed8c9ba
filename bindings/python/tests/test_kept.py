"""Whoever learns that work has finished finds that what was kept for it has been let go."""

import asyncio
import mmap
import threading

import pytest
import rig


async def awaiting(awaitable):
    return await awaitable


def spin(is_done):
    while not is_done():
        pass


WAYS = {
    "wait": lambda queue, event: event.wait(),
    "poll": lambda queue, event: spin(event.poll),
    "await": lambda queue, event: asyncio.run(awaiting(event)),
    "later event": lambda queue, event: queue.fill(queue.alloc(1), 0).wait(),
    "other queue": lambda queue, event: queue.context.queue().wait_for(event).wait(),
    "download": lambda queue, event: queue.download(queue.alloc(1)).wait(),
    "stats": lambda queue, event: spin(lambda: not queue.context.stats().pending_submissions),
    "close": lambda queue, event: queue.context.close(),
}


@pytest.mark.parametrize("way", WAYS)
def test_host_memory_is_free_once_its_work_is_known_to_be_done(backend, way):
    for _ in range(10):
        queue = rig.open_context(backend).queue()
        mapping, growing = mmap.mmap(-1, 64), bytearray(64)
        with rig.hold(queue):
            event = queue.upload_into(mapping, queue.alloc(64))
            event.keep_alive(memoryview(mapping))
            event.keep_alive(memoryview(growing))
            assert not event.poll()
            with pytest.raises(BufferError):
                mapping.close()
        WAYS[way](queue, event)
        mapping.close()
        growing.clear()


def test_an_upload_holds_nothing_when_it_has_returned(queue):
    mapping = mmap.mmap(-1, 64)
    with rig.hold(queue):
        queue.upload(mapping)
        mapping.close()


def test_a_wait_leaves_what_unfinished_work_uses(context, queue):
    other, growing = context.queue(), bytearray(8)
    earlier = queue.fill(queue.alloc(1), 0)
    with rig.hold(queue):
        queue.event().keep_alive(memoryview(growing))
        earlier.wait()
        other.fill(other.alloc(1), 0).wait()
        with pytest.raises(BufferError):
            growing.clear()


def test_a_finalizer_may_wait_and_may_want_a_lock_that_a_waiter_holds():
    queue = rig.open_context("mock").queue()
    lock, began, ended = threading.Lock(), threading.Event(), threading.Event()

    class Value:
        def __del__(self):
            queue.event().wait()
            began.set()
            with lock:
                ended.set()

    with lock:
        # With no GIL, the thread that made an object would be the one to end it.
        maker = threading.Thread(target=lambda: queue.event().keep_alive(Value()))
        with rig.hold(queue):
            maker.start()
            maker.join()
        began.wait()
        queue.event().wait()
    ended.wait()
