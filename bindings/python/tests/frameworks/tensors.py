"""Tensors of bytes. No kernel runs, so they are filled by the runtime and moved by plain copies."""

import rig
import torch


def empty(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def fill(tensor, byte):
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    with torch.cuda.device(tensor.device):
        rig.call("cudaMemsetAsync", tensor.data_ptr(), byte, tensor.numel(), stream)
    return tensor


def full(size, byte, device="cuda"):
    return fill(empty(size, device), byte)


def read(tensor):
    """Waits for the current stream alone."""
    return rig.uniform(tensor.cpu().numpy())


def held(stream, **options):
    return rig.held(stream.cuda_stream, **options)


def scribble(size, stream=None):
    """Overwrites whatever memory of this size a stream is given, and waits for that."""
    with torch.cuda.stream(stream):
        tensors = [full(size, 0xEE) for _ in range(3)]
        torch.cuda.current_stream().synchronize()
    return tensors
