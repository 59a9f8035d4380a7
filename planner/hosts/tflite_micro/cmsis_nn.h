// Where TFLite Micro's kernels for Cortex-M differ from the reference ones.
// The facts are those of commit 90b983c with CMSIS-NN 4ab83cc, as GCC builds
// them with KERNELS_OPTIMIZED_FOR_SPEED, the Makefile's default.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>

#include "planner/hosts/tflite_micro/kernels.h"
#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

inline bool UsesCmsisNn(fb::Target target) {
  return target == fb::Target::kCortexM4 || target == fb::Target::kCortexM55;
}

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

// Whether Helium's kernel would get this convolution wrong, or fail, on an
// image of one row that its windows overhang or fall short of. The operator has
// a result.
bool ErrsOnOneRow(const Model& model, const OperatorInfo& op);

// Those that damage no other memory, and so leave a model fitting.
enum class CmsisNnFault : uint8_t { kRowEnd, kSkippedRows, kAssertion };

// For each that the model meets, a note on the first place.
std::map<CmsisNnFault, std::string> FindCmsisNnFaults(const Model& model);

}  // namespace memplan::tflite
