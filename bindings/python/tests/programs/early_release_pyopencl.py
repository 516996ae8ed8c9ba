"""Releases a busy buffer through a function that was looked up before the package came."""

import numpy as np
import pyopencl as cl
import rig

early = [cl.Buffer.release]

from gpu_tether.pyopencl import Allocator  # noqa: E402

context = rig.pyopencl_context()
held, other, gate = cl.CommandQueue(context), cl.CommandQueue(context), cl.UserEvent(context)
allocator = Allocator(held)
assert allocator.trial_failure is None
old, host = allocator(64), np.empty(64, np.uint8)
cl.enqueue_fill_buffer(held, old, np.uint8(1), 0, 64, wait_for=[gate])
early[0](old)
del old
new = allocator(64)
cl.enqueue_fill_buffer(other, new, np.uint8(2), 0, 64).wait()
gate.set_status(cl.command_execution_status.COMPLETE)
held.finish()
cl.enqueue_copy(other, host, new)
print(set(host.tolist()))
