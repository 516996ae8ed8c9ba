"""Tensors to and from a queue of ours, on the default stream and on a side stream."""

import exchanges
import torch
from rig import MIB, expect, on_thread, program
from tensors import fill, full, read

TAKERS = [torch.from_dlpack, lambda export: torch.as_tensor(export, device="cuda")]


def streams():
    for stream in torch.cuda.default_stream(), torch.cuda.Stream():
        with torch.cuda.stream(stream):
            yield stream


@program()
def a_tensor_follows_our_work():
    for _ in streams():
        for take in TAKERS:
            exchanges.give(take, read)


@program()
def our_work_follows_a_tensors():
    for stream in streams():
        for method in "from_dlpack", "from_cuda_array":
            tensor = full(exchanges.SIZE, 1)
            stream.synchronize()
            exchanges.take(method, tensor, stream.cuda_stream, fill)


@program()
def dropped_tensors_come_back():
    for _ in streams():
        for take in TAKERS:
            exchanges.drop_many(take)


@program()
def exports_on_another_thread_leave_a_capture_alone():
    queue, graph = exchanges.new_queue(), torch.cuda.CUDAGraph()
    source, target = full(exchanges.SIZE, 1), full(exchanges.SIZE, 0)

    def export():
        for _ in range(3):
            TAKERS[1](queue.export(queue.alloc(64 * MIB)))

    export()
    with torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"):
        target.copy_(source)
        on_thread(export)
    graph.replay()
    expect("the graph's bytes", read(target), 1)
