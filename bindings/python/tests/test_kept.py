"""Whoever learns that work has finished finds that no buffer export is kept for it."""

import asyncio
import mmap
import threading
import weakref

import numpy as np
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
            event.keep_alive({"parts": [(np.frombuffer(growing)[1:], rig.Cycle(None))]})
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


def finalized(value, callback):
    weakref.finalize(value, callback)
    return value


def ending_in(callback):
    return type("Ender", (bytearray,), {"__del__": lambda _: callback()})(8)


VALUES = {
    "array": lambda callback: finalized(np.zeros(1), callback),
    "view": lambda callback: finalized(memoryview(bytearray(1)), callback),
    "exporter": lambda callback: memoryview(ending_in(callback)),
    "base": lambda callback: np.frombuffer(ending_in(callback))[:],
    "element": lambda callback: np.array([finalized(Plain(), callback)]),
    "key": lambda callback: {finalized(Plain(), callback): 1},
}


class Plain:
    pass


@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("way", ["wait", "poll", "await", "stats"])
def test_a_waiter_runs_no_finalizer_and_waits_for_none(way, kind):
    queue = rig.open_context("mock").queue()
    lock, ended, growing = threading.Lock(), threading.Event(), bytearray(1)

    def finalize():
        with lock:
            ended.set()

    def keep():
        queue.event().keep_alive([VALUES[kind](finalize), memoryview(growing)])

    with lock:
        with rig.hold(queue):
            # With no GIL, the thread that made an object would be the one to end it.
            (maker := threading.Thread(target=keep)).start()
            maker.join()
        WAYS[way](queue, queue.event())
        growing.clear()
    ended.wait()
