# Ordinary use, bad input, shortage and keep-alive.

include("support.jl")

function copies_keep_their_data(backend)
    queue = Queue(Context(backend; pinned_budget=4MiB))
    data = collect(Int32, 1:(MiB ÷ 2 + 3))   # more than is staged at once
    first, second = upload(queue, data), DeviceBuffer{Int32}(undef, queue, length(data))
    other = Queue(queue.context)
    copyto!(other, second, first)
    fill!(queue, first, 7)
    @assert download(queue, second) == data
    @assert all(==(7), download(other, first))
    @assert download(queue, upload(queue, Int32[])) == Int32[]

    pinned, small = PinnedBuffer{Int32}(undef, queue, 3), DeviceBuffer{Int32}(undef, queue, 3)
    with_mapped(memory -> memory .= 4:6, pinned; write=true)
    copyto!(queue, small, pinned)
    @assert download(queue, small) == 4:6
end

function kernels_take_every_kind_of_argument()
    context = Context("opencl")
    queue = Queue(context)
    source = """
    kernel void flip(global const int *from, global int *to, int add, local int *group) {
        group[get_local_id(0)] = from[get_global_id(0)];
        barrier(CLK_LOCAL_MEM_FENCE);
        to[get_global_id(0)] = group[1 - get_local_id(0)] + add;
    }"""
    kernel = Kernel(Program(context, source), "flip")
    from, to = upload(queue, Int32[1, 2, 3, 4]), DeviceBuffer{Int32}(undef, queue, 4)
    launch(queue, kernel, ReadOnly(from), to, Int32(10), LocalMemory(8); items=4, group=2)
    @assert download(queue, to) == [12, 11, 14, 13]
    refusal(arguments...) = thrown(() -> launch(queue, kernel, arguments..., LocalMemory(8); items=4, group=2)).message
    @assert occursin("but got float32", refusal(from, to, 10f0))
    @assert occursin("a buffer of int64", refusal(ReadOnly(upload(queue, [1, 2, 3, 4])), to, Int32(10)))
    @assert occursin("a buffer of float32", refusal(upload(queue, ComplexF32[1, 2]), to, Int32(10)))
    launch(queue, kernel, upload(queue, [(UInt32(1), UInt32(2)), (UInt32(3), UInt32(4))]), to, UInt32(0), LocalMemory(8); items=4, group=2)
    @assert download(queue, to) == [2, 1, 4, 3]
    count = Kernel(Program(context, "kernel void count(global int *y) { y[0] = get_work_dim(); }"), "count")
    for items in (1, (1, 1), (1, 1, 1))
        launch(queue, count, to; items)
        @assert download(queue, to)[1] == length(items)
    end
    @assert thrown(() -> launch(queue, kernel, "text"; items=4)) isa ArgumentError
    @assert thrown(() -> launch(queue, kernel; items=(1, 1, 1, 1))) isa ArgumentError
    @assert occursin("absent", thrown(() -> Kernel(Program(context, source), "absent")).message)
end

function bad_input_throws(backend)
    @assert occursin("no backend", thrown(() -> Context("abacus")).message)
    @assert fails(() -> Context(backend; device=length(devices(backend)) + 1), Status.UNAVAILABLE)
    @assert thrown(() -> Context(backend; wait_limit=NaN)) isa ArgumentError
    queue, stranger = Queue(Context(backend)), Queue(Context(backend))
    buffer = upload(queue, Int32[1])
    @assert thrown(() -> DeviceBuffer{String}(undef, queue, 1)) isa ArgumentError
    @assert thrown(() -> DeviceBuffer{Int32}(undef, queue, -1)) isa ArgumentError
    @assert thrown(() -> DeviceBuffer{Int32}(undef, queue, typemax(Int))) isa OverflowError
    @assert thrown(() -> upload!(queue, buffer, Int32[1, 2])) isa DimensionMismatch
    @assert fails(() -> fill!(stranger, buffer, 0), Status.WRONG_CONTEXT)
    @assert thrown(() -> submit((_, _) -> throw(EOFError()), queue, buffer)) isa EOFError
    @assert download(queue, buffer) == [1]
    release!(buffer)
    release!(buffer)
    @assert fails(() -> fill!(queue, buffer, 0), Status.NULL)
    release!(queue)
    @assert close(queue.context).released
    @assert fails(() -> Queue(queue.context), Status.CLOSED)
end

function garbage_worth_100_budgets_is_collected(backend, kind::Type)
    queue = Queue(Context(backend; budget=8MiB, pinned_budget=8MiB))
    for _ in 1:800
        buffer = kind(undef, queue, MiB ÷ 4)
        buffer isa DeviceBuffer && fill!(queue, buffer, 1)
    end
    wait(queue)
    it = stats(queue.context)
    @assert 0 < (kind <: DeviceBuffer ? it.device : it.pinned).peak_reserved_bytes <= 8MiB
end

function old_garbage_is_collected_and_a_true_shortage_throws(backend)
    queue = Queue(Context(backend; budget=8MiB))
    live = Any[nothing]
    elsewhere(() -> (live[1] = DeviceBuffer{Int32}(undef, queue, 6MiB ÷ 4); nothing))
    error = thrown(() -> DeviceBuffer{Int32}(undef, queue, MiB))
    @assert error.status == Status.OUT_OF_MEMORY && error.memory.live_bytes == 6MiB
    empty!(live)   # it has survived full collections, so no lesser one will find it
    @assert length(DeviceBuffer{Int32}(undef, queue, MiB)) == MiB
end

function an_object_is_kept_until_its_work_ends(backend)
    queue, collected = Queue(Context(backend)), Threads.Atomic{Int}(0)
    open_gate = hold(queue, backend)
    elsewhere() do
        for _ in 1:100   # more than one drain takes
            keep_alive(Event(queue), finalizer(_ -> Threads.atomic_add!(collected, 1), Ref(0)))
        end
    end
    GC.gc()
    @assert collected[] == 0
    open_gate()
    collect_until(() -> collected[] == 100)   # with no further call into the package
end

for backend in BACKENDS
    copies_keep_their_data(backend)
    bad_input_throws(backend)
    garbage_worth_100_budgets_is_collected(backend, DeviceBuffer{Int32})
    garbage_worth_100_budgets_is_collected(backend, PinnedBuffer{Int32})
    old_garbage_is_collected_and_a_true_shortage_throws(backend)
    an_object_is_kept_until_its_work_ends(backend)
    backend == "opencl" && kernels_take_every_kind_of_argument()
end
say("passed\n")
