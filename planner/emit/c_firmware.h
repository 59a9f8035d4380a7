// A plan and its weights as C that firmware compiles; docs/edge.md describes
// it.
#pragma once

#include <string_view>

#include "llvm/ADT/StringRef.h"
#include "llvm/Support/Error.h"
#include "llvm/Support/raw_ostream.h"
#include "planner/emit/weights_file.h"
#include "planner/ir/port_scales.h"
#include "runtime/core/plan.h"

namespace memplan {

// How both files begin.
inline constexpr std::string_view kFirmwareStamp = "/* Written by memplan ";

// Refuses a source whose name C cannot take.
llvm::Error CheckFirmwarePath(llvm::StringRef path);

// The source at `path` includes the header that has its stem, with which every
// name in both begins.
void WriteFirmwareHeader(const Plan& plan, const PortScales& scales,
                         llvm::StringRef path, llvm::raw_ostream& out);
llvm::Error WriteFirmwareSource(const Plan& plan, const WeightsFile& weights,
                                llvm::StringRef path, llvm::raw_ostream& out);

}  // namespace memplan
