"""Holds the allocators, and the fakes that test them, against the real PyTorch and CuPy.

`cargo xtask test` fetches those into the folder that `GPU_TETHER_FRAMEWORKS` names: any number of
PyTorch's wheels, and CuPy installed under `cupy`. It runs this file by name.
"""

import ast
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import gpu_tether
import pytest

FOLDER = Path(os.environ["GPU_TETHER_FRAMEWORKS"])
FAKES = Path(__file__).parent / "fakes"
WHEELS = sorted(FOLDER.glob("torch-*.whl"))
assert WHEELS

WITH_REAL_C10 = """
import cudart, gpu_tether, pytest, sys, torch
torch.load(sys.argv[1])
gpu_tether.torch.install(budget=1 << 22)
with pytest.raises(torch.OutOfMemoryError, match="^CUDA out of memory. gpu_tether: "):
    torch.Tensor(1 << 23)
with cudart.using(device=9), pytest.raises(RuntimeError, match="no CUDA device 9") as raised:
    torch.Tensor(1)
assert raised.type is RuntimeError and torch._C.caller.serves_every_device_api()
"""

# CuPy's runtime cannot use the stand-in, so the two calls that would reach it are replaced.
WITH_REAL_CUPY = """
import cupy, gpu_tether, pytest
from cupy import cuda
assert "get_current_stream(int device_id" in cuda.get_current_stream.__doc__
assert callable(cuda.runtime.getDevice) and cuda.runtime.streamPerThread == 2
cuda.runtime.getDevice, cuda.get_current_stream = lambda: 0, lambda _: cuda.Stream.null
gpu_tether.cupy.install(budget=1 << 22)
assert not isinstance(cuda.Stream.null, cuda.ExternalStream) and cuda.alloc(0).ptr == 0
pointer = cuda.alloc(1 << 22)
assert type(pointer) is cuda.MemoryPointer and pointer.ptr and pointer.mem.size == 1 << 22
array = cupy.ndarray(4, cupy.uint8, pointer)
gpu_tether.cupy.record_stream(array, cuda.Stream.null)
del pointer
with pytest.raises(cuda.memory.OutOfMemoryError, match="limit set to: 4,194,304"):
    cuda.alloc(1)
del array
assert gpu_tether.cupy.stats().live_bytes == 0
"""


@pytest.fixture(scope="module", params=WHEELS, ids=lambda path: path.name.split("-")[1])
def wheel(request):
    with zipfile.ZipFile(request.param) as archive:
        yield archive


def run(program, path, *arguments):
    env = os.environ | {"PYTHONPATH": str(path)}
    subprocess.run([sys.executable, "-c", program, *arguments], env=env, check=True, timeout=100)


def types_of(signature):
    return re.sub(r"\s+", "", re.sub(r"(?<=[\w*]) (ptr|stream)\b", "", signature))


def test_the_caller_has_the_headers_signatures(wheel):
    header = wheel.read("torch/include/torch/csrc/cuda/CUDAPluggableAllocator.h").decode()
    source = (FAKES / "caller.cpp").read_text()
    ours = re.findall(r"(std::function<[^;]+>)\s+\w+;  // (\w+)", source)
    assert {name for _, name in ours} == {"alloc_fn", "free_fn", *gpu_tether.torch._HOOKS}
    for signature, name in ours:
        setter = rf"void {name}\(\s*(std::function<[^;]+>)\s+\w+\);"
        theirs = re.search(setter if name.startswith("set") else rf"(std::.+>) {name}\b", header)
        assert types_of(theirs[1]) == types_of(signature)


def test_python_has_the_names_that_install_uses(wheel):
    def parameters(scope, *path):
        for name in path:
            (scope,) = (it for it in scope.body if getattr(it, "name", None) == name)
        return [it.arg for it in scope.args.args]

    memory, cuda, streams = (
        ast.parse(wheel.read(f"torch/cuda/{name}.py")) for name in ("memory", "__init__", "streams")
    )
    names = ["self", "path_to_so_file", "alloc_fn_name", "free_fn_name"]
    assert parameters(memory, "CUDAPluggableAllocator", "__init__") == names
    assert parameters(memory, "_CUDAAllocator", "allocator") == ["self"]
    assert parameters(memory, "change_current_allocator") == ["allocator"]
    assert parameters(memory, "get_allocator_backend") == []
    assert parameters(cuda, "is_initialized") == parameters(cuda, "current_device") == []
    assert "self.cuda_stream" in ast.unparse(streams)
    assert gpu_tether.torch._CUDA_ALLOCATOR.encode() in wheel.read("torch/lib/libc10_cuda.so")

    # Each native function that is replaced must be looked up when it is called.
    ours = Path(gpu_tether.torch._torch_memory.__file__).read_text()
    replaced = set(re.findall(r'[."](_(?:cuda|accelerator)_\w+)', ours))
    callers = "cuda/memory", "accelerator/memory", "_inductor/graph_tree_backend"
    theirs = b"".join(wheel.read(f"torch/{name}.py") for name in callers).decode()
    uncalled = replaced - set(re.findall(r"_C\.(\w+)\(", theirs))
    assert uncalled == {"_cuda_attach_out_of_memory_observer"}

    # The setters are in no stub, only in the binding itself.
    binding = wheel.read("torch/lib/libtorch_python.so")
    for name in [*gpu_tether.torch._HOOKS, *replaced, "_ZTIN3c1016OutOfMemoryErrorE"]:
        assert f"{name}\0".encode() in binding


def test_pytorchs_own_classes_are_thrown(wheel, tmp_path):
    needed = r"torch/(include/(c10|torch/headeronly)/|lib/libc10\.so)"
    wheel.extractall(tmp_path, [it for it in wheel.namelist() if re.match(needed, it)])
    root, caller = tmp_path / "torch", tmp_path / "caller.so"
    flags = ["-std=c++20", "-shared", "-fPIC", "-DREAL_C10", f"-I{root}/include"]
    link = [f"-L{root}/lib", f"-Wl,-rpath,{root}/lib,--no-as-needed", "-lc10"]
    subprocess.run(["c++", *flags, FAKES / "caller.cpp", *link, "-o", caller], check=True)
    run(WITH_REAL_C10, FAKES, caller)


def test_cupy_takes_the_allocator():
    run(WITH_REAL_CUPY, FOLDER / "cupy")
