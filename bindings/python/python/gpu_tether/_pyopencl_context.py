"""The context of a PyOpenCL allocator, whose reports take in the pool of whole buffers."""

from dataclasses import replace

from . import _diagnostics, _native
from ._context import Context
from ._diagnostics import Snapshot
from ._stats import CloseReport, MemoryStats, Stats

_ADDED = "reserved_bytes live_bytes retired_bytes free_bytes peak_reserved_bytes live_buffers"


class PoolContext(Context):
    """An adopted context. The allocator's buffers are no part of the core's own pools."""

    _pool: _native.WholePool | None = None

    @classmethod
    def around(cls, native: _native.Context) -> "PoolContext":
        context = cls.__new__(cls)
        context._set_up("opencl", native, wait_limit=60.0)
        return context

    def stats(self) -> Stats:
        stats = super().stats()
        if self._pool is None:
            return stats
        figures, calls = self._pool.stats()
        whole = MemoryStats(*figures)
        sums = {name: getattr(stats, name) + getattr(whole, name) for name in _ADDED.split()}
        sums["limit_bytes"] = whole.limit_bytes
        return replace(stats, **sums, driver_memory_calls=stats.driver_memory_calls + calls)

    def snapshot(self) -> Snapshot:
        snapshot = super().snapshot()
        found = _diagnostics.holders(self._pool.holders() if self._pool else ())
        holders = sorted((*snapshot.holders, *found), key=lambda it: -it.nbytes)[:20]
        lines = (f"\n  {it.nbytes} bytes in {it.buffers} buffers from {it.site}" for it in found)
        return Snapshot(snapshot.stalls, tuple(holders), str(snapshot) + "".join(lines))

    def trim(self, timeout: float | None = None) -> None:
        if self._pool:
            self._pool.trim()
        super().trim(timeout)

    def close(self, timeout: float | None = None) -> CloseReport:
        if self._pool is None:
            return super().close(timeout)
        self._pool.close()
        report = super().close(timeout)
        live = MemoryStats(*self._pool.stats()[0]).live_buffers
        return replace(
            report,
            live_buffers=report.live_buffers + live,
            released=report.released and not live,
            holders=report.holders + _diagnostics.holders(self._pool.holders()),
        )
