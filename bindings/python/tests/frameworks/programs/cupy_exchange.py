"""CuPy's arrays to and from a queue of ours, on the default stream and on a side stream."""

import cupy
import exchanges
from rig import program

from .cupy_arrays import full, new_stream, read

TAKERS = [cupy.from_dlpack, cupy.asarray]


def streams():
    for stream in cupy.cuda.Stream.null, new_stream():
        with stream:
            yield stream


def fill(array, byte):
    array.data.memset_async(byte, array.nbytes)


@program()
def an_array_follows_our_work():
    for _ in streams():
        for take in TAKERS:
            exchanges.give(take, read)


@program()
def our_work_follows_an_arrays():
    for stream in streams():
        for method in "from_dlpack", "from_cuda_array":
            array = full(exchanges.SIZE, 1)
            stream.synchronize()
            exchanges.take(method, array, stream.ptr, fill)


@program()
def dropped_arrays_come_back():
    for _ in streams():
        for take in TAKERS:
            exchanges.drop_many(take)
