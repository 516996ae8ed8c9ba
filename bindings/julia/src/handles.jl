# The library's handles, which the collector itself releases.
#
# A finalizer would not do. None runs while its task holds a lock or is inside another finalizer, and
# one may run before a user's finalizer that needs the handle. So a handle lives in an object of a
# foreign type (julia_gcext.h), whose sweep function is `gt_slot_release`. The collector calls that once
# nothing can reach the object, finalizers included. It takes no lock and calls no Julia code (R1).

const SLOT_TYPE = Ref{DataType}()

function new_slot_type()::DataType
    mark, sweep, has_pointers, is_large = C_NULL, @address(gt_slot_release), false, false
    @ccall jl_new_foreign_type(
        :SweptSlot::Any, GPUTether::Any, Any::Any, mark::Opaque, sweep::Opaque, has_pointers::Cint, is_large::Cint
    )::Any
end

"""
Owns one of the library's handles. It is made empty and filled by the call, through [`Into`](@ref),
so that an interrupt can never come between getting a handle and giving it to the collector.
"""
mutable struct Handle
    const object::Any
    "The object's contents, which start with the handle."
    const slot::Ptr{Slot}

    function Handle(release::Opaque)
        object = @ccall jl_gc_alloc_typed(Core.getptls()::Opaque, sizeof(Slot)::Csize_t, SLOT_TYPE[]::Any)::Any
        slot = @ccall jl_value_ptr(object::Any)::Ptr{Slot}
        unsafe_store!(slot, Slot(C_NULL, release))
        @ccall jl_gc_schedule_foreign_sweepfunc(Core.getptls()::Opaque, object::Any)::Cvoid
        new(object, slot)
    end
end

struct Into
    handle::Handle
end

Base.unsafe_convert(::Type{Opaque}, handle::Handle) = GC.@preserve handle unsafe_load(Ptr{Opaque}(handle.slot), :monotonic)
Base.unsafe_convert(::Type{Opaque}, into::Into) = Opaque(into.handle.slot)

# A second object with the same contents would not keep the handle alive.
Base.deepcopy_internal(handle::Handle, ::IdDict) = handle

release!(handle::Handle)::Nothing = @ccall $(@address gt_slot_release)(Into(handle)::Opaque)::Cvoid

"Anything with a `handle` field."
abstract type Resource end

Base.cconvert(::Type{Opaque}, resource::Resource) = resource.handle

"""
    release!(resource)

Does now what the collector would do later, even while the device is using the resource. Later calls
with it throw. No other thread may be in a call with it.
"""
release!(resource::Resource) = release!(resource.handle)
