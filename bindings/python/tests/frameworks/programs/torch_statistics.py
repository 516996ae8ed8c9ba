"""What PyTorch documents about its figures. How much an allocator rounds or caches is left open."""

import re

import rig
import torch
from rig import MEMORY, MIB, error_of, expect, expect_between, program
from tensors import empty, full, held, read
from torch import accelerator, cuda

ROUNDING = 2 * MIB


def follow_tensors(api):
    first, second = empty(30 * MIB), empty(50 * MIB + 1)
    expect_between("allocated", both := api.memory_allocated(), 80 * MIB + 1, 80 * MIB + ROUNDING)
    expect_between("reserved", reserved := api.memory_reserved(), both, MEMORY)
    expect("reserved and free", reserved + rig.free_bytes(), MEMORY)
    del second
    expect_between("after a drop", one := api.memory_allocated(), 30 * MIB, 30 * MIB + ROUNDING)
    expect("the peak", api.max_memory_allocated() - both, 0)
    expect("reserved after a drop", api.memory_reserved() - reserved, 0)

    api.empty_cache()
    expect_between("reserved with no cache", left := api.memory_reserved(), one, 50 * MIB)
    expect("reserved and free", left + rig.free_bytes(), MEMORY)
    expect("the peak of reserved", api.max_memory_reserved() - reserved, 0)
    api.reset_peak_memory_stats()
    peaks = api.max_memory_allocated() - one, api.max_memory_reserved() - left
    expect("the peaks after a reset", peaks, (0, 0))
    empty(10 * MIB)
    expect_between("the next peak", api.max_memory_allocated() - one, 10 * MIB, 10 * MIB + ROUNDING)

    del first
    api.empty_cache()
    expect("at the end", (api.memory_allocated(), api.memory_reserved()), (0, 0))


@program()
def allocated_reserved_and_their_peaks():
    follow_tensors(cuda)


@program()
def the_same_through_torch_accelerator():
    follow_tensors(accelerator)
    expect("free and total", accelerator.get_memory_info(), (MEMORY, MEMORY))


def count(api):
    def figures(name):
        stats = api.memory_stats()
        return [stats[f"{name}.{it}"] for it in ("current", "peak", "allocated", "freed")]

    tensors = [empty(1024), empty(2048), empty(20 * MIB)]
    del tensors[0]
    expect("allocations", figures("allocation.all"), [2, 3, 3, 1])
    expect("small ones", figures("allocation.small_pool"), [1, 2, 2, 1])
    expect("large ones", figures("allocation.large_pool"), [1, 1, 1, 0])
    now, most = 20 * MIB + 2048, 20 * MIB + 3072
    expect("requested bytes", figures("requested_bytes.all"), [now, most, most, 1024])
    for name in "allocated_bytes", "reserved_bytes", "active_bytes", "active":
        current, peak, gained, lost = figures(f"{name}.all")
        expect(f"{name} adds up", 0 < current == gained - lost <= peak, True)
        pools = figures(f"{name}.small_pool")[0] + figures(f"{name}.large_pool")[0]
        expect(f"{name} of both pools", pools - current, 0)
    error_of(empty, 2 * MEMORY)
    expect("failures", api.memory_stats()["num_ooms"], 1)

    api.reset_accumulated_memory_stats()
    expect("allocations after a reset", figures("allocation.all"), [2, 3, 0, 0])
    expect("failures after a reset", api.memory_stats()["num_ooms"], 0)
    documented = re.findall(r'``"(\w+)', api.memory_stats.__doc__)
    assert "reserved_bytes" in documented
    for key, value in api.memory_stats().items():
        if key.partition(".")[0] in documented:
            rig.note(key, type(value).__name__)


@program()
def memory_stats_counts():
    count(cuda)
    nested = cuda.memory_stats_as_nested_dict()
    expect("nested", nested["allocation"]["all"]["peak"], 3)


@program()
def memory_stats_of_torch_accelerator_counts():
    count(accelerator)


@program()
def a_dropped_tensor_is_active_while_a_recorded_stream_has_it():
    tensor, side = empty(20 * MIB), cuda.Stream()
    with held(side):
        tensor.record_stream(side)
        del tensor
        stats = cuda.memory_stats()
    expect("allocated", stats["allocated_bytes.all.current"], 0)
    expect("active", stats["active_bytes.all.current"], 20 * MIB)


@program()
def a_graphs_memory_counts():
    with cuda.graph(graph := cuda.CUDAGraph()):
        full(100 * MIB, 1)
        result = full(100 * MIB, 2)
    expect_between("allocated", cuda.memory_allocated(), 100 * MIB, 100 * MIB + ROUNDING)
    del result
    cuda.empty_cache()
    expect_between("allocated after the drop", cuda.memory_allocated(), 0, ROUNDING)
    expect_between("reserved", cuda.memory_reserved(), 100 * MIB, 150 * MIB)
    del graph
    cuda.empty_cache()
    expect_between("reserved with no graph", cuda.memory_reserved(), 0, ROUNDING)


@program(installs=True)
def figures_can_be_asked_for_at_any_time(install):
    from torch.cuda import max_memory_allocated, memory_reserved

    install()
    expect("before CUDA starts", (cuda.memory_stats(), cuda.memory_allocated()), ({}, 0))
    expect("of torch.accelerator", accelerator.memory_allocated(), 0)
    cuda.empty_cache(), accelerator.empty_cache()
    expect("CUDA has started", cuda.is_initialized(), False)
    cuda.init()
    cuda.reset_peak_memory_stats()
    expect("before the first tensor", (memory_reserved(), max_memory_allocated()), (0, 0))
    empty(20 * MIB)
    expect("through a name that was imported early", max_memory_allocated(), 20 * MIB)
    expect("for a device that is not there", error_of(cuda.memory_allocated, 5), "RuntimeError")


@program()
def memory_summary_has_its_table():
    tensor = empty(20 * MIB)
    for abbreviated in False, True:
        summary = cuda.memory_summary(abbreviated=abbreviated)
        rig.note("its rows", [it.split("|")[1].strip() for it in summary.splitlines()])
        figure = re.search(r"Allocated memory *\| *(\d+ \w+)", summary)[1]
        expect("allocated", figure, f"{len(tensor) >> 10} KiB")


@program()
def a_fraction_limits_the_process():
    limit = cuda.set_per_process_memory_fraction
    expect("at first", cuda.get_per_process_memory_fraction(), 1.0)
    limit(0.5)
    expect("the fraction", cuda.get_per_process_memory_fraction(), 0.5)
    kept = full(MEMORY * 49 // 100, 1)
    expect("beyond it", error_of(empty, MEMORY // 20), "OutOfMemoryError")
    limit(0.25)
    expect("beyond a lower one", error_of(empty, MEMORY // 20), "OutOfMemoryError")
    expect("what was kept", read(kept[-MIB:]), 1)
    limit(1.0)
    expect("once it is lifted", error_of(empty, MEMORY // 3), None)
    del kept
    limit(0.5)
    with cuda.stream(cuda.Stream()):
        expect("in place of the cache", error_of(empty, MEMORY * 45 // 100), None)
    expect_between("reserved", cuda.memory_reserved(), 0, MEMORY // 2)
    errors = [error_of(limit, it) for it in (1, -0.1, 1.1)]
    expect("bad fractions", errors, ["TypeError", "ValueError", "ValueError"])
    cuda.empty_cache()
    limit(0.0)
    expect("with none", error_of(empty, 1), "OutOfMemoryError")


@program(devices=[2])
def each_device_has_its_figures_and_its_fraction():
    tensors = [empty(20 * MIB, "cuda:0"), empty(40 * MIB, "cuda:1")]
    for api in cuda, accelerator:
        names = [0, 1, "cuda:1", tensors[1].device, None]
        expect("allocated", [api.memory_allocated(it) // MIB for it in names], [20, 40, 40, 40, 20])
    tensors.clear()
    cuda.reset_peak_memory_stats(1)
    expect("peaks", [cuda.max_memory_allocated(it) // MIB for it in (0, 1)], [20, 0])
    cuda.set_per_process_memory_fraction(0.25, 1)
    errors = [error_of(empty, MEMORY // 2, torch.device("cuda", it)) for it in (0, 1)]
    expect("errors", errors, [None, "OutOfMemoryError"])
    cuda.empty_cache()
    expect("reserved", [cuda.memory_reserved(it) for it in (0, 1)], [0, 0])
