// ExecuTorch, the host of .pte files.
#pragma once

#include "planner/hosts/host.h"

namespace memplan::pte {

// An entry point for each method, and an arena for each of its memory ids.
llvm::Expected<HostModel> ReadHostModel(std::span<const std::byte> file,
                                        Sharing sharing);

llvm::Expected<std::string> WriteHostPlan(std::span<const std::byte> file,
                                          Sharing sharing,
                                          const HostPlan& plan);

// The most heap that ExecuTorch holds with every method of the files loaded,
// whichever of them run. It has no targets.
llvm::Expected<fb::HostNeedT> HeapNeed(
    std::span<const std::span<const std::byte>> files, fb::Target);

inline constexpr Host kHost = {.id = fb::Host::kExecuTorch,
                               .read = ReadHostModel,
                               .write = WriteHostPlan,
                               .need = HeapNeed,
                               .aliases_by_offset = true};

}  // namespace memplan::pte
