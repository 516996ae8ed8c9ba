"""What the frameworks do through the CUDA runtime, done on the stand-in for libcuda."""

import contextlib
import ctypes
import functools
import threading
from ctypes import byref, c_size_t, c_uint32

local = threading.local()


@functools.cache
def library():
    # Only the stand-in has this function, so a real driver is never used by mistake.
    driver = ctypes.CDLL("libcuda.so")
    driver.standInViolations.restype = driver.standInCalls.restype = c_size_t
    assert driver.cuInit(0) == 0
    return driver


def raw(name, *arguments):
    words = [c_size_t(it) if isinstance(it, int) else it for it in arguments]
    code = getattr(library(), name)(*words)
    assert code == 0, f"{name} returned {code}"


def output(function, name, *arguments):
    result = c_size_t()
    function(name, byref(result), *arguments)
    return result.value


@functools.cache
def primary_context(number):
    return output(raw, "cuDevicePrimaryCtxRetain", number)


def device():
    return getattr(local, "device", 0)


def call(name, *arguments):
    raw("cuCtxPushCurrent_v2", primary_context(device()))
    try:
        raw(name, *arguments)
    finally:
        output(raw, "cuCtxPopCurrent_v2")


@contextlib.contextmanager
def using(**settings):
    before = dict(vars(local))
    vars(local).update(settings)
    try:
        yield
    finally:
        vars(local).clear()
        vars(local).update(before)


def device_count():
    return output(raw, "cuDeviceGetCount")


def capture_id(stream):
    """Zero outside a capture."""
    status, number = c_uint32(), c_size_t()
    call("cuStreamGetCaptureInfo_v2", stream, byref(status), byref(number), 0, 0, 0)
    return number.value if status.value == 1 else 0


def begin_capture(stream, mode):
    call("cuStreamBeginCapture_v2", stream, mode)


def end_capture(stream):
    """Returns the executable graph."""
    captured = c_size_t()
    call("cuStreamEndCapture", stream, byref(captured))
    executable = output(call, "cuGraphInstantiateWithFlags", captured, 0)
    call("cuGraphDestroy", captured)
    return executable


def create_stream():
    return output(call, "cuStreamCreate", 1)


@contextlib.contextmanager
def held(stream):
    """Keeps what is enqueued from here on pending, until the block ends."""
    gate = c_size_t()
    call("standInHold", stream, byref(gate))
    try:
        yield
    finally:
        call("standInOpen", gate)


def fill(address, word, stream):
    call("cuMemsetD32Async", address, word, 1, stream)


def copy(target, source, stream):
    call("cuMemcpyDtoDAsync_v2", target, source, 4, stream)


def read(address):
    word = c_uint32()
    call("cuCtxSynchronize")
    call("cuMemcpyDtoH_v2", byref(word), address, 4)
    return word.value


def violations():
    text = ctypes.create_string_buffer(1 << 14)
    library().standInViolations(text, c_size_t(len(text)))
    return text.value.decode()
