# Handles where finalizers cannot run, in a user's finalizers, in a lent vector and under Ctrl-C.

include("support.jl")
Base.exit_on_sigint(false)

const BUDGET = 8MiB
small_queue(backend) = Queue(Context(backend; budget=BUDGET, pinned_budget=BUDGET))

"Runs `f` as the finalizer of something that is garbage now, and throws what it throws."
function as_finalizer(f)
    outcome = Ref{Any}(missing)
    elsewhere(() -> (finalizer(_ -> outcome[] = thrown(f), Ref(0)); nothing))
    collect_until(() -> !ismissing(outcome[]))
    isnothing(outcome[]) || throw(outcome[])
end

function without_finalizers(f)
    GC.enable_finalizers(false)
    f()
    GC.enable_finalizers(true)
end

@noinline keep_the_budget(queue::Queue) = keep_alive(Event(queue), DeviceBuffer{UInt8}(undef, queue, BUDGET))

function churn(queue::Queue, count::Int)
    for _ in 1:count
        fill!(queue, DeviceBuffer{Int32}(undef, queue, MiB ÷ 4), 1)
        with_mapped(first, PinnedBuffer{Int32}(undef, queue, MiB ÷ 4))
    end
end

function garbage_is_released_where_finalizers_cannot_run(backend)
    queue = small_queue(backend)
    for around in (f -> lock(f, ReentrantLock()), without_finalizers, as_finalizer)
        around() do
            keep_the_budget(queue)
            churn(queue, 24)
        end
    end
    release!(queue.context)
    @sync for _ in 1:2
        Threads.@spawn lock(() -> churn(queue, 24), ReentrantLock())
    end
end

"Julia runs the newest finalizer first, so this one is older than all that it uses."
function a_finalizer_uses_what_only_it_can_reach(backend)
    outcome = Ref{Any}(missing)
    elsewhere() do
        cache = finalizer(Ref{Any}()) do it
            outcome[] = thrown() do
                queue, buffer, pinned, event, kernel = it[]
                GC.gc()
                upload(queue, Int32[2, 2, 2])
                wait(event)
                isnothing(kernel) || launch(queue, kernel; items=1)
                @assert download(queue, buffer) == with_mapped(copy, pinned) == [1, 1, 1]
                @assert stats(queue.context).device.live_buffers >= 1
            end
        end
        queue = small_queue(backend)
        buffer = upload(queue, Int32[1, 1, 1])
        kernel = backend == "opencl" ? Kernel(Program(queue.context, "kernel void nothing() {}"), "nothing") : nothing
        cache[] = (queue, buffer, download_async(queue, buffer)..., kernel)
        nothing
    end
    collect_until(() -> !ismissing(outcome[]))
    isnothing(outcome[]) || throw(outcome[])
end

function a_finalizer_waits_with_no_task_switch(backend)
    queue = small_queue(backend)
    open_gate = hold(queue, backend)
    as_finalizer() do
        @assert fails(() -> wait(queue; timeout=0.01), Status.TIMED_OUT)
        open_gate()
        wait(queue)
    end
end

function a_lent_vector_is_taken_back(backend)
    queue = small_queue(backend)
    pinned, leaked = PinnedBuffer{Int32}(undef, queue, 3), Any[]
    refuses(f) = thrown(f) isa ArgumentError
    returned = with_mapped(it -> it .= 4:6, pinned; write=true)
    thrown() do
        with_mapped(pinned) do it
            push!(leaked, it, view(it, 2:3), reshape(it, 1, 3), reinterpret(UInt32, it))
            throw(EOFError())
        end
    end
    for it in [Any[returned]; leaked]
        @assert refuses(() -> it[1]) && refuses(() -> sum(it)) && refuses(() -> copy(it)) && refuses(() -> it[1] = 0)
    end
    @assert length(leaked) == 4 && occursin("no longer mapped", repr(MIME"text/plain"(), returned))
    with_mapped(pinned) do it
        @assert it == 4:6 && copy(it) isa Vector{Int32} && unsafe_load(pointer(it), 2) == 5
        @assert refuses(() -> it[1] = 0) && thrown(() -> it[4]) isa BoundsError
        release!(pinned)
        @assert refuses(() -> it[1])
    end
end

function a_deep_copy_shares_a_queue_and_refuses_a_buffer(backend)
    queue = elsewhere(() -> deepcopy(small_queue(backend)))
    GC.gc()
    buffer = upload(queue, Int32[1])
    @assert thrown(() -> deepcopy([buffer])) isa ArgumentError && download(queue, buffer) == [1]
end

function ctrl_c_in_a_submission_leaves_nothing_claimed(backend)
    queue = small_queue(backend)
    buffer = upload(queue, Int32[1])
    error = thrown() do
        submit(queue, buffer) do _, _
            @ccall kill(getpid()::Cint, 2::Cint)::Cint
            while true
                GC.safepoint()
            end
        end
    end
    @assert error isa InterruptException && download(queue, buffer) == [1]
    @assert fails(() -> GPUTether.watch(C_NULL), Status.NULL)
end

for backend in BACKENDS
    ctrl_c_in_a_submission_leaves_nothing_claimed(backend)
    garbage_is_released_where_finalizers_cannot_run(backend)
    a_finalizer_uses_what_only_it_can_reach(backend)
    a_finalizer_waits_with_no_task_switch(backend)
    a_lent_vector_is_taken_back(backend)
    a_deep_copy_shares_a_queue_and_refuses_a_buffer(backend)
end
say("passed\n")
