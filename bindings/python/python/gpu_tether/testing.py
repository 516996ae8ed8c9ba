"""Holds work on a simulated device, so that a test needs no sleep to see it pending."""

from . import _native
from ._queue import Queue

__all__ = ["Gate", "hold"]


class Gate(_native.Gate):
    """Held work. Leaving a `with` block opens it, and so does dropping it."""

    __slots__ = ()


def hold(queue: Queue) -> Gate:
    """Submits work that occupies a mock's queue until the gate is opened. May block."""
    return queue._patience.call(Gate, queue)
