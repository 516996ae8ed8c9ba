"""Exits while a daemon thread runs Python code that a native call has entered, or is just busy.

exiting_inside.py index|path|collection|early-collection|finalizer|daemon-finalizer|busy
"""

import gc
import sys
import threading
import time
import types

import gpu_tether

MIB = 1 << 20
context = gpu_tether.Context("mock", budget=64 * MIB, record=100)
queue, history = context.queue(), context.history()
inside = threading.Event()


def stay(*_):
    """Keeps asking for the GIL, which ends this thread once the interpreter is finalizing."""
    inside.set()
    while True:
        time.sleep(0.001)


class Argument:
    __index__ = __fspath__ = stay


class Lingerer:
    """Ends during finalization, and lets go of the GIL for long enough that the thread wakes."""

    def __del__(self, sleep=time.sleep):
        sleep(0.2)


def collection():
    """Before 3.12, a collection can begin wherever an object is made, as an exception is here."""
    me, is_calling = threading.get_ident(), False
    gc.callbacks.append(lambda *_: is_calling and threading.get_ident() == me and stay())
    gc.set_threshold(1)
    is_calling = True
    try:
        queue._alloc(128 * MIB)
    except MemoryError:
        stay()


def early_collection():
    gc.collect = stay
    return [queue.alloc(16 * MIB) for _ in range(4)]


class Stayer:
    __del__ = stay


def finalizer():
    with gpu_tether.testing.hold(queue):
        event = queue.event()
        event.keep_alive(Stayer())
    context.close()


class Saver:
    """Uses the context during finalization, with the other threads stopped wherever they were."""

    def __del__(self):
        assert bytes(queue.download(queue.upload(b"saved")).wait()) == b"saved"


def busy():
    def submit(queue):
        buffer = queue.upload(bytes(64))
        with queue.begin() as submission:
            submission.writes(buffer)
        submission.commit().keep_alive([buffer, memoryview(bytearray(1))])
        queue.download(buffer).wait()

    def repeat(call, *arguments):
        call(*arguments)
        started.wait()
        while True:
            call(*arguments)

    started = threading.Barrier(4, inside.set)
    for calling in (submit, queue), (submit, context.queue()), (context.stats,):
        threading.Thread(target=repeat, args=calling, daemon=True).start()
    # A module of its own, since the threads keep this one's globals from ending.
    vars(sys.modules.setdefault("saving", types.ModuleType("saving")))["saver"] = Saver()
    repeat(context.trim)


ways = {
    "index": lambda: queue.alloc(Argument()),
    "path": lambda: history.write_trace(Argument()),
    "collection": collection,
    "early-collection": early_collection,
    "finalizer": finalizer,
    "daemon-finalizer": lambda: queue.event().keep_alive(Stayer()),
    "busy": busy,
}
sys.lingerer = Lingerer()
threading.Thread(target=ways[sys.argv[1]], daemon=True).start()
inside.wait()
