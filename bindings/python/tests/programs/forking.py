"""Forks, and uses `multiprocessing`, before and after making a context: `forking.py BACKEND`."""

import gc
import multiprocessing
import os
import sys
import warnings
import weakref

import gpu_tether
import numpy as np
import rig


def round_trip(backend):
    queue = rig.open_context(backend).queue()
    return bytes(queue.download(queue.upload(b"tether")).wait())


def in_worker(method, backend):
    with multiprocessing.get_context(method).Pool(1) as pool:
        try:
            return pool.apply(round_trip, (backend,)).decode()
        except gpu_tether.ForkedError:
            return "refused"


def is_refused(call, *arguments):
    try:
        call(*arguments)
    except gpu_tether.ForkedError:
        return True
    return False


def main(backend):
    warnings.filterwarnings("ignore", ".*multi-threaded.*", DeprecationWarning)
    print("fork first:", in_worker("fork", backend), flush=True)
    if backend == "opencl":
        gpu_tether.devices(backend)
        assert in_worker("fork", backend) == "refused"

    context = rig.open_context(backend)
    queue = context.queue()
    gate = rig.hold(queue)
    download = queue.download(queue.upload(b"parent"))
    kept, given_back = np.zeros(1), rig.Flag()
    weakref.finalize(kept, given_back.set)
    download.event.keep_alive(kept)
    del kept

    child = os.fork()
    if child == 0:
        assert all(map(is_refused, [download.wait, context.stats, context.queue, queue.begin]))
        assert is_refused(queue.alloc, 1)
        assert is_refused(download.event.keep_alive, object())
        del download, queue, context, gate
        gc.collect()
        sys.exit(0)
    print("child:", os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    for method in "fork", "spawn":
        print(f"{method}:", in_worker(method, backend), flush=True)

    assert not given_back.wait(0)
    gate.open()
    given_back.wait()
    print(bytes(download.wait()).decode())


if __name__ == "__main__":
    main(sys.argv[1])
