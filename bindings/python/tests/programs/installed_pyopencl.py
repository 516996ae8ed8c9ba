"""Makes its first array in an exit handler that is older than the package."""

import atexit
import sys

import numpy as np
import pyopencl as cl
import pyopencl.array


@atexit.register
def last():
    platform = next(it for it in cl.get_platforms() if sys.argv[1] in it.name)
    context = cl.Context(platform.get_devices()[:1])
    queue = cl.CommandQueue(context)
    array = cl.array.to_device(queue, np.uint8([7]))
    print(type(array.allocator).__name__, array.get())


import gpu_tether.pyopencl  # noqa: E402

gpu_tether.pyopencl.install()
