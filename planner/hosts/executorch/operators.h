// What an operator's name and arguments tell of its effects. The file holds no
// signatures.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "planner/hosts/executorch/program.h"

namespace memplan::pte {

// Tensors are indices into Method::data.
struct KernelArguments {
  // Those of every argument but the last.
  std::vector<uint32_t> operands;
  // Those of the last, which is what the operator returns, if anything.
  std::vector<uint32_t> results;
};

Instruction DescribeKernel(std::string_view name, std::string_view overload,
                           const KernelArguments& arguments);

// Whether the kernel is one of ExecuTorch's own, whose allocations we count.
bool HasKnownHeap(std::string_view name);

}  // namespace memplan::pte
