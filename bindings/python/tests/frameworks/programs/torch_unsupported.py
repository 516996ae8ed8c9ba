"""What needs a C++ allocator class. Ours must say so by name, and give the way round."""

import rig
import torch
from rig import MIB, expect, expect_refusal, program
from tensors import full, read


def still_allocates():
    torch.cuda.empty_cache()
    expect("a tensor afterwards", read(full(MIB, 1)), 1)


def turn_benchmark_on():
    """cuDNN cannot start on the stand-in, so no convolution follows."""
    torch.backends.cudnn.benchmark = True


@program(devices=[1])
def cudnn_benchmark():
    expect_refusal(turn_benchmark_on, "leave it off")
    expect_refusal(torch.backends.cudnn.flags(benchmark=True)(lambda: None), "leave it off")
    torch.backends.cudnn.benchmark = False
    still_allocates()


@program(devices=[1], installs=True)
def cudnn_benchmark_before_install(install):
    turn_benchmark_on()
    expect_refusal(install, "leave it off")
    torch.backends.cudnn.benchmark = False
    install()
    still_allocates()


@program(devices=[1])
def mem_pool():
    def use():
        with torch.cuda.use_mem_pool(torch.cuda.MemPool()):
            full(MIB, 1)

    expect_refusal(use, "graph_pool_handle")
    still_allocates()


@program(devices=[1])
def the_graphs_of_torch_compile():
    """This backend has the graphs of `mode="reduce-overhead"`, and needs no kernel compiled."""

    def use():
        compiled = torch.compile(lambda tensor: tensor.clone(), backend="cudagraphs")
        for byte in range(4):
            compiled(full(MIB, byte))
        assert rig.runtime.standInCalls(b"cuGraphLaunch") > 0

    expect_refusal(use, "torch.cuda.graph")
    still_allocates()
