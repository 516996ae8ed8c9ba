# Runs each scenario in a process of its own, under a watchdog.
#
# A scenario prints "passed" once the package has done the right thing. If it has a naive twin, that
# then runs the same code, already compiled, prints "critical" at the step that must hang, and hangs.

using GPUTether, Test

"Seconds after which a scenario is taken to have hung."
const WATCHDOG = 300
"Seconds for which a twin must stay at its critical step, which otherwise takes milliseconds."
const STUCK = 2

function has_opencl()::Bool
    try
        isempty(devices("opencl")) || return true
    catch error
        GPUTether.has_status(error, GPUTether.Status.UNAVAILABLE) || rethrow()
    end
    "opencl" in split(get(ENV, "GPU_TETHER_REQUIRE", ""), ',') && error("OpenCL is required, and has no device")
    println("skipped: Julia's scenarios on OpenCL, which has no device here")
    false
end

const BACKENDS = has_opencl() ? ["mock", "opencl"] : ["mock"]

"Returns the lines that a scenario printed, and how it ended: `:exited`, `:failed`, `:stuck` or `:hung`."
function watch(file::String, arguments::String...; threads::String="2,1")
    julia = `$(Base.julia_cmd()) -O0 --startup-file=no --threads=$threads --project=$(Base.active_project())`
    command = addenv(`$julia $(joinpath(@__DIR__, file)) $arguments`, "BACKENDS" => join(BACKENDS, ','))
    child, lines, verdict = open(command), String[], :failed
    after(seconds, ending) = Timer(_ -> (verdict = ending; kill(child, Base.SIGKILL)), seconds)
    timer = after(WATCHDOG, :hung)
    for line in eachline(child)
        push!(lines, line)
        line == "critical" || continue
        close(timer)
        timer = after(STUCK, :stuck)
    end
    exited = success(child)
    close(timer)
    exited || verdict != :failed || println("$file ended with code $(child.exitcode) and signal $(child.termsignal)")
    lines, exited ? :exited : verdict
end

const PASSES = (["passed"], :exited)
const PASSES_AND_TWIN_HANGS = (["passed", "critical"], :stuck)

@testset verbose = true "GPUTether on $(join(BACKENDS, " and "))" begin
    @testset "the interface, and garbage worth 100 budgets" begin
        @test watch("interface.jl") == PASSES
    end
    @testset "constants and structures match the header" begin
        include("header.jl")
    end
    @testset "handles under locks, in finalizers and in lent vectors" begin
        @test watch("lifetimes.jl") == PASSES
        @test watch("lifetimes.jl"; threads="1,0") == PASSES
    end
    @testset "F3: the main thread waits while a foreign one collects" begin
        @test watch("foreign_thread.jl", "main waits") == PASSES_AND_TWIN_HANGS
    end
    @testset "F3: a foreign thread waits while the main one joins it" begin
        @test watch("foreign_thread.jl", "main joins") == PASSES_AND_TWIN_HANGS
    end
    @testset "F5: finalizers run inside an allocation" begin
        @test watch("finalizers.jl", "inside") == PASSES_AND_TWIN_HANGS
    end
    @testset "finalizers run while the driver's releases block" begin
        @test watch("finalizers.jl", "blocking") == PASSES_AND_TWIN_HANGS
    end
    @testset "an older exit hook and a finalizer at exit can allocate, beside a busy thread" begin
        @test watch("exiting.jl") == (["hook", "finalizer"], :exited)
    end
    @testset "one thread: waits share it, Ctrl-C ends them, and exit leaves work pending" begin
        @test watch("scheduling.jl"; threads="1,0") == PASSES
    end
end
