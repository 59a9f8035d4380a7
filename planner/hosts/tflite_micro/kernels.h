// What TFLite Micro's reference kernels do with memory.
#pragma once

#include <cstdint>
#include <vector>

#include "planner/import/tflite/model.h"

namespace memplan::tflite {

// Whether the operator's one result may have the address of this input.
bool MayOverwrite(const Model& model, const OperatorInfo& op, size_t input);

// The sizes of the scratch buffers that it asks for, in the order it does.
std::vector<int64_t> ScratchBytes(const Model& model, const OperatorInfo& op);

// False for a custom operator whose kernel we do not know.
bool KnowsScratch(const OperatorInfo& op);

// The operator that Arm's Vela compiler makes of what the NPU runs.
inline bool IsEthosU(const OperatorInfo& op) { return op.IsCustom("ethos-u"); }

}  // namespace memplan::tflite
