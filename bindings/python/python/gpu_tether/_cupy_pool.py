"""What `cupy.get_default_memory_pool()` gives once the arrays come from this library's pool."""

import contextlib
import gc
from typing import Any

from . import _frameworks, _shared_pool


class DefaultPool:
    """CuPy's own pool, which may still hold arrays, with ours added to it."""

    def __init__(self, own: Any, cuda: Any) -> None:
        self._own, self._cuda = own, cuda
        # By device, as its own pool gives them.
        self._limits: dict[int, int] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    def free_all_blocks(self, stream: Any = None) -> None:
        """Ours gives back every stream's memory."""
        self._own.free_all_blocks(stream)
        _frameworks.empty_cache()

    def used_bytes(self) -> int:
        return int(self._own.used_bytes()) + _frameworks.array_bytes(self._device())

    def free_bytes(self) -> int:
        return int(self._own.free_bytes()) + _shared_pool.stats(self._device()).free_bytes

    def total_bytes(self) -> int:
        return self.used_bytes() + self.free_bytes()

    def set_limit(self, size: int | None = None, fraction: float | None = None) -> None:
        self._own.set_limit(size=size, fraction=fraction)
        self._limits.clear()

    def free_in_shortage(self) -> None:
        # If CuPy's runtime cannot start, its own pool has nothing, and no limit either.
        with contextlib.suppress(RuntimeError):
            self._own.free_all_blocks()
        _frameworks.empty_cache()

    def check_limit(self, nbytes: int, device: int) -> None:
        if (limit := self._limits.get(device)) is None:
            self._limits[device] = limit = 0
            with contextlib.suppress(RuntimeError):
                self._limits[device] = limit = self._own.get_limit()
        if limit and self.used_bytes() + nbytes > limit:
            gc.collect()
            if (used := self.used_bytes()) + nbytes > limit:
                raise self._cuda.memory.OutOfMemoryError(nbytes, used, limit)

    def _device(self) -> int:
        return int(self._cuda.runtime.getDevice())
