"""As much of CuPy as reaches its allocator."""

from types import SimpleNamespace

import cudart


class _OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(size, total, limit)


class _UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self.owner, self.device_id = ptr, size, owner, device_id


class _MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr = mem, mem.ptr + offset


class _ExternalStream:
    device_id = -1

    def __init__(self, ptr):
        self.ptr = ptr

    def begin_capture(self):
        cudart.begin_capture(self.ptr, 2)  # In relaxed mode.

    def end_capture(self):
        return cudart.end_capture(self.ptr)

    def __enter__(self):
        self.scope = cudart.using(cupy_stream=self)
        self.scope.__enter__()
        return self

    def __exit__(self, *raised):
        vars(self).pop("scope").__exit__(*raised)


class _Stream:
    __enter__, __exit__ = _ExternalStream.__enter__, _ExternalStream.__exit__
    begin_capture, end_capture = _ExternalStream.begin_capture, _ExternalStream.end_capture
    device_id = -1

    def __init__(self, null=False, ptds=False):
        self.ptr = 0 if null else 2 if ptds else cudart.create_stream()

    def __del__(self, call=cudart.call):
        if self.ptr > 2:
            call("cuStreamDestroy_v2", self.ptr)


class _MemoryPool:
    """An empty one."""

    limit = 0

    def used_bytes(self):
        return 0

    free_bytes = used_bytes

    def free_all_blocks(self, stream=None):
        pass

    def set_limit(self, size=None, fraction=None):
        self.limit = size

    def get_limit(self):
        return self.limit


_default_memory_pool = _MemoryPool()


def get_default_memory_pool():
    return _default_memory_pool


class ndarray:
    def __init__(self, nbytes):
        self.data = cuda.allocator(nbytes)
        self.address = self.data.ptr


cuda = SimpleNamespace(
    ExternalStream=_ExternalStream,
    MemoryPointer=_MemoryPointer,
    Stream=_Stream,
    UnownedMemory=_UnownedMemory,
    get_current_stream=lambda _: getattr(cudart.local, "cupy_stream", None) or _Stream(null=True),
    memory=SimpleNamespace(OutOfMemoryError=_OutOfMemoryError),
    runtime=SimpleNamespace(getDevice=cudart.device),
    set_allocator=lambda allocator: setattr(cuda, "allocator", allocator),
)
