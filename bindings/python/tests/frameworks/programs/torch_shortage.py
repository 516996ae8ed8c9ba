"""Running out, recovering, and giving memory back. A stream is held until the allocator waits."""

from concurrent.futures import ThreadPoolExecutor

import rig
import torch
from rig import MEMORY, MIB, SIZES, error_of, expect, expect_between, program
from tensors import empty, full, held, read, scribble
from torch.cuda import Stream, current_stream, empty_cache, stream, synchronize

MOST = MEMORY * 3 // 4


@program()
def too_large_a_request_changes_nothing():
    kept = full(MIB, 1)
    for size in MEMORY, MEMORY + 1, 1 << 50, 1 << 62:
        expect(f"the error for {size}", error_of(empty, size), "OutOfMemoryError")
    expect("an old and a new tensor", (read(kept), read(full(MIB, 2))), (1, 2))


@program()
def the_error_is_the_one_that_libraries_look_for():
    from accelerate.utils.memory import should_reduce_batch_size

    try:
        empty(2 * MEMORY)
    except torch.cuda.OutOfMemoryError as error:
        expect("accelerate would retry", should_reduce_batch_size(error), True)


@program()
def the_device_fills_up_and_recovers():
    tensors = []
    while not (error := error_of(lambda: tensors.append(full(MEMORY // 16, len(tensors))))):
        pass
    expect("the error", error, "OutOfMemoryError")
    expect("the tensors", [read(it[-MIB:]) for it in tensors], list(range(16)))
    tensors.clear()
    expect("one of nearly all", read(full(MEMORY - 16 * MIB, 1)[-MIB:]), 1)


@program()
def tensors_of_any_size_get_most_of_the_memory():
    for size in 600 << 10, 3 * MIB, 11 * MIB, 100 * MIB + 1:
        empty_cache()
        count = MEMORY * 87 // 100 // size
        expect(f"{count} of {size} bytes", len([empty(size) for _ in range(count)]), count)


@program()
def threads_compete_for_the_memory():
    def work(byte):
        with stream(Stream()):
            for step in range(20):
                bytes_read = read(full((step % 4 + 1) * MEMORY // 24, byte)[-1000:])
                if bytes_read != byte:
                    return bytes_read
                if step % 7 == byte:
                    empty_cache()
        return byte

    with ThreadPoolExecutor(4) as threads:
        expect("what each read", list(threads.map(work, range(4))), [0, 1, 2, 3])


@program()
def a_batch_is_halved_until_it_fits():
    def step():
        return [full(batch, it) for it in range(3)]

    batch, weights = MEMORY, full(MEMORY // 4, 7)
    while error_of(step) == "OutOfMemoryError":
        batch //= 2
    expect("the batch", batch, MEMORY // 4)
    expect("the weights", read(weights[-MIB:]), 7)


@program()
def ever_larger_tensors_fit_between_small_ones():
    kept = []
    for step in range(1, 10):
        expect("a large tensor", read(full(step * 200 * MIB, step)[-MIB:]), step)
        kept.append(full(1000, step))
    expect("the small ones", [read(it) for it in kept], list(range(1, 10)))


@program()
def streams_take_turns_with_most_of_the_memory():
    for byte, side in enumerate([Stream(), Stream(), current_stream()] * 2):
        with stream(side):
            expect("its tensor", read(full(MOST, byte)[-MIB:]), byte)


def take_from_a_pending_reader(size, take, *, records):
    home, reader, result = Stream(), Stream(), empty(min(size, MIB))
    with stream(home):
        source = full(size, 1)
    synchronize()
    with held(reader, until_awaited=True):
        with stream(reader):
            result.copy_(source[-MIB:])
        if records:
            source.record_stream(reader)
        del source
        take()
    synchronize()
    expect(f"a pending read of {size} bytes", read(result), 1)


@program()
def a_shortage_waits_for_a_recorded_reader():
    take_from_a_pending_reader(MOST, lambda: read(full(MOST, 2)[-MIB:]), records=True)


@program()
def a_shortage_waits_for_a_reader_that_was_not_recorded():
    take_from_a_pending_reader(MOST, lambda: read(full(MOST, 2)[-MIB:]), records=False)


@program()
def empty_cache_waits_for_every_reader():
    def take():
        empty_cache()
        scribble(size)

    for size in SIZES:
        for records in False, True:
            take_from_a_pending_reader(size, take, records=records)


@program()
def empty_cache_gives_other_libraries_the_memory():
    kept = full(1000, 1)
    for side in Stream(), current_stream():
        with stream(side):
            full(MEMORY // 3, 2).record_stream(Stream())
    empty_cache()
    expect_between("bytes in use", MEMORY - rig.free_bytes(), 1000, 2 * MIB)
    rig.create("cudaMalloc", MEMORY - 2 * MIB)
    expect("what was kept", read(kept), 1)


@program()
def another_library_has_the_memory_for_a_while():
    empty(1)
    theirs = rig.create("cudaMalloc", MOST)
    expect("the error", error_of(empty, MEMORY // 2), "OutOfMemoryError")
    expect("what still fits", read(full(MEMORY // 5, 1)[-MIB:]), 1)
    rig.call("cudaFree", theirs)
    expect("afterwards", read(full(MOST, 2)[-MIB:]), 2)
