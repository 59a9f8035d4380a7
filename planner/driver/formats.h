// The model formats that other runtimes execute and that can carry a plan.
#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "llvm/Support/Error.h"
#include "planner/driver/input_file.h"
#include "planner/ir/host_model.h"

namespace memplan {

struct HostFormat {
  InputFile::Kind kind;
  fb::Host host;
  llvm::Expected<HostModel> (*read)(std::span<const std::byte>, Sharing);
  llvm::Expected<std::string> (*write)(std::span<const std::byte>, Sharing,
                                       const HostPlan&);
  bool weights_in_rom = false;
  // Its aliases are told from its offsets, so a faulty plan cannot be redone.
  bool aliases_by_offset = false;
};

// Null for any other kind of file.
const HostFormat* HostFormatOf(InputFile::Kind kind);

}  // namespace memplan
