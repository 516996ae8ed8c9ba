"""Makes a process's first allocator while its queue is held, so that the trial runs meanwhile."""

import sys

import pyopencl as cl
from gpu_tether.pyopencl import Allocator

platform = next(it for it in cl.get_platforms() if it.name == sys.argv[1])
context = cl.Context(platform.get_devices()[:1])
queue, gate = cl.CommandQueue(context), cl.UserEvent(context)
held = cl.enqueue_barrier(queue, wait_for=[gate])
failure = Allocator(queue).trial_failure
assert held.command_execution_status > cl.command_execution_status.COMPLETE
gate.set_status(cl.command_execution_status.COMPLETE)
print(failure)
