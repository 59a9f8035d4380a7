#include "runtime/core/host_access.h"

#include <algorithm>

namespace memplan {

Status CopyBytes(Device* device, std::span<const std::byte> from,
                 std::byte* to) {
  if (device != nullptr) return device->Copy(from, to);
  std::ranges::copy(from, to);
  return {};
}

Status InitializeState(const Executor& executor, Device* device) {
  const Program& program = executor.program();
  const Memory& memory = executor.memory();
  const auto state =
      memory.state.first(static_cast<size_t>(program.table->state_bytes()));
  if (device != nullptr) {
    MEMPLAN_TRY(device->Fill(state, std::byte{0}));
  } else {
    std::ranges::fill(state, std::byte{0});
  }
  for (const fb::InitialState& initial :
       AsSpan(program.table->initial_state())) {
    const fb::Buffer& buffer = program.buffers[initial.buffer()];
    if (buffer.size() == 0) continue;
    MEMPLAN_TRY(CopyBytes(
        device, memory.weights.subspan(initial.offset(), buffer.size()),
        &state[buffer.offset()]));
  }
  return {};
}

}  // namespace memplan
