// Calls an entry point on the caller's own memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "runtime/session/session.h"

namespace memplan {

// The bytes of each port, in C order. An output without data is left out.
struct CallerTensors {
  std::span<const std::span<const std::byte>> inputs;
  std::span<const std::span<std::byte>> outputs;
};

// For one call, a port's buffer moves to the caller's tensor if it holds
// nothing else, and is not an input that a step overwrites. Other ports are
// copied once. Borrows the session.
class DirectCall {
 public:
  // Nothing unless the plan has one rank, on the host, with whole ports.
  static std::optional<DirectCall> Of(Session& session, uint32_t entry_point);

  // The tensors must have their ports' sizes, and may overlap.
  llvm::Error Run(const CallerTensors& tensors, int64_t lane);

 private:
  struct Port {
    const fb::Operand* operand = nullptr;
    // What the caller's tensor must be aligned to; 0 if the buffer cannot move.
    int64_t alignment = 0;
  };

  DirectCall(Session& session, uint32_t entry_point);
  // Moves the port's buffer to `data`, if it can.
  void Move(const Port& port, const std::byte* data);

  Session* session_;
  uint32_t entry_point_;
  std::vector<Port> inputs_;
  std::vector<Port> outputs_;
  // As Executor::Relocate takes them.
  std::vector<std::byte*> addresses_;
};

}  // namespace memplan
