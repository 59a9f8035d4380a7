#include "profiler/report/traffic.h"

#include <algorithm>

#include "profiler/report/buffer_facts.h"
#include "profiler/report/settings.h"
#include "schema/limits.h"

namespace memplan {
namespace {

int64_t SentByStep(const Program& program, const fb::Step& step) {
  int64_t read_bytes = 0;
  int64_t largest_bytes = 0;
  for (const fb::Operand& operand : program.OperandsOf(step)) {
    const OperandLayout layout = program.LayoutOf(operand);
    const int64_t bytes = Extent(layout).size();
    largest_bytes = std::max(largest_bytes, bytes);
    if (Reads(layout.access)) {
      read_bytes = std::min(read_bytes + bytes, kMaxBytes);
    }
  }
  if (step.op() == Op::kExchange) return read_bytes;
  const int64_t members =
      program.communicators[program.AttributesOf(step).communicator()].size();
  const int64_t moved = largest_bytes * (step.op() == Op::kAllReduce ? 2 : 1);
  return moved - moved / members;
}

}  // namespace

std::vector<std::optional<int64_t>> CountSentBytes(const Plan& plan,
                                                   const Program& program) {
  // Whoever made such a program has turned what sends into primitives.
  const bool lowered = IsFromConfig(plan) || !program.communicators.empty();
  std::vector<std::optional<int64_t>> all;
  for (const fb::EntryPoint* entry : *program.table->entry_points()) {
    int64_t bytes = 0;
    bool known = true;
    for (const fb::Step& step : program.steps.subspan(
             entry->steps()->begin(), entry->steps()->count())) {
      if (Communicates(step.op())) {
        bytes = std::min(bytes + SentByStep(program, step), kMaxBytes);
      } else if (step.op() == Op::kOpaque) {
        known &=
            lowered &&
            !IsCollective(program.AttributesOf(step).kernel()->string_view());
      }
    }
    all.push_back(known ? std::optional(bytes) : std::nullopt);
  }
  return all;
}

}  // namespace memplan
