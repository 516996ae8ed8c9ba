"""Kernels, and work that is enqueued through raw handles."""

import ctypes

import gpu_tether
import numpy as np
import pytest
import rig
from gpu_tether import Local, ReadOnly

SOURCE = """
kernel void reverse_groups(global const int *input, global int *output, local int *group, int add) {
    size_t mine = get_local_id(0);
    group[mine] = input[get_global_id(0)];
    barrier(CLK_LOCAL_MEM_FENCE);
    output[get_global_id(0)] = group[get_local_size(0) - 1 - mine] + add * FACTOR;
}
"""


@pytest.fixture
def opencl_queue(pocl):
    return rig.open_context(pocl).queue()


@pytest.fixture
def kernel(opencl_queue):
    return opencl_queue.context.module(SOURCE, "-DFACTOR=10").kernel("reverse_groups")


def test_a_kernel_follows_the_upload_on_another_queue(opencl_queue, kernel):
    producer, queue = opencl_queue.context.queue(), opencl_queue
    output = queue.empty(4, np.int32)
    with rig.hold(producer):
        source = ReadOnly(producer.upload(np.arange(4, dtype=np.int32)))
        launched = queue.launch(kernel, 4, source, output, Local(8), np.int32(1), group=2)
        del source
        assert not launched.poll()
    assert producer.download(output).wait().tolist() == [11, 10, 13, 12]


def test_a_bad_launch_is_refused(opencl_queue, kernel):
    queue, buffer = opencl_queue, opencl_queue.alloc(16)
    with pytest.raises(TypeError, match="int32"):
        queue.launch(kernel, 4, buffer, buffer, Local(16), 1)
    with pytest.raises(ValueError, match="argument"):
        queue.launch(kernel, 4, buffer)
    with pytest.raises(ValueError, match="dimensions"):
        queue.launch(kernel, (1, 1, 1, 1))


def test_dtypes_are_checked_against_the_parameters(opencl_queue):
    queue = opencl_queue
    source = "kernel void scale(global float2 *y, float2 a) { y[0] *= a; }"
    scale = queue.context.module(source).kernel("scale")
    pair, wide = queue.upload(np.ones(2, np.float32)), queue.upload(np.ones(1, np.float64))
    factor = np.complex64(2 + 3j)
    with pytest.raises(ValueError, match=r"0 takes `float2\*`, but got a buffer of float64"):
        queue.launch(scale, 1, wide, factor)
    with pytest.raises(ValueError, match=r"0 takes .* float64"):
        queue.launch(scale, 1, ReadOnly(wide), factor)
    with pytest.raises(ValueError, match="1 takes `float2`, but got int64"):
        queue.launch(scale, 1, pair, np.int64(1))
    with pytest.raises(ValueError, match="1 takes `float2`, but got 4 bytes"):
        queue.launch(scale, 1, pair, np.float32(1))

    queue.launch(scale, 1, pair, factor)
    queue.launch(scale, 1, pair.view(0), factor.tobytes())
    assert queue.download(pair).wait().tolist() == [4, 9]
    for dtype in np.complex64, np.uint8, "2f4", [("x", "f4"), ("y", "f4")]:
        queue.launch(scale, 1, queue.empty(8, dtype), factor).wait()


@pytest.mark.parametrize(
    ("items", "group", "dimensions"),
    [(1, None, 1), ((1, 1), None, 2), ((1, 1), 1, 2), (1, (1, 1, 1), 3)],
)
def test_a_launch_keeps_its_dimensions(opencl_queue, items, group, dimensions):
    source = "kernel void count(global int *y) { y[0] = get_work_dim(); }"
    count, answer = opencl_queue.context.module(source).kernel("count"), opencl_queue.empty(1, "i4")
    opencl_queue.launch(count, items, answer, group=group)
    assert opencl_queue.download(answer).wait().tolist() == [dimensions]


def test_a_failed_build_carries_the_log(opencl_queue):
    with pytest.raises(gpu_tether.DriverError, match="FACTOR") as raised:
        opencl_queue.context.module(SOURCE)
    assert (raised.value.call, raised.value.code) == ("clBuildProgram", -11)


def test_a_foreign_call_is_ordered_by_its_claims(opencl_queue):
    queue, other = opencl_queue, opencl_queue.context.queue()
    with rig.hold(other):
        buffer = other.upload(b"........")
        with queue.begin() as submission:
            place, star = submission.writes(buffer.view(2, 4)), ctypes.c_char_p(b"*")
            where = place.memory, star, 1, place.offset, 4
            rig.call_opencl("clEnqueueFillBuffer", submission.raw_queue, *where, 0, None, None)
        assert not submission.commit().poll()
    assert bytes(other.download(buffer).wait()) == b"..****.."


@pytest.mark.usefixtures("opencl_queue")
def test_a_watched_foreign_command_that_fails_fails_its_wait():
    for device in range(len(gpu_tether.devices("opencl"))):
        queue, event = gpu_tether.Context("opencl", device).queue(), ctypes.c_void_p()
        create, buffer = rig.opencl().clCreateUserEvent, queue.upload(b"....")
        create.restype = ctypes.c_void_p
        # PoCL 3.1 aborts if the upload ends just as the gate fails.
        queue.event().wait()
        gate = ctypes.c_void_p(create(ctypes.c_void_p(queue.context.raw), None))
        with queue.begin() as submission:
            place, star = submission.writes(buffer), ctypes.c_char_p(b"*")
            where = submission.raw_queue, place.memory, star, 1, place.offset, 4
            events = 1, ctypes.byref(gate), ctypes.byref(event)
            rig.call_opencl("clEnqueueFillBuffer", *where, *events)
            with pytest.raises(ValueError, match="null"):
                submission.watch(0)
            submission.watch(event.value)
            rig.call_opencl("clSetUserEventStatus", gate, ctypes.c_int(-5))
        with pytest.raises(gpu_tether.DeviceFailedError):
            submission.commit().wait()


def test_an_open_submission_excludes_conflicting_uses(queue):
    buffer = queue.alloc(4)
    with queue.begin() as submission:
        submission.reads(buffer)
        with pytest.raises(gpu_tether.InUseError):
            queue.fill(buffer, 0)
    with pytest.raises(ValueError, match="committed"):
        submission.reads(buffer)
    queue.fill(buffer, 0).wait()


def test_a_dropped_submission_is_committed(context):
    queue = context.queue()
    queue.begin().writes(queue.alloc(4))
    del queue
    assert context.close().released
