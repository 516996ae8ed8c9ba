// PyTorch's caching allocator behind C functions. The runner carries this source, and compiles it
// against whichever PyTorch the machine has.

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#if __has_include(<c10/cuda/PeerToPeerAccess.h>)
#include <c10/cuda/PeerToPeerAccess.h>
#define HAS_PEER_CACHE
#endif

#include <cstdio>
#include <exception>

namespace caching = c10::cuda::CUDACachingAllocator;

// The rest of PyTorch, which is not loaded, would say through this whether a device is in use.
namespace c10::cuda::_internal {
void setHasPrimaryContext(bool (*answer)(DeviceIndex));
}

// No exception may unwind into Rust.
template <typename Call>
static bool attempt(Call call) noexcept {
  try {
    call();
    return true;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "PyTorch: %s\n", error.what());
    return false;
  }
}

extern "C" bool peer_init() {
  return attempt([] {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex it) { return it == 0; });
    caching::init(c10::cuda::device_count());
#ifdef HAS_PEER_CACHE
    // Expandable segments ask this cache what kind of page to make.
    c10::cuda::detail::init_p2p_access_cache(c10::cuda::device_count());
#endif
  });
}

extern "C" bool peer_set_expandable(bool is_on) {
  return attempt([=] {
    caching::setAllocatorSettings(is_on ? "expandable_segments:True" : "expandable_segments:False");
  });
}

extern "C" bool peer_alloc(void** block, size_t bytes, cudaStream_t stream) {
  return attempt([=] { *block = caching::raw_alloc_with_stream(bytes, stream); });
}

extern "C" bool peer_free(void* block) {
  return attempt([=] { caching::raw_delete(block); });
}

extern "C" bool peer_empty_cache() {
  return attempt([] { caching::emptyCache(); });
}
