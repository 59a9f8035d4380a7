#include "runtime/session/footprint.h"

#include <algorithm>
#include <utility>

namespace memplan {
namespace {

// With the functions of the model's own source.
constexpr int64_t kCoreFlashBytes = 13'900;
// Of the general kernels together: conversions, and doubles in software.
constexpr int64_t kGeneralFlashBytes = 5'700;
// All the kernels share more than their rows can say.
constexpr int64_t kAllKernelsFlashBytes = 85'000;

// From the model's functions down to a kernel, and to a product's activation;
// and the most without either.
constexpr int64_t kStackToKernelBytes = 560;
constexpr int64_t kStackToActivationBytes = 704;
constexpr int64_t kCoreStackBytes = 800;
constexpr int64_t kBareInstanceBytes = 320;
constexpr int64_t kStaticBytes = 4;

}  // namespace

reference::Choice Footprint::Add(const Call& call) {
  most_operands_ = std::max(most_operands_, call.operands.size());
  if (call.op == Op::kOpaque) opaque_.insert(call.attributes->kernel()->str());
  const auto choice = reference::Choose(call).value_or(reference::Choice{});
  for (const auto& [routine, above] :
       {std::pair(choice.kernel, kStackToKernelBytes),
        std::pair(choice.activation, kStackToActivationBytes)}) {
    if (routine == nullptr) continue;
    routines_.insert(routine);
    stack_bytes_ = std::max(stack_bytes_, above + routine->stack_bytes);
    library_bytes_ = std::max<int64_t>(library_bytes_, routine->static_bytes);
  }
  return choice;
}

int64_t Footprint::FlashBytes() const {
  int64_t bytes = std::ranges::any_of(routines_, &reference::Routine::general)
                      ? kGeneralFlashBytes
                      : 0;
  for (const auto* routine : routines_) bytes += routine->flash_bytes;
  return kCoreFlashBytes + std::min(bytes, kAllKernelsFlashBytes);
}

int64_t Footprint::InstanceBytes() const {
  return kBareInstanceBytes +
         8 * (counts_.arenas + counts_.externals + counts_.variables) +
         32 * std::ssize(opaque_) +
         40 * static_cast<int64_t>(std::min(most_operands_, kMaxOperands));
}

int64_t Footprint::RamBytes() const {
  // The state and the instance need aligning too.
  return InstanceBytes() + (counts_.arenas + 2) * counts_.alignment +
         kStaticBytes + library_bytes_ +
         std::max(stack_bytes_, kCoreStackBytes);
}

}  // namespace memplan
