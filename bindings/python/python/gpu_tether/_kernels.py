"""Modules, and the arguments of a launch."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from . import _arrays, _native
from ._native import Buffer, Kernel


class Module:
    """Compiled kernels, from `Context.module`."""

    __slots__ = ("_native",)

    def __init__(self, native: _native.Module) -> None:
        self._native = native

    def kernel(self, name: str) -> Kernel:
        """Finds a kernel by name. May block."""
        return self._native.kernel(name)


@dataclass(frozen=True)
class ReadOnly:
    """A buffer that a kernel only reads, so that other readers need not wait for it."""

    buffer: Buffer


@dataclass(frozen=True)
class Local:
    """A `local` parameter's size on OpenCL. On CUDA it adds dynamic shared memory."""

    nbytes: int


Argument: TypeAlias = Buffer | ReadOnly | Local | np.generic | bytes


def _element(dtype: np.dtype[Any]) -> tuple[str, int]:
    return dtype.base.kind, dtype.base.itemsize


def _operand(buffer: Buffer, writes: bool) -> "_native._Argument":
    layout = buffer._layout
    return buffer, writes, None if layout is None else _element(layout.dtype)


def lower(argument: Argument) -> "_native._Argument":
    """An argument as the native half takes it."""
    match argument:
        case Buffer():
            return _operand(argument, True)
        case ReadOnly(Buffer() as buffer):
            return _operand(buffer, False)
        case Local(nbytes):
            return _arrays.count(nbytes, "local memory")
        case np.generic():
            dtype = _arrays.native(_arrays.plain_dtype(argument.dtype))
            # Only a structure can be in the other byte order.
            value = argument if dtype == argument.dtype else np.array(argument, dtype)
            return value.tobytes(), _element(dtype)
        case bytes():
            return argument, None
    raise TypeError(
        f"a kernel cannot take {type(argument).__name__}: pass a buffer, bytes, "
        "or a scalar whose size is known, such as numpy.int32(1)"
    )
