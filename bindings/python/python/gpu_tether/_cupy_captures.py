"""Tells the pool of CuPy's captures, as PyTorch does of its own, so that it asks no stream."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from . import _frameworks

# The handles up to this one name default streams, which nobody destroys.
PER_THREAD_STREAM = 2

# Each ends a capture once, when it is called or its stream has gone.
_endings: dict[tuple[int, int], Callable[[], None]] = {}


def announce(cuda: Any) -> None:
    # From CuPy 14 on, the second is deprecated.
    for stream_class in {cuda.Stream, getattr(cuda, "ExternalStream", cuda.Stream)}:
        stream_class.begin_capture = _begin(stream_class.begin_capture, cuda)
        stream_class.end_capture = _end(stream_class.end_capture)


def _begin(original: Callable[..., None], cuda: Any) -> Callable[..., None]:
    @functools.wraps(original)
    def begin_capture(stream: Any, *arguments: Any, **options: Any) -> None:
        device = stream.device_id if stream.device_id >= 0 else cuda.runtime.getDevice()
        _frameworks.begin_capture(device)
        ending = weakref.finalize(stream, _frameworks.end_capture, device)
        try:
            original(stream, *arguments, **options)
        except BaseException:
            ending()
            raise
        _endings[_key(stream)] = ending

    return begin_capture


def _end(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def end_capture(stream: Any) -> Any:
        try:
            return original(stream)
        finally:
            _endings.pop(_key(stream), lambda: None)()

    return end_capture


def _key(stream: Any) -> tuple[int, int]:
    """The per-thread stream has one handle on every thread."""
    return stream.ptr, threading.get_ident() if stream.ptr == PER_THREAD_STREAM else 0
