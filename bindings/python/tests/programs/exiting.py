"""Exits with work held, objects kept and daemon threads in the package: `exiting.py BACKEND`."""

import atexit
import sys
import threading

import rig

context = rig.open_context(sys.argv[1], budget=1 << 24)
queue, other = context.queue(), context.queue()
buffer = queue.upload(b"tether")
# A context of its own, since the other's driver may be stalled by a trim behind the held work.
last = rig.open_context(sys.argv[1]).queue()
atexit.register(lambda: print(bytes(last.download(last.upload(b"usable")).wait()).decode()))
gate = rig.hold(queue)
download = queue.download(buffer)
download.event.keep_alive(rig.Cycle(buffer))
started = threading.Barrier(4)


def run_out_of_memory():
    try:
        other.alloc(1 << 24)
    except MemoryError:
        return


def repeat(call):
    started.wait()
    while True:
        call()


for call in download.wait, run_out_of_memory, lambda: other.fill(other.alloc(64), 0).wait():
    threading.Thread(target=repeat, args=(call,), daemon=True).start()
started.wait()
