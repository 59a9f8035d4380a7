// What the runtime itself takes in firmware that `plan --firmware` wrote, on a
// Cortex-M4, by arm-none-eabi-gcc 12 at -Os. tests/edge checks that no figure
// is too small.
#pragma once

#include <cstdint>
#include <set>
#include <string>

#include "runtime/reference/routines.h"

namespace memplan {

class Footprint {
 public:
  // Of the program.
  struct Counts {
    int64_t arenas = 0;
    int64_t externals = 0;
    int64_t variables = 0;
    // Of the arenas and the state.
    int64_t alignment = 0;
  };

  explicit Footprint(const Counts& counts) : counts_(counts) {}

  // Takes each step but the loops, and gives what will run it.
  reference::Choice Add(const Call& call);

  // The code and constants of the core and the kernels.
  int64_t FlashBytes() const;

  // With pointers of four bytes.
  int64_t InstanceBytes() const;

  // The instance, the statics, the gaps that align memory, and the stack.
  int64_t RamBytes() const;

 private:
  Counts counts_;
  std::set<const reference::Routine*> routines_;
  // The embedder's kernels.
  std::set<std::string> opaque_;
  size_t most_operands_ = 0;
  int64_t stack_bytes_ = 0;
  int64_t library_bytes_ = 0;
};

}  // namespace memplan
