"""Keeps a wait for the whole device apart from PyTorch's and CuPy's captures, on any thread (R13).

The driver cannot say whether some stream is capturing, so the calls that begin and end one are
wrapped, once an export may come to need such a wait.
"""

import functools
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any

from . import _patience, _streams

if TYPE_CHECKING:
    from ._context import Context

_METHODS = [
    ("torch", "CUDAGraph", "capture_begin", "capture_end"),
    ("cupy", "Stream", "begin_capture", "end_capture"),
    ("cupy", "ExternalStream", "begin_capture", "end_capture"),
]

# Held while a capture is entered here, and while a wait is started.
_turn = threading.RLock()
# The graphs and streams that are capturing. One that is dropped leaves by itself.
_open: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_waiters: "weakref.WeakSet[Context]" = weakref.WeakSet()


def watch() -> None:
    for framework, name, begin, end in _METHODS:
        owner = getattr(_cuda_of(framework), name, None)
        if hasattr(owner, begin):
            _wrap(owner, begin, end)


def start_wait(context: "Context", *streams: int) -> bool:
    """Starts the context's wait for the device, unless a capture is known."""
    native = context._native
    suspects = {*streams, *_streams.implied(native.cuda_ordinal())}
    # A capture may be older than the wrappers, and is then most likely here.
    usual = getattr(getattr(_cuda_of("torch"), "graph", None), "default_capture_stream", None)
    if usual is not None:
        suspects.add(usual.cuda_stream)
    adopted = map(context._adopted_queue, context._adopted.copy())
    with _turn:
        if _open or any(map(native.is_capturing, suspects)):
            return False
        if any(queue._is_capturing() for queue in adopted if queue is not None):
            return False
        _waiters.add(context)
        context._patience.call(native.start_reclaim)
    return True


def _cuda_of(framework: str) -> Any:
    return getattr(sys.modules.get(framework), "cuda", None)


@functools.cache
def _wrap(owner: Any, begin_name: str, end_name: str) -> None:
    """A race or Ctrl-C may wrap them twice, which does no harm."""
    begin, end = getattr(owner, begin_name), getattr(owner, end_name)

    @functools.wraps(begin)
    def begin_capture(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            with _turn:
                _open[_key(self)] = self
                waiters = list(_waiters)
            for context in waiters:
                _patience.wait(context._native.wait_for_reclaim, None)
            return begin(self, *arguments, **options)
        except BaseException:
            _open.pop(_key(self), None)
            raise

    @functools.wraps(end)
    def end_capture(self: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return end(self, *arguments, **options)
        finally:
            _open.pop(_key(self), None)

    setattr(owner, end_name, end_capture)
    setattr(owner, begin_name, begin_capture)


def _key(capturer: Any) -> int:
    """Several of CuPy's objects may stand for one stream."""
    return getattr(capturer, "ptr", id(capturer))
