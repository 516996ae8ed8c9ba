"""Has a driver that allocates at once run out, while another allocator has an idle buffer."""

import resource
import sys
from pathlib import Path

import pyopencl as cl
from gpu_tether.pyopencl import Allocator

MIB = 1 << 20

platform = next(it for it in cl.get_platforms() if it.name == sys.argv[1])
context = cl.Context(platform.get_devices()[:1])
queue = cl.CommandQueue(context)
idle, short = Allocator(queue, only_named_queues=True), Allocator(queue)
_ = short.trial_failure
idle(100 * MIB)
mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (mapped + 100 * MIB, resource.RLIM_INFINITY))
kept = short(150 * MIB)
try:
    short(150 * MIB)
except cl.MemoryError as error:
    print(idle.context.stats().reserved_bytes, error.driver_refused)
