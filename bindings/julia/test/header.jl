# Holds the package's constants and structures to gpu_tether.h by name, through a C compiler.

const INCLUDE = joinpath(@__DIR__, "..", "..", "c", "include")
const STRUCTURES = (
    gt_options=GPUTether.Options, gt_memory_stats=GPUTether.MemoryStats, gt_stats=GPUTether.Counters,
    gt_close_report=GPUTether.CloseReport, gt_argument=GPUTether.Argument, gt_place=GPUTether.Place,
    gt_slot=GPUTether.Slot,
)
"The header's constants for which the package has no use."
const UNUSED = ["GT_BORROWED", "GT_OWNED", "GT_HISTORY_TRACE", "GT_HISTORY_TIMELINE", "GT_HISTORY_PAGE"]
"The package's numbers that are its own."
const OWN = [:SLICE_NS]

function constants()::Dict{String,Int}
    named = [
        "GT_$name" => getglobal(scope, name) for scope in (GPUTether, GPUTether.Status) for
        name in setdiff(names(scope; all=true), OWN) if getglobal(scope, name) isa Integer
    ]
    scalars = ["GT_$(uppercase(string(type)))" => GPUTether.scalar_code(type) for (type, _) in GPUTether.SCALARS]
    Dict([named; scalars])
end

function conditions(name::Symbol, type::DataType)::Vector{String}
    found = ["sizeof($name) == $(sizeof(type))"]
    for (index, field) in enumerate(fieldnames(type))
        member, its_type = "(($name *)0)->$field", fieldtype(type, index)
        push!(found, "offsetof($name, $field) == $(fieldoffset(type, index))", "sizeof($member) == $(sizeof(its_type))")
        push!(found, "_Generic($member, double: 1, default: 0) == $(Int(its_type == Cdouble))")
    end
    found
end

function compiles(claims::Vector{String}; stderr=stderr)::Bool
    source = join(["#include <gpu_tether.h>"; ["_Static_assert($it, \"$it\");" for it in claims]], '\n')
    success(pipeline(`cc -I$INCLUDE -fsyntax-only -xc -`; stdin=IOBuffer(source), stderr))
end

@test compiles(["$name == $value" for (name, value) in constants()])
@test compiles(mapreduce(splat(conditions), vcat, collect(pairs(STRUCTURES))))
@test !compiles(conditions(:gt_place, @NamedTuple{memory::Ptr{Cvoid}, address::UInt, offset::UInt}); stderr=devnull)
defined = [it[1] for it in eachmatch(r"^#define (GT_\w+)"m, read(joinpath(INCLUDE, "gpu_tether.h"), String))]
@test issetequal(setdiff(defined, keys(constants())), UNUSED)
