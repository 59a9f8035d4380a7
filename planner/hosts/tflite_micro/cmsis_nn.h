// Where TFLite Micro's kernels for Cortex-M differ from the reference ones.
// The facts are those of commit 90b983c with CMSIS-NN 4ab83cc, as GCC builds
// them with KERNELS_OPTIMIZED_FOR_SPEED, the Makefile's default.
#pragma once

#include <optional>
#include <string>

#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

// Turns what the reference kernel takes into what the target's kernel takes.
// The operator has a first input and a result.
void AdaptToCmsisNn(const Model& model, const OperatorInfo& op,
                    fb::Target target, KernelMemory& memory);

// Why the target's kernel fails, or computes something else, where the
// reference kernel works. It is the end of "TFLite Micro has no PAD ...". The
// operator must have one of its kernel's signatures.
std::optional<std::string> CmsisNnLimit(const Model& model,
                                        const OperatorInfo& op,
                                        fb::Target target);

// The result of the first convolution that Helium's kernel for a single row
// gets wrong without failing, as it does for many strides. Null if none.
const TensorInfo* MiscomputedOnHelium(const Model& model);

}  // namespace memplan::tflite
