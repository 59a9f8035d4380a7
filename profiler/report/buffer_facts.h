// What reports say about each buffer of a rank. All text is Printable().
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "profiler/verify/lives.h"
#include "runtime/session/names.h"

namespace memplan {

// Where a step came from. Unknown parts are empty.
struct StepInfo {
  uint32_t step = 0;
  std::string op;
  std::string module;
  // "model.py:12".
  std::string source;
  // The text of that line.
  std::string code;
  // The node's name in the source graph.
  std::string name;
};

StepInfo DescribeStep(const Names& names, uint32_t step);

// A buffer's role decides, where the plan has one. Otherwise inputs and outputs
// are activations, and communication is what a collective makes or changes in
// the arena. Parameters that never change are weights.
enum class MemoryKind : uint8_t {
  kWeights,
  kParameters,
  kGradients,
  kOptimizer,
  kCache,
  kState,
  kActivations,
  kCommunication,
};

inline constexpr size_t kMemoryKinds = 8;

// Lower case, such as "weights".
const char* MemoryKindName(MemoryKind kind);

// Nothing for an arena's or the caller's buffer that has no role.
std::optional<MemoryKind> DeclaredKind(const Program& program, uint32_t buffer);

// By the name of an opaque operator.
bool IsCollective(std::string_view kernel);

// Only buffers in Space::kArena have a pool, a life and steps. The offsets of
// the others count from the start of the weights or the state.
struct BufferFacts {
  // Indexes Program::buffers.
  uint32_t buffer = 0;
  std::string name;
  Space space = Space::kArena;
  MemoryKind kind = MemoryKind::kActivations;
  // Exact. A life's bytes are rounded up to the plan's alignment.
  int64_t bytes = 0;
  uint32_t pool = 0;
  int64_t offset = 0;
  // Of its first value: "bfloat16[1, 2048, 4096]". Empty in a buffer list.
  std::string shape;
  // The times [begin, end) of its life.
  int64_t begin = 0;
  int64_t end = 0;
  // The caller writes it before the first step, or reads it after the last.
  bool is_input = false;
  bool is_output = false;
  // The first and last steps that name it. An input has no producer.
  // Pointers, so that a list of a million buffers does not pay for them.
  std::shared_ptr<const StepInfo> producer;
  std::shared_ptr<const StepInfo> last_use;
};

// One for each of the rank's buffers, in their order, without their lives.
std::vector<BufferFacts> DescribeBuffers(const Plan& plan, uint32_t rank);

// One for each of `lives`, with that life's times.
std::vector<BufferFacts> DescribeLives(const Plan& plan, const Program& program,
                                       std::span<const Life> lives);

// Whether the view holds each element of a buffer of this size once.
bool CoversBuffer(const Layout& layout, int64_t bytes);

// "bfloat16[1, 2048, 4096]".
std::string DescribeLayout(const Layout& layout);

}  // namespace memplan
