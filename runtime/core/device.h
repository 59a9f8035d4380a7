// A place to run: its memory, and backends that compute there. The tools use
// this; an embedder with memory of its own needs only a Backend.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>

#include "runtime/core/backend.h"

namespace memplan {

struct BackendOptions {
  // Lets f32 products round their factors to 10 bits, where that is faster.
  bool allow_tf32 = false;
  // On the CPU; 0 is the rank's share of the cores.
  uint32_t threads = 0;
  // On CUDA, the caller's cudaStream_t to use as stream 0.
  void* stream = nullptr;
  // On CUDA, never captures a stream.
  bool no_graphs = false;
};

// Of the whole device, other processes included.
struct MemoryUse {
  int64_t used_bytes = 0;
  int64_t free_bytes = 0;
};

// Every call has finished when it returns. None waits for a backend's steps. A
// failure's message lasts until the next failure on that thread.
class Device {
 public:
  virtual ~Device() = default;

  // "cpu", or a GPU's model.
  virtual const char* name() const = 0;
  // Whether the host can use this memory directly, and the device the host's.
  virtual bool is_host() const = 0;
  // Its number among the visible GPUs.
  virtual int ordinal() const { return 0; }
  // Nothing for the host.
  virtual Status QueryMemory(std::optional<MemoryUse>& use) = 0;

  virtual Status MakeBackend(const BackendOptions& options,
                             std::unique_ptr<Backend>& backend) = 0;

  // Aligned to kWorkspaceAlignment. The host takes room only for pages that are
  // written; with `sparse`, the size may pass the machine's memory.
  virtual Status Allocate(int64_t bytes, bool sparse,
                          std::span<std::byte>& memory) = 0;
  virtual void Free(std::span<std::byte> memory) = 0;
  // The contents are no longer needed, and may stop taking room.
  virtual void Discard(std::span<std::byte> /*range*/) {}

  // Each side may be the host's memory or the device's.
  virtual Status Copy(std::span<const std::byte> from, std::byte* to) = 0;
  virtual Status Fill(std::span<std::byte> range, std::byte value) = 0;
};

// What a backend's module exports under kOpenDeviceSymbol. `version` is the
// caller's, since the two sides share C++ types. The device is never destroyed.
using OpenDeviceFunction = void (*)(const char* version, Device** device,
                                    Status* status);
inline constexpr const char* kOpenDeviceSymbol = "MemplanOpenDevice";

}  // namespace memplan
