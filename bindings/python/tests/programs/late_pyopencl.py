"""Makes arrays after `install` in a forked child, and a context's first one during shutdown."""

import os
import warnings

import gpu_tether.pyopencl
import pyopencl as cl
import pyopencl.array
import rig


class Last:
    def __init__(self, context):
        self.needs = cl.array.Array, context, os.write

    def __del__(self):
        array, context, write = self.needs
        write(1, f"{array(context, 8, 'u1').data.size}\n".encode())


gpu_tether.pyopencl.install()
inherited = cl.array.empty(rig.pyopencl_context(), 4, "u1")
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    new = cl.array.empty(rig.pyopencl_context(), 2, "u1")
    print(new.allocator, cl.array.empty_like(inherited).data.size, flush=True)
    os._exit(0)
os.wait()
last = Last(rig.pyopencl_context())
