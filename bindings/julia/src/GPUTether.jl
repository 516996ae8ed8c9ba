"""
Pooled GPU memory that the garbage collector may free at any moment, over `libgpu_tether`.

The library is found by the dynamic loader, or at the path in `GPU_TETHER_LIBRARY`.
"""
module GPUTether

using FileWatching: FDWatcher
using Libdl: dlopen, dlsym

export Context, Queue, Event, Buffer, DeviceBuffer, PinnedBuffer, Program, Kernel
export ReadOnly, LocalMemory, TetherError
export devices, stats, trim, upload, upload!, download_async, launch, submit
export isfinished, keep_alive, release!, with_mapped
public Status, Mapped, MemoryStats, Place, raw_context, watch

include("abi.jl")
include("handles.jl")
include("context.jl")
include("events.jl")
include("patience.jl")
include("buffers.jl")
include("mapped.jl")
include("kernels.jl")

function __init__()
    path = get(ENV, "GPU_TETHER_LIBRARY", "libgpu_tether")
    library = dlopen(path; throw_error=false)
    isnothing(library) && error(
        "cannot load $path: run `cargo xtask c DIR`, then set GPU_TETHER_LIBRARY to " *
        "DIR/lib/libgpu_tether.so",
    )
    LIBRARY[] = library
    version = @ccall $(@address gt_abi_version)()::UInt32
    version >= ABI_VERSION || error("$path has ABI version $version, and $ABI_VERSION is needed")
    SLOT_TYPE[] = new_slot_type()
end

end
