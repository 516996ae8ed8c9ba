# Typed buffers, and copies to, from and between them.

"""
    DeviceBuffer{T}(undef, queue, length)
    PinnedBuffer{T}(undef, queue, length)

Memory for any queue of one context. Uses that conflict are ordered on the device, and the memory
of a collected buffer is reused only after the work that uses it.
"""
struct Buffer{Kind,T} <: Resource
    handle::Handle
    length::Int

    function Buffer{Kind,T}(length::Integer) where {Kind,T}
        isbitstype(T) || throw(ArgumentError("a buffer holds plain bits, which $T is not"))
        length >= 0 || throw(ArgumentError("a buffer cannot have $length elements"))
        new(Handle(@address gt_buffer_release), length)
    end
end

const DeviceBuffer{T} = Buffer{:device,T}
const PinnedBuffer{T} = Buffer{:pinned,T}

Base.length(buffer::Buffer) = buffer.length
Base.eltype(::Type{Buffer{Kind,T}}) where {Kind,T} = T
Base.sizeof(buffer::Buffer) = Base.checked_mul(buffer.length, Base.elsize(Vector{eltype(buffer)}))
Base.show(io::IO, buffer::Buffer) = print(io, length(buffer), "-element ", typeof(buffer))
Base.deepcopy_internal(::Buffer, ::IdDict) = throw(ArgumentError("copying a buffer takes a queue: use copyto!"))

function DeviceBuffer{T}(::UndefInitializer, queue::Queue, length::Integer) where {T}
    buffer = DeviceBuffer{T}(length)
    bytes, into = sizeof(buffer), Into(buffer.handle)
    at_once = @attempt gt_queue_try_alloc(queue::Opaque, bytes::Csize_t, into::Opaque)
    patiently(@attempt(gt_queue_alloc(queue::Opaque, bytes::Csize_t, into::Opaque)), queue, at_once)
    relieve_pressure(queue)
    buffer
end

function PinnedBuffer{T}(::UndefInitializer, queue::Queue, length::Integer) where {T}
    buffer = PinnedBuffer{T}(length)
    bytes, into = sizeof(buffer), Into(buffer.handle)
    patiently(@attempt(gt_queue_alloc_pinned(queue::Opaque, bytes::Csize_t, into::Opaque)), queue)
    relieve_pressure(queue)
    buffer
end

function same_length(destination, source)
    length(destination) == length(source) ||
        throw(DimensionMismatch("cannot copy $(length(source)) elements to $(length(destination))"))
end

"Allocates a buffer and enqueues a copy of `data`, which may be changed as soon as this returns."
function upload(queue::Queue, data::AbstractArray{T})::DeviceBuffer{T} where {T}
    buffer = DeviceBuffer{T}(undef, queue, length(data))
    upload!(queue, buffer, data)
    buffer
end

"Enqueues a copy of `data`, which may be changed as soon as this returns."
function upload!(queue::Queue, buffer::DeviceBuffer{T}, data::AbstractArray{T})::Event where {T}
    same_length(buffer, data)
    dense = convert(Array{T}, data)
    GC.@preserve dense upload_bytes(queue, buffer.handle, Opaque(pointer(dense)), sizeof(buffer))
end

function upload_bytes(queue::Queue, buffer::Handle, data::Opaque, bytes::Int)::Event
    for offset in Iterators.countfrom(0, queue.context.stage_bytes)
        part = min(queue.context.stage_bytes, bytes - offset)
        event = @submitting queue gt_queue_upload(
            queue::Opaque, buffer::Opaque, offset::Csize_t, (data + offset)::Opaque, part::Csize_t
        )
        offset + part == bytes && return event
    end
end

"Enqueues a copy to a new pinned buffer, and returns that and the copy's event."
function download_async(queue::Queue, buffer::DeviceBuffer{T})::Tuple{PinnedBuffer{T},Event} where {T}
    pinned = PinnedBuffer{T}(undef, queue, length(buffer))
    pinned, copyto!(queue, pinned, buffer)
end

"Copies a buffer to a new vector, and waits for it as [`wait`](@ref) does."
function Base.download(queue::Queue, buffer::DeviceBuffer{T}; timeout::Real=Inf)::Vector{T} where {T}
    pinned, event = download_async(queue, buffer)
    try
        wait(event; timeout)
        with_mapped(copy, pinned)
    finally
        release!(pinned)
    end
end

"Enqueues a copy between two buffers of one length, of which one may be pinned."
function Base.copyto!(queue::Queue, destination::Buffer{<:Any,T}, source::Buffer{<:Any,T})::Event where {T}
    same_length(destination, source)
    @submitting queue gt_queue_copy(
        queue::Opaque, source::Opaque, 0::Csize_t, destination::Opaque, 0::Csize_t, sizeof(source)::Csize_t
    )
end

"Enqueues a write of `value` to every element. Elements have 1, 2, 4, 8 or 16 bytes."
function Base.fill!(queue::Queue, buffer::DeviceBuffer{T}, value)::Event where {T}
    pattern = Ref{T}(value)
    @submitting queue gt_queue_fill(
        queue::Opaque, buffer::Opaque, 0::Csize_t, sizeof(buffer)::Csize_t, pattern::Opaque, sizeof(T)::Csize_t
    )
end
