"""Prints the outcome of the trial on PoCL's first device."""

import pyopencl as cl
import rig
from gpu_tether.pyopencl import Allocator

print(Allocator(cl.CommandQueue(rig.pyopencl_context())).trial_failure)
