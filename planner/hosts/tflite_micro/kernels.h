// What TFLite Micro's kernels do with memory.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

namespace wire {
struct Tensor;
}  // namespace wire

// Of the head's buffers, and of what a kernel allocates in the tail.
inline constexpr int64_t kHostAlignment = 16;

// What one operator's kernel asks of the allocator. Sizes in the tail are sums
// of TailBuffers().
struct KernelMemory {
  // In the tail, from Init. All operators' Inits run before any Prepare.
  int64_t init_bytes = 0;
  // In the tail, from Prepare: what grows with the output channels, and the
  // rest.
  int64_t channel_bytes = 0;
  int64_t prepare_bytes = 0;
  // The requests for scratch in the head, in order. One for 0 bytes counts.
  std::vector<int64_t> scratch;
  // Prepare makes a temporary TfLiteTensor of each. None is reclaimed until it
  // returns, so a tensor that it opens twice is listed twice.
  std::vector<TensorIndex> opened;
};

// What `count` allocations of a kernel take. It saturates far above any arena.
int64_t TailBuffers(int64_t bytes, int64_t count = 1);

// Empty for an operator that the host does not register. `op.table` may be
// null for SLICE, PAD and CONCATENATION.
KernelMemory MemoryOf(const Model& model, const OperatorInfo& op, fb::Target);

// The sizes of its scratch buffers that are not empty, in order.
std::vector<int64_t> ScratchBytes(const Model& model, const OperatorInfo& op,
                                  fb::Target);

// False for a custom operator whose kernel we do not know, or whose options we
// cannot read.
bool KnowsScratch(const OperatorInfo& op);

// The operator that Arm's Vela compiler makes of what the NPU runs.
inline bool IsEthosU(const OperatorInfo& op) { return op.IsCustom("ethos-u"); }

// A custom operator's option, as a size. It is 0 if absent.
int64_t CustomCount(const OperatorInfo& op, const char* key);

// As the file has it, before any kernel changes its shape.
const wire::Tensor& StoredTensor(const Model& model, TensorIndex index);

// The numbers of a constant of 32-bit integers, up to more than a kernel has
// axes. Empty for any other tensor, and for null.
Dims IntegersOf(const TensorInfo* tensor);

// The host ignores scales that come without a zero point.
bool IsQuantised(const TensorInfo& tensor);

}  // namespace memplan::tflite
