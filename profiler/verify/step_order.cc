#include "profiler/verify/step_order.h"

#include <algorithm>
#include <utility>

namespace memplan {

StepOrder::StepOrder(const Program& program) : steps_(program.steps) {
  const uint32_t streams = program.table->streams();
  knowledge_.emplace_back(streams);
  std::vector<std::optional<uint32_t>> recorder(program.table->events());
  for (const fb::EntryPoint* entry : *program.table->entry_points()) {
    const uint32_t begin = entry->steps()->begin();
    std::vector<uint32_t> current(streams, 0);
    for (uint32_t i = begin; i < begin + entry->steps()->count(); ++i) {
      const fb::Step& step = steps_[i];
      if (IsEvent(step.op())) {
        auto& record = recorder[program.AttributesOf(step).event()];
        const bool recorded = record >= begin;
        if (recorded != (step.op() == Op::kWait)) {
          misused_.push_back(i);
        } else if (!recorded) {
          record = i;
        } else {
          auto known = knowledge_[knows_[*record]];
          known[steps_[*record].stream()] = record;
          for (uint32_t s = 0; s < streams; ++s) {
            known[s] =
                std::max(known[s], knowledge_[current[step.stream()]][s]);
          }
          current[step.stream()] = static_cast<uint32_t>(knowledge_.size());
          knowledge_.push_back(std::move(known));
        }
      }
      knows_.push_back(current[step.stream()]);
    }
  }
}

bool StepOrder::Precedes(uint32_t first, uint32_t second) const {
  const uint8_t stream = steps_[first].stream();
  if (stream == steps_[second].stream()) return first < second;
  return knowledge_[knows_[second]][stream] >= first;
}

}  // namespace memplan
