"""Lets go of a copy's host object wherever PyOpenCL says that work has finished.

PyOpenCL's own copy holds that object in its event, whose drop blocks. Ours is held apart from the
event, and PyOpenCL has no hook for its waits, so the first copy wraps them.
"""

import functools
from collections.abc import Callable
from typing import Any

import pyopencl as cl

from . import _kept, _native
from ._events import Event

_get_info = cl.Event.get_info
_WAITS = [
    (cl, "enqueue_copy"),
    (cl, "enqueue_map_buffer"),
    (cl, "wait_for_events"),
    (cl.CommandQueue, "finish"),
    (cl.Event, "get_info"),
    (cl.Event, "wait"),
]


def keep(fence: Event, copy: cl.Event, guard: cl.Event, value: object) -> None:
    """Keeps `value` until the `fence`, and the `guard` of its export until the `copy`."""
    _kept.keep(fence._native, value, (functools.partial(_has_finished, copy), guard))
    _wrap_waits()


def _has_finished(event: cl.Event) -> bool:
    status = _get_info(event, cl.event_info.COMMAND_EXECUTION_STATUS)
    return bool(status == cl.command_execution_status.COMPLETE)


@functools.cache
def _wrap_waits() -> None:
    """A race or Ctrl-C may wrap one twice, which does no harm."""
    for owner, name in _WAITS:
        setattr(owner, name, _wrapped(getattr(owner, name)))
    status = vars(cl.Event)["command_execution_status"]
    setattr(cl.Event, "command_execution_status", property(_wrapped(status.fget)))  # noqa: B010


def _wrapped(wait: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wait)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        result = wait(*arguments, **options)
        _native.end_finished_exports()
        return result

    return wrapper
