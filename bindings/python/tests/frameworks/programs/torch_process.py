"""Exit and fork. Every program ends with a whole exit, and these leave it something to do."""

import atexit
import ctypes
import io
import os
import sys

import rig
import torch
from rig import MIB, SIZES, expect, program
from tensors import full, read


@program(installs=True)
def an_older_exit_handler_saves_a_checkpoint(install):
    def save():
        torch.save(weights.clone(), file := io.BytesIO())
        file.seek(0)
        expect("the checkpoint", read(torch.load(file)), 1)
        torch.cuda.empty_cache()
        expect("a new stream's tensor", read_on_a_new_stream(), 2)

    assert "gpu_tether" not in sys.modules
    atexit.register(save)
    install()
    weights = full(48 * MIB, 1)


def read_on_a_new_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        return read(full(3 * MIB, 2))


@program(installs=True)
def an_older_exit_handler_is_the_first_to_allocate(install):
    atexit.register(lambda: expect("its tensor", read_on_a_new_stream(), 2))
    install()


@program()
def exit_waits_for_no_stream():
    side, source = torch.cuda.Stream(), full(MIB, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = source.clone()
    rig.hold(side.cuda_stream)
    with torch.cuda.stream(side):
        graph.replay()
        tensors = [full(size, 1) for size in SIZES]
    source.record_stream(side)
    # The interpreter drops these as it ends.
    sys.modules["__main__"].kept = graph, source, result, tensors[1:]
    expect("the stream is done", side.query(), False)


@program(devices=[1])
def a_copy_that_the_substitute_lacks_fails():
    source, target = full(MIB, 1), full(MIB, 2)
    copy = ctypes.CDLL("libcudart.so.13").cudaMemcpy2D
    words = target.data_ptr(), 1024, source.data_ptr(), 1024, 1024, 1024, 3
    expect("it succeeded", copy(*map(ctypes.c_size_t, words)) == 0, False)


def in_child(body):
    if (child := os.fork()) == 0:
        try:
            body()
        finally:
            os._exit(0)
    expect("the child's status", os.waitpid(child, 0)[1], 0)


@program()
def a_child_forked_before_cuda_starts_uses_it():
    in_child(lambda: expect("the child's tensor", read(full(MIB, 1)), 1))
    expect("the parent's", read(full(MIB, 2)), 2)


@program()
def a_child_forked_later_drops_what_it_inherited():
    """As a data loader's worker does when it collects garbage."""
    tensors = [full(size, 1) for size in SIZES]
    in_child(tensors.clear)
    expect("the parent's tensors", [read(it) for it in tensors], [1, 1, 1])
