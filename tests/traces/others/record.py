"""Saves the snapshot that the argument names, and prints PyTorch's own peaks for each device."""

import contextlib
import ctypes
import random
import sys

import torch

MIB = 1 << 20
name, dice, kept = sys.argv[1], random.Random(1), []


def buffer(size, device=0):
    return torch.empty(size, dtype=torch.uint8, device=device)


def churn(steps, most, device=0):
    live = [None] * 6
    for _ in range(steps):
        live[dice.randrange(6)] = buffer(1 + int(most * dice.random() ** 4), device)
    kept.append(live[0])


if name == "expandable":
    torch._C._accelerator_setAllocatorSettings("expandable_segments:True")
early = [buffer(30 * MIB + 1), buffer(1001)]
options = {"wrapped": {"max_entries": 100}, "skipping": {"skip_actions": ["free_completed"]}}
if name != "no_history":
    torch.cuda.memory._record_memory_history(stacks="python", **options.get(name, {}))
churn(40, 50 * MIB)
del early[0]
torch._C._cuda_emptyCache()
if name == "two_devices":
    churn(20, 20 * MIB, device=1)
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        kept.append(buffer(3 * MIB))
    # A held stream uses the first buffer, so that is still live when the second is allocated.
    stand_in, gate = ctypes.CDLL(None), ctypes.c_size_t()
    stand_in.standInHold(ctypes.c_size_t(side.cuda_stream), ctypes.byref(gate))
    buffer(200 * MIB).record_stream(side)
    buffer(201 * MIB)
    stand_in.standInOpen(gate)
    with contextlib.suppress(torch.OutOfMemoryError):
        buffer(1 << 40)
churn(20, 300 * MIB if name != "two_devices" else MIB)
torch._C._cuda_emptyCache()
if name == "two_devices":
    buffer(5 * MIB).record_stream(side)
torch.cuda.memory._dump_snapshot(f"{name}.pickle")
for device in range(torch.cuda.device_count()):
    stats = torch.cuda.memory_stats(device)
    for when in "peak", "current":
        print(device, when, *(stats[f"{it}_bytes.all.{when}"] for it in ("requested", "reserved")))
