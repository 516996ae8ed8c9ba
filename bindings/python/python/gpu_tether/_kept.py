"""Gives back the objects that were kept for pending work, on a thread that Python owns."""

import _thread
import contextlib
import gc
import select
import threading
import time
import weakref
from collections import deque

from . import _native

_is_started = False
# A race or Ctrl-C may start a second thread, which finds this taken.
_serving = threading.Lock()
_dropping = threading.RLock()
# Seconds for which a blocked thread may delay an object that it made.
_GRACE = 0.1


class _Kept:
    """Made on the thread that keeps the value, so that its own end shows when the value's came."""

    __slots__ = ("__weakref__", "value")

    def __init__(self, value: object) -> None:
        self.value = value


def keep(event: _native.Event, value: object) -> None:
    event.keep_alive(_Kept(value))
    _start()


def owner(value: object) -> object:
    """What to hand to the native half, as the owner of imported memory."""
    _start()
    return _Kept(value)


def _start() -> None:
    """Takes no lock, and does not wait for the thread, which never runs in a finalizing process."""
    global _is_started
    if not _is_started:
        # From 3.12 on, an exiting interpreter refuses. Otherwise the next call tries again.
        with contextlib.suppress(RuntimeError):
            _thread.start_new_thread(_serve, (_native.due_descriptor(),))
            _is_started = True


def _serve(descriptor: int) -> None:
    if not _serving.acquire(blocking=False):
        return
    threading.current_thread().name = "gpu_tether"
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    # With no GIL, an object's last reference may be passed on to the thread that made it, which
    # drops it when it next runs. If that thread stays blocked, only a collection does so.
    lingering: deque[tuple[float, weakref.ref[_Kept]]] = deque()
    while True:
        poll.poll(_GRACE * 1000 if lingering else None)
        with _dropping:
            deadline = time.monotonic() + _GRACE
            lingering.extend([(deadline, weakref.ref(kept)) for kept in _native.take_due()])
        while lingering and lingering[0][1]() is None:
            lingering.popleft()
        if lingering and lingering[0][0] <= time.monotonic():
            lingering.clear()
            # What one round ends passes its own references on: containers, arrays, their bases.
            for _ in range(3 if gc.isenabled() else 0):
                gc.collect()


def give_back() -> None:
    """Drops what is due on this thread, after any that the daemon thread is dropping."""
    # Its finalizers may want a lock that the caller holds, so the wait is short.
    if _dropping.acquire(timeout=0.1):
        try:
            _native.take_due()
        finally:
            _dropping.release()
