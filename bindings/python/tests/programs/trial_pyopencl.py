"""Makes a process's first allocator while its queue is held, so that the trial runs meanwhile."""

import pyopencl as cl
import rig
from gpu_tether.pyopencl import Allocator

context = rig.pyopencl_context()
queue, gate = cl.CommandQueue(context), cl.UserEvent(context)
held = cl.enqueue_barrier(queue, wait_for=[gate])
failure = Allocator(queue).trial_failure
assert held.command_execution_status > cl.command_execution_status.COMPLETE
gate.set_status(cl.command_execution_status.COMPLETE)
print(failure)
