"""What can happen only once in a process. Each scene ends by printing its name."""

import atexit
import gc
import os
import sys

import cudart
import torch

MIB = 1 << 20


def failure_of(call, *arguments):
    try:
        call(*arguments)
    except RuntimeError as error:
        return f"{type(error).__name__}: {error}"
    raise AssertionError("it did not fail")


def in_child(scene):
    if (child := os.fork()) == 0:
        status = 1
        try:
            scene()
            status = 0
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0


def fork_first():
    """A child that is forked between `install` and the first tensor has all of it, garbage too."""

    def scene():
        garbage = [torch.Tensor(6 * MIB)]
        garbage.append(garbage)
        del garbage
        assert torch.Tensor(6 * MIB).address

    gc.disable()
    in_child(scene)


def kind_of_memory():
    """Pages are mapped for one device, so they are the default only where there is no other."""

    def scene(visible, expected, **options):
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        gpu_tether.cupy.install(**options)
        assert torch.Tensor(MIB).address
        calls = cudart.library().standInCalls
        assert (calls(b"cuMemAlloc_v2") > 0, calls(b"cuMemCreate") > 0) == expected

    in_child(lambda: scene("0", (False, True)))
    in_child(lambda: scene("0,1", (True, False)))
    in_child(lambda: scene("0", (True, False), plain_allocations=True))


def nccl():
    """Its registration is off, unless the user has a setting or there will be no pages."""
    assert os.environ.pop("NCCL_GRAPH_REGISTER") == "0"

    def scene():
        gpu_tether.torch.install(plain_allocations=True)
        assert "NCCL_GRAPH_REGISTER" not in os.environ

    in_child(scene)
    os.environ["NCCL_GRAPH_REGISTER"] = "1"
    gpu_tether.torch.install()
    assert os.environ["NCCL_GRAPH_REGISTER"] == "1"


def fork_later():
    tensors = [torch.Tensor(MIB)]

    def scene():
        tensors.pop().record_stream(torch.cuda.ExternalStream(0))
        torch.cuda.empty_cache()
        assert "forked child" in failure_of(torch.Tensor, MIB)

    in_child(scene)
    cudart.fill(tensors[0].address, 1, 0)
    assert cudart.read(tensors[0].address) == 1


def device_failure():
    tensor = torch.Tensor(MIB)
    cudart.library().standInFailNext(b"cuMemAlloc_v2", 700)
    assert failure_of(torch.Tensor, 4 * MIB).startswith("RuntimeError")
    assert "the device has failed" in failure_of(torch.Tensor, MIB)
    del tensor


def after_exit(tensors):
    tensors.clear()
    assert torch.Tensor(MIB).address
    print("exit")


if __name__ == "__main__":
    torch.load(sys.argv[1])
    # This handler is older than any that the package could register.
    atexit.register(after_exit, kept := [])
    import gpu_tether

    os.environ.pop("NCCL_GRAPH_REGISTER", None)
    gpu_tether.torch.install(budget=8 * MIB)
    for scene in fork_first, kind_of_memory, nccl, fork_later:
        scene()
        print(scene.__name__)
    kept.append(torch.Tensor(MIB))
    with cudart.using(device=1):
        device_failure()
    print("device_failure")
