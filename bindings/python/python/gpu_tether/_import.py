"""Another library's arrays as buffers, through DLPack or the CUDA array interface."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np

from . import _arrays, _dlpack, _native, _streams
from ._arrays import Layout
from ._errors import CapturingError
from ._native import Buffer

if TYPE_CHECKING:
    from ._queue import Queue


def from_dlpack(queue: "Queue", array: Any) -> Buffer:
    device = (_dlpack.CUDA, queue.context._native.cuda_ordinal())
    if not hasattr(array, "__dlpack__") or not hasattr(array, "__dlpack_device__"):
        raise TypeError(f"{type(array).__name__} is not an array that offers DLPack")
    _check_device(tuple(array.__dlpack_device__()), device)
    stream = queue._stream()
    try:
        capsule = array.__dlpack__(stream=stream, max_version=_dlpack.VERSION)
    except TypeError:
        capsule = array.__dlpack__(stream=stream)
    description, owner = _native.consume_capsule(capsule)
    tensor = _dlpack.Tensor(*description)
    _check_device(tensor.device, device)
    is_read_only = bool(tensor.flags & _dlpack.READ_ONLY)
    return _take(queue, tensor.address, tensor.layout(), owner, is_read_only)


def from_cuda_array(queue: "Queue", array: Any) -> Buffer:
    ordinal = queue.context._native.cuda_ordinal()
    interface = getattr(array, "__cuda_array_interface__", None)
    if interface is None:
        raise TypeError(f"{type(array).__name__} has no __cuda_array_interface__")
    try:
        version, (address, is_read_only) = interface["version"], interface["data"]
        shape, dtype = interface["shape"], _arrays.plain_dtype(interface["typestr"])
    except KeyError as missing:
        raise BufferError(f"the __cuda_array_interface__ lacks {missing}") from None
    if version > 3:
        raise BufferError(f"the __cuda_array_interface__ is of version {version}, and not 3")
    if interface.get("mask") is not None:
        raise BufferError("cannot import an array that has a mask")
    if dtype.kind == "V" and any(field[0] for field in interface.get("descr") or ()):
        described = _arrays.plain_dtype(np.lib.format.descr_to_dtype(interface["descr"]))
        dtype = described if described.itemsize == dtype.itemsize else dtype
    if _arrays.native(dtype) != dtype:
        raise BufferError(f"a kernel would misread {dtype}, which is not in the native byte order")
    layout = _arrays.strided(dtype, shape, interface.get("strides"), dtype.itemsize)
    own = queue._stream()
    if interface.get("stream") is not None:
        if (stream := _dlpack.stream_handle(interface["stream"])) != own:
            queue._patience.call(queue._follow, stream, False)
    else:
        for stream in _streams.implied(ordinal) - {own}:
            # No wait can lead into a capture or out of one.
            with contextlib.suppress(CapturingError):
                if not queue._is_capturing():
                    queue._patience.call(queue._follow, stream, True)
    return _take(queue, address, layout, array, is_read_only)


def _check_device(found: tuple[int, ...], wanted: tuple[int, int]) -> None:
    if found != wanted:
        hint = "; upload it instead" if found[0] == _dlpack.CPU else ""
        raise BufferError(f"the array is on the DLPack device {found}, and not on {wanted}{hint}")


def _take(
    queue: "Queue", address: int, layout: Layout, owner: object, is_read_only: bool
) -> Buffer:
    """Imports memory that is ready for what is enqueued on `queue` from now on."""
    if layout.nbytes == 0:
        return queue.alloc(0)._with_layout(layout)
    buffer = queue.import_memory(address, layout.nbytes, owner)._with_layout(layout)
    if not is_read_only:
        return buffer
    # Any buffer may be written.
    copy = queue.alloc(layout.nbytes)._with_layout(layout)
    queue.copy(buffer, copy)
    return copy
