# Waiting for the device without holding a thread, and keeping objects alive until it has finished.

"Completes when a submission, and all before it on its queue, have finished."
struct Event <: Resource
    handle::Handle
end

empty_event() = Event(Handle(@address gt_event_release))

"An event that completes with everything submitted to `queue` so far."
function Event(queue::Queue)
    event = empty_event()
    @checked gt_queue_event(queue::Opaque, Into(event.handle)::Opaque)
    event
end

"Whether the event's work has finished. Throws if the device has failed."
function isfinished(event::Event)::Bool
    finished = Ref(false)
    @checked gt_event_poll(event::Opaque, finished::Ref{Bool})
    finished[]
end

"""
    wait(event_or_queue; timeout=Inf)

Suspends this task until the work has finished. After `timeout` seconds it throws a
[`TetherError`](@ref) with `Status.TIMED_OUT`. After that or an interrupt, it can be repeated.
"""
function Base.wait(event::Event; timeout::Real=Inf)::Nothing
    isfinished(event) && return
    # A finalizer may not switch tasks.
    if is_foreign_thread() || GC.in_finalizer()
        return in_slices(timeout) do
            @checked gt_event_wait(event::Opaque, SLICE_NS::Int64, C_NULL::Opaque)
        end
    end
    descriptor = Handle(@address gt_descriptor_release)
    try
        @checked gt_event_descriptor(event::Opaque, Into(descriptor)::Opaque)
        await_readable(descriptor, timeout)
    finally
        release!(descriptor)
    end
    # With no time to wait, this only says how the wait ended.
    @checked gt_event_wait(event::Opaque, 0::Int64, C_NULL::Opaque)
end

Base.wait(queue::Queue; timeout::Real=Inf) = wait(Event(queue); timeout)

# The event loop must forget the number before that is closed and reused, so Ctrl-C can arrive only
# in the wait itself. `poll_fd` does not promise that.
await_readable(descriptor::Handle, timeout::Real) = GC.@preserve descriptor disable_sigint() do
    number = @ccall $(@address gt_descriptor_fd)(descriptor::Opaque)::Cint
    seconds, closing = max(Float64(timeout), 0.0), ReentrantLock()
    watcher, timer = FDWatcher(RawFD(number), true, false), nothing
    stop(_...) = @lock closing close(watcher)
    try
        isinf(seconds) || (timer = Timer(stop, seconds))
        reenable_sigint(() -> wait(watcher))
    catch error
        error isa EOFError || rethrow()
    finally
        stop()
        isnothing(timer) || close(timer)
    end
end

# Only the main thread runs the event loop, and it may be blocked joining a thread that C started.
# So such a thread must never need the loop (F3).
is_foreign_thread() = Threads.threadpool() === :foreign

"The objects that the device may still be using, by token. Nothing waits under the lock, so even a finalizer may take it."
mutable struct Keeper
    const lock::Threads.SpinLock
    const objects::Dict{UInt64,Any}
    last_token::UInt64
    owner::Union{Handle,Nothing}
end

const KEEPER = Keeper(Threads.SpinLock(), Dict(), 0, nothing)

with_keeper(f) = disable_sigint(() -> @lock KEEPER.lock f())

"""
    keep_alive(event, object)

Keeps `object` from being collected until the event's work has finished. This is for host memory
that a driver call in [`submit`](@ref) was given. Buffers need none of it.
"""
function keep_alive(event::Event, object)::Nothing
    with_keeper() do
        owner = @something KEEPER.owner (KEEPER.owner = start_draining())
        token = KEEPER.last_token += 1
        KEEPER.objects[token] = object
        try
            @checked gt_event_keep_alive(event::Opaque, owner::Opaque, token::UInt64)
        catch error
            # After any other failure the work may go on, so the object stays for good.
            has_status(error, Status.CLOSED) || rethrow()
            delete!(KEEPER.objects, token)
        end
    end
    nothing
end

function start_draining()::Handle
    owner, descriptor = Handle(@address gt_owner_release), Handle(@address gt_descriptor_release)
    GC.@preserve owner unsafe_store!(Ptr{Opaque}(owner.slot), @ccall $(@address gt_owner_new)()::Opaque)
    @checked gt_owner_descriptor(owner::Opaque, Into(descriptor)::Opaque)
    errormonitor(Threads.@spawn :default while true
        try
            await_readable(descriptor, Inf)
            drain()
        catch error
            has_status(error, Status.EXITING) && break
            error isa InterruptException || rethrow()
            # Julia gives Ctrl-C to whichever task ran last on the main thread. With one thread,
            # that can be this task.
            try
                schedule(Base.roottask, error; error=true)
            catch
                @warn "Ctrl-C arrived while the main task was being scheduled; press it again"
            end
        end
    end)
    owner
end

"Lets go of the objects whose work has finished."
function drain()::Nothing
    tokens, count = Vector{UInt64}(undef, 64), Ref{Csize_t}(64)
    with_keeper() do
        while !isnothing(KEEPER.owner) && count[] == length(tokens)
            @checked gt_owner_drain(
                KEEPER.owner::Opaque, tokens::Ptr{UInt64}, length(tokens)::Csize_t, count::Ref{Csize_t}
            )
            foreach(token -> delete!(KEEPER.objects, token), view(tokens, 1:count[]))
        end
    end
end
