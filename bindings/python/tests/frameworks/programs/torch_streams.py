"""Who may have dropped memory, and when. A held stream keeps its reads pending meanwhile."""

import copy
import hashlib
import pickle

import rig
import torch
from rig import MEMORY, MIB, SIZES, expect, program
from tensors import empty, fill, full, held, read, scribble
from torch.cuda import ExternalStream, Stream, current_stream, stream, synchronize


@program()
def bytes_go_there_and_back():
    for size in [0, 1, 511, 513, MIB + 1, 21 * MIB]:
        data = torch.randint(256, [size], dtype=torch.uint8, generator=torch.Generator())
        pinned = torch.empty_like(data, pin_memory=True)
        pinned.copy_(data.pin_memory().to("cuda", non_blocking=True).clone(), non_blocking=True)
        back = data.cuda().clone().cpu()
        expect(f"{size} bytes came back", back.equal(data) and pinned.equal(data), True)
        rig.note("their hash", hashlib.sha256(back.numpy()).hexdigest())
    is_ours = torch.cuda.get_allocator_backend() != "native"
    expect("the allocator is the one that was meant", is_ours == rig.is_ours, True)


@program()
def storages_are_copied_saved_and_resized():
    source = full(3 * MIB, 1)
    copies = [copy.deepcopy(source), pickle.loads(pickle.dumps(source)), torch._lazy_clone(source)]
    copies.append(source.clone().resize_(48 * MIB)[: 3 * MIB])
    copies.append(empty(0).set_(source.untyped_storage().clone()))
    copies.append(fill(empty(0).set_(torch.UntypedStorage(MIB, device="cuda")), 1))
    fill(source, 2)
    torch.cuda.ipc_collect()
    expect("the source and its copies", [read(it) for it in [source, *copies]], [2] + [1] * 6)


@program()
def tensors_are_aligned_to_512_bytes():
    tensors = [empty(size) for size in [1, 100, 256, 257, 768, MIB + 256, 3 * MIB + 1] * 3]
    expect("the remainders", {it.data_ptr() % 512 for it in tensors}, {0})
    expect("the address of an empty tensor", empty(0).data_ptr(), 0)


@program()
def a_busy_stream_reuses_its_own_memory():
    results = empty(64)
    with held(current_stream()):
        for index in range(64):
            results[index : index + 1].copy_(full(MEMORY // 8, index)[-1:])
    expect("the results", results.tolist(), list(range(64)))


@program()
def dropped_memory_stays_with_its_stream():
    side, third = Stream(), Stream()
    for size in SIZES:
        result = empty(size)
        with stream(side):
            source = full(size, 1)
        synchronize()
        with held(current_stream()):
            result.copy_(source)
            del source
            scribble(size, third)
        expect(f"a pending read of {size} bytes", read(result), 1)


@program()
def its_stream_may_be_ordered_after_the_drop():
    side = Stream()
    for size in SIZES:
        result = empty(size)
        with stream(side):
            source = full(size, 1)
        current_stream().wait_stream(side)
        with held(current_stream()):
            result.copy_(source)
            del source
            side.wait_stream(current_stream())
            with stream(side):
                later = full(size, 2)
        side.synchronize()
        expect(f"both of {size} bytes", (read(result), read(later)), (1, 2))


@program()
def the_stream_and_thread_of_the_drop_do_not_count():
    def drop_and_scribble():
        with stream(side):
            sources.clear()
            scribble(size)

    side = Stream()
    for size in SIZES:
        sources, result = [full(size, 1)], empty(size)
        with held(current_stream()):
            result.copy_(sources[0])
            rig.on_thread(drop_and_scribble)
        expect(f"a pending read of {size} bytes", read(result), 1)


def read_on(sides, size, record):
    """Drops a tensor that held streams still read, after `record` has told the allocator."""
    source, results = full(size, 1), [empty(size) for _ in sides]
    synchronize()
    gates = [rig.hold(it.cuda_stream) for it in sides]
    for side, result in zip(sides, results, strict=True):
        record(source, side)
        with stream(side):
            result.copy_(source)
    del source
    for side, gate in zip(sides, gates, strict=True):
        scribble(size)
        rig.call("standInOpen", gate)
        side.synchronize()
    expect(f"pending reads of {size} bytes", [read(it) for it in results], [1] * len(sides))


@program(is_control=True, devices=[1])
def without_record_stream_the_read_is_wrong():
    read_on([Stream()], MIB, lambda *_: None)


@program()
def record_stream_covers_all_work_up_to_the_drop():
    for size in SIZES:
        read_on([Stream()], size, torch.Tensor.record_stream)
        read_on([Stream(), Stream(priority=-1), Stream()], size, torch.Tensor.record_stream)


@program()
def record_stream_on_a_view_covers_its_storage():
    for size in SIZES:
        read_on([Stream()], size, lambda tensor, side: tensor[600:700].record_stream(side))


@program()
def record_stream_takes_any_tensor():
    class Foreign:
        def __init__(self):
            data = (rig.create("cudaMalloc", 16), False)
            self.__cuda_array_interface__ = dict(shape=(16,), typestr="|u1", data=data, version=2)

    own = full(16, 1)
    for tensor in own, empty(0), torch.as_tensor(Foreign()), torch.from_dlpack(own[8:]):
        for side in current_stream(), Stream():
            expect("the error", rig.error_of(tensor.record_stream, side), None)


@program()
def a_busy_recorded_stream_blocks_no_allocation():
    side, results = Stream(), empty(10)
    with held(side):
        for index in range(10):
            source = full(MEMORY // 16, index)
            side.wait_stream(current_stream())
            with stream(side):
                results[index : index + 1].copy_(source[-1:])
            source.record_stream(side)
        current_stream().synchronize()
    side.synchronize()
    expect("the results", results.tolist(), list(range(10)))


@program()
def every_stream_of_the_pool_allocates():
    streams = [Stream(priority=priority) for priority in (0, -1) for _ in range(32)]
    tensors = []
    for index, side in enumerate(streams):
        with stream(side):
            tensors.append(full(1000, index))
    synchronize()
    expect("their bytes", [read(it) for it in tensors], list(range(64)))


@program()
def raw_allocations_follow_the_stream_that_they_name():
    side, result = Stream(), empty(MIB)
    address = torch.cuda.caching_allocator_alloc(MIB, stream=side)
    with held(side):
        rig.call("cudaMemsetAsync", address, 1, MIB, side.cuda_stream)
        rig.call("cudaMemcpyAsync", result.data_ptr(), address, MIB, 3, side.cuda_stream)
        torch.cuda.caching_allocator_delete(address)
        scribble(MIB)
    side.synchronize()
    expect("a pending read", read(result), 1)
    for address in [torch.cuda.caching_allocator_alloc(0) for _ in range(2)]:
        expect("freeing no bytes", rig.error_of(torch.cuda.caching_allocator_delete, address), None)


def train_sharded(*, records):
    """The streams and lifetimes of FSDP: gather a layer beside the last one's work, and free it by
    resizing its storage. The first version records streams, and the second only waits."""
    size, layers = 12 * MIB, range(12)
    compute, gather, scatter = current_stream(), Stream(priority=-1), Stream(priority=-1)
    shards, weight, gradients = [full(size, it) for it in layers], empty(size), []
    synchronize()
    with held(compute):
        for shard in shards:
            with stream(gather):
                gathered = shard.clone()
            compute.wait_stream(gather)
            weight.untyped_storage().resize_(size)
            weight.copy_(gathered)
            if records:
                gathered.record_stream(compute)
            del gathered
            copied_out = compute.record_event()

            unreduced = weight.clone()
            weight.untyped_storage().resize_(0)
            scatter.wait_stream(compute)
            with stream(scatter):
                gradients.append(unreduced.clone())
            if records:
                unreduced.record_stream(scatter)
            del unreduced
            if not records:
                gather.wait_event(copied_out)
                compute.wait_stream(scatter)
        if records:
            gather.synchronize()
    synchronize()
    expect("the gradients", [read(it) for it in gradients], list(layers))


@program()
def sharded_training_with_record_stream():
    train_sharded(records=True)


@program()
def sharded_training_with_events_alone():
    train_sharded(records=False)


@program()
def external_streams_are_like_any_other():
    for size in SIZES:
        read_on([ExternalStream(rig.create_stream())], size, torch.Tensor.record_stream)
        with stream(side := ExternalStream(rig.create_stream())):
            source, result = full(size, 1), empty(size)
            with held(side):
                result.copy_(source)
                del source
                scribble(size, torch.cuda.default_stream())
            expect(f"a pending read of {size} bytes", read(result), 1)


@program()
def the_per_thread_stream_allocates():
    def work():
        with stream(ExternalStream(2)):
            return [read(full(size, 1).clone()) for size in SIZES]

    expect("on two threads", [work(), rig.on_thread(work)], [[1, 1, 1]] * 2)


@program()
def a_destroyed_stream_is_left_alone():
    handle = rig.create_stream()
    with stream(ExternalStream(handle)):
        kept = [full(size, 1) for size in SIZES]
        empty(MEMORY // 2)
    rig.call("cudaStreamSynchronize", handle)
    rig.call("cudaStreamDestroy", handle)
    expect("what outlived it", [read(it) for it in kept], [1, 1, 1])
    kept.pop()
    expect("a tensor that needs its memory", read(full(MEMORY * 3 // 4, 2)[-MIB:]), 2)
    kept.clear()
    torch.cuda.empty_cache()
    expect("free bytes", rig.free_bytes(), MEMORY)


@program()
def a_recorded_stream_may_be_destroyed_busy_after_the_drop():
    for size in SIZES:
        side, source, result = ExternalStream(rig.create_stream()), full(size, 1), empty(size)
        synchronize()
        with held(side):
            with stream(side):
                result.copy_(source)
            source.record_stream(side)
            del source
            rig.call("cudaStreamDestroy", side.cuda_stream)
            scribble(size)
        synchronize()
        expect(f"a pending read of {size} bytes", read(result), 1)
    torch.cuda.empty_cache()


@program()
def a_new_stream_may_get_a_destroyed_ones_handle():
    handles = set()
    for index in range(40):
        handles.add(handle := rig.create_stream())
        with stream(ExternalStream(handle)):
            expect("its tensor", read(fill(empty(MEMORY // 8), index)[:MIB]), index)
        rig.call("cudaStreamDestroy", handle)
    expect("a handle came again", len(handles) < 40, True)
