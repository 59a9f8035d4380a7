// Compares the parameters that a config implies with a checkpoint's tensors.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "planner/import/hf/checkpoint.h"
#include "planner/import/hf/config.h"

namespace memplan::hf {

inline constexpr const char* kSizeAloneAdvice =
    "to size the config alone, copy it to another name";

// A matrix that is saved in another form than as floating-point numbers.
struct PackedMatrix {
  // The planner's name, and the checkpoint's.
  std::string module;
  std::string saved_module;
  // [experts, rows, columns] of all that is saved together with it.
  Dims shape;
  // Of the largest tensor of each saved module, and of all their tensors.
  int64_t value_bytes = 0;
  int64_t bytes = 0;
};

struct HeaderAudit {
  // Whether every file was there. Otherwise an index has given some names.
  bool complete = true;
  // Of a tied embedding that is saved under both of its names: the two tensors,
  // or else that either is packed.
  const SavedTensor* table = nullptr;
  const SavedTensor* second_table = nullptr;
  bool packs_a_table = false;
  std::vector<PackedMatrix> packed;
  // On the tensors that the config has no use for.
  bool has_unread = false;
  std::vector<std::string> notes;
};

// Refuses a checkpoint that lacks a parameter, or has it in another shape.
HeaderAudit AuditHeaders(Checkpoint& checkpoint, const Config& config);

}  // namespace memplan::hf
