"""Hand-overs between a queue of ours and a framework, with the giver's work still pending."""

import importlib

import numpy
import rig

SIZE = 1000


def new_queue():
    return importlib.import_module("gpu_tether").Context("cuda", 0).queue()


def give(take, copy_and_read):
    """`take` makes an array of an export. It may wait on the host, as CuPy does."""
    queue = new_queue()
    buffer = queue.upload(numpy.full(SIZE, 1, numpy.uint8))
    queue.event().wait()
    with queue.begin() as submission:
        stream = submission.raw_queue
    with rig.held(stream, until_awaited=True):
        queue.fill(buffer, 2)
        rig.expect("the framework's bytes", copy_and_read(take(queue.export(buffer))), 2)


def take(method, array, stream, fill):
    queue = new_queue()
    with rig.held(stream):
        fill(array, 2)
        download = queue.download(getattr(queue, method)(array))
        rig.expect("our copy has finished", download.event.poll(), False)
    rig.expect("our bytes", rig.uniform(download.wait()), 2)


def drop_many(take):
    queue = new_queue()
    for _ in range(200):
        take(queue.export(queue.alloc(4 * rig.MIB)))
    rig.expect_between("MiB reserved", queue.context.stats().peak_reserved_bytes >> 20, 4, 400)
