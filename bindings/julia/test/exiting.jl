# Exit hooks run newest first, so this one runs after any that the package could register.
atexit(() -> round_trip("hook"))

include("support.jl")

const QUEUE = Queue(Context(last(BACKENDS)))

round_trip(name) = download(QUEUE, upload(QUEUE, Int32[1, 2])) == [1, 2] && say("$name\n")

const KEPT = finalizer(_ -> round_trip("finalizer"), Ref(0))
const BUSY = Base.Event()
Threads.@spawn let queue = Queue(Context("mock"))
    while true
        DeviceBuffer{UInt8}(undef, queue, 64)
        notify(BUSY)
    end
end
wait(BUSY)
