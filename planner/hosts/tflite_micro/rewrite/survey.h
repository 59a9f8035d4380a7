// What the search for stripes knows of a model's first subgraph.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "llvm/Support/Error.h"
#include "planner/hosts/tflite_micro/rewrite/cuts.h"
#include "planner/import/tflite/model.h"
#include "schema/plan_generated.h"

namespace memplan::tflite {

// Where targets differ, bytes are the largest of theirs.
struct OperatorFacts {
  // For axes 1 and 2.
  std::array<std::optional<RowRule>, 2> rows;
  ChannelRule channels = ChannelRule::kNone;
  double taps = 0;
  // Of one copy, and what each further copy adds if they divide the channels.
  int64_t tail_bytes = 0;
  int64_t group_tail_bytes = 0;
  int64_t scratch_bytes = 0;
  // The positions of the inputs whose bytes its result may take if they die.
  llvm::SmallVector<size_t, 2> overwrites;
  // In the head: at most while it runs, and just before that.
  int64_t live_bytes = 0;
  int64_t waiting_bytes = 0;
};

// Borrows the model.
struct Survey {
  const Model* model = nullptr;
  std::vector<OperatorFacts> facts;
  // By tensor: one past the last operator that reads it, and beyond all of
  // those if the caller does.
  std::vector<uint32_t> read_until;
  double multiply_adds = 0;
  // In the tail, of all its operators and tensors.
  int64_t tail_bytes = 0;
  // What a new one adds to the tail.
  int64_t tensor_tail_bytes = 0;
  int64_t slice_tail_bytes = 0;
  int64_t pad_tail_bytes = 0;
  int64_t join_tail_bytes = 0;

  const OperatorInfo& op(uint32_t i) const {
    return model->subgraphs[0].operators[i];
  }
  const TensorInfo& tensor(TensorIndex i) const { return model->tensors[i]; }
  const RowRule& rule(uint32_t i, size_t axis) const {
    return facts[i].rows[axis - 1].value();
  }
  // Rounded up, and 0 outside the head.
  int64_t HeadBytes(TensorIndex i) const;
  int64_t WaitingAfter(uint32_t i) const;
};

// Of the first subgraph, by TapsOf.
double CountMultiplyAdds(const Model& model);

llvm::Expected<Survey> SurveyModel(const Model& model,
                                   std::span<const fb::Target> targets,
                                   bool in_place = false);

}  // namespace memplan::tflite
