"""The parts of PyTorch's memory interface that its plug-in class has no hook for.

PyTorch's Python functions look their native halves up in `torch._C` at each call, so replacing
those reaches every caller, whenever it was imported.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

from . import _frameworks
from ._errors import UnsupportedError

# These describe the insides of PyTorch's own allocator, and are zero under its others too.
_ZERO_BY_SIZE = "segment", "inactive_split", "inactive_split_bytes"
_ZERO_LEVELS = "oversize_allocations", "oversize_segments"

_BENCHMARK = "torch.backends.cudnn.benchmark = True", "leave it off"
_MEM_POOL = "torch.cuda.MemPool", "share memory between graphs with torch.cuda.graph_pool_handle()"
_COMPILED_GRAPHS = (
    "the CUDA graphs of torch.compile",
    'use mode="default" or "max-autotune-no-cudagraphs", or torch.cuda.graph',
)
_HISTORY = "PyTorch's memory snapshots and history", "set GPU_TETHER_RECORD to a folder"
_SHARING = "passing CUDA tensors between processes", "use collectives, or CPU tensors"

_REFUSED = {
    "_cuda_attach_out_of_memory_observer": ("out-of-memory observers", "catch OutOfMemoryError"),
    "_cuda_checkPoolLiveAllocations": _COMPILED_GRAPHS,
    "_cuda_getCheckpointState": _COMPILED_GRAPHS,
    "_cuda_setCheckpointPoolState": _COMPILED_GRAPHS,
    "_cuda_memorySnapshot": _HISTORY,
}


class UnsupportedFeatureError(UnsupportedError, RuntimeError):
    """Both this package's error, and the one that PyTorch raises under any other plug-in."""


def check(torch: Any) -> None:
    if torch.backends.cudnn.benchmark:
        _refusal(*_BENCHMARK)()


def install(torch: Any) -> None:
    _answer_statistics(torch)
    _refuse_the_rest(torch)
    _end_failed_captures(torch)
    # The plug-in class files each address once, and all allocations of no bytes are null.
    delete = torch._C._cuda_cudaCachingAllocator_raw_delete
    torch._C._cuda_cudaCachingAllocator_raw_delete = lambda it: delete(it) if it else None


def _answer_statistics(torch: Any) -> None:
    def valid(device: int) -> int:
        if not 0 <= device < torch.cuda.device_count():
            raise RuntimeError(f"Invalid device argument: there is no CUDA device {device}")
        return device

    def stats(device: int) -> dict[str, Any]:
        return _stats(valid(device))

    def reset_peaks(device: int) -> None:
        _frameworks.reset_stats(valid(device), True)

    def reset_totals(device: int) -> None:
        _frameworks.reset_stats(valid(device), False)

    native = torch._C
    native._cuda_memoryStats = native._accelerator_getDeviceStats = stats
    native._cuda_resetPeakMemoryStats = native._accelerator_resetPeakStats = reset_peaks
    native._cuda_resetAccumulatedMemoryStats = reset_totals
    native._accelerator_resetAccumulatedStats = reset_totals
    native._cuda_getMemoryFraction = lambda device: _frameworks.memory_fraction(valid(device))
    native._accelerator_isAllocatorInitialized = lambda: torch.cuda.is_initialized()


def _refuse_the_rest(torch: Any) -> None:
    for name, why in _REFUSED.items():
        setattr(torch._C, name, _refusal(*why))
    torch._C._cuda_record_memory_history = _only_off(*_HISTORY)
    torch._C._cuda_record_memory_history_legacy = _only_off(*_HISTORY)
    torch.cuda.MemPool.__init__ = _refusal(*_MEM_POOL)
    torch.UntypedStorage._share_cuda_ = _refusal(*_SHARING)
    torch.UntypedStorage._new_shared_cuda = _refusal(*_SHARING)
    # The property has a reference of its own to the native function.
    switch = vars(type(torch.backends.cudnn))["benchmark"]
    switch.setter = torch._C._set_cudnn_benchmark = _only_off(*_BENCHMARK)


def _end_failed_captures(torch: Any) -> None:
    """PyTorch 2.11 tells no allocator that such a capture is over, and no memory could go back."""
    original = torch.cuda.CUDAGraph.capture_end

    @functools.wraps(original)
    def capture_end(graph: Any) -> None:
        try:
            original(graph)
        except torch.AcceleratorError:
            _frameworks.abandon_capture(torch.cuda.current_device())
            raise

    torch.cuda.CUDAGraph.capture_end = capture_end


def _stats(device: int) -> dict[str, Any]:
    def zero() -> dict[str, int]:
        return {"current": 0, "peak": 0, "allocated": 0, "freed": 0}

    stats = _frameworks.memory_stats(device)
    sizes = stats["allocation"]
    stats["active"] = {size: dict(level) for size, level in sizes.items()}
    stats |= {name: {size: zero() for size in sizes} for name in _ZERO_BY_SIZE}
    stats |= {name: zero() for name in _ZERO_LEVELS}
    stats["num_sync_all_streams"] = stats["num_alloc_retries"]
    return stats | {
        "max_split_size": -1,
        "num_oom_rejections": 0,
        "reserved_bytes_by_private_pools": {},
    }


def _only_off(feature: str, instead: str) -> Callable[..., None]:
    return lambda is_on, *_: _refusal(feature, instead)() if is_on else None


def _refusal(feature: str, instead: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnsupportedFeatureError(
            f"gpu_tether is PyTorch's allocator here, and does not support {feature}: {instead}, "
            "or remove gpu_tether.torch.install()"
        )

    return refuse
