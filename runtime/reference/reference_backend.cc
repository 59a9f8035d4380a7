#include "runtime/reference/reference_backend.h"

#include <new>

#include "runtime/reference/routines.h"

namespace memplan {
namespace {

class WholeBackend final : public PlainBackend {
 public:
  Status Prepare(const Call& call) override {
    if (reference::Choose(call)) return {};
    return {Code::kNoKernel, "the reference backend lacks this primitive",
            call.step};
  }

  Status Launch(const Call& call) noexcept override {
    const auto [kernel, activation] =
        reference::Choose(call).value_or(reference::Choice{});
    return reference::Launch(
        call, kernel != nullptr ? kernel->launch : nullptr,
        activation != nullptr ? activation->launch : nullptr);
  }
};

}  // namespace

Backend& ReferenceBackend() {
  // A static object would link atexit, and with it the heap.
  alignas(WholeBackend) static std::byte place[sizeof(WholeBackend)];
  static Backend* const backend = new (place) WholeBackend;
  return *backend;
}

}  // namespace memplan
