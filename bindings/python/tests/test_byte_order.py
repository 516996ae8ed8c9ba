"""Elements are in the native byte order on the device, whatever they are on the host."""

import ctypes

import numpy as np
import pytest
import rig
from numpy.testing import assert_array_equal

OTHER = np.dtype("i4").newbyteorder()
DTYPES = [
    OTHER,
    np.dtype("c8").newbyteorder(),
    np.dtype([("a", OTHER), ("b", "f4")]),
    np.dtype([("a", OTHER, (2,))]),
]


def bytes_of(queue, buffer):
    return queue.download(buffer.view(0)).wait().tobytes()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_way_in_gives_native_elements_and_the_same_array_back(dtype):
    queue, native = rig.open_context("mock").queue(), dtype.newbyteorder("=")
    sent = np.asfortranarray(np.arange(1, 7).reshape(2, 3).astype(dtype))
    buffer = queue.upload(sent)
    assert bytes_of(queue, buffer) == sent.astype(native).tobytes("F")
    assert_array_equal(queue.download(buffer).wait(), sent, strict=True)
    assert_array_equal(queue.download(buffer, native).wait(), sent.astype(native), strict=True)

    row = sent[0].copy()
    for target in queue.empty(3, dtype), queue.empty(3, native):
        queue.upload_into(row, target)
        assert bytes_of(queue, target) == row.astype(native).tobytes()
        queue.fill(target, row[1])
        assert bytes_of(queue, target) == row[1:2].astype(native).tobytes() * 3
        queue.copy(queue.upload(row), target)
        assert bytes_of(queue, target) == row.astype(native).tobytes()
    assert_array_equal(queue.download(target, dtype).wait(), row, strict=True)


def test_a_buffer_of_another_library_is_converted_too(queue):
    swapped = (ctypes.c_int32.__ctype_be__ * 2)(1, 2)
    assert bytes_of(queue, queue.upload(swapped)) == np.int32([1, 2]).tobytes()


def test_bytes_are_not_guessed_to_be_in_either_order(queue):
    for buffer in queue.alloc(8), queue.upload(bytes(8)), queue.empty(2, "f4"):
        with pytest.raises(ValueError, match="native byte order"):
            queue.download(buffer, OTHER)
    typed = queue.empty(2, OTHER)
    for call, *arguments in [
        (queue.upload_into, bytes(8), typed),
        (queue.upload_into, np.zeros(2, OTHER), queue.alloc(8)),
        (queue.fill, typed, b"abcd"),
        (queue.copy, queue.alloc(8), typed),
        (queue.copy, typed, queue.alloc(8)),
    ]:
        with pytest.raises(ValueError, match="native byte order"):
            call(*arguments)


@pytest.mark.parametrize("element", [np.dtype("i4"), OTHER])
def test_elements_that_are_arrays_add_their_dimension_once(queue, element):
    buffer = queue.empty(4, (element, 3))
    queue.fill(buffer.view(0), np.int32(7))
    assert_array_equal(queue.download(buffer).wait(), np.full((4, 3), 7, element), strict=True)


def test_a_kernel_reads_and_writes_the_values(pocl):
    context = rig.open_context(pocl)
    source = """
        typedef struct { int by; } Step;
        kernel void add(global const int *from, global int *to, Step step) {
            to[get_global_id(0)] = from[get_global_id(0)] + step.by;
        }"""
    queue, kernel = context.queue(), context.module(source).kernel("add")
    result, step = queue.empty(2, OTHER), np.array([(1,)], [("by", OTHER)])[0]
    queue.launch(kernel, 2, queue.upload(np.array([255, 256], OTHER)), result, step)
    assert queue.download(result).wait().tolist() == [256, 257]
