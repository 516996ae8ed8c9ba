"""A graph's memory is its pool's, until the last graph of that pool is gone."""

import rig
import torch
from rig import MEMORY, MIB, SIZES, expect, expect_between, program
from tensors import empty, fill, full, held, read, scribble
from torch.cuda import CUDAGraph, Stream, current_stream, empty_cache, stream, synchronize


def copier(source, scratch=0, **options):
    """Captures a copy of `source` by way of dropped memory. Gives the graph and the copy."""
    with torch.cuda.graph(graph := CUDAGraph(), **options):
        between = full(max(scratch, len(source)), 0xDD)[-len(source) :].copy_(source)
        result = between.clone()
        del between
    return graph, result


def replay(graph, source, result, byte):
    fill(source, byte)
    graph.replay()
    expect(f"a replay on {len(source)} bytes", read(result), byte)


@program()
def replays_leave_other_tensors_alone():
    side = Stream()
    for size in SIZES:
        graph, result = copier(source := empty(size), stream=side)
        for byte in 1, 2:
            others = scribble(size, side) + scribble(size)
            replay(graph, source, result, byte)
            expect("the others", {read(it) for it in others}, {0xEE})
            del others
            empty_cache()


def delete_one_of_two(doomed, pool):
    for size in SIZES:
        source = empty(size)
        graphs = [copier(source, pool=(handle := pool()))]
        graphs.append(copier(source, pool=handle or graphs[0][0].pool()))
        for graph, result in graphs:
            replay(graph, source, result, 1)
        del graph, result, graphs[doomed]
        empty_cache()
        others = scribble(size)
        replay(graphs[0][0], source, graphs[0][1], 2)
        expect("the others", {read(it) for it in others}, {0xEE})


@program()
def a_shared_pool_outlives_its_first_graph():
    delete_one_of_two(0, lambda: None)
    delete_one_of_two(0, torch.cuda.graph_pool_handle)


@program()
def a_shared_pool_outlives_its_second_graph():
    delete_one_of_two(1, lambda: None)
    delete_one_of_two(1, torch.cuda.graph_pool_handle)


@program()
def a_graph_uses_what_a_deleted_one_allocated():
    """As graphs do with a workspace that the first of them allocated, and that no user holds."""
    for size in SIZES:
        source = empty(size)
        first, workspace = copier(source)
        with torch.cuda.graph(second := CUDAGraph(), pool=first.pool()):
            result = workspace.copy_(source).clone()
        del first, workspace
        empty_cache()
        others = scribble(size)
        replay(second, source, result, 1)
        expect("the others", {read(it) for it in others}, {0xEE})


@program()
def graphs_of_one_pool_share_their_scratch():
    source, pool, scratch = empty(1000), torch.cuda.graph_pool_handle(), MEMORY // 5
    graphs = [copier(source, scratch, pool=pool) for _ in range(8)]
    expect_between("bytes in use", MEMORY - rig.free_bytes(), scratch, scratch * 3 // 2)
    for byte, (graph, result) in enumerate(graphs):
        replay(graph, source, result, byte)


@program()
def each_warm_ups_result_is_dropped_in_its_capture():
    side, pool, graphs = Stream(), torch.cuda.graph_pool_handle(), []
    for byte in range(12):
        with stream(side):
            result = full(MEMORY // 8, 0xDD)
        with torch.cuda.graph(graph := CUDAGraph(), pool, side):
            result = full(MEMORY // 8, byte)
        graph.replay()
        expect("a replay", read(result[-MIB:]), byte)
        graphs.append(graph)
        del result


@program()
def graphs_of_two_pools_replay_at_once():
    for size in SIZES:
        sides, graphs = [Stream(), Stream()], []
        sources = [full(size, 1), full(size, 2)]
        graphs = [copier(it) for it in sources]
        with held(sides[0]):
            for side, (graph, _) in zip(sides, graphs, strict=True):
                with stream(side):
                    graph.replay()
            sides[1].synchronize()
        synchronize()
        expect("their results", [read(result) for _, result in graphs], [1, 2])


@program()
def a_result_outlives_its_graph():
    for size in SIZES:
        graph, result = copier(source := full(size, 1))
        graph.replay()
        del graph
        empty_cache()
        scribble(size)
        expect(f"{size} bytes", read(result), 1)
    del source, result
    empty_cache()
    expect_between("bytes in use", MEMORY - rig.free_bytes(), 0, 2 * MIB)


@program()
def deleted_graphs_give_their_memory_back():
    source = empty(1000)
    for byte in range(6):
        graph, result = copier(source, MEMORY * 3 // 5)
        replay(graph, source, result, byte)
        graph.reset()
        del result
        expect("a tensor that needs that memory", read(full(MEMORY * 3 // 5, byte)[:MIB]), byte)


@program()
def a_graph_may_be_deleted_while_it_runs():
    source, result, side = full(MIB, 1), empty(MIB), Stream()
    with torch.cuda.graph(graph := CUDAGraph()):
        result.copy_(empty(MEMORY * 3 // 5)[-MIB:].copy_(source))
    with held(side, until_awaited=True):
        with stream(side):
            graph.replay()
        del graph
        expect("a tensor that needs its memory", read(full(MEMORY * 3 // 5, 2)[-MIB:]), 2)
    synchronize()
    expect("its result", read(result), 1)


@program()
def a_capture_forks_and_records():
    side = Stream()
    for size in SIZES:
        source, result = empty(size), empty(size)
        with torch.cuda.graph(graph := CUDAGraph()):
            between = source.clone()
            side.wait_stream(current_stream())
            with stream(side):
                result.copy_(between.clone())
            between.record_stream(side)
            del between
            full(size, 0xEE)
            current_stream().wait_stream(side)
        replay(graph, source, result, 1)
        scribble(size)
        replay(graph, source, result, 2)


@program()
def recorded_tensors_are_dropped_around_a_capture():
    side, capturing = Stream(), Stream()
    for size in SIZES:
        with stream(capturing):
            before, during, source = full(size, 1), full(size, 2), empty(size)
        results = [empty(size), empty(size)]
        synchronize()
        with held(side), stream(capturing):
            with stream(side):
                results[0].copy_(before), results[1].copy_(during)
            before.record_stream(side), during.record_stream(side)
            del before
            (graph := CUDAGraph()).capture_begin()
            del during
            result = source.clone().clone()
            graph.capture_end()
            replay(graph, source, result, 3)
            scribble(size)
        synchronize()
        expect("pending reads", [read(it) for it in results], [1, 2])


@program()
def a_stream_that_was_recorded_in_a_capture_counts_afterwards():
    side = Stream()
    for size in SIZES:
        source = full(size, 1)
        with torch.cuda.graph(graph := CUDAGraph(), stream=side):
            result = source.clone()
            source.record_stream(side)
        with held(side):
            with stream(side):
                graph.replay()
            del source
            scribble(size)
        side.synchronize()
        expect(f"a pending replay on {size} bytes", read(result), 1)


@program()
def a_pools_tensor_is_recorded_and_dropped_between_captures():
    side, capturing = Stream(), Stream()
    for size in SIZES:
        source, copy = empty(size), empty(size)
        first, result = copier(source, stream=capturing)
        replay(first, source, result, 1)
        with held(side), stream(capturing):
            with stream(side):
                copy.copy_(result)
            result.record_stream(side)
            del result
            (second := CUDAGraph()).capture_begin(first.pool())
            results = [source.clone() for _ in range(3)]
            second.capture_end()
            replay(second, source, results[-1], 2)
        side.synchronize()
        expect(f"a pending read of {size} bytes", read(copy), 1)


@program()
def graphed_callables_run_forward_and_backward():
    def ones(value):
        return torch.full([MIB], value).cuda()

    samples = [(ones(0.0).requires_grad_(),) for _ in range(2)]
    layers = torch.cuda.make_graphed_callables((torch.clone, torch.clone), tuple(samples))
    for value in 1.0, 2.0:
        result = layers[1](layers[0](source := ones(value).requires_grad_()))
        expect("forward", read(result.detach()), value)
        scribble(4 * MIB)
        result.backward(ones(value + 2))
        expect("backward", read(source.grad), value + 2)


@program()
def a_broken_capture_leaves_the_allocator_usable():
    def wait_in_a_capture():
        with stream(Stream()):
            (graph := CUDAGraph()).capture_begin()
            full(MIB, 1)
            rig.error_of(current_stream().synchronize)
            graph.capture_end()

    expect("the error", rig.error_of(wait_in_a_capture), "AcceleratorError")
    rig.note("what the program did", rig.take_violations())
    for size in SIZES:
        expect("a tensor afterwards", read(full(size, 2)), 2)


@program()
def another_thread_allocates_during_a_capture():
    def work():
        with stream(side):
            full(size, 9)
            return full(size, 1)

    side = Stream()
    for size in SIZES:
        source = empty(size)
        with torch.cuda.graph(graph := CUDAGraph(), capture_error_mode="thread_local"):
            source.clone()
            theirs = rig.on_thread(work)
            result = source.clone().clone()
        synchronize()
        replay(graph, source, result, 2)
        expect("the other thread's tensor", read(theirs), 1)


@program()
def a_capture_survives_running_out():
    source = empty(MIB)
    with torch.cuda.graph(graph := CUDAGraph()):
        expect("the error", rig.error_of(empty, 2 * MEMORY), "OutOfMemoryError")
        kept = empty(MEMORY * 3 // 5)
        expect("the error", rig.error_of(empty, MEMORY * 3 // 5), "OutOfMemoryError")
        result = kept[:MIB].copy_(source).clone()
    replay(graph, source, result, 1)


@program()
def a_capture_survives_empty_cache():
    source, cached = empty(MIB), empty(48 * MIB)
    with torch.cuda.graph(graph := CUDAGraph()):
        result = empty(48 * MIB)[:MIB].copy_(source).clone()
        del cached
        empty_cache()
    replay(graph, source, result, 1)


@program()
def an_abandoned_capture_leaves_nothing():
    def abandon():
        with torch.cuda.graph(CUDAGraph()):
            full(MEMORY * 3 // 5, 1)
            raise KeyError

    for _ in range(3):
        expect("the error", rig.error_of(abandon), "KeyError")
    expect("a tensor that needs that memory", read(full(MEMORY * 3 // 5, 2)[:MIB]), 2)


@program(devices=[2])
def each_device_has_graphs():
    graphs = []
    for device in 1, 0:
        with torch.cuda.device(device):
            graphs.append((source := empty(3 * MIB), *copier(source, stream=Stream())))
    while graphs:
        for source, graph, result in graphs:
            replay(graph, source, result, len(graphs))
        del graph, result, graphs[-1]
        empty_cache()


@program(devices=[2])
def a_capturing_stream_of_another_device_is_recorded():
    recorded, source = empty(MEMORY * 3 // 4, "cuda:0"), empty(MIB, "cuda:1")
    with torch.cuda.device(1), torch.cuda.graph(graph := CUDAGraph(), stream=Stream()):
        result = source.clone()
        recorded.record_stream(current_stream())
    del recorded
    expect("a tensor that needs its memory", read(full(MEMORY * 3 // 4, 1)[:MIB]), 1)
    replay(graph, source, result, 2)
