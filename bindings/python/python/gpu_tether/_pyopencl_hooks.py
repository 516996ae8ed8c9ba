"""Wrappers for what PyOpenCL has no hook for: a default allocator, and what befalls a buffer.

A buffer of ours has its lease in the attribute `_gpu_tether`. For any other, nothing changes.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import pyopencl as cl
from pyopencl.array import Array

from . import _native
from ._errors import UnsupportedError

# mypy would refuse to have their methods replaced.
_memory_object: Any = cl.MemoryObject
_array: Any = Array
_buffer: Any = cl.Buffer
_image_descriptor: Any = cl.ImageDescriptor


def choose_allocators(choose: Callable[[Any, object], Any]) -> None:
    """Has `choose` replace each new array's allocator, given the array's queue or context.

    It may be passed over for an array that PyOpenCL derives from another with an allocator.
    """
    original = _array.__init__

    # Passing these on as `*rest` and `**options` would cost three times as much as an allocation.
    def construct(
        self: Array,
        cq: Any,
        shape: Any,
        dtype: Any,
        order: Any = "C",
        allocator: Any = None,
        data: Any = None,
        offset: Any = 0,
        strides: Any = None,
        events: Any = None,
        _flags: Any = None,
        _fast: Any = False,
        _size: Any = None,
        _context: Any = None,
        _queue: Any = None,
    ) -> None:
        if allocator is None or cq is not None:
            allocator = choose(allocator, cq or _context or _queue)
        original(
            self, cq, shape, dtype, order, allocator, data, offset, strides, events,
            _flags, _fast, _size, _context, _queue,
        )  # fmt: skip

    def construct_any(*arguments: Any, **options: Any) -> None:
        call = signature.bind(*arguments, **options)
        given = call.arguments
        home = given.get("cq") or given.get("_context") or given.get("_queue")
        given["allocator"] = choose(given.get("allocator"), home)
        original(*call.args, **call.kwargs)

    signature = inspect.signature(original)
    if not {"cq", "allocator"} <= signature.parameters.keys():
        raise UnsupportedError(f"the arrays of PyOpenCL {cl.VERSION_TEXT} are made in a new way")
    is_known = _parameters(original) == _parameters(construct)
    _array.__init__ = functools.wraps(original)(construct if is_known else construct_any)


def _parameters(function: Callable[..., Any]) -> list[tuple[str, object, object]]:
    return [
        (it.name, it.kind, it.default) for it in inspect.signature(function).parameters.values()
    ]


def mark(buffer: Any) -> _native.Lease | None:
    """Returns a buffer's lease, if it has one, and keeps the object from being handed out again."""
    lease: _native.Lease | None = getattr(buffer, "_gpu_tether", None)
    if lease is not None:
        buffer._gpu_tether_is_marked = True
    return lease


@functools.cache
def watch_releases() -> bool:
    """Makes `release` give up the pool's reference along with PyOpenCL's.

    Returns whether every release will be seen, which is so if nobody else still has the original.
    """
    original, unshared = _memory_object.release, object()

    def release(self: Any) -> None:
        # First, so that Ctrl-C cannot leave a released buffer with the pool.
        if (lease := mark(self)) is not None:
            lease.release()
        original(self)

    release.__doc__ = original.__doc__
    _memory_object.release = release
    _rebind({id(original): release})
    # Both are read from a closure's cell, so the counts are taken alike.
    return (lambda: sys.getrefcount(original) == sys.getrefcount(unshared))()


@functools.cache
def watch_escapes() -> None:
    """Notes each way to a buffer that outlasts it: a mapping, a sub-buffer, an image or a handle.

    A pool that reuses busy buffers needs this. The driver's count cannot tell those from pending
    work, and Intel's runtime does not count them at all.
    """
    for name in "get_sub_region", "__getitem__":
        setattr(_buffer, name, _escaping(getattr(_buffer, name)))
    _buffer.int_ptr = property(_escaping(_buffer.int_ptr.fget), doc=_buffer.int_ptr.__doc__)
    source = _image_descriptor.buffer
    _image_descriptor.buffer = property(source.fget, _escaping(source.fset))

    # Another of our modules may have wrapped the public name already.
    _rebind({id(it): _escaping(it) for it in (cl.enqueue_map_buffer, cl._cl.enqueue_map_buffer)})


def _rebind(wrappers: dict[int, Callable[..., Any]]) -> None:
    """Replaces functions, given by their `id`, in each module that has a name for one."""
    for module in sys.modules.copy().values():
        # `vars` would load a lazy module.
        names = object.__getattribute__(module, "__dict__") if isinstance(module, type(sys)) else {}
        for name, it in names.copy().items():
            if id(it) in wrappers:
                names[name] = wrappers[id(it)]


def _escaping(original: Callable[..., Any]) -> Callable[..., Any]:
    # The functions behind PyOpenCL's properties have no names to copy.
    @functools.wraps(original, assigned=["__doc__"])
    def wrapper(*arguments: Any, **options: Any) -> Any:
        for argument in (*arguments, *options.values()):
            if isinstance(argument, cl.Buffer) and (lease := mark(argument)) is not None:
                lease.escape()
        return original(*arguments, **options)

    return wrapper
