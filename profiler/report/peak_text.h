// A peak's buffers and its chart, for an 80-column terminal.
#pragma once

#include <span>
#include <string>

#include "llvm/Support/raw_ostream.h"
#include "profiler/report/rollups.h"

namespace memplan {

// "aten.mm.default" as "mm".
std::string ShortOperator(llvm::StringRef op);

// "mm at model.py:12 in layers.0.mlp". The module is the first to be cut.
std::string DescribePlace(const StepInfo& info, int columns);

// The largest of `alike` in detail, and the sum of the rest.
void PrintBufferGroups(const Peak& peak, std::span<const BufferGroup> alike,
                       llvm::raw_ostream& out);

// Live bytes over time. The peak must not be empty.
void PrintChart(const Peak& peak, llvm::raw_ostream& out);

}  // namespace memplan
