"""Starts a driver through the system's loader, and then uses it through the one in PyOpenCL."""

import sys

import gpu_tether
import numpy as np
import pyopencl as cl
import pyopencl.array

device = next(i for i, name in enumerate(gpu_tether.devices("opencl")) if sys.argv[1] in name)
ours = gpu_tether.Context("opencl", device)
queue = cl.CommandQueue(cl.Context.from_int_ptr(ours.raw))
assert queue.device in [device for it in cl.get_platforms() for device in it.get_devices()]
print(cl.array.to_device(queue, np.uint8([1, 2, 3])).get().tolist())
