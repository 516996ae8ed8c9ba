"""PyTorch and CuPy in one pool on a GPU. `frameworks.py` starts it, and an exception fails it."""

import cupy
import gpu_tether
import torch

# Two of these do not fit the budget, so each must take the memory of the one before.
WORDS = 1 << 27
BUDGET = 6 * WORDS


def require(condition, what):
    if not condition:
        raise SystemExit(f"not true: {what}")
    print(f"  {what}")


def ends(values):
    return int(values[0]), int(values[-1])


def tensor_of(value):
    return torch.full([WORDS], value, dtype=torch.int32, device="cuda")


def array_of(value):
    return cupy.full(WORDS, value, cupy.int32)


def runs_out(allocate, error_class):
    try:
        allocate(0)
    except error_class:
        return True
    return False


def main():
    gpu_tether.torch.install(budget=BUDGET)
    gpu_tether.cupy.install()
    stats = gpu_tether.torch.stats

    tensor = tensor_of(1)
    address, calls = tensor.data_ptr(), stats().driver_memory_calls
    del tensor
    array = array_of(2)
    require(array.data.ptr == address and ends(array) == (2, 2), "CuPy reuses a tensor's memory")
    require(runs_out(tensor_of, torch.OutOfMemoryError), "PyTorch raises its OutOfMemoryError")
    del array
    tensor = tensor_of(3)
    require(tensor.data_ptr() == address and ends(tensor) == (3, 3), "PyTorch reuses an array's")
    require(runs_out(array_of, cupy.cuda.memory.OutOfMemoryError), "CuPy raises its own")
    print(f"  that took {stats().driver_memory_calls - calls} memory calls to the driver")

    # The read is still waiting when another stream runs short, and needs that memory.
    torch.cuda._sleep(1 << 28)
    first = tensor[:4].clone()
    del tensor
    with cupy.cuda.Stream(non_blocking=True):
        array = array_of(4)
        require(ends(array) == (4, 4), "another stream takes memory that has a pending read")
    require(ends(first) == (3, 3), "and the read sees what was there before")

    del array, first
    torch.cuda.empty_cache()
    require(stats().reserved_bytes == 0, "empty_cache gives all of it back")


if __name__ == "__main__":
    main()
