// A draft that is being put together, and what it costs.
#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <tuple>
#include <vector>

#include "llvm/ADT/ArrayRef.h"
#include "planner/hosts/tflite_micro/rewrite/draft.h"
#include "planner/hosts/tflite_micro/rewrite/survey.h"

namespace memplan::tflite {

// What operators cost, apart from their bytes in the head.
struct Toll {
  int64_t tail_bytes = 0;
  double multiply_adds = 0;
  int64_t operators = 0;

  Toll& operator+=(const Toll& other);
  Toll& operator-=(const Toll& other);
};

// Borrows the survey.
class Sketch {
 public:
  explicit Sketch(const Survey& survey) : survey_(&survey) {}

  const Draft& draft() const { return draft_; }
  // With the results of its operators and its lists of numbers.
  const Toll& toll() const { return toll_; }
  // Of the parts of weights, which are not in the toll.
  int64_t weight_parts() const { return std::ssize(weight_parts_); }

  const Dims& ShapeOf(DraftIndex tensor) const;
  int64_t HeadBytes(DraftIndex tensor) const;

  DraftIndex AddTensor(TensorIndex like, Dims shape);
  // These give the same tensor for the same request.
  DraftIndex Numbers(Dims shape, llvm::ArrayRef<int64_t> numbers);
  DraftIndex WeightPart(TensorIndex weight, const ChannelCut& cut);
  // For PAD.
  DraftIndex PadNumbers(llvm::ArrayRef<Pads> pads);

  // The model's operator as it is.
  DraftOperator Like(uint32_t op) const;
  // `op.like` must be set.
  void Add(DraftOperator op);
  // Each fills the tensor `y`.
  void Slice(DraftIndex x, const Dims& starts, DraftIndex y);
  void Pad(DraftIndex x, llvm::ArrayRef<Pads> pads, DraftIndex y);
  void Join(std::vector<DraftIndex> parts, size_t axis, DraftIndex y);

  // The most that the operators hold in the head, if `given` are there at the
  // start and `kept` at the end. What else they read is not counted.
  int64_t PeakBytes(std::span<const DraftIndex> given,
                    std::span<const DraftIndex> kept) const;

 private:
  DraftIndex own_count() const { return survey_->model->subgraphs[0].end; }
  TensorIndex OriginalOf(DraftIndex tensor) const;
  DraftIndex Append(DraftTensor tensor);
  void Append(DraftOperator op, int64_t tail_bytes);

  const Survey* survey_;
  Draft draft_;
  Toll toll_;
  std::map<std::vector<int32_t>, DraftIndex> numbers_;
  std::map<std::tuple<TensorIndex, int64_t, int64_t>, DraftIndex> weight_parts_;
};

}  // namespace memplan::tflite
