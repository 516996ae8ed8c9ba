"""Tensors to and from a queue of ours, on the default stream and on a side stream."""

import exchanges
import torch
from rig import program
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
