"""The streams on which another library is taken to work when it names none.

PyTorch's `__cuda_array_interface__` has no `stream`, and it ignores that of an array that it takes.
Like CuPy, it enqueues on its current stream. Anybody else is taken to use the legacy one.
"""

import sys

from . import _dlpack


def implied(ordinal: int) -> set[int]:
    """The legacy stream, and this thread's current one in each framework that is in use."""
    torch, cupy = (getattr(sys.modules.get(name), "cuda", None) for name in ("torch", "cupy"))
    handles = [_dlpack.LEGACY_STREAM]
    if torch is not None and torch.is_initialized():
        handles.append(torch.current_stream(ordinal).cuda_stream)
    if cupy is not None:
        handles.append(cupy.get_current_stream(ordinal).ptr)
    return {_dlpack.stream_handle(it or _dlpack.LEGACY_STREAM) for it in handles}
