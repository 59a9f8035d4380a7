// The device, its errors and its memory.
#include "tests/runtime/cuda/emulator/runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <span>

#include "schema/limits.h"

namespace memplan::emulator {
namespace {

constexpr int64_t kAlignment = 256;
// A NaN in every floating type.
constexpr int kRubbish = 0xff;

// They share their memory. A context is the address of one of these.
constexpr int kGpus = 2;
char contexts[kGpus];
thread_local char* current_context = nullptr;

int GetContext(char** context) {
  *context = current_context;
  return 0;
}

int SetContext(char* context) {
  current_context = context;
  return 0;
}

struct Allocation {
  size_t bytes = 0;
  bool on_device = false;
  // Without the inaccessible page on either side.
  std::span<char> pages;
};

std::map<const char*, Allocation> allocations;

size_t TotalBytes() {
  const char* text = std::getenv("MEMPLAN_EMULATED_BYTES");
  return text != nullptr ? std::strtoull(text, nullptr, 10) : size_t{1} << 30;
}

size_t FreeBytes() {
  const std::scoped_lock lock(turn);
  size_t left = TotalBytes();
  for (const auto& [address, allocation] : allocations) {
    if (allocation.on_device) left -= std::min(left, allocation.pages.size());
  }
  return left;
}

void Protect(std::span<char> pages, bool accessible) {
  if (mprotect(pages.data(), pages.size(),
               accessible ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    std::perror("CUDA emulator: mprotect");
    std::abort();
  }
}

// Ends as near to the following inaccessible page as its alignment allows.
cudaError_t Allocate(void** pointer, size_t bytes, bool on_device) {
  const std::scoped_lock lock(turn);
  if (const cudaError_t error = CheckNotCapturing()) return error;
  *pointer = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (on_device && bytes > FreeBytes()) return cudaErrorMemoryAllocation;
  const int64_t page = sysconf(_SC_PAGESIZE);
  const size_t usable = RoundUp(static_cast<int64_t>(bytes), page);
  void* mapping = mmap(nullptr, usable + 2 * page, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return cudaErrorMemoryAllocation;
  const std::span pages(static_cast<char*>(mapping) + page, usable);
  Protect(pages, true);
  std::memset(pages.data(), kRubbish, usable);
  Protect(pages, !on_device);
  char* start =
      pages.data() + usable - RoundUp(static_cast<int64_t>(bytes), kAlignment);
  allocations[start] = {bytes, on_device, pages};
  *pointer = start;
  return cudaSuccess;
}

cudaError_t Release(void* pointer, bool on_device) {
  const std::scoped_lock lock(turn);
  if (const cudaError_t error = CheckNotCapturing()) return error;
  if (pointer == nullptr) return cudaSuccess;
  const auto found = allocations.find(static_cast<char*>(pointer));
  if (found == allocations.end() || found->second.on_device != on_device) {
    return cudaErrorInvalidValue;
  }
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  const int64_t page = sysconf(_SC_PAGESIZE);
  const std::span<char> pages = found->second.pages;
  munmap(pages.data() - page, pages.size() + 2 * page);
  allocations.erase(found);
  return cudaSuccess;
}

// kOverrun starts in an allocation and passes its end.
enum class Place : uint8_t { kPageable, kPinned, kDevice, kOverrun };

Place Locate(const void* pointer, size_t bytes) {
  const std::scoped_lock lock(turn);
  const char* start = static_cast<const char*>(pointer);
  const auto next = allocations.upper_bound(start);
  if (next == allocations.begin()) return Place::kPageable;
  const auto& [base, allocation] = *std::prev(next);
  const size_t offset = start - base;
  if (offset >= allocation.bytes) return Place::kPageable;
  if (bytes > allocation.bytes - offset) return Place::kOverrun;
  return allocation.on_device ? Place::kDevice : Place::kPinned;
}

cudaMemcpyKind Direction(Place from, Place to) {
  if (from == Place::kDevice) {
    return to == from ? cudaMemcpyDeviceToDevice : cudaMemcpyDeviceToHost;
  }
  return to == Place::kDevice ? cudaMemcpyHostToDevice : cudaMemcpyHostToHost;
}

}  // namespace

int CurrentGpu() {
  return current_context != nullptr
             ? static_cast<int>(current_context - contexts)
             : 0;
}

void SetDeviceMemoryAccessible(bool accessible) {
  for (const auto& [address, allocation] : allocations) {
    if (allocation.on_device) Protect(allocation.pages, accessible);
  }
}

}  // namespace memplan::emulator

using namespace memplan::emulator;

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return "no error";
    case cudaErrorInvalidValue:
      return "invalid argument";
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorInvalidConfiguration:
      return "invalid configuration argument";
    case cudaErrorInvalidDevice:
      return "invalid device ordinal";
    case cudaErrorInvalidResourceHandle:
      return "invalid resource handle";
    case cudaErrorIllegalState:
      return "the operation cannot be performed in the present state";
    case cudaErrorNotReady:
      return "device not ready";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    case cudaErrorStreamCaptureUnmatched:
      return "the capture was not initiated in this stream";
    case cudaErrorStreamCaptureUnjoined:
      return "capturing stream has unjoined work";
    case cudaErrorStreamCaptureIsolation:
      return "dependency created on uncaptured work in another stream";
    case cudaErrorStreamCaptureImplicit:
      return "the legacy stream would depend on a capturing stream";
    case cudaErrorCapturedEvent:
      return "the event was last recorded in a capturing stream";
    default:
      return "unrecognized error code";
  }
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kGpus) return cudaErrorInvalidDevice;
  current_context = &contexts[device];
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = CurrentGpu();
  return cudaSuccess;
}

#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(
    const char* symbol, void** function, unsigned /*version*/,
#else
cudaError_t cudaGetDriverEntryPoint(
    const char* symbol, void** function,
#endif
    unsigned long long /*flags*/, cudaDriverEntryPointQueryResult* /*found*/) {
  *function = std::strcmp(symbol, "cuCtxGetCurrent") == 0
                  ? reinterpret_cast<void*>(GetContext)
                  : reinterpret_cast<void*>(SetContext);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= kGpus) return cudaErrorInvalidDevice;
  *properties = {};
  std::snprintf(properties->name, sizeof(properties->name), "emulated GPU");
  properties->major = 8;
  properties->totalGlobalMem = TotalBytes();
  properties->unifiedAddressing = 1;
  properties->canMapHostMemory = 1;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = FreeBytes();
  *total = TotalBytes();
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  return Allocate(pointer, bytes, true);
}

cudaError_t cudaFree(void* pointer) { return Release(pointer, true); }

cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned /*flags*/) {
  return Allocate(pointer, bytes, false);
}

cudaError_t cudaFreeHost(void* pointer) { return Release(pointer, false); }

cudaError_t cudaHostGetDevicePointer(void** device, void* host,
                                     unsigned flags) {
  if (flags != 0 || Locate(host, 1) != Place::kPinned) {
    return cudaErrorInvalidValue;
  }
  *device = host;
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes,
                            cudaMemcpyKind kind, cudaStream_t stream) {
  if (const cudaError_t error = CheckStream(stream)) return error;
  if (bytes == 0) return cudaSuccess;
  const Place source = Locate(from, bytes);
  const Place target = Locate(to, bytes);
  if (source == Place::kOverrun || target == Place::kOverrun ||
      (kind != cudaMemcpyDefault && kind != Direction(source, target))) {
    return cudaErrorInvalidValue;
  }
  Enqueue(stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes,
                            cudaStream_t stream) {
  if (const cudaError_t error = CheckStream(stream)) return error;
  if (bytes == 0) return cudaSuccess;
  if (Locate(to, bytes) != Place::kDevice) return cudaErrorInvalidValue;
  Enqueue(stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}
