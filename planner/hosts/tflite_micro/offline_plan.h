// The metadata entry that holds a model's offsets.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "planner/import/tflite/model.h"

namespace memplan::tflite {

inline constexpr std::string_view kPlanName = "OfflineMemoryAllocation";
// A version, the number of subgraphs and the number of tensors.
inline constexpr size_t kPlanHeaderWords = 3;
// In place of an offset: the host chooses one at load.
inline constexpr int32_t kOnline = -1;

struct OfflinePlan {
  // By tensor. All are kOnline if the file has no plan that the host can use.
  std::vector<int32_t> offsets;
  // Where the file keeps them, if it has one.
  const uint8_t* stored = nullptr;
  // Why the file's entries cannot be used.
  std::vector<std::string> faults;
};

bool IsPlan(const wire::Metadata& entry);

// Null if the entry has no data.
const flatbuffers::Vector<uint8_t>* DataOf(const Model& model,
                                           const wire::Metadata& entry);

OfflinePlan ReadOfflinePlan(const Model& model);

// By tensor: whether its entry must be kOnline for a variable's sake. The host
// looks a variable up by its number within its subgraph, and gives it no
// memory if it finds an offset there.
std::vector<bool> EntriesOfVariables(const Model& model);

}  // namespace memplan::tflite
