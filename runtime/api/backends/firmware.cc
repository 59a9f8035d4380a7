// Runs a plan with the kernels that were chosen for it when it was made.

#include "memplan/firmware.h"

#include <new>

#include "runtime/api/arguments.h"
#include "runtime/api/handles.h"
#include "runtime/reference/kernels.h"
#include "runtime/reference/reference_backend.h"

// NOLINTNEXTLINE(readability-identifier-naming): the name is the C API's.
struct memplan_routine {
  memplan::reference::Launcher launch;
};

#define MEMPLAN_ROW(function, name, ...)                      \
  extern "C" const memplan_routine memplan_routine_##name = { \
      memplan::reference::function};
MEMPLAN_ROUTINES(MEMPLAN_ROW)
#undef MEMPLAN_ROW

namespace memplan::api {
namespace {

class LinkedBackend final : public PlainBackend {
 public:
  explicit LinkedBackend(const memplan_linked_step* steps) : steps_(steps) {}

  const memplan_backend* handle() const { return &handle_; }

  Status Prepare(const Call& /*call*/) override { return {}; }

  Status Launch(const Call& call) noexcept override {
    const auto [kernel, activation] = steps_[call.step];
    return reference::Launch(
        call, kernel != nullptr ? kernel->launch : nullptr,
        activation != nullptr ? activation->launch : nullptr);
  }

 private:
  const memplan_linked_step* steps_;
  memplan_backend handle_ = {.ready = this};
};

}  // namespace

extern "C" memplan_code memplan_start_firmware(const memplan_firmware* firmware,
                                               const memplan_kernel* kernels,
                                               uint32_t kernel_count,
                                               memplan_instance** instance,
                                               memplan_error* error) {
  const Plan plan = Plan::Trusted(firmware->plan);
  if (plan.root().producer()->string_view() != "memplan " MEMPLAN_VERSION) {
    *instance = nullptr;
    return Report({Code::kNewerFormat,
                   "the model was planned by another version of memplan"},
                  error);
  }
  auto* backend = new (firmware->storage.data) LinkedBackend(firmware->steps);
  const memplan_options options = {.size = sizeof options,
                                   .backend = backend->handle(),
                                   .kernels = kernels,
                                   .kernel_count = kernel_count};
  const memplan_code code = memplan_create(
      HandleOf(plan), &options, backend + 1,
      firmware->storage.bytes - sizeof *backend, instance, error);
  if (code != MEMPLAN_OK || firmware->memory.external_count > 0) return code;
  return memplan_bind(*instance, &firmware->memory, error);
}

}  // namespace memplan::api
