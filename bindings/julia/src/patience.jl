# Calls that may block are given a short slice of time and repeated. In between, other tasks run,
# Ctrl-C arrives and garbage is collected, as the library's `gt_retry_step` says.

pause() = GC.in_finalizer() ? nothing : is_foreign_thread() ? yield() : sleep(0.001)

"Repeats a wait of one slice until it succeeds, or `timeout` seconds have passed."
function in_slices(call, timeout::Real)
    start = time_ns()
    while true
        try
            return call()
        catch error
            has_status(error, Status.TIMED_OUT, Status.INTERRUPTED) || rethrow()
            error.status == Status.TIMED_OUT && (time_ns() - start) / 1e9 >= timeout && rethrow()
        end
        pause()
    end
end

"""
Repeats an [`@attempt`](@ref) that allocates or submits until there is room, collecting garbage if
need be. The `first` may be another.
"""
function patiently(attempt, place::Union{Context,Queue}, first=attempt)::Nothing
    retry = Ref{Union{Handle,Nothing}}(nothing)
    function next_step(call)::UInt32
        step = Ref(STEP_STOP)
        check() do details
            status = call(details)
            status == Status.OK && return status
            isnothing(retry[]) && (retry[] = new_retry(place))
            step[] = retry_step(retry[], details[])
            step[] == STEP_STOP && return status
            @ccall $(@address gt_error_release)(details[]::Opaque)::Cvoid
            Status.OK
        end
        step[]
    end
    try
        step = next_step(first)
        while step != STEP_STOP
            run_step(step)
            step = next_step(attempt)
        end
    finally
        isnothing(retry[]) || release!(retry[])
    end
    nothing
end

"As `patiently`, for an attempt that submits work. Returns the event, which is the call's last output."
macro submitting(queue, call::Expr)
    esc(:(let event = empty_event(), into = Into(event.handle)
        patiently(@attempt($(Expr(:call, call.args..., :(into::Opaque)))), $queue)
        event
    end))
end

# The collector sees a buffer as a few bytes, so it has to be told when memory is filling up.
function relieve_pressure(queue::Queue)::Nothing
    @ccall($(@address gt_context_take_pressure)(queue.context::Opaque)::Bool) || return
    retry = new_retry(queue)
    while (step = retry_step(retry, C_NULL)) != STEP_STOP
        run_step(step)
    end
    release!(retry)
end

"If the context has been released, this stays empty, and its one step is to stop."
function new_retry(context::Context, native::Handle=context.handle)::Handle
    retry, seconds = Handle(@address gt_retry_release), context.wait_limit
    limit = seconds < 1e9 ? round(Int64, seconds * 1e9) : -1
    @ccall gc_safe = true $(@address gt_retry_new)(native::Opaque, limit::Int64, Into(retry)::Opaque, C_NULL::Opaque)::Int32
    retry
end

# A queue goes on after `release!` of its context.
function new_retry(queue::Queue)::Handle
    native = Handle(@address gt_context_release)
    @ccall gc_safe = true $(@address gt_queue_context)(queue::Opaque, Into(native)::Opaque, C_NULL::Opaque)::Int32
    retry = new_retry(queue.context, native)
    release!(native)
    retry
end

function retry_step(retry::Handle, failure::Opaque)
    @ccall gc_safe = true $(@address gt_retry_step)(retry::Opaque, failure::Opaque)::UInt32
end

function run_step(step::UInt32)
    step == STEP_YIELD && return pause()
    drain()
    GC.gc(step == STEP_COLLECT_ALL)
end
