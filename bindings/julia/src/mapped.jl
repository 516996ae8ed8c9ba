# Lending a pinned buffer's memory to the host.

"""
The dense vector that [`with_mapped`](@ref) lends. Once that has returned, or the buffer has been
released, it and all views of it throw instead of touching the memory.
"""
mutable struct Mapped{T} <: DenseVector{T}
    const buffer::PinnedBuffer{T}
    const data::Ptr{T}
    const writable::Bool
    lent::Bool
end

"""
    with_mapped(f, pinned; write=false, timeout=Inf)

Waits for the conflicting uses of a pinned buffer, then calls `f` with a [`Mapped`](@ref) vector over
its memory. `f` must submit no conflicting use. To keep the contents, `copy` them.
"""
function with_mapped(f, buffer::PinnedBuffer{T}; write::Bool=false, timeout::Real=Inf) where {T}
    data, access = Ref(C_NULL), write ? WRITE : READ
    in_slices(timeout) do
        @checked gt_buffer_map(buffer::Opaque, access::UInt32, SLICE_NS::Int64, C_NULL::Opaque, data::Ref{Opaque})
    end
    vector = Mapped{T}(buffer, data[], write, true)
    try
        f(vector)
    finally
        vector.lent = false
    end
end

is_lent(it::Mapped) = it.lent && Base.unsafe_convert(Opaque, it.buffer.handle) != C_NULL

function Base.unsafe_convert(::Type{Ptr{T}}, it::Mapped{T}) where {T}
    is_lent(it) || throw(ArgumentError("this vector is no longer mapped; copy it inside with_mapped"))
    it.data
end

Base.size(it::Mapped) = (length(it.buffer),)
Base.elsize(::Type{Mapped{T}}) where {T} = Base.elsize(Vector{T})
Base.IndexStyle(::Type{<:Mapped}) = IndexLinear()
Base.dataids(it::Mapped) = (UInt(it.data),)

Base.@propagate_inbounds function Base.getindex(it::Mapped, index::Int)
    @boundscheck checkbounds(it, index)
    GC.@preserve it unsafe_load(pointer(it), index)
end

Base.@propagate_inbounds function Base.setindex!(it::Mapped, value, index::Int)
    @boundscheck checkbounds(it, index)
    it.writable || throw(ArgumentError("this vector is mapped for reading; pass write=true"))
    GC.@preserve it unsafe_store!(pointer(it), value, index)
    it
end

function Base.copy(it::Mapped{T}) where {T}
    result = Vector{T}(undef, length(it))
    GC.@preserve it result unsafe_copyto!(pointer(result), pointer(it), length(it))
    result
end

Base.deepcopy_internal(it::Mapped, ::IdDict) = throw(ArgumentError("use copy for a mapped vector"))

# An assignment to the vector returns it, so the REPL shows one that has been taken back.
Base.show(io::IO, it::Mapped) = is_lent(it) ? show(io, copy(it)) : print(io, summary(it), ", no longer mapped")
Base.show(io::IO, ::MIME"text/plain", it::Mapped) = show(io, it)
