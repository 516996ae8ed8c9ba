"""A copy's host object is free as soon as PyOpenCL says that the copy has finished."""

import mmap

import numpy as np
import pytest
import rig
import signals

cl = pytest.importorskip("pyopencl", reason="PyOpenCL's copies: PyOpenCL is not installed")
import pyopencl.array  # noqa: E402, F401
from gpu_tether.pyopencl import enqueue_copy  # noqa: E402

pytestmark = pytest.mark.usefixtures("pocl")


def spin(status):
    while status() != cl.command_execution_status.COMPLETE:
        pass


WAYS = {
    "wait": lambda array, done: done.wait(),
    "status": lambda array, done: spin(lambda: done.command_execution_status),
    "info": lambda array, done: spin(lambda: done.get_info(cl.event_info.COMMAND_EXECUTION_STATUS)),
    "wait_for_events": lambda array, done: cl.wait_for_events([done]),
    "later event": lambda array, done: cl.enqueue_marker(array.queue).wait(),
    "queue": lambda array, done: array.queue.finish(),
    "array": lambda array, done: array.finish(),
    "get": lambda array, done: array.get(),
    "map": lambda array, done: array.map_to_host(),
}


@pytest.mark.parametrize("is_upload", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_a_mapping_can_be_closed_once_its_copy_is_known_to_be_done(way, is_upload):
    queue = cl.CommandQueue(rig.pyopencl_context())
    array = cl.array.empty(queue, 64, np.uint8)
    for _ in range(20):
        mapping, gate = mmap.mmap(-1, 64), cl.UserEvent(queue.context)
        sides = (array, mapping) if is_upload else (mapping, array)
        done = enqueue_copy(queue, *sides, wait_for=[gate])
        assert done.command_execution_status != cl.command_execution_status.COMPLETE
        with pytest.raises(BufferError):
            mapping.close()
        gate.set_status(cl.command_execution_status.COMPLETE)
        WAYS[way](array, done)
        mapping.close()


def test_a_copy_and_its_wait_can_be_interrupted_anywhere():
    queue = cl.CommandQueue(rig.pyopencl_context())
    array = cl.array.empty(queue, 64, np.uint8)
    enqueue_copy(queue, array, bytes(64))
    for press in signals.everywhere():
        mapping = mmap.mmap(-1, 64)
        press(lambda host: enqueue_copy(queue, array, host).wait(), mapping)
        enqueue_copy(queue, array, bytes(range(64)))
        assert array.get().tolist() == list(range(64))
        press.forget()
        mapping.close()
