// Computes some rows of what a run of operators leaves, with stock operators.
//
// A stock window pads both axes or neither. So a stripe in the middle of an
// image either gets a PAD at its sides, or is padded by SAME above and below as
// well. The rows that touch that false padding are wrong, and are cut off
// before anything depends on them:
//
//   input   . a b c d .      '.' is padding, and x a wrong row
//   result    x B C x
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "planner/hosts/tflite_micro/rewrite/sketch.h"
#include "planner/hosts/tflite_micro/rewrite/stretch.h"
#include "planner/hosts/tflite_micro/rewrite/survey.h"

namespace memplan::tflite {

// The choices that trade operators against rows.
struct Style {
  // By operator. It is given only the rows that it needs, and else all at hand.
  uint32_t crops = 0;
  // A PAD takes the place of SAME.
  uint32_t pads = 0;
  // Of each chain.
  int64_t groups = 1;

  auto operator<=>(const Style&) const = default;
};

// Rows of an image, in a tensor of their own.
struct Piece {
  DraftIndex tensor = 0;
  RowRange rows;
};

// The piece itself if it has just those rows, and else a SLICE of it.
Piece Crop(const Piece& piece, TensorIndex image, size_t axis, RowRange rows,
           Sketch& sketch);

// Borrows the survey and the stretch.
class Stripe {
 public:
  Stripe(const Survey& survey, const Stretch& stretch, const Style& style,
         RowRange units);

  RowRange SourceRows(size_t source) const { return held_[source]; }

  // Takes the tensors with those rows of the sources, and gives the stripe of
  // each result. A stripe of all units writes the model's own tensors.
  std::vector<DraftIndex> Emit(std::span<const DraftIndex> sources,
                               Sketch& sketch) const;

 private:
  enum class Padding : uint8_t { kOwn, kValid, kExplicit };
  struct Turn {
    Padding padding = Padding::kOwn;
    RowRange reads;
    RowRange makes;
  };
  class Emitter;

  const RowRule& RuleOf(uint32_t i) const;
  int64_t RowCount(size_t image) const;
  RowRange PartOf(size_t result) const;
  std::optional<RowRange> Makes(uint32_t i, RowRange reads) const;
  void ChooseLeast(uint32_t i, RowRange right);
  void FindNeeds();
  void TakeSpareRows();

  const Survey& survey_;
  const Stretch& stretch_;
  Style style_;
  RowRange units_;
  // By operator.
  std::vector<Turn> turns_;
  // By image: the rows that its first piece has, right or wrong.
  std::vector<RowRange> held_;
};

}  // namespace memplan::tflite
