"""CuPy links the CUDA runtime statically, so preloading hides nothing from it."""

import ctypes
import mmap
import platform
import subprocess

import rig

# On x86-64, a jump to the address that follows it.
JUMP = bytes.fromhex("ff2500000000")


def replace(module):
    """Makes each function of the runtime inside an extension module jump to the substitute's."""
    assert platform.machine() == "x86_64", "CuPy's runtime can be replaced only on x86-64"
    listing = subprocess.check_output(["nm", "--defined-only", module.__file__], text=True)
    offsets = {name: int(offset, 16) for offset, _, name in map(str.split, listing.splitlines())}
    anchor = "PyInit_" + module.__name__.rpartition(".")[2]
    base = address_of(ctypes.CDLL(module.__file__), anchor) - offsets[anchor]

    names = [it for it in offsets if it.startswith("cuda") and hasattr(rig.runtime, it)]
    assert "cudaMalloc" in names
    for name in names:
        code = JUMP + address_of(rig.runtime, name).to_bytes(8, "little")
        start = base + offsets[name]
        page = start - start % mmap.PAGESIZE
        everything = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC
        rig.call("mprotect", page, start + len(code) - page, everything)
        ctypes.memmove(start, code, len(code))


def address_of(library, name):
    return ctypes.cast(library[name], ctypes.c_void_p).value
