// How a stock operator can compute a part of its result. The "rows" of an NHWC
// image are its positions along the axis that is cut, 1 or 2.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "llvm/ADT/SmallVector.h"
#include "planner/import/tflite/model.h"
#include "planner/import/tflite/windows.h"
#include "planner/ops/window.h"

namespace memplan::tflite {

inline constexpr size_t kChannelAxis = 3;

// Then no value can be told by its tensor, and nothing is cut or folded.
bool WritesATensorTwice(const Model& model);

// Each element of its result comes from the same one of its inputs.
bool IsElementwise(const OperatorInfo& op);

struct RowRule {
  enum class Kind : uint8_t {
    // Each row of a result comes from the same row of the inputs.
    kAlike,
    kWindow,
    kPad,
    kSlice,
    // Each row of the input gives `repeats` rows.
    kRepeat,
  };

  Kind kind = Kind::kAlike;
  // The positions of the inputs that are cut. Every part needs the others
  // whole.
  llvm::SmallVector<size_t, 2> cut;
  // Unless it repeats.
  Reach reach;
  int64_t repeats = 1;
  Window window;
  // By axis. Of a window, what SAME adds; of a slice, `before` is its start.
  llvm::SmallVector<Pads, 4> pads;
  // A PAD before its window gives the same bits as its own padding.
  bool takes_pad = false;
  // Its windows must cover the rows that it is given, no more and no fewer.
  bool exact = false;

  // The rows of the inputs that rows of the result need. Never empty.
  RowRange Needs(RowRange rows) const;
};

// Nothing if the operator needs all rows at once.
std::optional<RowRule> RowRuleOf(const Model& model, const OperatorInfo& op,
                                 size_t axis);

enum class ChannelRule : uint8_t {
  kNone,
  // Any channels of its result take all of the input's.
  kMakes,
  // They take the same channels of the inputs that RowRule cuts.
  kKeeps,
};

// Of an operator that has a RowRule. Unless it is kNone, the inputs of a window
// after the first are weights, which are cut with the channels.
ChannelRule ChannelRuleOf(const Model& model, const OperatorInfo& op);

// The multiply-adds behind each element of the first result: the taps of a
// product or a pool, and 0 for any other operator.
double TapsOf(const Model& model, const OperatorInfo& op);

}  // namespace memplan::tflite
