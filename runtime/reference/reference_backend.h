#pragma once

#include "runtime/core/backend.h"

namespace memplan {

// A backend that needs no heap, threads or workspace.
class PlainBackend : public Backend {
 public:
  // A virtual destructor would otherwise link the heap.
  static void operator delete(void* /*memory*/) {}

  Status Reserve(const ProgramCounts& /*counts*/) override { return {}; }
  int64_t workspace_bytes() const override { return 0; }
  Status BindWorkspace(std::span<std::byte> /*workspace*/) override {
    return {};
  }
};

// Has a kernel for every primitive but the backward ones. It has no state, so
// all executors share it. Never delete it.
Backend& ReferenceBackend();

}  // namespace memplan
