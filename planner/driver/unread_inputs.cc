#include "planner/driver/unread_inputs.h"

#include <map>

#include "schema/error.h"

namespace memplan {

std::vector<std::string> NoteUnreadInputs(const Plan& plan) {
  std::map<std::string, bool> is_used;
  for (uint32_t i = 0; i < plan.program_count(); ++i) {
    const Program program = plan.program(i);
    std::vector<bool> used(program.buffers.size());
    const auto use = [&](const fb::Operand& operand) {
      if (operand.access() == Access::kAbsent) return;
      used[program.BufferOf(operand)] = true;
    };
    for (const fb::Step& step : program.steps) {
      for (const fb::Operand& operand : program.OperandsOf(step)) use(operand);
    }
    for (const fb::EntryPoint* entry : *program.table->entry_points()) {
      for (const fb::Port* port : *entry->outputs()) use(port->operand());
      for (const fb::Port* port : *entry->inputs()) {
        const uint32_t buffer = program.BufferOf(port->operand());
        is_used[std::string(plan.string(port->name()))] |=
            used[buffer] || program.buffers[buffer].size() == 0;
      }
    }
  }
  std::vector<std::string> notes;
  for (const auto& [name, used] : is_used) {
    if (used) continue;
    notes.push_back(Format(
        "Input '{0}' is never read, so its values do not affect the results",
        name));
  }
  return notes;
}

}  // namespace memplan
