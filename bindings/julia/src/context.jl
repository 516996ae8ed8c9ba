# Devices, contexts and queues.

"The longest that the library waits in one call. The rest of any wait is spent in the scheduler."
const SLICE_NS = 2_000_000

"The names of the devices of `\"cuda\"`, `\"opencl\"`, `\"mock\"` or `\"mock-segments\"`."
function devices(backend::AbstractString)::Vector{String}
    list, names = Handle(@address gt_devices_release), String[]
    @checked gt_devices_list(backend::Cstring, Into(list)::Opaque)
    GC.@preserve list while true
        name = @ccall $(@address gt_devices_name)(list::Opaque, length(names)::Csize_t)::Cstring
        name == C_NULL && return names
        push!(names, unsafe_string(name))
    end
end

"""
    Context(backend; device, budget, pinned_budget, max_pending_submissions, wait_limit=60)

One device and its pools. `device` indexes [`devices`](@ref), and is by default the first GPU.
Budgets are in bytes. An allocation or a submission waits for at most `wait_limit` seconds.
"""
struct Context <: Resource
    handle::Handle
    wait_limit::Float64
    "The most that an upload stages in one call, so that no call has to wait for its own parts."
    stage_bytes::Int
end

function Context(
    backend::AbstractString;
    device::Union{Integer,Nothing}=nothing,
    budget::Integer=0,
    pinned_budget::Integer=0,
    max_pending_submissions::Integer=0,
    wait_limit::Real=60,
)
    isnothing(device) || device >= 1 || throw(ArgumentError("devices are numbered from 1"))
    wait_limit >= 0 || throw(ArgumentError("a time limit must be zero or more seconds"))
    options = Options(; budget, host_budget=pinned_budget, max_pending_submissions, wait_limit_ns=SLICE_NS)
    Context(backend, isnothing(device) ? DEFAULT_DEVICE : device - 1, options, wait_limit)
end

function Context(backend::AbstractString, device::Integer, options::Options, wait_limit::Real)
    handle = Handle(@address gt_context_release)
    @checked gt_context_new(backend::Cstring, device::Int32, options::Ref{Options}, Into(handle)::Opaque)
    pinned = options.host_budget == 0 ? typemax(Csize_t) : options.host_budget
    Context(handle, wait_limit, clamp(pinned ÷ 2, 1, 16 << 20))
end

function Base.show(io::IO, context::Context)
    name = GC.@preserve context unsafe_string(@ccall $(@address gt_context_name)(context::Opaque)::Cstring)
    print(io, "Context(", repr(name), ")")
end

"The `CUcontext` or `cl_context`, for as long as the context lives."
function raw_context(context::Context)::Opaque
    raw = Ref(C_NULL)
    @checked gt_context_raw(context::Opaque, raw::Ref{Opaque})
    raw[]
end

"""
    stats(context)

A named tuple of `device` and `pinned`, which are [`MemoryStats`](@ref), and the counts of `gt_stats`.
"""
function stats(context::Context)::NamedTuple
    device, pinned, counters = blank(MemoryStats), blank(MemoryStats), blank(Counters)
    @checked gt_context_stats(
        context::Opaque, device::Ref{MemoryStats}, pinned::Ref{MemoryStats}, counters::Ref{Counters}
    )
    (; device=device[], pinned=pinned[], fields(counters[])...)
end

"Gives free memory back to the driver. `timeout` is in seconds."
function trim(context::Context; timeout::Real=Inf)::Nothing
    in_slices(timeout) do
        @checked gt_context_trim(context::Opaque, SLICE_NS::Int64, C_NULL::Opaque)
    end
end

"""
    close(context; timeout=Inf)

Refuses new work, waits for what is pending and releases all that no handle holds. Returns a named
tuple of what was left. This is optional: a context that is garbage ends by itself.
"""
function Base.close(context::Context; timeout::Real=Inf)::NamedTuple
    report = blank(CloseReport)
    in_slices(timeout) do
        @checked gt_context_close(context::Opaque, SLICE_NS::Int64, C_NULL::Opaque, report::Ref{CloseReport})
    end
    (; fields(report[])..., released=report[].released == 1)
end

"An in-order stream of work. Any task or thread may use it."
struct Queue <: Resource
    handle::Handle
    context::Context

    function Queue(context::Context)
        handle = Handle(@address gt_queue_release)
        @checked gt_queue_new(context::Opaque, Into(handle)::Opaque)
        new(handle, context)
    end
end

Base.show(io::IO, queue::Queue) = print(io, "Queue(", queue.context, ")")
