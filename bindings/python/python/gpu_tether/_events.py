"""Things to wait for: events and downloads."""

import threading
from collections.abc import Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _arrays, _kept, _native, _patience


class Event:
    """Completes when a submission, and all before it on its queue, have finished.

    It can be awaited in `asyncio`. Cancelling that, like dropping it, leaves the work running.
    """

    __slots__ = ("_native",)

    def __init__(self, native: _native.Event) -> None:
        self._native = native

    def poll(self) -> bool:
        """Whether the work has finished. Non-blocking."""
        return self._native.poll()

    def wait(self, timeout: float | None = None) -> None:
        """Waits for the work. After a `TimeoutError` or Ctrl-C it can wait again. May block."""
        is_main = threading.get_ident() == threading.main_thread().ident
        _patience.wait(lambda left: self._native.wait(left, is_main), timeout)

    def keep_alive(self, value: object) -> None:
        """Holds a reference to `value` until the work has finished. Non-blocking.

        A daemon thread then drops it, with no further call. A `memoryview` or a NumPy array in it
        has let go of its `mmap` or `bytearray` by the time a wait or a poll says so.
        """
        _kept.keep(self._native, value)

    def __await__(self) -> Generator[Any, None, None]:
        # Importing asyncio is slow, and a program that awaits has done it already.
        from . import _loop

        return _loop.finished(self._native)


class Download:
    """An array on its way to the host. Wait for it, await it in `asyncio`, or drop it."""

    __slots__ = ("_arrays", "_event", "_layout", "_staged")

    def __init__(self, event: Event, staged: _native.Staged, layout: _arrays.Layout) -> None:
        self._event = event
        self._staged: _native.Staged | None = staged
        self._layout = layout
        # Threads that finish waiting at once each add one, and all return the first.
        self._arrays: list[NDArray[Any]] = []

    @property
    def event(self) -> Event:
        """The copy's event."""
        return self._event

    def wait(self, timeout: float | None = None) -> NDArray[Any]:
        """Waits as `Event.wait` does, and returns the array: the same one each time. May block."""
        staged = self._staged
        if staged is not None:
            self._event.wait(timeout)
            layout = self._layout
            array = np.empty(layout.shape, _arrays.native(layout.dtype), layout.order)
            for offset, part in _arrays.parts(array, _arrays.PART_BYTES):
                staged.read(offset, part)
            self._arrays.append(array.astype(layout.dtype.base, copy=False))
            self._staged = None
        return self._arrays[0]

    def __await__(self) -> Generator[Any, None, NDArray[Any]]:
        yield from self._event.__await__()
        return self.wait()
