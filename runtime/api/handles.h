// What the C API's libraries see of each other's handles. They are of one
// version, and share C++ types.
#pragma once

#include <cstdint>
#include <optional>

#include "memplan/runtime.h"
#include "runtime/core/device.h"
#include "runtime/core/transport.h"

// NOLINTBEGIN(readability-identifier-naming): the names are the C API's.

struct memplan_backend {
  // Null for a backend that needs no more of the host than memcpy.
  memplan::Status (*open_device)(std::optional<int> ordinal,
                                 memplan::Device*& device);
  memplan::Status (*make)(memplan::Device* device,
                          const memplan::BackendOptions& options,
                          memplan::Backend*& backend);
  void (*destroy)(memplan::Backend* backend);
  // Of the device, if the caller has named one.
  std::optional<int> ordinal;
  // If not null, it serves in place of one that `make` would give.
  memplan::Backend* ready = nullptr;
};

struct memplan_world {
  // The world keeps the transport until Disconnect.
  virtual memplan::Status Connect(const memplan_plan* plan, uint32_t rank,
                                  memplan::Device* device,
                                  memplan::Backend& backend,
                                  memplan::Transport*& transport) = 0;
  virtual void Disconnect(uint32_t rank) = 0;

 protected:
  ~memplan_world() = default;
};

// NOLINTEND(readability-identifier-naming)

namespace memplan::api {

// The handle of a backend that its device makes.
constexpr memplan_backend DeviceBackend(
    Status (*open_device)(std::optional<int>, Device*&),
    std::optional<int> ordinal = std::nullopt) {
  return {open_device,
          [](Device* device, const BackendOptions& options, Backend*& backend) {
            std::unique_ptr<Backend> made;
            const Status status = device->MakeBackend(options, made);
            backend = made.release();
            return status;
          },
          [](Backend* backend) { delete backend; }, ordinal};
}

}  // namespace memplan::api
