#include "runtime/api/handles.h"
#include "runtime/cpu/cpu_backend.h"

const memplan_backend* memplan_cpu_backend() {
  static constexpr memplan_backend kHandle = memplan::api::DeviceBackend(
      [](std::optional<int>, memplan::Device*& device) {
        device = &memplan::CpuDevice();
        return memplan::Status{};
      });
  return &kHandle;
}
